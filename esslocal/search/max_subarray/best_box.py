"""The best box for a plain sum over a dense map, a batch of maps, or weighted points."""

from collections.abc import Callable
from typing import Literal, cast

import numpy as np
from numpy.typing import ArrayLike

from esslocal.search.core.box_sets import EMPTY_BOX
from esslocal.search.core.fixed_point import choose_clamped_scale
from esslocal.search.core.score_maps import (
    Found,
    as_coordinates,
    as_float_array,
    as_map,
    has_fractions,
)
from esslocal.search.core.simd import LANE_COUNT
from esslocal.search.max_subarray.compression import (
    compress_by_lookup,
    compress_coordinates,
    extract_sparse_points,
)
from esslocal.search.max_subarray.envelopes import (
    BOTTOM_SIDE,
    TOP_SIDE,
    build_dense_envelopes_int32,
    build_sparse_envelopes,
)
from esslocal.search.max_subarray.ess import search_ess
from esslocal.search.max_subarray.exhaustive import search_edge_pairs, search_exhaustively
from esslocal.search.max_subarray.matrices import DenseGrid, Grid, build_sparse_grid
from esslocal.search.max_subarray.rounding_checks import filter_edges, find_unambiguous_box
from esslocal.search.max_subarray.row_intervals import find_candidate_edges, search_rows
from esslocal.utils.arrays import to_numpy
from esslocal.utils.errors import InputError
from esslocal.utils.jit import allocator, helper, kernel, summing_kernel
from esslocal.utils.types import Array, Box

Method = Literal["rows", "ess", "scan"]
METHODS: dict[str, Callable[[Grid], Box]] = {
    "rows": search_rows,
    "ess": search_ess,
    "scan": search_exhaustively,
}
_CELLS_PER_BATCH = 2**18
"""The number of cells that `best_boxes` searches between returns to Python."""
_MAX_ALWAYS_DENSE_CELLS = 2**14
"""Maps up to this size are not worth testing for sparsity."""
_MAX_INT32_SIDE = 2**20
"""The longest map side for which the error bounds of the int32 search hold."""
_MAX_INT32_COORDINATES = 2**15
"""From this many distinct x or y values, a single row's weight is below int32 resolution."""


def best_box(scores: ArrayLike, method: Method = "rows") -> Found:
    """Return the box with the maximum sum of `scores`, a (height, width) array of any real dtype.

    -inf forbids a cell. The box is never empty: if no score is positive, it is the best single
    cell. Every `method` returns the same box: `rows` is the fastest, `ess` is the report's
    Algorithm 2 and `scan` is its Algorithm 1. Raises `InputError` for NaN, +inf, or only -inf.
    """
    search_grid, cells = _get_search_function(method), _as_float_map(scores)
    if method == "rows" and (result := _search_map_int32(cells)).score > 0:
        return result
    box, scale = EMPTY_BOX, choose_clamped_scale(cells.ravel())
    if scale.clamp:
        is_tall = _is_tall(*cells.shape)
        oriented = np.ascontiguousarray(cells.T if is_tall else cells, float)
        box = search_grid(DenseGrid(len(oriented), oriented.shape[1], oriented, scale))
        box = _transpose_box(box) if is_tall else box
    if box == EMPTY_BOX:
        row, column = divmod(int(cells.argmax()), cells.shape[1])
        if cells[row, column] == -np.inf:
            raise InputError("every cell is -inf, so no box is allowed")
        box = column, row, column + 1, row + 1
    return Found(box, _sum_cells(cells, box))


def best_boxes(maps: ArrayLike) -> tuple[Array, Array]:
    """Apply `best_box` to each map of `maps`, an (n, height, width) array.

    Returns the integer boxes, (n, 4), and their scores, (n,).
    """
    stack = to_numpy(maps)
    if stack.ndim != 3 or 0 in stack.shape[1:]:
        raise InputError(f"maps must have the shape (n, height, width), not {stack.shape}")
    map_count, height, width = stack.shape
    boxes, scores = np.empty((map_count, 4), np.int64), np.empty(map_count)
    batch_size = _CELLS_PER_BATCH // (height * width) + 1
    for start in range(0, map_count, batch_size):
        batch = slice(start, start + batch_size)
        cells = _as_float_map(stack[batch].reshape(-1, width)).reshape(-1, height, width)
        boxes[batch], scores[batch] = _search_batch_int32(cells)
    for index in np.flatnonzero(scores <= 0):
        boxes[index], scores[index], *_ = best_box(stack[index])
    return boxes, scores


def best_box_of_points(
    x: ArrayLike, y: ArrayLike, weights: ArrayLike, method: Method = "rows"
) -> Found | None:
    """Return the box whose points have the maximum total weight, or None if that is not positive.

    `x`, `y` and `weights` are (n,). The weights of duplicates add up. The box is tight around its
    points, with right and bottom exclusive: they are one pixel past the last point or, if any
    coordinate is fractional, the next float. Time and memory depend on the points, not on the
    canvas. `method` is as in `best_box`.
    """
    search_grid, values = _get_search_function(method), as_float_array(weights, "weights")
    x, y = to_numpy(x), to_numpy(y)
    if x.dtype.kind == "f" or y.dtype.kind == "f":
        if has_fractions(x, "x") or has_fractions(y, "y"):
            return _search_fractional_points(x, y, values, method)
        x, y = x.astype(np.int64), y.astype(np.int64)
    x, y = as_coordinates(x, y, values)
    if not len(values):
        return None
    if method == "rows":
        box, score = _search_points_int32(x, y, values, (0, 0))
        if score > 0:
            return Found(box, score)
    if not (scale := choose_clamped_scale(values)).clamp:
        return None
    (unique_x, columns), (unique_y, rows) = compress_coordinates(x), compress_coordinates(y)
    if _is_tall(len(unique_y), len(unique_x)):
        grid_box = _transpose_box(
            search_grid(
                build_sparse_grid(rows, columns, values, len(unique_y), len(unique_x), scale)
            )
        )
    else:
        grid_box = search_grid(
            build_sparse_grid(columns, rows, values, len(unique_x), len(unique_y), scale)
        )
    score = _sum_points(columns, rows, values, grid_box)
    left, top, right, bottom = map(int, _to_pixel_box(grid_box, unique_x, unique_y))
    return Found((left, top, right, bottom), score) if score > 0 else None


def _search_fractional_points(x: Array, y: Array, weights: Array, method: Method) -> Found | None:
    """Search the ranks of the coordinates, which is exact over all boxes with real edges."""
    as_coordinates(x, y, weights)
    (unique_x, columns), (unique_y, rows) = (np.unique_inverse(values) for values in (x, y))
    if not (result := best_box_of_points(columns, rows, weights, method)):
        return None
    left, top, right, bottom = result.box
    # The next float is in the input's dtype, to which NumPy casts an edge in a comparison.
    max_x, max_y = (
        np.nextafter(unique_x[right - 1], np.inf),
        np.nextafter(unique_y[bottom - 1], np.inf),
    )
    edges = float(unique_x[left]), float(unique_y[top]), float(max_x), float(max_y)
    return Found(cast(Box, edges), result.score)


def _as_float_map(scores: ArrayLike) -> Array:
    """Validate like `as_map`, but keep float32: converting it takes as long as the search."""
    array = to_numpy(scores)
    if type(array) is np.ndarray and array.ndim == 2 and array.size and array.dtype == np.float32:
        return np.ascontiguousarray(array)
    return as_map(array)


def _get_search_function(method: str) -> Callable[[Grid], Box]:
    if method not in METHODS:
        raise InputError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")
    return METHODS[method]


@helper
def _is_tall(height: int, width: int) -> bool:
    """Return whether to search the transpose, since the worst case is quadratic in the height."""
    return height > width


@helper
def _transpose_box(box: Box) -> Box:
    return box[1], box[0], box[3], box[2]


@helper
def _to_pixel_box(grid_box: Box, unique_x: Array, unique_y: Array) -> Box:
    """Convert a box on the coordinate-compressed grid to pixels."""
    left, top, right, bottom = grid_box
    return unique_x[left], unique_y[top], unique_x[right - 1] + 1, unique_y[bottom - 1] + 1


def _search_map_int32(cells: Array) -> Found:
    """Run the int32 search on a map, as points if nearly all of its cells are zero."""
    if cells.size > _MAX_ALWAYS_DENSE_CELLS and len((points := extract_sparse_points(cells))[0]):
        return Found(*_search_points_int32(*points, cells.shape))
    return Found(*_search_dense_int32(cells))


@kernel
def _search_batch_int32(maps: Array) -> tuple[Array, Array]:
    boxes, scores = np.empty((len(maps), 4), np.int64), np.empty(len(maps))
    for index in range(len(maps)):
        box, scores[index] = _search_dense_int32(maps[index])
        boxes[index, 0], boxes[index, 1], boxes[index, 2], boxes[index, 3] = box
    return boxes, scores


@kernel
def _search_dense_int32(cells: Array) -> tuple[Box, float]:
    """Return the exact best box and its score by the int32 search, or (`EMPTY_BOX`, 0).

    The latter means that the search is inconclusive, and that the caller must search in int64.
    """
    height, width = cells.shape
    if max(height, width) > _MAX_INT32_SIDE:
        return EMPTY_BOX, 0.0
    envelopes = build_dense_envelopes_int32(_pad_to_vector_width(cells))
    tops, bottoms = find_candidate_edges(envelopes)
    tops, bottoms = filter_edges(cells, tops, TOP_SIDE), filter_edges(cells, bottoms, BOTTOM_SIDE)
    box = find_unambiguous_box(envelopes, tops, bottoms)
    if box == EMPTY_BOX and len(tops):
        grid = DenseGrid(height, width, cells, choose_clamped_scale(cells.ravel()))
        box = search_edge_pairs(grid, tops, bottoms, _is_tall(height, width))
    return box, _sum_cells(cells, box)


@allocator
def _pad_to_vector_width(cells: Array) -> Array:
    """Pad a map on the right with zeros to at least `LANE_COUNT` columns."""
    if cells.shape[1] >= LANE_COUNT:
        return cells
    padded = np.zeros((len(cells), LANE_COUNT), cells.dtype)
    for row in range(len(cells)):
        for column in range(cells.shape[1]):
            padded[row, column] = cells[row, column]
    return padded


@kernel
def _search_points_int32(
    x: Array, y: Array, weights: Array, map_shape: tuple[int, int]
) -> tuple[Box, float]:
    """Search points like `_search_dense_int32`, which is inconclusive for very wide spreads.

    `map_shape` is the shape of the map that the points came from, which determines how ties are
    broken, or (0, 0) if there is none.
    """
    (unique_x, columns), (unique_y, rows) = compress_by_lookup(x), compress_by_lookup(y)
    if not (
        0 < len(unique_x) < _MAX_INT32_COORDINATES and 0 < len(unique_y) < _MAX_INT32_COORDINATES
    ):
        return EMPTY_BOX, 0.0
    is_tall = _is_tall(*map_shape) if map_shape[0] else _is_tall(len(unique_y), len(unique_x))
    # Scanning along the shorter side is faster, unless that leaves far more rows to search.
    is_transposed = len(unique_y) < len(unique_x) <= 2 * len(unique_y) or len(unique_y) > 2 * len(
        unique_x
    )
    if is_transposed:
        unique_x, columns, unique_y, rows = unique_y, rows, unique_x, columns
    grid = build_sparse_grid(
        columns, rows, weights, len(unique_x), len(unique_y), choose_clamped_scale(weights)
    )
    tops, bottoms = find_candidate_edges(build_sparse_envelopes(grid, np.int32))
    grid_box = (
        search_edge_pairs(grid, tops, bottoms, is_tall != is_transposed) if len(tops) else EMPTY_BOX
    )
    box = _to_pixel_box(grid_box, unique_x, unique_y)
    return _transpose_box(box) if is_transposed else box, _sum_points(
        columns, rows, weights, grid_box
    )


@summing_kernel
def _sum_cells(cells: Array, box: Box) -> float:
    left, top, right, bottom = box
    score = 0.0
    for row in range(top, bottom):
        for column in range(np.uint64(left), np.uint64(right)):
            score += np.float64(cells[row, column])
    return score


@summing_kernel
def _sum_points(x: Array, y: Array, weights: Array, box: Box) -> float:
    left, top, right, bottom = box
    score = 0.0
    for point in range(len(x)):
        inside = (left <= x[point]) & (x[point] < right) & (top <= y[point]) & (y[point] < bottom)
        weight = weights[point]
        score += weight if inside else 0.0
    return score
