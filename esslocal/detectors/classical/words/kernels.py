"""An explicit feature map for the exponential χ² kernel, so that a linear solver can use it.

With K the kernel matrix of some landmark histograms, φ(h) = K^(−1/2) k(landmarks, h) reproduces
the kernel on their span (the Nyström method).
"""

import numpy as np

from esslocal.utils.jit import fast_kernel
from esslocal.utils.types import Array, Arrays

_MAX_RANK = 512
"""The eigenvectors kept. More approximate the kernel better, and lengthen every constraint."""


def fit_feature_map(histograms: Array) -> Arrays:
    """Fit the map to (n, words) `histograms` of counts.

    Returns the L1-normalized (words, n) `landmarks`, their mean distance `gamma`, and the (n, rank)
    `projection` from kernel values to features.
    """
    from sklearn.utils.extmath import randomized_svd

    totals = np.maximum(histograms.sum(axis=1, keepdims=True), 1)
    landmarks = np.ascontiguousarray((histograms / totals).T, np.float32)
    distances = np.array([_compute_chi2_distances(landmarks, counts) for counts in histograms])
    gamma = distances.mean() or 1.0
    gram_matrix = np.exp(-distances / gamma, dtype=float)
    eigenvectors, eigenvalues, _ = randomized_svd(gram_matrix, _MAX_RANK, n_iter=1, random_state=0)
    keep = eigenvalues > 1e-5 * eigenvalues[0]
    projection = (eigenvectors[:, keep] / np.sqrt(eigenvalues[keep])).astype(np.float32)
    return {"landmarks": landmarks, "gamma": np.array(gamma), "projection": projection}


def select_inference_arrays(kernel: Arrays) -> Arrays:
    """Return only the arrays that `compute_similarities` needs."""
    return {name: kernel[name] for name in ("landmarks", "gamma")}


def compute_similarities(kernel: Arrays, histogram: Array) -> Array:
    """Return exp(−χ² / γ) between each landmark and the L1-normalized `histogram` of counts."""
    distances = _compute_chi2_distances(kernel["landmarks"], histogram)
    return np.asarray(np.exp(-distances / kernel["gamma"]), np.float32)


def embed_histogram(kernel: Arrays, histogram: Array) -> Array:
    """Return φ(h) for a `histogram` of counts."""
    return np.asarray(compute_similarities(kernel, histogram) @ kernel["projection"])


def _compute_chi2_distances(landmarks: Array, histogram: Array) -> Array:
    """Compute χ²(h, q) = Σh + Σq − 4 Σ hq / (h + q), which needs only the non-zero bins of h."""
    if len(histogram) != len(landmarks):
        raise ValueError(
            f"the histogram has {len(histogram)} bins, but the landmarks have {len(landmarks)}"
        )
    frequencies = (histogram / max(histogram.sum(), 1)).astype(np.float32)
    sums = _sum_harmonic_terms(np.asarray(landmarks), frequencies)
    return np.asarray(np.maximum(frequencies.any() + 1 - 4 * sums, 0))


@fast_kernel
def _sum_harmonic_terms(landmarks: Array, frequencies: Array) -> Array:
    sums = np.zeros(landmarks.shape[1], np.float32)
    for word, frequency in enumerate(frequencies):
        if frequency:
            for index in range(len(sums)):
                landmark_frequency = landmarks[word, index]
                sums[index] += frequency * landmark_frequency / (frequency + landmark_frequency)
    return sums
