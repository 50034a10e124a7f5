"""Histograms of gradient orientation: dense RootSIFT at points, and HOG on a grid of cells."""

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

_MAX_PATCH_SIZE = 16
"""For a larger patch, the image is downscaled until the patch has this side, in pixels."""

_CONTRAST_THRESHOLD = 3.0
"""A descriptor is attenuated if its patch's mean gradient, in grey levels over two pixels, is
below this."""


def describe_patches(grey: Array, xy: Array, sizes: Array) -> Array:
    """Return (n, 128) RootSIFT descriptors of square patches with centres `xy` and sides `sizes`.

    Each of 4 × 4 cells has 8 orientation bins, with soft binning in space and angle. The histogram
    is L1-normalized and square-rooted (Arandjelović and Zisserman, 2012), which gives unit length
    unless the patch has low contrast. Each distinct size costs one pass over the image.
    """
    rectangles, image_size = make_patch_rectangles(xy, sizes), np.array(grey.shape[::-1])
    descriptors = np.empty((len(rectangles), 128), np.float32)
    for size in np.unique(sizes):
        new_size = np.maximum(np.rint(image_size * min(_MAX_PATCH_SIZE / size, 1)), 1).astype(int)
        image = cv2.resize(grey, new_size.tolist(), interpolation=cv2.INTER_AREA)
        histograms = _compute_histograms(image[..., None], 2, 8)
        indices = np.flatnonzero(sizes == size)
        scale = np.tile(new_size / image_size / 2, 2)
        _pool_root_sift(histograms, rectangles[indices] * scale, indices, descriptors)
    return descriptors


def compute_hog(rgb: Array, cell_size: int) -> Array:
    """Return the HOG features of Felzenszwalb et al. (2010) for a (height, width, 3) uint8 image.

    The result is (⌈height / cell_size⌉, ⌈width / cell_size⌉, 31). A cell's histogram is normalized
    by each of the four 2 × 2 blocks that contain it, and clipped at 0.2. Sums over the blocks give
    18 signed and 9 unsigned orientations, and sums over the orientations give 4 energies.
    """
    return _normalize_hog_cells(_compute_histograms(rgb, cell_size, 18))


def _compute_histograms(image: Array, cell_size: int, bin_count: int) -> Array:
    """Return the (rows, columns, bin_count) mean gradient magnitudes by cell and orientation."""
    padded = cv2.copyMakeBorder(image, 1, 1, 1, 1, cv2.BORDER_REPLICATE)
    return _accumulate_gradients(np.stack(cv2.split(padded)), cell_size, bin_count)


@fast_kernel
def _accumulate_gradients(planes: Array, cell_size: int, bin_count: int) -> Array:
    """Distribute each pixel's gradient linearly over two orientation bins and 2 × 2 cells."""
    height, width = planes.shape[1] - 2, planes.shape[2] - 2
    row_count, column_count = -(-height // cell_size), -(-width // cell_size)
    histograms = np.zeros((row_count, column_count * bin_count), np.float32)
    row_sums = np.empty(column_count * bin_count, np.float32)
    top_cells, bottom_cells, y_weights = _compute_interpolation_weights(height, cell_size)
    left_cells, right_cells, x_weights = _compute_interpolation_weights(width, cell_size)
    dx, dy = np.empty(width, np.float32), np.empty(width, np.float32)
    low_bins, high_bins = np.empty(width, np.uint32), np.empty(width, np.uint32)
    low_votes, high_votes = np.empty(width, np.float32), np.empty(width, np.float32)
    for y in range(height):
        _compute_row_gradients(planes, y, dx, dy)
        for x in range(width):
            angle = _compute_orientation(dx[x], dy[x]) * np.float32(bin_count)
            magnitude = np.sqrt(dx[x] * dx[x] + dy[x] * dy[x]) / np.float32(cell_size * cell_size)
            low_bin = np.int32(angle)
            low_bins[x], high_bins[x] = low_bin, low_bin + 1 if low_bin + 1 < bin_count else 0
            high_votes[x] = magnitude * (angle - np.float32(low_bin))
            low_votes[x] = magnitude - high_votes[x]
        row_sums[:] = 0
        for x in range(width):
            left = left_cells[x] * np.uint64(bin_count)
            right = right_cells[x] * np.uint64(bin_count)
            row_sums[left + low_bins[x]] += low_votes[x] - low_votes[x] * x_weights[x]
            row_sums[left + high_bins[x]] += high_votes[x] - high_votes[x] * x_weights[x]
            row_sums[right + low_bins[x]] += low_votes[x] * x_weights[x]
            row_sums[right + high_bins[x]] += high_votes[x] * x_weights[x]
        for row, weight in (
            (top_cells[y], np.float32(1) - y_weights[y]),
            (bottom_cells[y], y_weights[y]),
        ):
            for k in range(len(row_sums)):
                histograms[row, k] += weight * row_sums[k]
    return histograms.reshape(row_count, column_count, bin_count)


@fast_kernel
def _compute_interpolation_weights(length: int, cell_size: int) -> tuple[Array, Array, Array]:
    """Return for each pixel along an axis its two nearest cells and the weight of the second."""
    first_cells, second_cells = np.empty(length, np.uint64), np.empty(length, np.uint64)
    weights, last_cell = np.empty(length, np.float32), (length - 1) // cell_size
    for k in range(length):
        position = max((k + 0.5) / cell_size - 0.5, 0.0)
        first_cells[k], second_cells[k] = int(position), min(int(position) + 1, last_cell)
        weights[k] = position - int(position)
    return first_cells, second_cells, weights


@fast_kernel
def _compute_row_gradients(planes: Array, y: int, dx: Array, dy: Array) -> None:
    """Write the central differences of row `y`, each from the channel with the largest gradient."""
    dx[:] = dy[:] = 0
    for c in range(len(planes)):
        above, current, below = planes[c, y], planes[c, y + 1], planes[c, y + 2]
        for x in range(len(dx)):
            u = np.float32(current[x + 2]) - np.float32(current[x])
            v = np.float32(below[x + 1]) - np.float32(above[x + 1])
            if u * u + v * v > dx[x] * dx[x] + dy[x] * dy[x]:
                dx[x], dy[x] = u, v


@fast_kernel
def _compute_orientation(dx: np.float32, dy: np.float32) -> np.float32:
    """Approximate atan2(dy, dx) / 2π in [0, 1) to 0.1°, for integer inputs. This vectorizes."""
    f32 = np.float32
    ratio = min(abs(dx), abs(dy)) / max(abs(dx), abs(dy), f32(1))
    angle = ratio * (f32(0.125) + (f32(1) - ratio) * (f32(0.03895) + f32(0.01055) * ratio))
    angle = f32(0.25) - angle if abs(dy) > abs(dx) else angle
    angle = f32(0.5) - angle if dx < 0 else angle
    return f32(1) - angle if dy < 0 else angle


@fast_kernel
def _pool_root_sift(
    histograms: Array, rectangles: Array, indices: Array, descriptors: Array
) -> None:
    """Write the descriptors of `rectangles` to `descriptors[indices]`."""
    integral, workspace = compute_integral_image(histograms, 8), allocate_workspace(4, 8)
    means = workspace[-1].reshape(128)
    for index in range(len(rectangles)):
        compute_cell_means(integral, rectangles[index], workspace)
        descriptor = descriptors[indices[index]]
        total = np.float32(0)
        for k in range(128):
            total += means[k]
        # 1 / total, except that a low-contrast patch gets a length proportional to its gradients.
        scale = np.float32(total / np.maximum(total, 16 * _CONTRAST_THRESHOLD) ** 2)
        for k in range(128):
            descriptor[k] = np.sqrt(max(means[k] * scale, np.float32(0)))


@fast_kernel
def _normalize_hog_cells(histograms: Array) -> Array:
    row_count, column_count = histograms.shape[:2]
    energy = np.zeros((row_count, column_count), np.float32)
    for i in range(row_count):
        for j in range(column_count):
            for k in range(9):
                energy[i, j] += (histograms[i, j, k] + histograms[i, j, k + 9]) ** 2

    # Block (i, j) consists of the cells that meet at the top left corner of cell (i, j).
    inverse_norms = np.empty((row_count + 1, column_count + 1), np.float32)
    for i in range(row_count + 1):
        for j in range(column_count + 1):
            top, bottom = max(i - 1, 0), min(i, row_count - 1)
            left, right = max(j - 1, 0), min(j, column_count - 1)
            block_energy = (
                energy[top, left]
                + energy[top, right]
                + energy[bottom, left]
                + energy[bottom, right]
            )
            inverse_norms[i, j] = 1 / np.sqrt(block_energy + 0.01)

    max_value, half = np.float32(0.2), np.float32(0.5)
    hog = np.zeros((row_count, column_count, 31), np.float32)
    for i in range(row_count):
        for j in range(column_count):
            cell, features = histograms[i, j], hog[i, j]
            for block in range(4):
                scale, total = inverse_norms[i + block // 2, j + block % 2], np.float32(0)
                for k in range(18):
                    value = min(cell[k] * scale, max_value)
                    features[k] += half * value
                    total += value
                for k in range(9):
                    features[18 + k] += half * min((cell[k] + cell[k + 9]) * scale, max_value)
                features[27 + block] = total / np.sqrt(18)
    return hog
