"""Encoding descriptors as visual words, VLAD residuals or a grid of projected vectors."""

from typing import NamedTuple

import numpy as np

from esslocal.features.extraction import LocalFeatures
from esslocal.features.kmeans import assign_words, fit_kmeans
from esslocal.features.settings import FeatureConfig
from esslocal.utils.types import Array, Arrays, Size

QUANTIZATION_SCALE = 24
"""Vector components have about unit variance, and are stored as int8 after scaling by this."""


class EncodedFeatures(NamedTuple):
    """One feature type of one image."""

    xy: Array
    """(n, 2) coordinates in pixels, sorted by y."""
    words: Array
    """(n,) indices below `vocabulary_size`."""
    vectors: Array
    """int8: (n, 0) for words, (n, length) for VLAD, or (rows, columns, length) for a grid."""
    vocabulary_size: int


class ImageFeatures(NamedTuple):
    """Every encoded feature type of an image whose working (width, height) is `size`."""

    size: Size
    encodings: tuple[EncodedFeatures, ...]

    def is_empty(self) -> bool:
        """Return whether no feature type has any point."""
        return not any(len(encoding.xy) for encoding in self.encodings)

    def to_arrays(self) -> Arrays:
        """Convert to the arrays that the cache stores: `size`, then numbered fields."""
        values = [self.size, *(field for encoding in self.encodings for field in encoding)]
        return {str(index or "size"): np.asarray(value) for index, value in enumerate(values)}

    @staticmethod
    def is_stored_in(arrays: Arrays) -> bool:
        """Return whether cached `arrays` come from `to_arrays`, and are not raw descriptors."""
        return "1" in arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> ImageFeatures:
        """Invert `to_arrays`."""
        size, *values = arrays.values()
        groups = zip(values[::4], values[1::4], values[2::4], map(int, values[3::4]), strict=True)
        encodings = tuple(EncodedFeatures(*fields) for fields in groups)
        return cls((int(size[0]), int(size[1])), encodings)


def fit_projection(descriptors: Array, config: FeatureConfig) -> Arrays:
    """Fit PCA with partial whitening (by variance ** −¼) to (n, length) `descriptors`.

    Returns the arrays `mean` and `projection`, or none for visual words with `dimensions` = 0.
    """
    if config.encoding == "words" and not config.dimensions:
        return {}
    mean = descriptors.mean(axis=0, dtype=np.float64)
    covariance = (descriptors - mean).T @ (descriptors - mean) / len(descriptors)
    variances, axes = np.linalg.eigh(covariance)
    components = slice(None, -config.dimensions - 1 if config.dimensions else None, -1)
    stds = np.sqrt(np.maximum(variances[components], 1e-6 * variances.max() + 1e-12))
    projection = axes[:, components] / np.sqrt(stds * stds.mean())
    return {"mean": mean.astype(np.float32), "projection": projection.astype(np.float32)}


def fit_centres(
    descriptors: Array, projection: Arrays, config: FeatureConfig, rng: np.random.Generator
) -> Array:
    """Return (words, dimensions) k-means centres of (n, length) `descriptors` after projection."""
    return fit_kmeans(_project_descriptors(descriptors, projection), config.words, rng)


def encode_descriptors(
    features: LocalFeatures, codebook: Arrays, config: FeatureConfig
) -> EncodedFeatures:
    """Encode `features` as `config.encoding` specifies.

    `codebook` has the arrays of `fit_projection` and, unless the encoding is `vectors`, `centres`.
    """
    point_count, vocabulary_size = len(features.xy), len(codebook.get("centres", [0]))
    length = 0 if config.encoding == "words" else codebook["projection"].shape[1]
    words, vectors = np.zeros(point_count, np.int32), np.zeros((point_count, length), np.float32)
    if point_count:
        projected = _project_descriptors(features.flat_descriptors, codebook)
        if config.encoding == "vectors":
            vectors = projected.reshape(*features.descriptors.shape[:2], -1)
        else:
            words = assign_words(projected, codebook["centres"])
            if length:
                vectors = _compute_vlad_residuals(projected, codebook["centres"][words])
    quantized = np.clip(np.rint(vectors * QUANTIZATION_SCALE), -127, 127).astype(np.int8)
    return EncodedFeatures(features.xy, words, quantized, vocabulary_size)


def _compute_vlad_residuals(descriptors: Array, centres: Array) -> Array:
    """Subtract each descriptor's centre, and normalize the residual to an RMS of 1."""
    residuals: Array = descriptors - centres
    mean_squares = np.einsum("nd,nd->n", residuals, residuals) / residuals.shape[1]
    residuals /= np.sqrt(mean_squares)[:, None] + 1e-6
    return residuals


def _project_descriptors(descriptors: Array, codebook: Arrays) -> Array:
    descriptors = descriptors.astype(np.float32)
    if "projection" not in codebook:
        return descriptors
    return np.asarray((descriptors - codebook["mean"]) @ codebook["projection"])
