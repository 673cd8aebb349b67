"""Run a preset over several seeds with the packed script, and write the challenge's folder.

    elt record demo
    elt record golf --ranks 8 --out records/my-idea --author "My Name" --github-id me
    elt record cpu DATA_PATH=data/mine MATRIX_LR=0.02 --seeds 1,2,3
    elt record cpu SCRIPT=mine.py SWIGLU=1 --out records/swiglu

After an interruption, the same command goes on from where it stopped.
"""

import argparse
import datetime
import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from eltkit.arguments import add_seeds
from eltkit.artifact import LAYOUT_KEYS
from eltkit.outputs import staged_folder
from eltkit.records import leaderboard, pages
from eltkit.records import submission as sub
from eltkit.records.audit import LOGGED, audit, failures
from eltkit.records.causality import was_never_proved
from eltkit.records.data import CHALLENGE_TOKENIZERS, Data, check_ranks, run_seed
from eltkit.records.pack import pack
from eltkit.records.submission import sha256
from eltkit.records.verify import report
from eltkit.runs import knob_variables, parse_settings
from eltkit.runs.folder import (
    FORMAT,
    FORMAT_KEY,
    LOG,
    METRICS,
    MODEL,
    SCHEDULE,
    SUBMISSION,
    TOKENIZER,
    Row,
    name_in_record,
    read_run,
    read_submission,
)
from eltkit.runs.script import chosen_script
from eltkit.scripts import Script, load_script, require_drivable
from train_elt import PRESETS, Config, require, write_file, write_json

PROJECT = "elt-golf"
RECORDS = Path("records")
PATH_KNOBS = {"DATA_DIR", "DATA_PATH", "TOKENIZER_PATH"}
OWN_KNOBS = {"PRESET", "SEED", "RUN_ID", "OUT_DIR", "RESUME", "REPLAY", "ARTIFACT", "VAL_MAX_TOKENS"}
RESULT_KEYS = (
    *LOGGED,
    "train_tokens",
    "val_subset",
    "bpb_by_loops",
    "model_sha256",
    "hashes",
    "precision",
    "hardware",
    "versions",
)
USUAL_SEEDS = 3
DEFAULT_TRACKS = {"cpu": "cpu", "demo": "demo", "elastic": "elastic", "tiny": "open"}


def script_and_settings(words: Iterable[str]) -> tuple[Script, dict[str, str]]:
    """The script that SCRIPT=FILE names, by default the installed one, and the other words as its knobs."""
    given = {word.partition("=")[0].upper(): word for word in words}
    path = chosen_script(given.pop("SCRIPT", "").partition("=")[2])
    script = load_script(path)
    require_drivable(script, path)
    added = {name.upper() for name in script.KNOBS} - knob_variables().keys()
    own = {name: word.partition("=")[2] for name, word in given.items() if name in added and "=" in word}
    settings = parse_settings(word for name, word in given.items() if name not in own) | own
    for name in settings:
        require(name.lower() in script.KNOBS, f"{name} is no knob of {path}")
    return script, settings


def checked_config(args: argparse.Namespace, script: Script, settings: Mapping[str, str]) -> Config:
    """Refuse now what would otherwise be refused after every seed has run."""
    require(args.preset, f"name a preset: {', '.join(script.PRESETS)}")
    check_ranks(args.ranks)
    fixed = ", ".join(sorted(OWN_KNOBS & set(settings)))
    why = "it trains each of --seeds from the start and scores the whole split"
    require(not fixed, f"a record cannot set {fixed}: {why}")
    require(not os.path.lexists(args.out), f"{args.out} exists: name another --out, or delete it to write it again")
    cfg = script.load_config({**settings, "PRESET": args.preset})
    script.check_config(cfg)
    own_limits = sub.configured_limits(vars(cfg))
    for name in "bytes_total", "bytes_model", "train_seconds":  # no knob limits the time of scoring
        limit = getattr(sub.TRACKS[args.track], name)
        problem = f"these settings let {name} pass {limit:,}, the limit of the track {args.track}"
        require(getattr(own_limits, name) <= limit, f"{problem}: lower it, or give --track open")
    return cfg


def warnings(args: argparse.Namespace, script: Script, settings: Mapping[str, str]) -> Iterator[str]:
    variables = {name.upper(): name.upper() for name in script.KNOBS} | knob_variables()
    for name, knob in sorted(variables.items()):
        if name in os.environ and knob not in settings:
            yield f"the shell's {name} is ignored; a record takes only the settings after its preset"
    if args.track != sub.CHALLENGE:
        return
    if args.author == PROJECT or not args.github_id:
        yield f"the challenge asks for --author and --github-id; you may also put them in {SUBMISSION} afterwards"
    if len(args.seeds) < USUAL_SEEDS:
        yield f"the challenge asks for a significant win, which usually takes {USUAL_SEEDS} seeds"


def build_submission(args: argparse.Namespace, plan: Mapping[str, Any], results: Mapping[str, Any]) -> dict[str, Any]:
    seed_results = {seed: {key: result[key] for key in RESULT_KEYS} for seed, result in results.items()}
    first = next(iter(results.values()))
    local = (OWN_KNOBS | PATH_KNOBS) - {"PRESET"}
    return dict(
        author=args.author,
        github_id=args.github_id,
        name=args.name or args.out.name,
        blurb=f"The {args.preset} preset of {PROJECT}, run with the packed script and scored from its artifact.",
        date=datetime.date.today().isoformat(),
        track=args.track,
        **sub.headline(seed_results),
        seed_results=seed_results,
        note=args.note,
        artifact_seed=args.seeds[0],
        **plan,
        config={name: value for name, value in first["config"].items() if name.upper() not in local},
        layout={key: first[key] for key in LAYOUT_KEYS},
        requirements=sub.pinned_requirements(first["versions"], plan["data"]),
        **{FORMAT_KEY: FORMAT},
    )


def write_record(out: Path, work: Path, submission: Mapping[str, Any]) -> None:
    """Gather the runs' files. The folder appears whole or not at all."""
    first = work / f"seed{submission['artifact_seed']}"
    files = {sub.PACKED: work / sub.PACKED, sub.SOURCE: work / sub.SOURCE, MODEL: first / MODEL}
    if not pages.artifact_run(submission)["hashes"]["tokenizer"].startswith(CHALLENGE_TOKENIZERS):
        files[TOKENIZER] = first / TOKENIZER
    for seed in submission["seeds"]:
        for name in LOG, SCHEDULE, METRICS:
            files[name_in_record(name, seed)] = work / f"seed{seed}" / name
    inside = out.resolve().is_relative_to(Path.cwd())
    place = out.resolve().relative_to(Path.cwd()) if inside else RECORDS / out.name
    with staged_folder(out) as folder:
        for name, source in files.items():
            shutil.copyfile(source, folder / name)
        write_json(folder / SUBMISSION, submission)
        write_file(folder / sub.REQUIREMENTS, "".join(f"{line}\n" for line in submission["requirements"]).encode())
        write_file(folder / sub.README, pages.readme(submission, str(place)).encode())


def update_leaderboard(folder: Path) -> None:
    records = leaderboard.records_in(folder)
    failing = [name for name, submission in records.items() if failures(folder / name, submission)]
    unproved = [name for name in records if name not in failing and was_never_proved(folder / name)]
    leaderboard.write_leaderboard(folder, failing, unproved)
    for name in failing:
        print(f"warning: {folder / name} fails `elt verify`, so it is not ranked", file=sys.stderr)
    for name in unproved:
        print(f"warning: {folder / name} was never proved causal, so it is listed and not ranked", file=sys.stderr)
    print(f"updated {folder / sub.README}")


def run_seeds(
    args: argparse.Namespace, script: Script, settings: Mapping[str, str], work: Path, data: Data
) -> Iterator[Row]:
    """Each seed's result. One that has finished before is not started again."""
    for number, seed in enumerate(args.seeds, 1):
        print(f"\nseed {seed} ({number} of {len(args.seeds)})", flush=True)
        earlier = read_run(work / f"seed{seed}")
        if earlier.finished and not earlier.damaged_files:
            yield earlier.figures
        else:
            knobs = {**settings, "PRESET": args.preset, "SEED": seed}
            yield run_seed(work / sub.PACKED, work, data, knobs, args.ranks, other_knobs=script.KNOBS)


def record(args: argparse.Namespace) -> None:
    script, given = script_and_settings(args.settings)
    data = Data.open(checked_config(args, script, given))
    for warning in warnings(args, script, given):
        print(f"warning: {warning}", file=sys.stderr)
    settings = {name: value for name, value in given.items() if name not in PATH_KNOBS}
    data_hashes = data.corpus.hashes()
    source = script.SCRIPT
    scripts = {sub.PACKED: pack(source), sub.SOURCE: source}
    script_hashes = {name: sha256(content) for name, content in scripts.items()}

    # Runs are kept under all that decides them, so that a changed script or setting never picks up a stale one.
    identity = [script_hashes[sub.PACKED], args.preset, sorted(settings.items()), args.ranks, data_hashes]
    work = args.runs / f"record-{args.preset}-{sha256(json.dumps(identity).encode())[:10]}"
    for folder in work, args.out.parent:
        folder.mkdir(parents=True, exist_ok=True)
    for name, content in scripts.items():
        write_file(work / name, content)
    print(f"{sub.PACKED} has {len(scripts[sub.PACKED]):,} bytes.")
    print(f"The runs are in {work}, and the same command resumes them.")

    results = {}
    for seed, result in zip(args.seeds, run_seeds(args, script, settings, work, data), strict=True):
        require(result["hashes"] == data_hashes, "the data changed while the record ran")
        results[str(seed)] = result
    plan = {"preset": args.preset, "settings": settings, "data": data.describe(), "sha256": script_hashes}
    write_record(args.out, work, build_submission(args, plan, results))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("preset", nargs="?", help=", ".join(PRESETS))
    add("settings", nargs="*", metavar="KNOB=VALUE", help="changes to the preset. SCRIPT=FILE names an edited script")
    add_seeds(parser, "1337,42,7", "the first one's artifact is kept")
    add("--ranks", type=int, default=1, help="processes on this machine, one for each GPU (default: 1)")
    add("--out", type=Path, help="the record's folder, which must not exist (default: records/PRESET)")
    add("--runs", type=Path, default="runs", help="where the runs and their checkpoints are kept (default: runs)")
    add("--track", choices=list(sub.TRACKS), help="whose limits apply (default: the preset's)")
    add("--name", help="the record's title (default: its folder's name)")
    add("--note", default="", help="a paragraph of plain text for its README")
    add("--author", default=PROJECT, help="for submission.json (default: %(default)s)")
    add("--github-id", default="", help="for submission.json")
    add(
        "--leaderboard",
        nargs="?",
        type=Path,
        const=RECORDS,
        metavar="DIR",
        help="only rewrite DIR/README.md (default: records)",
    )


def run(args: argparse.Namespace) -> int:
    if args.leaderboard:
        require(not args.preset, "--leaderboard runs nothing: give it without a preset")
        update_leaderboard(args.leaderboard)
        return 0
    args.out = args.out or RECORDS / str(args.preset)
    args.track = args.track or DEFAULT_TRACKS.get(args.preset, sub.CHALLENGE)
    record(args)
    print(f"\nwrote {args.out}")
    status = report(audit(args.out, read_submission(args.out)))
    parent = args.out.parent
    starts_one = parent.name == RECORDS.name and not (parent / sub.README).exists()
    if status == 0 and (starts_one or leaderboard.has_leaderboard(parent)):
        update_leaderboard(parent)
    return status
