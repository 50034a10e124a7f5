"""The strip bound for sparse points, which are summed again for each box set with SIMD.

The points fit in the CPU cache, whereas integral images of their canvas do not. The left and right
strips of a rectangle include its corners, so a positive weight in a corner counts only if the side
moves past it.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from esslocal.search.bounds.sorted_points import SortedPoints
from esslocal.search.core.simd import (
    LANE_COUNT,
    Vector,
    allocate_aligned,
    cumsum,
    load_vector,
    make_zero_vector,
    maximum,
    select_in_range,
    store_vector,
    sum_lanes,
)
from esslocal.utils.jit import helper, kernel
from esslocal.utils.types import Array

Span = tuple[int, int]


class Sweep(NamedTuple):
    """Rectangles over points, which are sorted by x on axis 0 and by y on axis 1.

    All positions are ranks in those orders. Point arrays are padded to a multiple of `LANE_COUNT`.
    """

    is_boundary: Array
    cross_ranks: Array
    """(axis, point), like `is_boundary`: see `SortedPoints`."""
    ranks: Array
    """(point,): 0, 1, 2, …"""
    weights: Array
    """(map, axis, point), in fixed point."""
    rectangles: Array
    """(rectangle, 5): its map, and the line indices of its left, top, right and bottom."""
    lines: Array
    """(line, 3): its axis, and its first and last position in the current set."""
    deltas: Array
    """(line, point): the score change when the line moves past the point. Zero between calls."""


def build_sweep(points: SortedPoints, weights: Array, rectangles: Array, axes: Array) -> Sweep:
    """Build a `Sweep` from `weights`, (map, key), and the axis of each line in `axes`."""
    point_count = points.keys.shape[1]
    padded_length = (point_count // LANE_COUNT + 1) * LANE_COUNT

    def pad_rows(rows: Array, dtype: type) -> Array:
        shape = *rows.shape[:-1], padded_length
        result = allocate_aligned(math.prod(shape), dtype).reshape(shape)
        result[..., :point_count], result[..., point_count:] = rows, 0
        return result

    return Sweep(
        pad_rows(points.is_boundary, np.int32),
        pad_rows(points.cross_ranks, np.int32),
        np.arange(padded_length, dtype=np.int32),
        pad_rows(weights.take(points.keys, axis=1), np.int64),
        rectangles,
        np.column_stack([axes, axes, axes]),
        pad_rows(np.zeros((len(axes), point_count), np.int64), np.int64),
    )


@partial(kernel, _nrt=False)
def bound_sweep(sweep: Sweep) -> int:
    """Return an upper bound on the rectangles' sum over all positions in `sweep.lines`."""
    lane_sums = make_zero_vector(sweep.weights)
    for index in range(len(sweep.rectangles)):
        lane_sums = lane_sums + _accumulate_rectangle(sweep, sweep.rectangles[index])
    total = sum_lanes(lane_sums)
    for line in range(len(sweep.lines)):
        total += _maximize_line(sweep, line)
    return int(total)


@helper
def _get_line_range(sweep: Sweep, line: int) -> Span:
    return sweep.lines[np.uint64(line), 1], sweep.lines[np.uint64(line), 2]


@helper
def _accumulate_rectangle(sweep: Sweep, row: Array) -> Vector:
    """Add a rectangle's deltas to its lines, and return its sum at their first positions."""
    weights, left, top, right, bottom = sweep.weights[row[0]], row[1], row[2], row[3], row[4]
    (l0, l1), (t0, t1) = _get_line_range(sweep, left), _get_line_range(sweep, top)
    (r0, r1), (b0, b1) = _get_line_range(sweep, right), _get_line_range(sweep, bottom)
    if l1 > r0 or t1 > b0:
        return _sum_rectangle(sweep, weights, 0, (l0, r1), (t0, b1), False)
    axis, span, cross_span = (
        (0, (l1, r0), (t1, b0)) if r0 - l1 < b0 - t1 else (1, (t1, b0), (l1, r0))
    )
    total = _sum_rectangle(sweep, weights, axis, span, cross_span, True)
    total = total + _accumulate_strip(sweep, weights, 0, left, True, (t1, b0), (t0, b1))
    total = total + _accumulate_strip(sweep, weights, 1, top, True, (l1, r0), (l1, r0))
    _accumulate_strip(sweep, weights, 0, right, False, (t1, b0), (t0, b1))
    _accumulate_strip(sweep, weights, 1, bottom, False, (l1, r0), (l1, r0))
    return total


@helper
def _sum_rectangle(
    sweep: Sweep, weights: Array, axis: int, span: Span, cross_span: Span, signed: bool
) -> Vector:
    """Sum the weights in `span` on `axis` and `cross_span`; only positive ones unless `signed`."""
    axis_weights = weights[axis]
    cross_ranks = sweep.cross_ranks[axis]
    total = make_zero_vector(weights)
    for start in range(span[0] & -LANE_COUNT, span[1], LANE_COUNT):
        selected = select_in_range(
            load_vector(axis_weights, start), load_vector(cross_ranks, start), cross_span
        )
        total = total + select_in_range(
            selected if signed else maximum(selected, 0), load_vector(sweep.ranks, start), span
        )
    return total


@helper
def _accumulate_strip(
    sweep: Sweep,
    weights: Array,
    axis: int,
    line: int,
    is_start_edge: bool,
    inner: Span,
    outer: Span,
) -> Vector:
    """Add the weights that `line` can move past to its deltas, and return their sum.

    A left or top side (`is_start_edge`) subtracts them instead. On the other axis, negative weights
    count within `inner` and positive ones within `outer`.
    """
    axis_weights, deltas, total = weights[axis], sweep.deltas[line], make_zero_vector(weights)
    span = _get_line_range(sweep, line)
    for start in range(span[0] & -LANE_COUNT, span[1], LANE_COUNT):
        selected = select_in_range(
            load_vector(axis_weights, start), load_vector(sweep.ranks, start), span
        )
        cross_ranks = load_vector(sweep.cross_ranks[axis], start)
        if axis:
            selected = select_in_range(selected, cross_ranks, inner)
        else:
            positive = maximum(selected, 0)
            selected = select_in_range(selected - positive, cross_ranks, inner) + select_in_range(
                positive, cross_ranks, outer
            )
        store_vector(
            deltas,
            start,
            load_vector(deltas, start) - selected
            if is_start_edge
            else load_vector(deltas, start) + selected,
        )
        total = total + selected
    return total


@helper
def _maximize_line(sweep: Sweep, line: int) -> int:
    """Return the maximum prefix sum of a line's deltas at a valid position, and reset them."""
    (first, last), deltas = _get_line_range(sweep, line), sweep.deltas[line]
    is_boundary = sweep.is_boundary[sweep.lines[line, 0]]
    carry = make_zero_vector(deltas)
    lane_maxima = make_zero_vector(deltas)
    for start in range(first & -LANE_COUNT, last, LANE_COUNT):
        block = load_vector(deltas, start)
        prefix_sums = cumsum(block)
        lane_maxima = maximum(
            lane_maxima,
            select_in_range(carry + prefix_sums - block, load_vector(is_boundary, start), (1, 2)),
        )
        carry = carry + prefix_sums[LANE_COUNT - 1]
        store_vector(deltas, start, make_zero_vector(deltas))
    max_sum = carry[0]
    for lane in range(LANE_COUNT):
        max_sum = max(max_sum, lane_maxima[lane])
    return max(int(max_sum), 0)
