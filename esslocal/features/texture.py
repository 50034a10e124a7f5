"""Histograms of uniform local binary patterns, or LBP (Ojala, Pietikäinen and Mäenpää, 2002).

A pixel's pattern has a bit for each of its eight neighbours, which is set if the neighbour is
brighter. The 58 patterns with at most two circular transitions have a bin each, and all other
patterns share one.
"""

import cv2
import numpy as np

from esslocal.features.integral_images import (
    allocate_workspace,
    compute_cell_means,
    compute_integral_image,
    make_patch_rectangles,
)
from esslocal.utils.jit import fast_kernel, kernel
from esslocal.utils.types import Array

_BIN_COUNT = 59
_BLOCK_SIZE = 4
"""Patterns are counted over square blocks with this side, in pixels."""

_NOISE_THRESHOLD = 2
"""A neighbour's bit is set if it is brighter by more than this many grey levels."""

_NEIGHBOUR_OFFSETS = ((0, 0), (0, 1), (0, 2), (1, 2), (2, 2), (2, 1), (2, 0), (1, 0))
_IS_UNIFORM = np.array(
    [(code ^ (code >> 1 | code % 2 << 7)).bit_count() <= 2 for code in range(256)]
)
_BIN_BY_PATTERN = np.where(_IS_UNIFORM, _IS_UNIFORM.cumsum() - 1, _BIN_COUNT - 1).astype(np.uint8)


def describe_patches(grey: Array, xy: Array, sizes: Array) -> Array:
    """Return (n, 59) LBP descriptors of square patches with centres `xy` and sides `sizes`.

    A descriptor is the square root of the patch's normalized histogram, so it has unit length.
    """
    height, width = grey.shape
    padded = cv2.copyMakeBorder(
        grey, 1, 1 + -height % _BLOCK_SIZE, 1, 1 + -width % _BLOCK_SIZE, cv2.BORDER_REPLICATE
    )
    histograms = _compute_block_histograms(_compute_lbp_bins(padded))
    return _pool_histograms(histograms, make_patch_rectangles(xy, sizes, 1 / _BLOCK_SIZE))


def _compute_lbp_bins(padded: Array) -> Array:
    """Return the bin index of each pixel of `padded`, except its one-pixel border."""
    centres = padded[1:-1, 1:-1]
    thresholds = cv2.add(centres, np.full_like(centres, _NOISE_THRESHOLD))
    height, width = thresholds.shape
    patterns = np.zeros((height, width), np.uint8)
    for i, j in _NEIGHBOUR_OFFSETS:
        patterns += patterns + (padded[i : i + height, j : j + width] > thresholds)
    return cv2.LUT(patterns, _BIN_BY_PATTERN)


@kernel
def _compute_block_histograms(bins: Array) -> Array:
    shape = bins.shape[0] // _BLOCK_SIZE, bins.shape[1] // _BLOCK_SIZE, _BIN_COUNT
    histograms = np.zeros(shape, np.uint8)
    for i in range(bins.shape[0]):
        for j in range(bins.shape[1]):
            histograms[i // _BLOCK_SIZE, j // _BLOCK_SIZE, bins[i, j]] += 1
    return histograms


@fast_kernel
def _pool_histograms(histograms: Array, rectangles: Array) -> Array:
    integral = compute_integral_image(histograms, _BIN_COUNT)
    workspace = allocate_workspace(1, _BIN_COUNT)
    descriptors = np.empty((len(rectangles), _BIN_COUNT), np.float32)
    for index in range(len(rectangles)):
        means = compute_cell_means(integral, rectangles[index], workspace)
        for k in range(_BIN_COUNT):
            mean_count = max(means[0, 0, k], np.float32(0))
            descriptors[index, k] = np.sqrt(mean_count) / np.float32(_BLOCK_SIZE)
    return descriptors
