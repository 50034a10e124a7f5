"""Box descriptors: each feature type pooled over cells in a box and context strips around it."""

from collections.abc import Sequence

import numpy as np

from esslocal.features.encoding import QUANTIZATION_SCALE, ImageFeatures
from esslocal.utils.jit import fast_kernel
from esslocal.utils.types import Array


def make_pooling_regions(grid_size: int, margin: float) -> Array:
    """Return (region, 4) rectangles in fractions of a box's sides.

    They are a grid_size × grid_size grid and, if `margin` > 0, a strip that wide along each side.
    """
    edges = np.linspace(0, 1, grid_size + 1)
    cells = [(*edges[[x, y]], *edges[[x + 1, y + 1]]) for y, x in np.ndindex(grid_size, grid_size)]
    start, end = -margin, 1 + margin
    strips = [(start, 0, 0, 1), (0, start, 1, 0), (1, 0, end, 1), (0, 1, 1, end)]
    return np.array(cells + strips * (margin > 0), np.float32)


class BoxPooler:
    """Computes descriptors for boxes in one image.

    A grid of vectors is averaged over each region, with sub-cell precision. Visual words and VLAD
    residuals are summed over each region, then signed-square-rooted and normalized to an RMS of 1.
    """

    def __init__(self, features: ImageFeatures) -> None:
        self.features = features
        self._integral_images = [
            _compute_integral_image(_as_read_only(vectors)) if vectors.ndim == 3 else None
            for _, _, vectors, _ in features.encodings
        ]

    def pool_boxes(self, boxes: Array, regions: Sequence[Array], extra_columns: int = 0) -> Array:
        """Return a float32 row for each of the (n, 4) `boxes`, followed by `extra_columns` zeros.

        `regions` has a result of `make_pooling_regions` for each feature type.
        """
        encodings = self.features.encodings
        lengths = [
            len(fractions) * encoding.vocabulary_size * max(encoding.vectors.shape[-1], 1)
            for encoding, fractions in zip(encodings, regions, strict=True)
        ]
        *offsets, total_length = np.cumsum([0, *lengths]).tolist()
        output = np.zeros((len(boxes), total_length + extra_columns), np.float32)
        top_left = np.tile(boxes[:, None, :2], 2)
        sizes = np.tile(boxes[:, None, 2:], 2) - top_left
        for (xy, words, vectors, vocabulary_size), integral, fractions, offset in zip(
            encodings, self._integral_images, regions, offsets, strict=True
        ):
            rectangles = (top_left + fractions * sizes).astype(np.float32)
            if integral is not None:
                grid_extent = np.array(integral.shape[1::-1] * 2, np.float32) - 1
                rectangles *= grid_extent / np.array(self.features.size * 2, np.float32)
                _pool_grid(integral, rectangles, output, offset)
            elif len(xy):
                vectors = vectors if vectors.size else np.ones((len(xy), 1), np.int8)
                x, y = np.array(xy.T, order="C")
                words, vectors = _as_read_only(words), _as_read_only(vectors)
                _pool_points(x, y, words, vectors, vocabulary_size, rectangles, output, offset)
        return output


def _as_read_only(array: Array) -> Array:
    """Return a read-only view. Cached arrays are read-only, and Numba compiles for each kind."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


@fast_kernel
def _compute_integral_image(grid: Array) -> Array:
    """Accumulate in float32, with the long channel axis innermost so that the loop vectorizes."""
    height, width, length = grid.shape
    integral = np.zeros((height + 1, width + 1, length), np.float32)
    row_sum = np.empty(length, np.float32)
    for y in range(height):
        row_sum[:] = 0
        for x in range(width):
            for j in range(length):
                row_sum[j] += grid[y, x, j]
                integral[y + 1, x + 1, j] = integral[y, x + 1, j] + row_sum[j]
    return integral


@fast_kernel
def _pool_grid(integral: Array, rectangles: Array, output: Array, offset: int) -> None:
    """Average a grid over (box, region, 4) `rectangles`, into `output` from column `offset`.

    Bilinear interpolation of the integral image weights each cell by its area in the rectangle.
    """
    height, width, length = integral.shape
    for box in range(len(rectangles)):
        for region in range(rectangles.shape[1]):
            left, top, right, bottom = rectangles[box, region]
            pooled = output[box, offset + region * length :]
            scale = 1 / (QUANTIZATION_SCALE * max((right - left) * (bottom - top), 1e-2))
            for x, y, sign in (
                (left, top, 1),
                (right, top, -1),
                (left, bottom, -1),
                (right, bottom, 1),
            ):
                u, v = min(max(x, 0), width - 1), min(max(y, 0), height - 1)
                column, row = min(int(u), width - 2), min(int(v), height - 2)
                u, v, factor = np.float32(u - column), np.float32(v - row), np.float32(sign * scale)
                for j in range(length):
                    a, b = integral[row, column, j], integral[row, column + 1, j]
                    c, d = integral[row + 1, column, j], integral[row + 1, column + 1, j]
                    upper = a + u * (b - a)
                    pooled[j] += factor * (upper + v * (c + u * (d - c) - upper))


@fast_kernel
def _pool_points(
    x: Array,
    y: Array,
    words: Array,
    vectors: Array,
    vocabulary_size: int,
    rectangles: Array,
    output: Array,
    offset: int,
) -> None:
    """Sum `vectors` by word in each rectangle and normalize, into `output` from column `offset`."""
    length, inside_points = vectors.shape[1], np.empty(len(x) + 1, np.uint32)
    size = vocabulary_size * length
    for box in range(len(rectangles)):
        for region in range(rectangles.shape[1]):
            left, top, right, bottom = rectangles[box, region]
            inside_count = 0
            for point in range(
                np.uint64(np.searchsorted(y, top)), np.uint64(np.searchsorted(y, bottom))
            ):
                inside_points[np.uint64(inside_count)] = point
                inside_count += (left <= x[point]) & (x[point] < right)
            pooled = output[box, offset + region * size : offset + (region + 1) * size]
            for index in range(inside_count):
                point = inside_points[index]
                word_offset = np.uint64(words[point] * length)
                for j in range(np.uint64(length)):
                    pooled[word_offset + j] += np.float32(vectors[point, j])
            l1_norm = np.float32(0)
            for j in range(len(pooled)):
                l1_norm += abs(pooled[j])
            scale = np.float32(size / max(l1_norm, 1e-9))
            for j in range(len(pooled)):
                pooled[j] = np.copysign(np.sqrt(abs(pooled[j]) * scale), pooled[j])
