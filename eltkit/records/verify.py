"""Audit a record: sizes, times, its JSON against its logs, and coverage. Prove its model causal.

Given the data, it scores the artifact again. Other projects' records are read as far as their formats go.
A record's script is run only if this project released it, or if --run-script says so.
"""

import argparse
import dataclasses
import itertools
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from eltkit.records import audit, foreign
from eltkit.records.causality import check_causality, was_never_proved, why_not_installed
from eltkit.records.data import DEMO, Data, other_sympy, run_seed
from eltkit.records.findings import FAIL, OK, SKIP, Finding, guarded, judge, require_readable
from eltkit.records.pages import artifact_run
from eltkit.records.submission import PACKED, SOURCE, is_released, sha256
from eltkit.runs import SCRIPT, add_run_script, stored_config
from eltkit.runs.folder import FORMAT_KEY, MODEL, SUBMISSION, TOKENIZER, Row, Submission, read_submission
from train_elt import FIRST_GATE, require

# Room for another processor's rounding, which the mixer's online learning carries along, and for a GPU's bfloat16.
TOLERANCE_BPB = 5e-4
HEADLINE_ONLY = {"ANYTIME_MAX_TOKENS": 1, "SKIP_QUANTIZED_EVAL": 1, "PPM_SPREAD": 0, "SAVE_NLL": 0}


def score_again(record: Path, submission: Submission, data: Data, own_script: bool) -> Row:
    """The record's own script gets its settings as stored, and the installed one as it spells them today."""
    settings = submission["config"] if own_script else dataclasses.asdict(stored_config(record))
    knobs = {name.upper(): value for name, value in settings.items()}
    knobs |= HEADLINE_ONLY
    knobs["SEED"] = int(submission["artifact_seed"])
    knobs["ARTIFACT"] = (record / MODEL).resolve()
    knobs["VAL_MAX_TOKENS"] = artifact_run(submission)["val_tokens"]
    with tempfile.TemporaryDirectory(prefix="elt-verify-") as work:
        return run_seed(record / PACKED if own_script else SCRIPT, Path(work), data, knobs, quiet=True)


def has_another_mixer(record: Path, submission: Submission) -> bool:
    """Each mixer has first weights of its own, and that of version 0.1.0 had none."""
    source = (record / SOURCE).read_bytes()
    is_the_records = sha256(source) == submission["sha256"][SOURCE]
    return submission["config"]["ppm_enabled"] and is_the_records and FIRST_GATE.encode() not in source


def why_unscored(record: Path, submission: Submission, args: argparse.Namespace) -> str:
    """Empty if the record's validation text is at hand."""
    if args.data:
        return ""
    has_tokenizer = args.tokenizer or (record / TOKENIZER).exists()
    if submission["data"]["kind"] == DEMO and has_tokenizer:
        return other_sympy(submission)
    return "give --data to score the artifact again"


def check_score(record: Path, submission: Submission, args: argparse.Namespace) -> Iterator[Finding]:
    reason = why_unscored(record, submission, args)
    if reason:
        yield Finding(SKIP, "score", reason)
        return
    if not args.run_script and why_not_installed(record):
        yield Finding(SKIP, "score", "only the record's own script computes its model")
        return
    claimed = artifact_run(submission)
    data = Data.of_record(record, submission, args.data, args.tokenizer, artifact=str(record / MODEL))
    same_tokenizer = data.corpus.tokenizer.sha256 == claimed["hashes"]["tokenizer"]
    require(same_tokenizer, "the tokenizer here is not the record's: name that with --tokenizer")
    same_text = data.scored_sha256(claimed["val_tokens"]) == submission["data"]["scored_sha256"]
    require(same_text, f"the validation split here does not start with the record's {claimed['val_tokens']:,} targets")
    yield Finding(OK, "data", f"the tokenizer and the first {claimed['val_tokens']:,} targets have the recorded hashes")

    other_mixer = has_another_mixer(record, submission)
    own_script = args.run_script or (other_mixer and is_released(record))
    result = score_again(record, submission, data, own_script)
    checked = "nn_bpb" if other_mixer and not own_script else "val_bpb"
    tolerances = {"val_tokens": 0, "val_bytes": 0, checked: TOLERANCE_BPB, "nn_bpb": TOLERANCE_BPB}
    problems = [
        f"{key} is {claimed[key]}, and {result[key]} here"
        for key, tolerance in tolerances.items()
        if not abs(result[key] - claimed[key]) <= tolerance
    ]
    if problems and not own_script and sha256(SCRIPT.read_bytes()) != submission["sha256"][SOURCE]:
        problems.append("this train_elt.py is not the record's: if you trust the record, try --run-script")
    change = result[checked] - claimed[checked]
    yield judge("score", problems, f"{checked} is {result[checked]:.8f} here, {change:+.8f} from the record's")
    if checked != "val_bpb":
        yield Finding(SKIP, "score", "val_bpb needs the record's own mixer: if you trust the record, add --run-script")


def only_read(record: Path) -> Iterator[Finding]:
    problem = "not checked, and an edited model of version 0.1.0 was never proved"
    require(not was_never_proved(record), f"{problem}: if you trust the record, give --run-script, which runs its code")
    yield Finding(SKIP, "causality", "--no-score was given")


def findings(args: argparse.Namespace) -> Iterable[Finding]:
    record = args.record
    claims = foreign.claims_file(record)
    if claims.exists():
        require_readable(claims)
    submission = read_submission(record) if claims.name == SUBMISSION else {}
    if FORMAT_KEY not in submission:
        return foreign.audit(record)
    read = audit.audit(record, submission)
    if args.no_score:
        skipped = Finding(SKIP, "score", "--no-score was given")
        return itertools.chain(read, guarded("causality", only_read, record), [skipped])
    proved = guarded("causality", check_causality, record, submission, args.run_script)
    return itertools.chain(read, proved, guarded("score", check_score, record, submission, args))


def report(found: Iterable[Finding]) -> int:
    """Print each finding as it comes, and return the exit status."""
    counts: Counter[str] = Counter()
    for finding in found:
        print(finding, flush=True)
        counts[finding.status] += 1
    print(f"{counts[OK]} passed, {counts[FAIL]} failed, {counts[SKIP]} skipped")
    return int(counts[FAIL] > 0)


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("record", type=Path, help="a record's folder")
    parser.add_argument("--data", type=Path, metavar="DIR", help="the folder of shards, unless the text is built in")
    parser.add_argument("--tokenizer", type=Path, metavar="FILE", help="by default the record's, or that of --data")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    scoring = parser.add_mutually_exclusive_group()
    scoring.add_argument("--no-score", action="store_true", help="only read the record")
    add_run_script(scoring)


def run(args: argparse.Namespace) -> int:
    return report(findings(args))
