"""Train one seed of a record again, on its recorded schedule, and compare.

This takes the record's own train_gpt.py, so it needs --run-script unless that is a script of this project, unchanged.

On the record's hardware and versions the artifact must be the same, byte for byte. Elsewhere the score must be within
three standard deviations of the record's seeds.
"""

import argparse
import shlex
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from eltkit.records.audit import failures
from eltkit.records.data import DEMO, FINEWEB, Data, check_ranks, other_sympy, run_seed
from eltkit.records.pack import pack
from eltkit.records.submission import PACKED, SOURCE, is_released
from eltkit.records.verify import TOLERANCE_BPB, add_data_arguments
from eltkit.runs import SCRIPT, add_run_script
from eltkit.runs.folder import FORMAT_KEY, SCHEDULE, Submission, name_in_record, read_submission
from train_elt import require

DEVIATIONS = 3


def is_ours(record: Path) -> bool:
    """Whether the record's packed script is, byte for byte, a released one or the installed one."""
    if is_released(record):
        return True
    installed = SCRIPT.read_bytes()
    return (record / SOURCE).read_bytes() == installed and (record / PACKED).read_bytes() == pack(installed)


def checked_data(args: argparse.Namespace, submission: Submission, hashes: Mapping[str, str]) -> Data:
    kind = submission["data"]["kind"]
    require(
        args.data or kind in (DEMO, FINEWEB),
        f"the training text of {args.record} is not distributed. If you have it, name its shards with --data; "
        "its README says how to score the artifact without it",
    )
    data = Data.of_record(args.record, submission, args.data, args.tokenizer)
    wrong = [name for name, value in data.corpus.hashes().items() if value != hashes[name]]
    reasons = [f"the hash of {' and of '.join(wrong)} differs", other_sympy(submission)]
    if kind == FINEWEB and "train" in wrong:
        reasons.append(f"it had {submission['data'].get('train_shards')} training shards")
    require(not wrong, f"the data is not the record's: {'; '.join(filter(None, reasons))}")
    return data


def conditions(run: Mapping[str, Any]) -> dict[str, Any]:
    """All that may change a float."""
    return {**run["hardware"], **run["versions"], "precision": run["precision"]}


def differences(recorded: Mapping[str, Any], result: Mapping[str, Any]) -> list[str]:
    before = conditions(recorded)
    now = conditions(result)
    return [f"{name} was {value} and is {now.get(name)}" for name, value in before.items() if now.get(name) != value]


def verdict(recorded: Mapping[str, Any], result: Mapping[str, Any], spread: float | None) -> tuple[bool, str]:
    change = result["val_bpb"] - recorded["val_bpb"]
    changed = differences(recorded, result)
    scores = f"val_bpb is {result['val_bpb']:.8f}, {change:+.8f} from the record's"
    identical = result["model_sha256"] == recorded["model_sha256"]
    facts = f"{'the same model.elt, byte for byte' if identical else 'another model.elt'}; {scores}"
    if identical and abs(change) <= TOLERANCE_BPB:
        return True, facts
    if not changed:
        return False, f"{facts}, on the record's hardware and versions"
    elsewhere = f"\nWhat differs here: {'; '.join(changed)}"
    if spread is None:
        return False, f"{facts}, and a record of one seed has no spread to judge that by{elsewhere}"
    close = abs(change) <= DEVIATIONS * spread
    side = "within" if close else "outside"
    return close, f"{facts}, {side} {DEVIATIONS} times its spread of {spread:.8f}{elsewhere}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("--seed", type=int, help="by default the one whose artifact the record holds")
    parser.add_argument("--ranks", type=int, help="by default the record's")
    parser.add_argument("--runs", type=Path, default="runs", help="where the new run is kept (default: runs)")
    add_run_script(parser)


def run(args: argparse.Namespace) -> int:
    record = args.record
    submission = read_submission(record)
    require(FORMAT_KEY in submission, f"{record} is another project's record, and holds no schedule to replay")
    failed = failures(record, submission)
    require(not failed, f"{record} fails `elt verify`: {failed}")
    advice = f"If you trust it, use `elt reproduce {shlex.quote(str(record))} --run-script`, which runs the code in it"
    require(args.run_script or is_ours(record), f"{record / PACKED} is not the installed script. {advice}")
    seed = submission["artifact_seed"] if args.seed is None else args.seed
    require(seed in submission["seeds"], f"--seed {seed}: the record has {submission['seeds']}")
    recorded = submission["seed_results"][str(seed)]
    hardware = recorded["hardware"]
    ranks = hardware["ranks"] if args.ranks is None else args.ranks
    check_ranks(ranks)
    data = checked_data(args, submission, recorded["hashes"])
    args.runs.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=f"reproduce-{record.resolve().name}-", dir=args.runs))
    print(f"The data has the record's hashes. Replaying seed {seed} in {work}", flush=True)
    replay = (record / name_in_record(SCHEDULE, seed)).resolve()
    knobs = {**submission["settings"], "PRESET": submission["preset"], "SEED": seed, "REPLAY": replay}
    knobs |= dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], hardware["threads"])
    shutil.copyfile(record / PACKED, work / PACKED)  # Python would import any module that lies beside it
    result = run_seed(work / PACKED, work, data, knobs, ranks, other_knobs=submission["config"])
    passed, reason = verdict(recorded, result, submission["val_bpb_std"])
    print(f"\n{'reproduced' if passed else 'NOT reproduced'}: {reason}")
    return int(not passed)
