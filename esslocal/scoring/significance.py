"""95% confidence intervals for AP and for differences in AP, over test images and seeds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from esslocal.scoring.bootstrap import Interval, interval
from esslocal.scoring.ranking import Ranking
from esslocal.utils.types import Array

_TAIL_PROBABILITY = 0.025


class MeanApSamples(NamedTuple):
    """The mean AP of each run of one method."""

    observed: Array
    """(runs,), on the test set."""
    resampled: Array
    """(runs, resamples), on bootstrap resamples of the test images that all runs share."""


class Difference(NamedTuple):
    """A method's mean AP minus that of a reference method."""

    ap: float
    interval: Interval | None
    """None if the test set has too few images to resample."""
    covers_seeds: bool
    """False if both methods have one run, so that `interval` covers only the choice of images."""

    @property
    def is_significant(self) -> bool | None:
        """Whether `interval` excludes 0. None unless it covers both seeds and images."""
        if self.interval is None or not self.covers_seeds:
            return None
        return not self.interval[0] <= 0 <= self.interval[1]


def compute_effective_object_count(rankings: Sequence[Ranking]) -> float:
    """Compute the sample size of a mean over classes: k² / Σ 1/nᵢ for k classes of nᵢ objects.

    Classes with no objects are excluded. The result is 0 if fewer than two images have an object,
    since resampling the images then measures nothing.
    """
    image_indices = [
        ranking.ground_truth.image_indices[~ranking.ground_truth.difficult] for ranking in rankings
    ]
    if len(np.unique(np.concatenate([[], *image_indices]))) < 2:
        return 0
    gt_counts = [len(indices) for indices in image_indices if len(indices)]
    return len(gt_counts) ** 2 / sum(1 / gt_count for gt_count in gt_counts)


def compute_ap_interval(ap: float | None, resampled: Array, object_count: float) -> Interval | None:
    """Compute the interval of one run's `ap` over the choice of test images.

    `resampled` is the (resamples,) bootstrap distribution of `ap`, and `object_count` is the result
    of `compute_effective_object_count`. Returns None if `ap` is None or that count is 0.
    """
    if ap is None or not object_count or (percentiles := interval(resampled)) is None:
        return None
    return _widen_for_unobserved_outcomes(percentiles, ap, object_count, min_value=0)


def compute_difference(
    method: MeanApSamples, reference: MeanApSamples, object_count: float
) -> Difference:
    """Compute the gain of `method` over `reference`, with an interval over seeds and images.

    The margin over images is that of a paired percentile bootstrap, and the margin over seeds that
    of a t interval. They are added in quadrature. Both contain the interaction of seeds and images,
    so the interval is conservative. `object_count` is as for `compute_ap_interval`.
    """
    gain = float(method.observed.mean() - reference.observed.mean())
    covers_seeds = len(method.observed) + len(reference.observed) > 2
    percentiles = interval(method.resampled.mean(axis=0) - reference.resampled.mean(axis=0))
    if percentiles is None or not object_count:
        return Difference(gain, None, covers_seeds)
    seed_margin = _compute_seed_margin(method.observed, reference.observed) if covers_seeds else 0
    low = max(gain - math.hypot(max(gain - percentiles[0], 0), seed_margin), -1)
    high = min(gain + math.hypot(max(percentiles[1] - gain, 0), seed_margin), 1)
    bounds = _widen_for_unobserved_outcomes((low, high), gain, object_count, min_value=-1)
    return Difference(gain, bounds, covers_seeds)


def _compute_seed_margin(first_aps: Array, second_aps: Array) -> float:
    """Compute the half-width of the wider of Student's and Welch's t intervals on two means.

    Student's is exact for equal variances, as between runs of the same settings, and allows a group
    of one run. Welch's allows unequal variances, but is too narrow for a group of two or three.
    """
    from scipy.special import stdtrit

    counts = np.array([len(first_aps), len(second_aps)])
    squared_deviations = counts * [first_aps.var(), second_aps.var()]
    pooled_variance = squared_deviations.sum() / (counts.sum() - 2)
    estimates = [(counts.sum() - 2, pooled_variance * (1 / counts).sum())]
    if counts.min() > 1 and pooled_variance > 0:
        variances = squared_deviations / (counts - 1) / counts
        fractions = variances / variances.sum()
        estimates.append((1 / (fractions**2 / (counts - 1)).sum(), variances.sum()))
    return max(
        float(stdtrit(degrees_of_freedom, 1 - _TAIL_PROBABILITY)) * math.sqrt(variance)
        for degrees_of_freedom, variance in estimates
    )


def _widen_for_unobserved_outcomes(
    bounds: Interval, estimate: float, object_count: float, min_value: float
) -> Interval:
    """Widen `bounds` for outcomes that a test set of `object_count` objects may not contain.

    A bootstrap cannot draw a failure if the test set has none. The Clopper-Pearson bound on the
    frequency of an unobserved outcome is the fraction of the way from `estimate` to `min_value`,
    and to 1, that the interval must cover. It has no effect on a large test set.
    """
    fraction = 1 - _TAIL_PROBABILITY ** (1 / object_count)
    return (
        min(bounds[0], estimate - fraction * (estimate - min_value)),
        max(bounds[1], estimate + fraction * (1 - estimate)),
    )
