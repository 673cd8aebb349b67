"""Which logs a claimed score rests on."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

from eltkit.records.findings import last_digit
from eltkit.records.foreign.claims import Claims
from eltkit.records.foreign.logs import Log, Result

# With fewer digits than these, a score could be flattered. So 1.2 is read as 1.20.
COARSEST_TRUNCATION = Decimal("0.001")
COARSEST_ROUNDING = Decimal("0.01")


def agrees(claimed: Decimal, values: Sequence[Decimal]) -> bool:
    """Whether it is their mean. Authors round or truncate, so the last digit may be off."""
    digit = min(max(map(last_digit, [claimed, *values])), COARSEST_ROUNDING)
    difference = abs(claimed - statistics.mean(values))
    return difference < digit if digit <= COARSEST_TRUNCATION else difference <= digit / 2


class Runs(NamedTuple):
    """Scores whose mean may be the headline, and the logs that give them."""

    scores: list[Decimal]
    logs: list[Log]

    def __str__(self) -> str:
        if len(self.scores) == 1:
            return f"one run scores {self.scores[0]}"
        return f"{len(self.scores)} runs average {statistics.mean(self.scores):.6f}"


def giving(val_bpb: Decimal | None, logs: Iterable[Log]) -> list[Log]:
    return [log for log in logs if val_bpb and any(agrees(val_bpb, [result.val_bpb]) for result in log.results)]


def logs_of_seed(seed: str, claims: Claims, logs: Sequence[Log]) -> list[Log]:
    """Those named for it, since one may train and another score, and those of no other seed that give its score."""
    named = [log for log in logs if log.seed == seed]
    unnamed = [log for log in logs if log.seed not in claims.seeds]
    val_bpb = claims.seeds[seed].val_bpb
    return named if giving(val_bpb, named) else named + giving(val_bpb, unnamed)


def groups(logs: Sequence[Log]) -> Iterator[Runs]:
    """For each way of scoring, last first, the runs that were scored in that way. A copy of a log is no further run."""
    by_name: dict[str, dict[Result, Log]] = defaultdict(dict)
    for log in logs:
        for result in reversed(log.results):
            by_name[result.name].setdefault(result, log)
    for runs in by_name.values():
        yield Runs([result.val_bpb for result in runs], list(runs.values()))


def sets_of_runs(claims: Claims, logs: Sequence[Log]) -> list[Runs]:
    """Those that the headline may be the mean of, the likeliest first."""
    if claims.seeds:
        scores = [claim.val_bpb for claim in claims.seeds.values() if claim.val_bpb]
        return [Runs(scores, [log for seed in claims.seeds for log in logs_of_seed(seed, claims, logs)])]
    return [*groups([log for log in logs if log.seed]), *groups(logs)]


def behind_headline(claims: Claims, logs: Sequence[Log]) -> Runs | None:
    """The set of runs, or the single run, that comes closest to the headline, if any agrees with it."""
    claimed = claims.headline.val_bpb
    if not claimed:
        return None
    singles = [Runs([result.val_bpb], [log]) for log in logs for result in log.results]
    fitting = [runs for runs in sets_of_runs(claims, logs) if agrees(claimed, runs.scores)]
    if not (claims.seeds and fitting):
        fitting += [run for run in singles if agrees(claimed, run.scores)]
    return min(fitting, key=lambda runs: abs(claimed - statistics.mean(runs.scores)), default=None)


def counted_logs(claims: Claims, logs: Sequence[Log]) -> list[Log]:
    """Those that the limits apply to. Beside them, a folder may hold ablations on which no claim rests."""
    behind = behind_headline(claims, logs)
    if not behind:
        return list(logs)
    of_seeds = sets_of_runs(claims, logs)[0].logs if claims.seeds else [log for log in logs if log.seed]
    # A log with no score is no ablation: it may be the training of a model that another log scores.
    return [log for log in logs if log in behind.logs or log in of_seeds or not log.results]
