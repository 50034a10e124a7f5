"""A Gaussian prior on box geometry, fitted to the training boxes (§6.2).

A box has four geometric features, relative to the image's size: the logarithms of its aspect ratio
and of its area, and the x and y of its centre. The prior's *moments* are their four means and then
their four standard deviations. A stored prior is the moments followed by a weight.
"""

from collections.abc import Callable, Sequence

import numpy as np

from esslocal.detectors.classical.encoded_samples import EncodedSample
from esslocal.features.encoding import ImageFeatures
from esslocal.search import Prior
from esslocal.utils.types import Array, Size

PRIOR_SHAPE = (9,)
_MAX_MEASURED_IMAGES = 500
_MAX_SEARCHED_IMAGES = 40
"""The images on which the median best score is estimated. More only add time."""
_MIN_DEVIATION = 0.1
"""Lower lets a few similar boxes exclude all other shapes; higher weakens a real regularity."""


def fit_prior(
    examples: Sequence[EncodedSample],
    label: int,
    weight: float,
    compute_best_score: Callable[[ImageFeatures], float],
) -> Array:
    """Fit the prior of the class `label`.

    Its stored weight is `weight` times the median of `compute_best_score` over positive images.
    """
    positives = _select_positives(examples, label)[:_MAX_SEARCHED_IMAGES]
    scores = [abs(compute_best_score(example.load_features())) for example in positives]
    return np.append(fit_moments(examples, label), weight * np.median(scores))


def fit_moments(examples: Sequence[EncodedSample], label: int) -> Array:
    """Return the (8,) moments of the boxes of the class `label`."""
    geometry = np.vstack(
        [
            _compute_geometry(
                example.get_boxes(label, skip_difficult=True), example.load_features().size
            )
            for example in _select_positives(examples, label)[:_MAX_MEASURED_IMAGES]
        ]
    )
    return np.append(geometry.mean(axis=0), np.maximum(geometry.std(axis=0), _MIN_DEVIATION))


def compute_penalties(moments: Array, boxes: Array, size: Size) -> Array:
    """Return z² / 2 for each geometric feature of (..., 4) `boxes` in an image of `size`."""
    return np.asarray(((_compute_geometry(boxes, size) - moments[:4]) / moments[4:]) ** 2 / 2)


def apply_penalty_weights(moments: Array, weights: Array) -> Array:
    """Return the stored prior that has `weights` on the four penalties. Negative counts as 0."""
    deviations = moments[4:] / np.sqrt(np.maximum(weights, 1e-12))
    return np.concatenate([moments[:4], deviations, [1.0]])


def build_prior_quality(prior: Array, size: Size) -> Prior:
    """Convert a stored `prior` to a quality function on a grid of `size` (columns, rows)."""
    log_aspect, log_area, x, y, *deviations, weight = prior.tolist()
    width, height = size
    return Prior(
        aspect=(np.exp(log_aspect), deviations[0]),
        area=(np.exp(log_area) * width * height, deviations[1]),
        x=(x * width, deviations[2] * width),
        y=(y * height, deviations[3] * height),
        weight=weight,
    )


def _select_positives(examples: Sequence[EncodedSample], label: int) -> list[EncodedSample]:
    return [example for example in examples if example.is_positive(label)]


def _compute_geometry(boxes: Array, size: Size) -> Array:
    sides, centres = boxes[..., 2:] - boxes[..., :2], (boxes[..., 2:] + boxes[..., :2]) / 2
    aspects, areas = sides[..., 0] / sides[..., 1], (sides / size).prod(axis=-1)
    return np.concatenate([np.log(np.stack([aspects, areas], axis=-1)), centres / size], axis=-1)
