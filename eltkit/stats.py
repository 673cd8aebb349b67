"""Statistics for a handful of seeds, and for accuracies on a shared set of questions.

A sample maps each seed to its score. Two runs with one seed share their initial weights and their data order, so
samples with the same seeds are compared seed by seed.
"""

import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # it loads scipy.stats on first use, which takes a second

Sample = Mapping[int, float]

CONFIDENCE = 0.95
# The challenge's rule: a record beats the last by this many nats a token, at this significance.
RECORD_MARGIN_NATS = 0.005
RECORD_ALPHA = 0.01
POWER = 0.8  # the chance of finding a difference that a number of seeds is planned for
MOST_SEEDS = 100


@dataclass(frozen=True)
class Estimate:
    """A mean whose error follows Student's t. From a single run the error, interval and p-values are NaN."""

    mean: float
    standard_error: float
    degrees_of_freedom: float

    def interval(self, confidence: float = CONFIDENCE) -> tuple[float, float]:
        radius = self.standard_error * float(scipy.stats.t.ppf((1 + confidence) / 2, self.degrees_of_freedom))
        return self.mean - radius, self.mean + radius

    def p_below(self, bound: float) -> float:
        """One-sided p-value for the claim that the true mean is below `bound`."""
        if self.standard_error == 0:
            return float(self.mean >= bound)
        return float(scipy.stats.t.cdf((self.mean - bound) / self.standard_error, self.degrees_of_freedom))

    def p_nonzero(self) -> float:
        """Two-sided p-value for the claim that the true mean is not zero."""
        if self.standard_error == 0:
            return float(self.mean == 0)
        return float(2 * scipy.stats.t.sf(abs(self.mean) / self.standard_error, self.degrees_of_freedom))


def estimate(values: Collection[float]) -> Estimate:
    count = len(values)
    deviation = statistics.stdev(values) if count > 1 else math.nan
    return Estimate(statistics.fmean(values), deviation / math.sqrt(count), count - 1)


def is_paired(*samples: Sample) -> bool:
    return all(sample.keys() == samples[0].keys() for sample in samples)


def difference(baseline: Sample, candidate: Sample) -> Estimate:
    """Candidate minus baseline: paired if they have the same seeds, otherwise Welch's, so that no run is left out."""
    if is_paired(baseline, candidate):
        return estimate([candidate[seed] - baseline[seed] for seed in baseline])
    old, new = estimate(baseline.values()), estimate(candidate.values())
    error = math.hypot(old.standard_error, new.standard_error)
    freedom = old.degrees_of_freedom + new.degrees_of_freedom
    if error > 0:  # Welch-Satterthwaite
        freedom = error**4 / sum(side.standard_error**4 / side.degrees_of_freedom for side in (old, new))
    return Estimate(new.mean - old.mean, error, freedom)


def seeds_needed(baseline: Sample, candidate: Sample, alpha: float) -> int | None:
    """The seeds in each sample at which a two-sided test would likely find the difference, if it and its noise stay.

    None if MOST_SEEDS would not do. Unpaired samples are taken to grow to one size, with no gain from pairing.
    """
    change = difference(baseline, candidate)
    if is_paired(baseline, candidate):
        deviation = change.standard_error * math.sqrt(len(baseline))
    else:
        deviation = math.hypot(statistics.stdev(baseline.values()), statistics.stdev(candidate.values()))
    counts = np.arange(min(len(baseline), len(candidate)) + 1, MOST_SEEDS + 1)
    thresholds = scipy.stats.t.ppf(1 - alpha / 2, counts - 1)
    powers = scipy.stats.nct.sf(thresholds, counts - 1, abs(change.mean) / deviation * np.sqrt(counts))
    enough = counts[powers >= POWER]
    return int(enough[0]) if len(enough) else None


def record_test(baseline_nats: Sample, candidate_nats: Sample) -> tuple[bool, float]:
    """Whether the candidate is a new record, and the p-value. The margin itself is under test, not just any gain."""
    p = difference(baseline_nats, candidate_nats).p_below(-RECORD_MARGIN_NATS)
    return p < RECORD_ALPHA, p


def friedman(samples: Sequence[Sample]) -> float:
    """The p-value of Friedman's test that the groups rank alike within each seed.

    The usual chi-squared approximation is poor at three seeds (0.050 for three groups always in one order, where the
    truth is 0.028), so ranks are permuted: exhaustively up to 9,999 arrangements, and at random beyond.
    """
    if len(samples) < 3 or len(samples[0]) < 2 or not is_paired(*samples):
        raise ValueError("Friedman's test needs three or more groups with the same two or more seeds")
    scores = [[sample[seed] for seed in sorted(sample)] for sample in samples]  # (group, seed)
    ranks = scipy.stats.rankdata(scores, axis=0)

    def spread(*groups: np.ndarray, axis: int) -> np.ndarray:
        return np.sum([group.sum(axis) ** 2 for group in groups], axis=0)

    result = scipy.stats.permutation_test(
        tuple(ranks), spread, permutation_type="samples", vectorized=True, alternative="greater", random_state=0
    )
    return float(result.pvalue)


def wilson_interval(correct: int, total: int, confidence: float = CONFIDENCE) -> tuple[float, float]:
    """An interval for an accuracy that stays sound at none or all correct."""
    low, high = scipy.stats.binomtest(correct, total).proportion_ci(confidence, method="wilson")
    return float(low), float(high)


def mcnemar(before: Sequence[bool], after: Sequence[bool]) -> float:
    """The exact two-sided p-value that two models differ in accuracy, from their marks on the same questions."""
    changes = [bool(new) for old, new in zip(before, after, strict=True) if old != new]
    return float(scipy.stats.binomtest(sum(changes), len(changes)).pvalue) if changes else 1.0
