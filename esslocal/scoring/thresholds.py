"""Precision, recall and F1 as functions of the score threshold."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from esslocal.scoring.matching import Matching
from esslocal.utils.types import Array

_MAX_THRESHOLD_COUNT = 400
"""More thresholds find a slightly better F1, and make the JSON output and the report larger."""


class ThresholdMetrics(NamedTuple):
    """Arrays of fractions, with one value per score threshold."""

    precision: Array
    recall: Array
    f1: Array


def compute_threshold_metrics(matching: Matching, thresholds: Array) -> ThresholdMetrics:
    """Compute one class's metrics at each score threshold; 0 where no detection reaches it."""
    kept_counts = np.searchsorted(-matching.scores, -thresholds, "right")
    tp_counts = np.append(0, matching.true.cumsum())[kept_counts]
    fp_counts = np.append(0, matching.false.cumsum())[kept_counts]
    detection_counts, gt_count = tp_counts + fp_counts, max(matching.objects, 1)
    return ThresholdMetrics(
        precision=tp_counts / np.maximum(detection_counts, 1),
        recall=tp_counts / gt_count,
        f1=2 * tp_counts / (detection_counts + gt_count),
    )


def compute_threshold_curve(
    matchings: Sequence[Matching], extra_thresholds: Sequence[float] = ()
) -> tuple[Array, ThresholdMetrics]:
    """Return ascending score thresholds, and the metrics at each, averaged over classes.

    `matchings` has one item per class. Classes with no objects are excluded, and the thresholds
    are `extra_thresholds` and a sample of the scores of the true positives.
    """
    matchings = [matching for matching in matchings if matching.objects]
    tp_scores = [matching.scores[matching.true] for matching in matchings]
    thresholds = np.unique(np.concatenate([[], *tp_scores]))
    if len(thresholds) > _MAX_THRESHOLD_COUNT:
        indices = np.linspace(0, len(thresholds) - 1, _MAX_THRESHOLD_COUNT).astype(int)
        thresholds = thresholds[indices]
    thresholds = np.union1d(thresholds, extra_thresholds)
    totals = np.zeros((3, len(thresholds)))
    for matching in matchings:
        totals += compute_threshold_metrics(matching, thresholds)
    return thresholds, ThresholdMetrics(*totals / max(len(matchings), 1))
