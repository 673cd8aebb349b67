"""What the differences between groups of seeds come to, in plain sentences."""

import math
import statistics
from collections.abc import Iterator, Mapping

from eltkit import stats
from eltkit.tables import counted

ALPHA = 1 - stats.CONFIDENCE


def is_score(metric: str) -> bool:
    """Whether lower is known to be better."""
    return "bpb" in metric or "loss" in metric


def threshold(samples: Mapping[str, stats.Sample]) -> float:
    """Bonferroni's: among many settings, one would otherwise pass by luck."""
    return ALPHA / max(len(samples) - 1, 1)


def verdict(samples: Mapping[str, stats.Sample], name: str, against: str, metric: str) -> str:
    baseline = samples[against]
    candidate = samples[name]
    change = stats.difference(baseline, candidate)
    p = change.p_nonzero()
    lower, higher = ("better", "worse") if is_score(metric) else ("lower", "higher")
    direction = lower if change.mean < 0 else higher
    size = f"{abs(change.mean):,.0f}" if abs(change.mean) >= 10 else f"{abs(change.mean):.2g}"
    if change.mean == 0 and not change.standard_error > 0:
        return f"{name} gives the same {metric} as {against}."
    if p < threshold(samples):
        return f"{name} is {direction} than {against}, by {size}."

    doubt = f"{name} looks {direction} than {against}, by {size}, but that may be luck"
    if math.isnan(p):
        return f"{doubt}: one seed cannot tell, so run at least 2 more."
    needed = stats.seeds_needed(baseline, candidate, threshold(samples))
    if needed is None:
        return f"{name} and {against} are too close to call: a gap of {size} takes over {stats.MOST_SEEDS} seeds."
    more = needed - min(len(baseline), len(candidate))
    return f"{doubt}: it takes about {counted(more, 'more seed')}, {needed} in all."


def verdicts(samples: Mapping[str, stats.Sample], metric: str) -> Iterator[str]:
    """Each group against the first. Then, of three or more, the best against the next."""
    names = list(samples)
    for name in names[1:]:
        yield verdict(samples, name, names[0], metric)
    if len(names) > 2 and is_score(metric):
        means = {name: statistics.fmean(samples[name].values()) for name in names}
        best, second, *_ = sorted(names, key=means.__getitem__)
        if means[best] < means[second]:
            yield f"{best} has the lowest {metric}, and {second} the next."
        if names[0] not in (best, second):
            yield verdict(samples, best, second, metric)
