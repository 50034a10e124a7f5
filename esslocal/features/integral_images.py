"""Integral images, and means over the cells of square patches, which all descriptors pool with.

Pixel (i, j) is a unit square centred on x = j, y = i. The integral of such an image is bilinear
between pixel corners, so interpolating the integral image gives the exact mean over a cell with
fractional edges. Extrapolating it replicates the border pixels where a patch exceeds the image.
"""

from functools import partial

import numpy as np

from esslocal.utils.jit import kernel
from esslocal.utils.types import Array

# These kernels are compiled into each caller, where the cell and channel counts are constants.
_inline_kernel = partial(kernel, fastmath=True, forceinline=True)

_UNSIGNED_ONE = np.uint32(1)
"""Numba omits the check for a negative index if the index is unsigned."""

Workspace = tuple[Array, Array, Array, Array]


def make_patch_rectangles(xy: Array, sizes: Array, scale: float | Array = 1.0) -> Array:
    """Return (n, 4) rows of left, top, width and height on a map with `scale` cells per pixel.

    `xy` is the (n, 2) centres and `sizes` the (n,) sides of square patches, in pixels.
    """
    sides = np.asarray(sizes, np.float64)[:, None].repeat(2, axis=1)
    top_left = np.asarray(xy, np.float64) + 0.5 - sides / 2
    if not (np.isfinite(top_left).all() and (sides > 0).all()):
        raise ValueError(
            f"patches need finite centres and positive sizes; got xy={xy!r}, sizes={sizes!r}"
        )
    return np.hstack([top_left * scale, sides * scale])


@_inline_kernel
def compute_integral_image(values: Array, channel_count: int) -> Array:
    """Return integral[i, j] = Σ values[:i, :j], for (rows, columns, channel_count) `values`."""
    row_count, column_count = values.shape[:2]
    integral = np.empty((row_count + 1, column_count + 1, channel_count))
    integral[0] = 0
    for i in range(row_count):
        integral[i + 1, 0] = 0
        for c in range(channel_count):
            row_sum = 0.0
            for j in range(column_count):
                row_sum += values[i, j, c]
                integral[i + 1, j + 1, c] = integral[i, j + 1, c] + row_sum
    return integral


@_inline_kernel
def allocate_workspace(grid_size: int, channel_count: int) -> Workspace:
    """Allocate the buffers of `compute_cell_means` for patches of grid_size × grid_size cells."""
    return (
        np.empty((2, grid_size + 1), np.uint32),
        np.empty((2, grid_size + 1)),
        np.empty((grid_size + 1, grid_size + 1, channel_count)),
        np.empty((grid_size, grid_size, channel_count), np.float32),
    )


@_inline_kernel
def compute_cell_means(integral: Array, rectangle: Array, workspace: Workspace) -> Array:
    """Return the (grid_size, grid_size, channel) means in one row of `make_patch_rectangles`.

    The result is the last buffer of `workspace`, so the next call overwrites it.
    """
    indices, fractions, corners, means = workspace
    grid_size, _, channel_count = means.shape
    for axis in range(2):
        for k in range(grid_size + 1):
            edge = rectangle[axis] + rectangle[axis + 2] * k / grid_size
            indices[axis, k] = min(max(edge, 0.0), integral.shape[1 - axis] - 2.0)
            fractions[axis, k] = edge - indices[axis, k]

    for i in range(grid_size + 1):
        y, y_fraction = indices[1, i], fractions[1, i]
        for j in range(grid_size + 1):
            x, x_fraction = indices[0, j], fractions[0, j]
            next_x, next_y = x + _UNSIGNED_ONE, y + _UNSIGNED_ONE
            for c in range(channel_count):
                above, below = integral[y, x, c], integral[next_y, x, c]
                left = above + y_fraction * (below - above)
                above, below = integral[y, next_x, c], integral[next_y, next_x, c]
                right = above + y_fraction * (below - above)
                corners[i, j, c] = left + x_fraction * (right - left)

    inverse_area = grid_size * grid_size / (rectangle[2] * rectangle[3])
    for i in range(grid_size):
        for j in range(grid_size):
            for c in range(channel_count):
                lower = corners[i + 1, j + 1, c] - corners[i + 1, j, c]
                means[i, j, c] = (lower - (corners[i, j + 1, c] - corners[i, j, c])) * inverse_area
    return means
