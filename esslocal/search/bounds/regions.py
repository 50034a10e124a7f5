"""The strip bound on sums over rectangles relative to the box: pyramid cells, rings and masks.

Over a set of boxes, such a rectangle consists of a fixed core, four strips along its sides, and
four corners. A strip's sum depends only on the position of one *line* (a rectangle side), and
adjacent rectangles share lines. The strips of each line are therefore added up and maximized
exactly by a short scan. Only the corners are bounded by their positive weights, and their area
shrinks quadratically with the interval lengths.

The sums come from integral images or, for few points on a large canvas, from `point_sweeps`.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, TypeGuard

import numpy as np

from esslocal.search.bounds.point_sweeps import Sweep, bound_sweep, build_sweep
from esslocal.search.bounds.sorted_points import sort_points
from esslocal.search.core.box_sets import BoxSet
from esslocal.search.core.branch_and_bound import Term
from esslocal.search.core.fixed_point import MIN_FIXED_POINT
from esslocal.search.core.integral_images import (
    IntegralImages,
    build_integral_images,
    check_cell_count,
    split_layers,
    sum_box,
)
from esslocal.search.core.quality import Region, RelativeBox
from esslocal.search.core.score_maps import (
    Points,
    Scores,
    aggregate_by_pixel,
    compute_weighted_sum,
    get_canvas_size,
)
from esslocal.utils.jit import helper, methods
from esslocal.utils.types import Array, Size

_FIXED_POINT_ONE = 2**32
"""Box fractions are in fixed point, so that edge positions are exact and monotonic."""
_MAX_CACHE_RESIDENT_CELLS = 2**16
"""Up to this canvas area, integral images fit in the CPU cache and beat any point sweep."""
_MAX_SWEEP_DENSITY = 4
"""Points per unit of width + height up to which a sweep beats larger integral images."""
WeightedScores = list[tuple[Scores, float]]
"""Pairs of scores and a factor, whose weighted sum is one map."""


@helper
def interpolate_edge(fraction: int, start: int, stop: int) -> int:
    """Return the first pixel with its centre at or past `fraction` (fixed point) of the range."""
    return start + ((fraction * (stop - start) + _FIXED_POINT_ONE // 2 - 1) >> 32)


@helper
def _compute_line_range(axis: int, fraction: int, box_set: BoxSet, size: Size) -> tuple[int, int]:
    """Return the range of (1 − α) start + α stop over `box_set`, clipped to the canvas.

    α is `fraction`, and start and stop are the box's edges on `axis` (0 for x, 1 for y). A negative
    coefficient swaps the limits of its edge.
    """
    l0, l1, t0, t1, r0, r1, b0, b1 = box_set
    start0, start1, stop0, stop1, limit = (
        (t0, t1, b0, b1, size[1]) if axis else (l0, l1, r0, r1, size[0])
    )
    if fraction > _FIXED_POINT_ONE:
        start0, start1 = start1, start0
    if fraction < 0:
        stop0, stop1 = stop1, stop0
    low, high = interpolate_edge(fraction, start0, stop0), interpolate_edge(fraction, start1, stop1)
    return min(max(low, 0), limit), min(max(high, 0), limit)


@methods
class IntegralRegionBound(NamedTuple):
    """The strip bound, computed from integral images."""

    integrals: IntegralImages
    rectangles: Array
    """(rectangle, 6): its layer, the line indices of its sides, and its right shift to `unit`."""
    lines: Array
    """(line, 4): its axis, its box fraction, and its first and last position in the current set."""
    strip_sums: Array
    """(line, position): the sum of the line's strips at that position, in multiples of `unit`."""
    unit: float

    def compute_bound(self, box_set: BoxSet) -> float:
        size = self.integrals.signed.shape[2] - 1, self.integrals.signed.shape[1] - 1
        for line in range(len(self.lines)):
            first, last = _compute_line_range(
                self.lines[line, 0], self.lines[line, 1], box_set, size
            )
            self.lines[line, 2], self.lines[line, 3] = first, last
            for position in range(np.uint64(first), np.uint64(last + 1)):
                self.strip_sums[line, position] = 0
        score = 0.0
        for index in range(len(self.rectangles)):
            score += self.integrals.to_score(
                self.rectangles[index, 0], self.accumulate_rectangle(index)
            )
        for line in range(len(self.lines)):
            first, last = self.get_line_range(line)
            max_strip_sum = MIN_FIXED_POINT
            for position in range(np.uint64(first), np.uint64(last + 1)):
                max_strip_sum = max(max_strip_sum, self.strip_sums[line, position])
            score += max_strip_sum * self.unit
        return score

    def get_line_range(self, line: int) -> tuple[int, int]:
        return self.lines[line, 2], self.lines[line, 3]

    def accumulate_rectangle(self, index: int) -> int:
        """Add a rectangle's strips to `strip_sums`, and return its core and corner bound."""
        row = self.rectangles[index]
        layer, left, top, right, bottom = row[0], row[1], row[2], row[3], row[4]
        (l0, l1), (t0, t1) = self.get_line_range(left), self.get_line_range(top)
        (r0, r1), (b0, b1) = self.get_line_range(right), self.get_line_range(bottom)
        rows, columns = self.integrals.signed[layer], self.integrals.transposed[layer]
        positive, shift = self.integrals.positive[layer], row[5]
        corner_sum = sum_box(positive, (l0, t0, r1, b1))
        if l1 > r0 or t1 > b0:
            return corner_sum
        if positive[-1, -1]:  # Without positive weights, no strip can raise the bound.
            _add_strip(rows[t1], rows[b0], l0, l1, l1, shift, self.strip_sums[left])
            _add_strip(rows[b0], rows[t1], r0, r1, r0, shift, self.strip_sums[right])
            _add_strip(columns[l1], columns[r0], t0, t1, t1, shift, self.strip_sums[top])
            _add_strip(columns[r0], columns[l1], b0, b1, b0, shift, self.strip_sums[bottom])
        corner_sum -= sum_box(positive, (l0, t1, r1, b0)) + sum_box(positive, (l1, t0, r0, b1))
        return corner_sum + sum_box(positive, (l1, t1, r0, b0)) + sum_box(rows, (l1, t1, r0, b0))


@helper
def _add_strip(
    added: Array, subtracted: Array, first: int, last: int, core_edge: int, shift: int, out: Array
) -> None:
    """Add to `out` the sum of the strip between `core_edge` and each position, first to last.

    `added` and `subtracted` are the integral image's rows at the two ends of the strip.
    """
    base = added[core_edge] - subtracted[core_edge]
    for position in range(np.uint64(first), np.uint64(last + 1)):
        out[position] += (added[position] - subtracted[position] - base) >> shift


@methods
class SweepRegionBound(NamedTuple):
    """The strip bound, computed by a sweep over sparse points."""

    sweep: Sweep
    fractions: Array
    """(line,): the box fraction of each line, in fixed point."""
    ranks: Array
    """(axis, position): the number of points with a smaller coordinate."""
    size: Size
    unit: float

    def compute_bound(self, box_set: BoxSet) -> float:
        lines = self.sweep.lines
        for line in range(len(lines)):
            axis = lines[line, 0]
            first, last = _compute_line_range(axis, self.fractions[line], box_set, self.size)
            lines[line, 1], lines[line, 2] = self.ranks[axis, first], self.ranks[axis, last]
        return float(bound_sweep(self.sweep) * self.unit)


def to_fixed_point(relative_box: RelativeBox) -> list[int]:
    """Convert the four fractions of `relative_box` to fixed point."""
    return [math.floor(fraction * _FIXED_POINT_ONE) for fraction in relative_box]


def build_region_bound(regions: Iterable[Region]) -> Term:
    """Merge `regions` into one term with the strip bound.

    Maps with the same rectangle are added up, and rectangles with the same map share its tables.
    """
    regions_by_box: dict[RelativeBox, list[Region]] = defaultdict(list)
    for region in regions:
        regions_by_box[region.relative_box].append(region)
    boxes_by_map: dict[tuple[object, ...], list[RelativeBox]] = defaultdict(list)
    for relative_box, group in regions_by_box.items():
        boxes_by_map[tuple((id(region.scores), region.factor) for region in group)].append(
            relative_box
        )
    sums = [
        [(region.scores, region.factor) for region in regions_by_box[boxes[0]]]
        for boxes in boxes_by_map.values()
    ]
    lines: dict[tuple[int, int], int] = {}
    rectangles = []
    for index, relative_boxes in enumerate(boxes_by_map.values()):
        for edges in map(to_fixed_point, relative_boxes):
            line_indices = [
                lines.setdefault((side % 2, coordinate), len(lines))
                for side, coordinate in enumerate(edges)
            ]
            rectangles.append([index, *line_indices])
    arguments = sums, np.array(rectangles), np.array(list(lines)), get_canvas_size(sums[0][0][0])
    return _build_sweep_bound(*arguments) or _build_integral_bound(*arguments)


def _is_sparse(scores: Scores) -> TypeGuard[Points]:
    size = get_canvas_size(scores)
    has_few_points = isinstance(scores, Points) and len(scores.x) <= _MAX_SWEEP_DENSITY * sum(size)
    return has_few_points and math.prod(size) > _MAX_CACHE_RESIDENT_CELLS


def _build_sweep_bound(
    sums: list[WeightedScores], rectangles: Array, lines: Array, size: Size
) -> SweepRegionBound | None:
    """Return the sweep bound, or None unless all scores are sparse points without mask values.

    A row of `rectangles` holds an index into `sums` and four indices into `lines`. A row of `lines`
    holds an axis and a fixed-point box fraction.
    """
    points = [
        [(scores, factor) for scores, factor in terms if _is_sparse(scores)] for terms in sums
    ]
    if list(map(len, points)) != list(map(len, sums)):
        return None
    check_cell_count(len(sums) * math.prod(size))
    x, y, weights = aggregate_by_pixel(points)
    if len(layers := list(split_layers(weights[rectangles[:, 0]]))) > 1:
        return None
    unit, sorted_points = layers[0][2], sort_points(x, y, np.arange(len(x)))
    sweep = build_sweep(
        sorted_points, np.rint(weights / unit).astype(np.int64), rectangles, lines[:, 0]
    )
    ranks = np.array(
        [np.searchsorted(row, np.arange(max(size) + 1)) for row in sorted_points.coordinates]
    )
    return SweepRegionBound(sweep, lines[:, 1].copy(), ranks, size, unit)


def _build_integral_bound(
    sums: list[WeightedScores], rectangles: Array, lines: Array, size: Size
) -> IntegralRegionBound:
    """Return the bound on integral images, for the arguments of `_build_sweep_bound`."""
    integrals, layers_by_map = build_integral_images(
        map(compute_weighted_sum, sums), len(sums), size
    )
    rectangles = np.array(
        [(layer, *sides) for index, *sides in rectangles.tolist() for layer in layers_by_map[index]]
    )
    units = integrals.units[rectangles[:, 0]]
    unit = 2.0 ** math.frexp(units[integrals.positive[rectangles[:, 0], -1, -1] > 0].sum())[1]
    shifts = np.clip(math.log2(unit) - np.log2(units), 0, 63).astype(int)
    strip_sums = np.empty((len(lines), max(size) + 1), np.int64)
    return IntegralRegionBound(
        integrals,
        np.column_stack([rectangles, shifts]),
        np.hstack([lines, 0 * lines]),
        strip_sums,
        unit,
    )
