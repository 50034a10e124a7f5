"""Colour normalization for the greyscale descriptors, and a descriptor of Lab colour moments."""

import cv2
import numpy as np

from esslocal.features.integral_images import (
    allocate_workspace,
    compute_cell_means,
    compute_integral_image,
    make_patch_rectangles,
)
from esslocal.utils.jit import fast_kernel
from esslocal.utils.types import Array

_GRID_SIZE = 4
_BLOCK_SIZE = 2
"""Moments are accumulated over square blocks with this side, in pixels."""

_MOMENT_WEIGHTS = np.array([[1, 3, 3], [2, 6, 6]], np.float32) / 420
"""Weights for the means and standard deviations of L, a and b. They equalize the variances and
give descriptors of approximately unit length."""


def normalize_to_grey(rgb: Array, clip: float = 0.005) -> Array:
    """Stretch each channel between its `clip` and 1 − `clip` quantiles, then convert to grey.

    `rgb` is (height, width, 3) uint8, and the result is (height, width) uint8. A channel whose two
    quantiles are equal is not stretched.
    """
    levels = np.arange(256)
    lookup_table = np.empty((1, 256, 3), np.uint8)
    for channel in range(3):
        counts = cv2.calcHist([rgb], [channel], None, [256], [0, 256]).ravel()
        cumulative = counts.cumsum(dtype=np.float64)
        clipped_count = np.floor(clip * cumulative[-1])
        low, high = np.searchsorted(cumulative, [clipped_count + 1, cumulative[-1] - clipped_count])
        stretched = np.interp(levels, [low, high], [0, 255]) if low < high else levels
        lookup_table[0, :, channel] = np.rint(stretched)
    return cv2.cvtColor(cv2.LUT(rgb, lookup_table), cv2.COLOR_RGB2GRAY)


def describe_patches(rgb: Array, xy: Array, sizes: Array) -> Array:
    """Return (n, 96) colour descriptors of square patches with centres `xy` and sides `sizes`.

    Each of 4 × 4 cells gives the means of L, a and b relative to mid-grey, then their standard
    deviations. Descriptors are not normalized, so that dark and bright patches differ.
    """
    height, width = rgb.shape[:2]
    padded = cv2.copyMakeBorder(
        rgb, 0, -height % _BLOCK_SIZE, 0, -width % _BLOCK_SIZE, cv2.BORDER_REPLICATE
    )
    moments = _compute_block_moments(cv2.cvtColor(padded, cv2.COLOR_RGB2Lab))
    return _pool_moments(moments, make_patch_rectangles(xy, sizes, 1 / _BLOCK_SIZE))


@fast_kernel
def _compute_block_moments(lab: Array) -> Array:
    """Return E[v] for the three channels, then E[v²], over each block."""
    moments = np.empty((lab.shape[0] // _BLOCK_SIZE, lab.shape[1] // _BLOCK_SIZE, 6), np.float32)
    for i in range(moments.shape[0]):
        for j in range(moments.shape[1]):
            for c in range(3):
                total = square_total = np.int64(0)
                for k in range(_BLOCK_SIZE**2):
                    y, x = _BLOCK_SIZE * i + k // _BLOCK_SIZE, _BLOCK_SIZE * j + k % _BLOCK_SIZE
                    value = np.int64(lab[y, x, c]) - 128
                    total, square_total = total + value, square_total + value * value
                moments[i, j, c] = total / _BLOCK_SIZE**2
                moments[i, j, c + 3] = square_total / _BLOCK_SIZE**2
    return moments


@fast_kernel
def _pool_moments(moments: Array, rectangles: Array) -> Array:
    integral, workspace = compute_integral_image(moments, 6), allocate_workspace(_GRID_SIZE, 6)
    descriptors = np.empty((len(rectangles), _GRID_SIZE, _GRID_SIZE, 2, 3), np.float32)
    for index in range(len(rectangles)):
        means = compute_cell_means(integral, rectangles[index], workspace)
        for i in range(_GRID_SIZE):
            for j in range(_GRID_SIZE):
                for c in range(3):
                    mean = means[i, j, c]
                    variance = max(means[i, j, c + 3] - mean * mean, np.float32(0))
                    descriptors[index, i, j, 0, c] = mean * _MOMENT_WEIGHTS[0, c]
                    descriptors[index, i, j, 1, c] = np.sqrt(variance) * _MOMENT_WEIGHTS[1, c]
    return descriptors.reshape(len(rectangles), 96)
