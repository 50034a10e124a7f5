"""The strip bound for points without an integral image: rotated, or reweighted for each set.

A member of a box set consists of Rmin, four strips along its sides, and four corners. Each strip
depends on one edge, so a scan of the sorted points finds its maximum sum. Only the corners are
bounded by their positive weights.
"""

from typing import Any, NamedTuple

import numpy as np

from esslocal.search.core.box_sets import BoxSet
from esslocal.utils.jit import helper, methods
from esslocal.utils.types import Array

EdgeIntervals = tuple[float, float, float, float, float, float, float, float]
"""The fields of a `BoxSet` as floats. A box contains the points with left ≤ x < right."""


@methods
class SortedPoints(NamedTuple):
    """Points sorted along both axes. Each array is (2, point): row 0 by x, and row 1 by y."""

    coordinates: Array
    """The sorted coordinate."""
    is_boundary: Array
    """Whether the coordinate differs from the previous one, so that an edge can lie between."""
    cross_ranks: Array
    """Each point's rank along the other axis."""
    keys: Array
    """Each point's index in a table of weights or counts."""

    def to_ranks(self, edges: EdgeIntervals) -> BoxSet:
        """Replace each edge by the number of points before it, as the other methods require."""
        (l0, l1, t0, t1, r0, r1, b0, b1), x, y = edges, self.coordinates[0], self.coordinates[1]
        return BoxSet(
            _count_below(x, l0), _count_below(x, l1), _count_below(y, t0), _count_below(y, t1),
            _count_below(x, r0), _count_below(x, r1), _count_below(y, b0), _count_below(y, b1),
        )  # fmt: skip

    def count_points(self, ranks: BoxSet, counts: Array) -> tuple[int, int]:
        """Count by key the points inside Rmin, and the margin points: in Rmax but not in Rmin.

        Writes them to the two rows of `counts`, (2, key), and returns the two totals.
        """
        l0, l1, t0, t1, r0, r1, b0, b1 = ranks
        counts[:] = inner_count = outer_count = 0
        for y in range(np.uint64(t0), np.uint64(b1)):
            x = self.cross_ranks[1, y]
            in_inner = is_in_range(l1, x, r0) & is_in_range(t1, y, b0)
            in_outer = is_in_range(l0, x, r1)
            counts[np.uint64(not in_inner), self.keys[1, y]] += in_outer
            inner_count, outer_count = inner_count + in_inner, outer_count + in_outer
        return inner_count, outer_count - inner_count

    def bound_margin(self, ranks: BoxSet, weights: Array) -> Any:
        """Return an upper bound on any member's sum of `weights` (by key) outside Rmin."""
        l0, l1, t0, t1, r0, r1, b0, b1 = ranks
        if l1 > r0 or t1 > b0:
            return _sum_positive(self, (l0, r1, r1, r1), t0, b1, weights)
        total = _sum_positive(self, (l0, l1, r0, r1), t0, t1, weights)
        total += _sum_positive(self, (l0, l1, r0, r1), b0, b1, weights)
        for axis, first, stop, low, high in ((0, l0, l1, t1, b0), (1, t0, t1, l1, r0)):
            strip_sum, min_prefix, _ = _scan_strip(self, axis, first, stop, low, high, weights)
            total += strip_sum - min_prefix
        for axis, first, stop, low, high in ((0, r0, r1, t1, b0), (1, b0, b1, l1, r0)):
            total += _scan_strip(self, axis, first, stop, low, high, weights)[2]
        return total


def sort_points(x: Array, y: Array, keys: Array) -> SortedPoints:
    """Sort points along both axes. `x`, `y` and `keys` are (n,)."""
    orders = np.argsort([x, y], kind="stable")
    (x_order, y_order), cross_ranks = orders, np.empty(orders.shape, np.uint32)
    coordinates, y_ranks = np.array([x[x_order], y[y_order]], float), np.empty(len(x), np.uint32)
    y_ranks[y_order] = np.arange(len(x))
    cross_ranks[0] = y_ranks[x_order]
    cross_ranks[1, cross_ranks[0]] = np.arange(len(x))
    is_boundary = np.diff(coordinates, prepend=-np.inf) > 0
    return SortedPoints(coordinates, is_boundary, cross_ranks, keys[orders].astype(np.uint32))


@helper
def is_in_range(low: int, value: int, high: int) -> bool:
    """Return whether `low` ≤ `value` < `high`, without branching."""
    return bool((low <= np.int64(value)) & (np.int64(value) < high))


@helper
def _count_below(values: Array, limit: float) -> int:
    """Count the sorted `values` below `limit`, by branchless binary search."""
    start, length = 0, len(values)
    while length:
        half = length >> 1
        start += (length - half) * (values[np.uint64(start + half)] < limit)
        length = half
    return start


@helper
def _scan_strip(
    points: SortedPoints, axis: int, first: int, stop: int, low: int, high: int, weights: Array
) -> tuple[Any, Any, Any]:
    """Return a strip's sum, and its minimum and maximum prefix sum at a valid edge position.

    The strip covers the ranks [`first`, `stop`) on `axis` and [`low`, `high`) on the other axis.
    """
    is_boundary = points.is_boundary[axis]
    cross_ranks = points.cross_ranks[axis]
    keys = points.keys[axis]
    prefix = min_prefix = max_prefix = 0
    for point in range(np.uint64(first), np.uint64(stop)):
        min_prefix = min(min_prefix, prefix * is_boundary[point])
        max_prefix = max(max_prefix, prefix * is_boundary[point])
        prefix += weights[keys[point]] * is_in_range(low, cross_ranks[point], high)
    return prefix, min(min_prefix, prefix), max(max_prefix, prefix)


@helper
def _sum_positive(
    points: SortedPoints, spans: tuple[int, ...], top: int, bottom: int, weights: Array
) -> Any:
    """Sum the positive weights with y rank in [`top`, `bottom`) and x rank in either of `spans`."""
    (l0, l1, r0, r1), total = spans, 0
    for y in range(np.uint64(top), np.uint64(bottom)):
        x = points.cross_ranks[1, y]
        total += max(weights[points.keys[1, y]], 0) * (
            is_in_range(l0, x, l1) | is_in_range(r0, x, r1)
        )
    return total
