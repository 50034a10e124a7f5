"""Bootstrap confidence intervals for AP, by resampling the test images."""

from collections.abc import Mapping

import numpy as np

from esslocal.scoring.curves import compute_average_precisions
from esslocal.scoring.matching import match_detections
from esslocal.scoring.ranking import Ranking
from esslocal.utils.types import Array

Interval = tuple[float, float]

RESAMPLE_COUNT = 500
_MAX_BATCH_ELEMENTS = 2**20
"""The size of the (resamples, detections) arrays that are scored at once, which bounds memory."""


def resampled_ap(
    rankings: Mapping[str, Ranking],
    images: int,
    protocol: str,
    rounds: int = RESAMPLE_COUNT,
    seed: int = 0,
) -> Array:
    """Compute AP on bootstrap resamples of the test images.

    Parameters
    ----------
    rankings
        Each class's ranking, from `evaluate.rankings_under`.
    images
        The number of test images. Each resample draws that many, with replacement.
    protocol
        One of `evaluate.PROTOCOL_NAMES`.
    rounds
        The number of resamples.
    seed
        Equal seeds give equal resamples, so the results of two runs on the same images are paired
        and can be subtracted.

    Returns
    -------
    A (rounds, classes + 1) array whose last column is the mean over classes. AP is NaN where a
    resample has no object of the class.
    """
    rng = np.random.default_rng(seed)
    class_matchings = [match_detections(ranking, protocol) for ranking in rankings.values()]
    ap_table = np.full((rounds, len(rankings) + 1), np.nan)
    max_row_length = max([images, 1, *(len(ranking.scores) for ranking in rankings.values())])
    batch_size = max(_MAX_BATCH_ELEMENTS // max_row_length, 1)
    for start in range(0, rounds, batch_size):
        rows = ap_table[start : start + batch_size]
        draws = (rng.integers(max(images, 1), size=images) for _ in rows)
        image_weights = np.array([np.bincount(draw, minlength=images) for draw in draws])
        for class_index, ranking in enumerate(rankings.values()):
            matchings, ground_truth = class_matchings[class_index], ranking.ground_truth
            weights = image_weights[:, ranking.image_indices]
            gt_images, counts = np.unique_counts(
                ground_truth.image_indices[~ground_truth.difficult]
            )
            gt_counts = image_weights[:, gt_images] @ counts
            rows[:, class_index] = sum(
                compute_average_precisions(
                    matching.true * weights, matching.false * weights, gt_counts, protocol
                )
                for matching in matchings
            ) / len(matchings)
    has_objects = ~np.isnan(ap_table).all(axis=1)
    ap_table[has_objects, -1] = np.nanmean(ap_table[has_objects], axis=1)
    return ap_table


def interval(samples: Array, level: float = 0.95) -> Interval | None:
    """Compute the percentile interval that holds the central fraction `level` of `samples`.

    NaN samples are skipped. Returns None if all are NaN.
    """
    if np.isnan(samples).all():
        return None
    low, high = np.nanquantile(samples, [(1 - level) / 2, (1 + level) / 2])
    return float(low), float(high)
