"""Pseudo-labels for the patches of a training image, and sampling of training patches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from esslocal.detectors.weak.instances import Instance
from esslocal.utils.types import Array

_SEED_FOREGROUND_THRESHOLD = 0.65
_SEED_BACKGROUND_THRESHOLD = 0.5
"""A patch whose seed map is between the two thresholds is ignored."""
_MAX_BACKGROUND_PROBABILITY = 0.3
"""A patch in no instance is ignored if some class has a higher probability than this."""
_MEMBER_FRACTION = 0.5
"""A patch is a positive if it has at least this fraction of its instance's maximum probability."""
_AREA_EXPONENT = -0.7
"""Weights each patch by this power of its object's area, so that small objects count too."""
_CLASS_FREQUENCY_EXPONENT = -0.5
"""Weights each patch by this power of its class's total weight, so that rare classes count too."""
_MIN_DISTANCE = 0.1


class PatchTargets(NamedTuple):
    """The pseudo-labels of n patches."""

    labels: Array
    """(n,) class indices. The background's index is the number of classes."""
    weights: Array
    """(n,) sampling weights; 0 for a patch that is ignored."""
    distances: Array
    """(n, 4) distances from the patch's centre to the edges of its object's box."""


def build_seed_targets(
    seed_maps: Array, labels: Array, class_count: int, has_background: bool
) -> PatchTargets:
    """Threshold (rows, columns, len(labels)) `seed_maps`. The targets have no boxes.

    Without `has_background`, the patches below the threshold are ignored too.
    """
    peaks = seed_maps.max(2, initial=0).ravel()
    targets = _build_background_targets(
        (peaks < _SEED_BACKGROUND_THRESHOLD) & has_background, class_count
    )
    for index, label in enumerate(labels):
        is_member = (seed_maps[..., index].ravel() == peaks) & (peaks > _SEED_FOREGROUND_THRESHOLD)
        targets.labels[is_member] = label
        targets.weights[is_member] = max(is_member.sum(), 1) ** _AREA_EXPONENT
    return targets


def build_instance_targets(instances: Sequence[Instance], probabilities: Array) -> PatchTargets:
    """Label the patches of `instances`, weighted by their scores. Later instances take precedence.

    `probabilities` is the image's (rows, columns, classes + 1) segmentation.
    """
    is_background = probabilities[..., :-1].max(2).ravel() <= _MAX_BACKGROUND_PROBABILITY
    targets = _build_background_targets(is_background, probabilities.shape[2] - 1)
    centres = np.indices(probabilities.shape[:2])[::-1].reshape(2, -1).T + 0.5
    for label, score, box, mask in instances:
        distances = np.hstack([centres - box[:2], box[2:] - centres])
        is_member = (mask.ravel() >= _MEMBER_FRACTION * mask.max()) & (distances >= 0).all(1)
        targets.labels[is_member] = label
        targets.weights[is_member] = score * max(is_member.sum(), 1) ** _AREA_EXPONENT
        targets.distances[is_member] = distances[is_member].clip(_MIN_DISTANCE)
    return targets


def _build_background_targets(is_background: Array, class_count: int) -> PatchTargets:
    """Return targets that ignore every patch outside the (n,) mask `is_background`."""
    count = len(is_background)
    return PatchTargets(
        np.full(count, class_count, np.int32),
        is_background.astype(np.float32),
        np.ones((count, 4), np.float32),
    )


def sample_patches(
    targets: PatchTargets,
    class_count: int,
    foreground_fraction: float,
    shape: tuple[int, int],
    rng: np.random.Generator,
) -> Array:
    """Sample an array of `shape` of indices into `targets`, with replacement."""
    totals = np.bincount(targets.labels, targets.weights, class_count + 1).clip(1e-30)
    class_shares = totals[:-1] ** (1 + _CLASS_FREQUENCY_EXPONENT)
    shares = np.append(
        foreground_fraction * class_shares / class_shares.sum(), 1 - foreground_fraction
    )
    weights = targets.weights * (shares / totals)[targets.labels] + 1e-30
    return rng.choice(len(weights), shape, p=weights / weights.sum())
