"""Visual words: a k-means codebook, and the assignment of descriptors to their nearest centres.

The nearest centre c to x minimizes ½‖c‖² − c·x, which for all pairs is one matrix product.
"""

import numpy as np

from esslocal.utils.types import Array

_BLOCK_ELEMENTS = 2**19
"""Elements of that product per block. Smaller blocks slow BLAS down; larger ones miss the cache."""
_TIE_TOLERANCE = 2e-6
"""Rounding error alone may decide the order of distances with a smaller relative difference."""


def fit_kmeans(descriptors: Array, k: int, rng: np.random.Generator, iterations: int = 30) -> Array:
    """Return `k` float32 centres of (n, length) `descriptors`, by Lloyd's algorithm.

    If there are at most `k` distinct descriptors, they are the centres.
    """
    from sklearn.cluster import KMeans
    from threadpoolctl import threadpool_limits

    points = np.ascontiguousarray(descriptors, np.float32) + np.float32(0)  # Converts −0 to 0.
    _, unique_indices = np.unique(points.view(f"V{4 * points.shape[1]}"), return_index=True)
    if len(unique_indices) <= k:
        return points[unique_indices]
    initial_centres = points[rng.choice(unique_indices, k, replace=False)]
    model = KMeans(k, init=initial_centres, n_init=1, max_iter=iterations, copy_x=False)
    with threadpool_limits(1):  # The summation order depends on the number of threads.
        model.fit(points)
    return np.asarray(model.cluster_centers_, np.float32)


def assign_words(descriptors: Array, centres: Array) -> Array:
    """Return the (n,) int32 index of each descriptor's nearest centre; the lowest one on a tie."""
    if not len(centres) or descriptors.shape[1:] != centres.shape[1:]:
        raise ValueError(
            f"cannot assign descriptors of shape {descriptors.shape} to centres of shape "
            f"{centres.shape}; expected (n, length) and (k, length), with k ≥ 1"
        )
    centres = np.asarray(centres, np.float32)
    weights = np.vstack([-centres.T, np.einsum("kd,kd->k", centres, centres) / 2])
    points = np.ones((len(descriptors), len(weights)), np.float32)
    points[:, :-1] = descriptors
    blocks = np.array_split(points, len(points) * len(centres) // _BLOCK_ELEMENTS + 1)
    return np.concatenate([_find_nearest(block, weights) for block in blocks], dtype=np.int32)


def _find_nearest(points: Array, weights: Array) -> Array:
    """Return the argmin of each row of `points` @ `weights`, whatever the BLAS summation order.

    For that, near ties are recomputed by sequential summation.
    """
    distances, rows = points @ weights, np.arange(len(points))
    words = distances.argmin(axis=1)
    min_distances = distances[rows, words]
    tie_limits = min_distances + _TIE_TOLERANCE * (np.abs(min_distances) + weights[-1].max())
    distances[rows, words] = np.inf
    if len(tied_rows := np.flatnonzero(distances.min(axis=1) <= tie_limits)):
        distances[rows, words] = min_distances
        is_candidate = distances[tied_rows] <= tie_limits[tied_rows, None]
        candidate_rows, candidate_words = np.nonzero(is_candidate)
        candidate_points = points[tied_rows[candidate_rows]].T.astype(np.float64)
        sums = np.zeros(len(candidate_rows), np.float32)
        for terms in candidate_points * weights[:, candidate_words]:
            sums = (sums + terms).astype(np.float32)
        recomputed = np.full(is_candidate.shape, np.inf)
        recomputed[is_candidate] = sums
        words[tied_rows] = recomputed.argmin(axis=1)
    return np.asarray(words)
