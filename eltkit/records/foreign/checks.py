"""The checks of another project's record: its logs must bear out its claims, and keep the challenge's limits."""

import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from eltkit.records.findings import FAIL, OK, SKIP, Finding, guarded, judge, last_digit, read_bytes, within
from eltkit.records.foreign.claims import Claim, Claims, read_claims
from eltkit.records.foreign.logs import Log, read_logs
from eltkit.records.foreign.scores import agrees, behind_headline, counted_logs, giving, logs_of_seed, sets_of_runs
from eltkit.records.submission import CHALLENGE, FINEWEB_LEAST_BYTES, PACKED, TRACKS, Limits
from eltkit.runs.folder import MODEL

# The validation split in targets. A script cuts it to a multiple of its sequence length.
WHOLE_SPLITS = {"sp1024": 62_021_845, "sp8192": 40_540_160, "sp8192 with CaseOps": 47_851_520}
LONGEST_CUT = 2**16
MOST_BYTES_A_TOKEN = 8  # twice what a vocabulary that fits the cap reaches
# The challenge's logs print scores to four places, and authors often work out the spread from those.
SPREAD_ROUNDING = Decimal("0.0001")
SHORTEST_STEP_SECONDS = Decimal("0.25")  # a log gives the mean step, if any, and the last ones are often slower


class Record(NamedTuple):
    folder: Path
    claims: Claims
    logs: list[Log]
    counted: list[Log]

    @property
    def limits(self) -> Limits:
        unlimited = re.search(r"non.?record|unlimited", self.claims.track, re.IGNORECASE)
        return Limits(TRACKS[CHALLENGE].bytes_total) if unlimited else TRACKS[CHALLENGE]

    def logged(self, figure: str) -> dict[str, Decimal]:
        return {log.path: getattr(log, figure) for log in self.counted if getattr(log, figure) is not None}

    def stated(self, figure: str) -> dict[str, Decimal]:
        seeds = {f"seed {seed}'s claim": claim for seed, claim in self.claims.seeds.items()}
        claims = {"the headline": self.claims.headline, **seeds}
        return {label: getattr(claim, figure) for label, claim in claims.items() if getattr(claim, figure)}


def paths(logs: Sequence[Log]) -> str:
    return ", ".join(log.path for log in logs)


def rounding_of(size: Decimal) -> Decimal:
    """How far a size such as 15,900,000 may be from the true one. One that is not in thousands is exact."""
    unit = min(last_digit(size.normalize()), Decimal(100_000))
    return unit / 2 if unit >= 1000 else Decimal(0)


def check_headline(record: Record) -> Iterator[Finding]:
    claimed = record.claims.headline.val_bpb
    if not claimed:
        yield Finding(FAIL, "headline", "the submission states no number as its val_bpb")
        return
    if not any(log.results for log in record.logs):
        yield Finding(FAIL, "headline", f"no log in the folder has a final val_bpb, so nothing bears out {claimed}")
        return
    behind = behind_headline(record.claims, record.logs)
    likeliest = sets_of_runs(record.claims, record.logs)[0]
    if not behind:
        yield Finding(FAIL, "headline", f"val_bpb {claimed} is no run's score and no mean of runs: {likeliest}")
    elif len(behind.scores) > 1:
        yield Finding(OK, "headline", f"val_bpb {claimed} is the mean of {len(behind.scores)} runs")
    else:
        others = f" alone; {likeliest}" if len(likeliest.scores) > 1 else ""
        yield Finding(OK, "headline", f"val_bpb {claimed} is that of {paths(behind.logs) or 'one seed'}{others}")


def check_spread(record: Record) -> Iterator[Finding]:
    spread = record.claims.spread
    sets = [runs.scores for runs in sets_of_runs(record.claims, record.logs) if len(runs.scores) > 1]
    if not spread or not sets:
        return

    def fits(scores: list[Decimal]) -> bool:
        slack = max(SPREAD_ROUNDING, *map(last_digit, [spread, *scores]))
        return any(abs(spread - deviation(scores)) < slack for deviation in (statistics.stdev, statistics.pstdev))

    problems = [] if any(map(fits, sets)) else [f"it is {spread}, and the runs give {statistics.stdev(sets[0]):.8f}"]
    yield judge("spread", problems, f"{spread} is the runs' standard deviation")


def loss_problems(claim: Claim, logs: Sequence[Log]) -> Iterator[str]:
    losses = [result.val_loss for log in logs for result in log.results if result.val_loss]
    if claim.val_loss and losses and not any(agrees(claim.val_loss, [loss]) for loss in losses):
        yield f"val_loss {claim.val_loss} is none of the final losses in {paths(logs)}"


def seed_problems(claim: Claim, logs: Sequence[Log], largest: Decimal | None) -> Iterator[str]:
    """Some authors give every seed the largest seed's size."""
    if not giving(claim.val_bpb, logs):
        yield f"val_bpb {claim.val_bpb} is no final score in {paths(logs) or 'any log that could be its own'}"
    yield from loss_problems(claim, logs)
    sizes = [log.bytes_total for log in logs if log.bytes_total]
    if claim.bytes_total and sizes and claim.bytes_total not in (*sizes, largest):
        yield f"the size is {claim.bytes_total:,} bytes, and {sizes[-1]:,} in the log"


def check_seeds(record: Record) -> Iterator[Finding]:
    largest = max(record.logged("bytes_total").values(), default=None)
    for seed, claim in record.claims.seeds.items():
        logs = logs_of_seed(seed, record.claims, record.logs)
        yield judge(f"seed {seed} log", seed_problems(claim, logs, largest), f"its figures are in {paths(logs)}")


def check_summary(record: Record) -> Iterator[Finding]:
    """The headline's size may be one run's or the mean or the largest, and may count a script that was edited since."""
    claim = record.claims.headline
    sizes = list(record.logged("bytes_total").values())
    if record.claims.bytes_code:
        sizes += totals_with(record.claims.bytes_code, record.counted).values()
    scored = [log for log in record.counted if log.results]
    problems = list(loss_problems(claim, scored)) if len(scored) == 1 else []
    if claim.bytes_total and sizes and claim.bytes_total + rounding_of(claim.bytes_total) < min(sizes):
        problems.append(f"the size is {claim.bytes_total:,} bytes, and at least {min(sizes):,} by the logs")
    if problems or (claim.bytes_total and sizes):
        yield judge("summary", problems, "the headline's size is not below the logs'")


def totals_with(script_bytes: Decimal | int, logs: Sequence[Log]) -> dict[str, Decimal]:
    """Each run's size, had its script been of this size."""
    return {
        log.path: log.bytes_total - log.bytes_code + script_bytes for log in logs if log.bytes_total and log.bytes_code
    }


def sizes_as_saved(script: Path) -> set[int]:
    """Git and editors change line ends, and add or drop the last one."""
    text = read_bytes(script)
    plain = text.replace(b"\r\n", b"\n").removesuffix(b"\n")
    windows = plain.replace(b"\n", b"\r\n")
    return {len(text), len(plain), len(plain) + 1, len(windows), len(windows) + 2}


def script_counts(record: Record) -> Iterator[tuple[str, Decimal, Decimal]]:
    """Who counts the script, at how many bytes, and give or take how many."""
    for path, count in record.logged("bytes_code").items():
        yield path, count, Decimal(0)
    if count := record.claims.bytes_code or Decimal(0):
        yield "the submission", count, rounding_of(count)


def check_script(record: Record) -> Iterator[Finding]:
    """A script in the folder must have a size that was counted, and every run must fit the cap with it."""
    scripts = sorted(record.folder.glob("*.py"), key=lambda path: (path.name != PACKED, "train" not in path.name, path))
    counts = list(script_counts(record))
    if not scripts:
        yield Finding(FAIL, "script", "the folder holds no Python script")
        return
    if not counts:
        yield Finding(SKIP, "script", "its size is not logged")
        return
    for script, (source, count, slack) in itertools.product(scripts, counts):
        if any(abs(count - size) <= slack for size in sizes_as_saved(script)):
            detail = f"{script.name} has the {count:,} bytes that {source} counts"
            yield judge("script", overflows(record, count), detail)
            return
    size = scripts[0].stat().st_size
    counted = " or ".join(f"{count:,}" for count in sorted({count for _, count, _ in counts}))
    difference = f"{scripts[0].name} has {size:,} bytes, and the script that ran had {counted}"
    if any(log.counts_packed_code for log in record.counted):
        # The size of the folder's file is then no claim. A packed script grows by no more than its source does.
        yield judge("script", overflows(record, size), f"{difference}; it counts as packed, and the cap holds for both")
    else:
        yield Finding(FAIL, "script", difference)


def overflows(record: Record, script_bytes: Decimal | int) -> Iterator[str]:
    for path, total in totals_with(script_bytes, record.counted).items():
        if record.logged("bytes_total")[path] <= record.limits.bytes_total < total:
            yield f"{path} ran a smaller script, and with the folder's it has {total:,} bytes, over the cap"


def check_limits(record: Record) -> Iterator[Finding]:
    def figures(name: str) -> dict[str, Decimal]:
        return record.logged(name) | record.stated(name)

    limits = record.limits
    yield within("bytes_total", figures("bytes_total"), limits.bytes_total, "bytes")
    # The challenge's own script stops after the step that crosses the limit, and the challenge accepts that.
    step_seconds = max([SHORTEST_STEP_SECONDS, *record.logged("step_seconds").values()])
    grace = 2 * float(step_seconds)
    yield within("train_seconds, with two steps' grace", figures("train_seconds"), limits.train_seconds + grace, "s")
    yield within("eval_seconds of the longest pass", figures("eval_seconds"), limits.eval_seconds, "s")


def check_coverage(record: Record) -> Iterator[Finding]:
    counts = sorted(set(record.logged("targets").values()) - {Decimal(0)})
    if not counts:
        yield Finding(SKIP, "coverage", "the targets are not logged")
    for count in counts:
        splits = [name for name, whole in WHOLE_SPLITS.items() if abs(whole - count) < LONGEST_CUT]
        if splits:
            yield Finding(OK, "coverage", f"{count:,} targets are the whole split under {splits[0]}")
        elif count * MOST_BYTES_A_TOKEN < FINEWEB_LEAST_BYTES:
            yield Finding(FAIL, "coverage", f"{count:,} targets are too few for the whole split under any tokenizer")
        else:
            yield Finding(SKIP, "coverage", f"{count:,} targets are a subset, or the split under another tokenizer")


CHECKS = check_headline, check_spread, check_seeds, check_summary, check_script, check_limits, check_coverage


def audit(folder: Path) -> Iterator[Finding]:
    if (folder / MODEL).exists():
        yield Finding(FAIL, "format", f"the folder holds a {MODEL}, but `elt record` did not write its submission.json")
    claims = read_claims(folder)
    logs = read_logs(folder)
    record = Record(folder, claims, logs, counted_logs(claims, logs))
    for check in CHECKS:
        yield from guarded(check.__name__.removeprefix("check_"), check, record)
    others = [log for log in logs if log.results and log not in record.counted]
    if others:
        yield Finding(SKIP, "other logs", f"no claim rests on {paths(others)}")
    yield Finding(SKIP, "score", "another project's record is read, and never run")
