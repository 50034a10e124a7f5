"""Shape outlines over a set of boxes, and upper bounds on the sums inside them.

On a dense map, each row has an outer chord that contains every member's chord, and an inner chord
that every member's contains; the bound is f⁺(outer) + f⁻(inner). Sparse points are tested
individually instead: against an outer and an inner oval, or in a rotated box's own coordinate
frame, where the strip bound applies.
"""

import math
from typing import NamedTuple

import numpy as np

from esslocal.search.bounds.point_sweeps import Sweep, bound_sweep
from esslocal.search.bounds.sorted_points import EdgeIntervals, SortedPoints
from esslocal.search.core.box_sets import BoxSet
from esslocal.search.core.fixed_point import FixedPointScale
from esslocal.search.core.integral_images import check_cell_count, split_layers
from esslocal.utils.jit import helper, kernel, methods
from esslocal.utils.types import Array, Box, Size

Span = tuple[float, float]
_BOUNDARY_TOLERANCE = 1e-9
"""A pixel centre within this distance of an outline, in pixels, counts as inside."""


@methods
class EllipseOutline(NamedTuple):
    """The ellipse inscribed in the box. If `circular`, only square boxes are allowed."""

    circular: bool

    def get_row_range(self, box_set: BoxSet, width: int, height: int) -> tuple[int, int]:
        """Return the rows [start, stop) that members may cover; empty if none is allowed."""
        (w0, w1), (h0, h1) = box_set.widths(), box_set.heights()
        return (
            (0, 0)
            if self.circular and (w0 > h1 or h0 > w1)
            else (box_set.top_lo, box_set.bottom_hi)
        )

    def compute_chords(self, box_set: BoxSet, y: float) -> tuple[Span, Span]:
        """Return the x ranges of the outer and the inner chord at `y`."""
        l0, l1, t0, t1, r0, r1, b0, b1 = box_set
        ratio_hi, ratio_lo = _compute_chord_ratio(y, t1, b1), _compute_chord_ratio(y, t0, b0)
        max_ratio = ratio_hi if y - t1 > b1 - y else ratio_lo if y - t0 < b0 - y else 1.0
        min_ratio = min(ratio_hi, ratio_lo)
        outer = (l0 + r0 - max_ratio * (r0 - l0)) / 2, (l1 + r1 + max_ratio * (r1 - l1)) / 2
        inner = (l1 + r1 - min_ratio * (r1 - l1)) / 2, (l0 + r0 + min_ratio * (r0 - l0)) / 2
        return outer, inner if min_ratio else (1.0, 0.0)


@helper
def _compute_chord_ratio(y: float, top: int, bottom: int) -> float:
    """Return chord length over width: 2√(pq) / (p + q) at distances p, q from top and bottom."""
    above, below, height = y - top, bottom - y, bottom - top
    return 2 * math.sqrt(max(above, 0.0) * max(below, 0.0)) * (1 / height)


@methods
class RotatedOutline(NamedTuple):
    """The box rotated about its centre. It must stay inside the image."""

    cos: float
    sin: float

    def get_row_range(self, box_set: BoxSet, width: int, height: int) -> tuple[int, int]:
        """Return the rows [start, stop) that members may cover; empty if none is allowed."""
        cos, sin = self.cos, abs(self.sin)
        left = _compute_linear_range(box_set, 1, 0, -cos, -sin)
        right = _compute_linear_range(box_set, 1, 0, cos, sin)
        top = _compute_linear_range(box_set, 0, 1, -sin, -cos)
        bottom = _compute_linear_range(box_set, 0, 1, sin, cos)
        if min(left[1], top[1], width - right[0], height - bottom[0]) < -_BOUNDARY_TOLERANCE:
            return 0, 0
        return max(math.floor(top[0]), 0), min(math.ceil(bottom[1]), height)

    def compute_chords(self, box_set: BoxSet, y: float) -> tuple[Span, Span]:
        """Return the x ranges of the outer and the inner chord at `y`."""
        l0, l1, t0, t1, r0, r1, b0, b1 = self.to_local_edges(box_set)
        return self.intersect_row((l0, r1), (t0, b1), y), self.intersect_row((l1, r0), (t1, b0), y)

    def to_local_edges(self, box_set: BoxSet) -> EdgeIntervals:
        """Return the intervals of the members' edges in the rotated coordinate frame (u, v)."""
        cos, sin = self
        l0, l1 = _compute_linear_range(box_set, cos, sin, -1, 0)
        r0, r1 = _compute_linear_range(box_set, cos, sin, 1, 0)
        t0, t1 = _compute_linear_range(box_set, -sin, cos, 0, -1)
        b0, b1 = _compute_linear_range(box_set, -sin, cos, 0, 1)
        return l0, l1, t0, t1, r0, r1, b0, b1

    def intersect_row(self, u_span: Span, v_span: Span, y: float) -> Span:
        """Return the x range at `y` of the rectangle `u_span` × `v_span` in the rotated frame."""
        cos, sin = self
        start, end = (u_span[0] - y * sin) * (1 / cos), (u_span[1] - y * sin) * (1 / cos)
        if not sin:
            return (start, end) if v_span[0] <= y <= v_span[1] else (1.0, 0.0)
        first, second = (y * cos - v_span[1]) * (1 / sin), (y * cos - v_span[0]) * (1 / sin)
        return max(start, first if sin > 0 else second), min(end, second if sin > 0 else first)


@helper
def _compute_linear_range(
    box_set: BoxSet, x_factor: float, y_factor: float, width_factor: float, height_factor: float
) -> Span:
    """Return the range over `box_set` of a linear function of the centre and the half-sizes."""
    low = high = 0.0
    for edge, factor in enumerate(
        (
            0.5 * (x_factor - width_factor),
            0.5 * (y_factor - height_factor),
            0.5 * (x_factor + width_factor),
            0.5 * (y_factor + height_factor),
        )
    ):
        first, second = factor * box_set[2 * edge], factor * box_set[2 * edge + 1]
        low, high = low + min(first, second), high + max(first, second)
    return low, high


@helper
def to_pixel_range(chord: Span, width: float) -> tuple[np.int32, np.int32]:
    """Return the columns [start, stop) whose pixel centres are on `chord`, clipped to `width`."""
    start = np.ceil(min(max(chord[0], 0.0), width) - (0.5 + _BOUNDARY_TOLERANCE))
    stop = np.floor(min(max(chord[1], 0.0), width) + (0.5 + _BOUNDARY_TOLERANCE))
    return np.int32(start), np.int32(max(start, stop))


@methods
class ChordBound(NamedTuple):
    """The bound f⁺(outer chord) + f⁻(inner chord), summed over the rows of a dense map."""

    outline: EllipseOutline | RotatedOutline
    prefix_sums: Array
    """(layer, row, width + 1, 2): prefix sums of each row's positive and negative weights."""
    units: Array
    chord_ends: Array
    """(4, row): scratch for both chords' pixel ranges. A separate loop fills it, to vectorize."""

    def compute_bound(self, box_set: BoxSet) -> float:
        _, height, edge_count, _ = self.prefix_sums.shape
        first, stop = self.outline.get_row_range(box_set, edge_count - 1, height)
        if first >= stop:
            return -math.inf
        chord_ends, score = self.chord_ends, 0.0
        for row in range(np.uint64(first), np.uint64(stop)):
            outer, inner = self.outline.compute_chords(box_set, np.int32(row) + 0.5)
            chord_ends[0, row], chord_ends[1, row] = to_pixel_range(outer, edge_count - 1.0)
            chord_ends[2, row], chord_ends[3, row] = to_pixel_range(inner, edge_count - 1.0)
        for layer in range(len(self.units)):
            prefix_sums, total = self.prefix_sums[layer], 0
            for row in range(np.uint64(first), np.uint64(stop)):
                total += (
                    prefix_sums[row, chord_ends[1, row], 0]
                    - prefix_sums[row, chord_ends[0, row], 0]
                )
                total += (
                    prefix_sums[row, chord_ends[3, row], 1]
                    - prefix_sums[row, chord_ends[2, row], 1]
                )
            score += total * self.units[layer] if total else 0.0
        return score


def build_chord_bound(outline: EllipseOutline | RotatedOutline, scores: Array) -> ChordBound:
    """Build the chord bound of `outline` on a (height, width) map of `scores`."""
    (height, width), layers = scores.shape, list(split_layers(scores))
    check_cell_count(len(layers) * scores.size)
    prefix_sums = np.empty((len(layers), height, width + 1, 2), np.int64)
    for (layer, scale, _), out in zip(layers, prefix_sums, strict=True):
        _fill_prefix_sums(layer, scale, out)
    units = np.array([unit for *_, unit in layers])
    return ChordBound(outline, prefix_sums, units, np.empty((4, height), np.uint32))


@kernel
def _fill_prefix_sums(scores: Array, scale: FixedPointScale, prefix_sums: Array) -> None:
    for row in range(len(scores)):
        prefix_sums[row, 0] = positive_sum = negative_sum = 0
        for column in range(scores.shape[1]):
            weight = scale.quantize_weight(scores[row, column])
            positive_sum = positive_sum + max(weight, 0)
            negative_sum = negative_sum + min(weight, 0)
            prefix_sums[row, column + 1, 0], prefix_sums[row, column + 1, 1] = (
                positive_sum,
                negative_sum,
            )


@methods
class OvalPointsBound(NamedTuple):
    """An ellipse's bound on sparse points, by an outer and an inner oval (rounded rectangle).

    Positive points count inside the outer oval, which contains every member, and negative points
    inside the inner one, which every member contains.
    """

    outline: EllipseOutline
    x: Array
    y: Array
    weights: Array
    """In fixed point. Positive points precede negative ones, and each group is sorted by y."""
    row_starts: Array
    """(2, row): the index of the row's first positive and first negative point."""
    unit: float

    def compute_bound(self, box_set: BoxSet) -> float:
        first, stop = self.outline.get_row_range(box_set, 0, 0)
        if first == stop:
            return -math.inf
        box_set = _restrict_to_squares(box_set) if self.outline.circular else box_set
        l0, l1, t0, t1, r0, r1, b0, b1 = box_set
        min_size = min(r0 - l0, r1 - l1), min(b0 - t0, b1 - t1)
        max_size = max(r0 - l0, r1 - l1), max(b0 - t0, b1 - t1)
        total = self.sum_in_oval(0, box_set.largest(), min_size) + self.sum_in_oval(
            1, box_set.smallest(), max_size
        )
        return float(total * self.unit)

    def sum_in_oval(self, is_negative: int, box: Box, ellipse_size: Size) -> int:
        """Sum the weights of one sign in `box` with corners rounded by an ellipse of that size."""
        (left, top, right, bottom), (width, height) = box, ellipse_size
        centre_x, flat_x = (left + right) / 2, (right - left - width) / 2
        centre_y, flat_y = (top + bottom) / 2, (bottom - top - height) / 2
        aspect_squared = (width / height) ** 2
        radius_squared = (width / 2) ** 2 * (1 + 1e-14)
        total = 0
        for point in range(self.row_starts[is_negative, top], self.row_starts[is_negative, bottom]):
            u = _compute_corner_offset(self.x[point], centre_x, flat_x, is_negative)
            v = _compute_corner_offset(self.y[point], centre_y, flat_y, is_negative)
            weight = self.weights[point]
            total += weight if u * u + aspect_squared * v * v <= radius_squared else 0
        return total


@helper
def _compute_corner_offset(
    coordinate: float, centre: float, half_length: float, is_inner: int
) -> float:
    """Return the offset of `coordinate` past the straight section of an oval's side.

    `half_length` is half the length of that section, and is negative for an inner oval.
    """
    if is_inner:
        return abs(coordinate - centre) - half_length
    nearest = coordinate if coordinate > centre - half_length else centre - half_length
    return coordinate - (nearest if nearest < centre + half_length else centre + half_length)


@helper
def _restrict_to_squares(box_set: BoxSet) -> BoxSet:
    """Shrink the intervals of `box_set` to the edge positions that a square member can have."""
    l0, l1, t0, t1, r0, r1, b0, b1 = box_set
    min_side = max(box_set.widths()[0], box_set.heights()[0])
    max_side = min(box_set.widths()[1], box_set.heights()[1])
    return BoxSet(
        max(l0, r0 - max_side),
        min(l1, r1 - min_side),
        max(t0, b0 - max_side),
        min(t1, b1 - min_side),
        max(r0, l0 + min_side),
        min(r1, l1 + max_side),
        max(b0, t0 + min_side),
        min(b1, t1 + max_side),
    )


@methods
class RotatedPointsBound(NamedTuple):
    """A rotated box's bound on sparse points: the strip bound in the rotated frame."""

    outline: RotatedOutline
    size: Size
    points: SortedPoints
    """With coordinates in the rotated frame."""
    sweep: Sweep
    """One rectangle, whose lines are its left, top, right and bottom."""
    unit: float

    def compute_bound(self, box_set: BoxSet) -> float:
        first, stop = self.outline.get_row_range(box_set, self.size[0], self.size[1])
        if first >= stop:
            return -math.inf
        l0, l1, t0, t1, r0, r1, b0, b1 = self.outline.to_local_edges(box_set)
        l0 = l0 - _BOUNDARY_TOLERANCE
        l1 = l1 - _BOUNDARY_TOLERANCE
        t0 = t0 - _BOUNDARY_TOLERANCE
        t1 = t1 - _BOUNDARY_TOLERANCE
        r0 = r0 + _BOUNDARY_TOLERANCE
        r1 = r1 + _BOUNDARY_TOLERANCE
        b0 = b0 + _BOUNDARY_TOLERANCE
        b1 = b1 + _BOUNDARY_TOLERANCE
        ranks = self.points.to_ranks((l0, l1, t0, t1, r0, r1, b0, b1))
        lines = self.sweep.lines
        for side in range(4):
            lines[side, 1], lines[side, 2] = ranks[2 * side], ranks[2 * side + 1]
        return float(bound_sweep(self.sweep) * self.unit)
