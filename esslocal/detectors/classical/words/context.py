"""Global context: for each feature type, a χ² kernel on the word histogram of the whole image."""

from collections.abc import Sequence

import numpy as np

from esslocal.detectors.classical.encoded_samples import EncodedSample
from esslocal.detectors.classical.words import kernels
from esslocal.features.encoding import ImageFeatures
from esslocal.utils.types import Array, Arrays


def fit_global_context(
    examples: Sequence[EncodedSample], landmarks: Sequence[EncodedSample], feature_index: int
) -> Arrays:
    """Fit one feature type's kernel map to the `landmarks` images, for all classes to share.

    Returns the arrays of `kernels.fit_feature_map`, and the mapped `examples` as `embedded`.
    """
    histograms = [_count_words(example.load_features(), feature_index) for example in landmarks]
    kernel = kernels.fit_feature_map(np.array([counts for counts in histograms if counts.any()]))
    embedded = [
        kernels.embed_histogram(kernel, _count_words(example.load_features(), feature_index))
        for example in examples
    ]
    return kernel | {"embedded": np.array(embedded)}


def to_landmark_weights(global_contexts: Sequence[Arrays], weights: Array) -> Array:
    """Convert `weights` on the embedded features to weights on `compute_global_similarities`."""
    ends = np.cumsum([kernel["projection"].shape[1] for kernel in global_contexts])
    pairs = zip(global_contexts, np.split(weights, ends[:-1]), strict=True)
    return np.concatenate([kernel["projection"] @ block for kernel, block in pairs])


def compute_global_similarities(
    global_contexts: Sequence[Arrays], features: ImageFeatures
) -> Array:
    """Return the kernel values between an image and the landmarks of every feature type."""
    similarities = [
        kernels.compute_similarities(kernel, _count_words(features, index))
        for index, kernel in enumerate(global_contexts)
    ]
    return np.concatenate([np.empty(0, np.float32), *similarities])


def _count_words(features: ImageFeatures, feature_index: int) -> Array:
    encoding = features.encodings[feature_index]
    return np.bincount(encoding.words, minlength=encoding.vocabulary_size).astype(np.float32)
