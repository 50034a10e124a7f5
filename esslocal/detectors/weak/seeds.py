"""First estimates of where each class is, from patch features and image-level labels.

Multiple-instance linear discriminant analysis (LDA) finds the most discriminative patches of each
positive image. Feature similarity then extends those seeds to the rest of the object.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from esslocal.utils.types import Array

_LDA_ITERATIONS = 2
"""The number of times that the positive patches are selected again. More change nothing."""
_POSITIVE_PATCH_COUNT = 10
"""The highest-scoring patches of a positive image that the discriminant is fitted to."""
_SEED_PATCH_COUNT = 6
_BACKGROUND_QUANTILE = 0.3
"""This fraction of an image's patches, the least similar to the seeds, represents background."""
_COVARIANCE_STRIDE = 7
"""The covariance is estimated from one patch in this many."""
_EPSILON = 1e-6


class LabelledImage(NamedTuple):
    """A training image's features and image-level labels. It has no boxes."""

    load_features: Callable[[], Array]
    """Returns the (rows, columns, length) float32 patch features."""
    labels: Array
    """The indices of the classes that are present."""
    difficult_labels: Array
    """The indices of the classes that are neither present nor absent."""


class Discriminant(NamedTuple):
    """A linear score per class, which is highest on patches that only its images contain."""

    feature_mean: Array
    """The (length,) mean over all training images."""
    weights: Array
    """(classes, length)."""

    def compute_seed_maps(self, features: Array, labels: Array) -> Array:
        """Return (rows, columns, len(labels)) maps, scaled to 0 on background and 1 at the peak.

        Each is the cosine similarity to the class's seeds, less that to the image's background.
        """
        patches = features.reshape(-1, features.shape[-1]) - self.feature_mean
        normalized = normalize_rows(patches)
        maps = np.empty((len(patches), len(labels)), np.float32)
        for index, weights in enumerate(self.weights[labels]):
            prototype = normalized[np.argsort(-(patches @ weights))[:_SEED_PATCH_COUNT]].mean(0)
            similarities = normalized @ prototype
            is_background = similarities <= np.quantile(similarities, _BACKGROUND_QUANTILE)
            contrast = similarities - normalized @ normalized[is_background].mean(0)
            contrast += _EPSILON - contrast[is_background].mean()
            maps[:, index] = contrast / max(contrast.max(), _EPSILON)
        return maps.reshape(*features.shape[:2], len(labels))


def normalize_rows(vectors: Array) -> Array:
    """Scale each row of (n, length) `vectors` to unit L2 norm."""
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + _EPSILON))


def fit_discriminant(images: Sequence[LabelledImage], class_count: int) -> Discriminant:
    """Fit the discriminant of each class, in a few passes over `images`.

    The negatives are the images without the class and, with equal weight, the border patches of
    those with it. The borders separate an object from its usual surroundings, such as a road, and
    suffice for a class that is in every image.
    """
    image_means, border_means, covariance = _compute_feature_statistics(images)
    is_positive = np.zeros((class_count, len(images)), np.float32)
    is_negative = np.ones_like(is_positive)
    for index, image in enumerate(images):
        is_positive[image.labels, index] = 1
        is_negative[image.labels, index] = is_negative[image.difficult_labels, index] = 0
    positive_counts = is_positive.sum(1, keepdims=True).clip(1)
    negative_counts = is_negative.sum(1, keepdims=True)
    positive_borders = is_positive @ border_means / positive_counts
    negative_images = is_negative @ image_means / negative_counts.clip(1)
    negative_means = np.where(
        negative_counts, (positive_borders + negative_images) / 2, positive_borders
    )
    shrinkage = (covariance.diagonal().mean() + _EPSILON) * np.eye(len(covariance))
    precision = np.linalg.inv(covariance + shrinkage).astype(np.float32)

    weights = (is_positive @ image_means / positive_counts - negative_means) @ precision
    for _ in range(_LDA_ITERATIONS):
        positive_sums = np.zeros_like(weights)
        for image in images:
            patches = image.load_features().reshape(-1, len(precision))
            order = np.argsort(-(weights[image.labels] @ patches.T), axis=1)
            positive_sums[image.labels] += patches[order[:, :_POSITIVE_PATCH_COUNT]].mean(1)
        weights = (positive_sums / positive_counts - negative_means) @ precision
    return Discriminant(image_means.mean(0), weights)


def _compute_feature_statistics(images: Sequence[LabelledImage]) -> tuple[Array, Array, Array]:
    """Return each image's mean feature and mean border feature, and the patches' covariance."""
    image_means, border_means = [], []
    first_moment, second_moment = np.zeros(1), np.zeros(1)
    for image in images:
        features = image.load_features()
        is_border = np.ones(features.shape[:2], bool)
        is_border[1:-1, 1:-1] = False
        image_means.append(features.mean((0, 1)))
        border_means.append(features[is_border].mean(0))
        patches = features.reshape(-1, features.shape[-1])[::_COVARIANCE_STRIDE]
        first_moment = first_moment + patches.mean(0) / len(images)
        second_moment = second_moment + patches.T @ patches / (len(patches) * len(images))
    covariance = second_moment - np.outer(first_moment, first_moment)
    return np.array(image_means), np.array(border_means), covariance
