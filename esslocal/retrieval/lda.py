"""Turns examples into a linear patch classifier, using the collection's mean and covariance.

This is linear discriminant analysis (LDA) with the whole collection as the negative class
(Hariharan, Malik and Ramanan, 2012), so that features that are common there get little weight.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from esslocal.retrieval.quantization import dequantize_features
from esslocal.samples import Stored
from esslocal.utils.errors import InputError
from esslocal.utils.paths import sample_evenly
from esslocal.utils.types import Array

_MAX_SAMPLED_IMAGES = 400
_MAX_SAMPLED_PATCHES = 16_000
"""The sample size for the mean and covariance. A larger one is slower, and no more accurate."""
_COVARIANCE_SHRINKAGE = 3.5
"""The ridge, in mean variances. Lower values separate similar classes; higher, whole objects."""
_CONTEXT_WEIGHT = 0.6
"""The negative weight of a box's context. Higher values ignore the scene, and lose neighbours."""
_CONTEXT_FRACTION = 0.3
"""The width of the context ring over the box's side. The ring is at least one patch wide."""
INSET_FRACTIONS = 0, 0.1, 0.2, 0.3
"""A box is pooled with each of these fractions cut from its sides, which are partly background."""


class RegionEmbedding(NamedTuple):
    """The mean feature in a box and in its context ring, both minus the collection's mean."""

    inside: Array
    context: Array

    @classmethod
    def compute_mean(
        cls, embeddings: Sequence[RegionEmbedding], weights: Sequence[float] | None = None
    ) -> RegionEmbedding:
        """Average `embeddings`, optionally with `weights`."""
        return cls(*np.average(embeddings, 0, weights))


class BackgroundModel:
    """One Gaussian over a collection's patches. `loaders` gives each image's quantized features."""

    def __init__(self, loaders: Sequence[Stored]) -> None:
        rng, sampled_loaders = np.random.default_rng(0), sample_evenly(loaders, _MAX_SAMPLED_IMAGES)
        patches_per_image, image_features = _MAX_SAMPLED_PATCHES // len(sampled_loaders), []
        for load_arrays in sampled_loaders:
            quantized = load_arrays()
            rows, columns, _ = quantized["codes"].shape
            indices = rng.permutation(rows * columns)[:patches_per_image]
            image_features.append(dequantize_features(quantized, np.divmod(indices, columns)))
        features = np.vstack(image_features)
        self.mean = features.mean(0, np.float64)
        features -= self.mean
        covariance = (features.T @ features).astype(np.float64) / len(features)
        ridge = _COVARIANCE_SHRINKAGE * covariance.diagonal().mean() + 1e-9
        self._covariance = covariance + ridge * np.eye(len(covariance))

    def embed_region(
        self,
        read_features: Callable[[tuple[slice, slice]], Array],
        grid_shape: tuple[int, ...],
        box: Array,
    ) -> RegionEmbedding:
        """Pool the features in and around `box`, in patches of a (rows, columns) grid.

        `read_features` returns the features at a (row slice, column slice).
        """
        sides = box[2:] - box[:2]
        context_box = _expand_box(box, np.maximum(_CONTEXT_FRACTION * sides, 1))
        left, top = np.floor(context_box[:2]).clip(0).astype(int)
        right, bottom = np.minimum(np.ceil(context_box[2:]), grid_shape[1::-1]).astype(int)
        features = read_features((slice(top, bottom), slice(left, right))) - self.mean

        def compute_coverage(region: Array) -> Array:
            return compute_cell_coverage(region - (left, top, left, top), features.shape)

        inside_weights = sum(
            compute_coverage(_expand_box(box, -fraction * sides)) for fraction in INSET_FRACTIONS
        )
        context_weights = compute_coverage(context_box) - compute_coverage(box)
        # The lower limit discounts the thin context of a box that nearly fills its image.
        context_area = max(context_weights.sum(), sides.prod() / 5)
        return RegionEmbedding(
            np.tensordot(inside_weights, features) / np.sum(inside_weights),
            np.tensordot(context_weights, features) / context_area,
        )

    def fit_discriminant(
        self, positive: RegionEmbedding, negatives: Sequence[RegionEmbedding]
    ) -> tuple[Array, float]:
        """Return weights and a bias that score `positive` 1, the mean 0, and `negatives` near 0."""
        covariance = self._covariance
        if negatives:
            features = np.array([negative.inside for negative in negatives])
            covariance = covariance + features.T @ features / len(features)
        weights = np.linalg.solve(covariance, positive.inside - _CONTEXT_WEIGHT * positive.context)
        if not (response := weights @ positive.inside) > 0:
            raise InputError(
                "the example does not stand out from its surroundings or from the collection; "
                "give a box around one whole object"
            )
        return weights / response, float(-weights @ self.mean / response)


def compute_cell_coverage(box: Array, grid_shape: tuple[int, ...]) -> Array:
    """Compute the fraction of each cell of a (rows, columns) grid that lies inside `box`."""
    row_coverage, column_coverage = (
        (np.minimum(cells + 1, end) - np.maximum(cells, start)).clip(0)
        for cells, (start, end) in (
            (np.arange(grid_shape[0]), box[1::2]),
            (np.arange(grid_shape[1]), box[::2]),
        )
    )
    return np.outer(row_coverage, column_coverage)


def _expand_box(box: Array, padding: Array) -> Array:
    return np.hstack([box[:2] - padding, box[2:] + padding])
