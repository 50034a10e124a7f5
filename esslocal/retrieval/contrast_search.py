"""Finds the boxes of one score map with the highest centre-surround contrast, and bounds them.

A box scores `weight(size) * (inside - 0.6 * highest side - 0.4 * mean side)`. These are means of
the map's positive part: in the box, and in a strip along each of its sides. The highest side
penalizes a part of an object, or one object of a group, even if the other three sides are empty.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from esslocal.utils.jit import allocator, helper, kernel
from esslocal.utils.types import Array, Box

_MAX_SIDE_WEIGHT = 0.6
"""The weight of the highest side. Higher values favour whole objects; lower, crowded ones."""
_STRIP_FRACTION = 0.15
"""A strip's depth over the box's side. Deeper strips are less noisy, and blur the edge."""
_PADDING_WEIGHT = 0.3
"""The padding's value over that of the map's border. At 0, boxes would snap to the border."""
_MAX_OVERLAP_FRACTION = 0.4
"""The largest intersection of two results over the smaller area. Higher values allow duplicates."""
_HISTOGRAM_BINS = 128
_ROUNDING_MARGIN = 1 + 1e-6
"""A factor that keeps a bound above a score that rounding has raised."""


class SizeWeights:
    """The score multiplier of each box size, on maps of one shape.

    Parameters
    ----------
    weights
        Indexed by [height - 1, width - 1] in cells; from 0, which excludes the size, to 1.
    cells
        Cells per patch side. A map is interpolated to them, so that edges can fall within a patch.
    """

    def __init__(self, weights: Array, cells: int) -> None:
        self.weights, self.cells = np.asarray(weights, np.float64), cells
        heights, widths = np.indices(weights.shape) + 1
        self.max_by_area = np.zeros(weights.size // cells**2)
        """The largest weight, indexed by a box's area in whole patches, minus 1."""
        patch_counts = np.maximum(heights * widths // cells**2, 1)
        np.maximum.at(self.max_by_area, patch_counts.ravel() - 1, self.weights.ravel())


def compute_peak_bounds(score_maps: Sequence[Array]) -> list[float]:
    """Bound each map's box scores by its maximum: faster than `compute_bound`, and looser."""
    starts = np.cumsum([0, *(scores.size for scores in score_maps[:-1])])
    peaks = np.maximum.reduceat(np.concatenate(score_maps, None), starts)
    return [peak * _ROUNDING_MARGIN for peak in peaks.tolist()]


def compute_bound(scores: Array, size_weights: SizeWeights) -> float:
    """Compute an upper bound on the box scores of a (rows, columns) map, in one pass."""
    return _compute_bound(scores, size_weights.max_by_area)


def find_boxes_above(
    scores: Array, size_weights: SizeWeights, min_score: float = 0
) -> Iterator[tuple[float, Box]]:
    """Yield (score, box in cells) by descending score, while the score exceeds `min_score`.

    A box that overlaps an earlier result too much is suppressed. Ties are broken in the same way
    for any `min_score`.
    """
    integral, selected = _compute_integral(scores, size_weights.cells), np.empty((0, 4), np.int64)
    while True:
        score, box = _find_best_box(integral, size_weights.weights, selected, float(min_score))
        if not score > min_score:
            return
        yield score, box
        selected = np.vstack([selected, box])


@kernel
def _compute_bound(scores: Array, max_weight_by_area: Array) -> float:
    """Bound a box of n patches by the n highest scores, which a histogram gives without sorting."""
    peak = _get_positive_max(scores)
    if not peak:
        return 0.0
    counts, bins_per_unit = np.zeros(_HISTOGRAM_BINS + 1, np.int64), _HISTOGRAM_BINS / peak
    for score in scores.flat:
        counts[int(max(score, 0) * bins_per_unit)] += 1
    bound, total, area = 0.0, 0.0, 0
    for bin_index in range(_HISTOGRAM_BINS, -1, -1):
        for _ in range(counts[bin_index]):
            total, area = total + bin_index + 1, area + 1
            if max_weight_by_area[area - 1] * total > bound * area:
                bound = max_weight_by_area[area - 1] * total / area
    return bound / bins_per_unit * _ROUNDING_MARGIN


@helper
def _get_strip_depth(side: int) -> int:
    return max(1, int(side * _STRIP_FRACTION + 0.5))


@allocator
def _compute_interpolation(
    patch_count: int, cells_per_patch: int, padding: int
) -> tuple[Array, Array, Array]:
    """Return, for each cell along an axis, its two nearest patches and the second one's weight."""
    cells = np.arange(-padding, patch_count * cells_per_patch + padding)
    positions = np.minimum(np.maximum((cells + 0.5) / cells_per_patch - 0.5, 0), patch_count - 1)
    first = positions.astype(np.int64)
    return first, np.minimum(first + 1, patch_count - 1), positions - first


@kernel
def _compute_integral(scores: Array, cells_per_patch: int) -> Array:
    """Compute the integral image of the interpolated positive part, padded for the strips."""
    rows, columns = scores.shape
    height, width = rows * cells_per_patch, columns * cells_per_patch
    padding_y, padding_x = _get_strip_depth(height), _get_strip_depth(width)
    upper, lower, y_weights = _compute_interpolation(rows, cells_per_patch, padding_y)
    left, right, x_weights = _compute_interpolation(columns, cells_per_patch, padding_x)
    integral, row = np.zeros((len(upper) + 1, len(left) + 1)), np.empty(columns)
    for y in range(len(upper)):
        for x in range(columns):
            row[x] = (1 - y_weights[y]) * max(scores[upper[y], x], 0)
            row[x] += y_weights[y] * max(scores[lower[y], x], 0)
        total = 0.0
        for x in range(len(left)):
            value = (1 - x_weights[x]) * row[left[x]] + x_weights[x] * row[right[x]]
            is_inside = padding_y <= y < padding_y + height and padding_x <= x < padding_x + width
            total += value if is_inside else _PADDING_WEIGHT * value
            integral[y + 1, x + 1] = integral[y, x + 1] + total
    return integral


@kernel
def _find_best_box(
    integral: Array, weights: Array, selected: Array, min_score: float
) -> tuple[float, Box]:
    """Return the best box that `selected` does not suppress, if its score exceeds `min_score`.

    Three bounds prune most boxes. Those with one top and bottom score at most the mean of their
    rows' maxima. Without its left and right strips, a box's score is a mean over its columns, so
    first the best column and then that mean must exceed the best score so far.
    """
    rows, columns = weights.shape
    padding_y, padding_x = _get_strip_depth(rows), _get_strip_depth(columns)
    best_score, best_box = min_score, (0, 0, 0, 0)
    box_sums = np.empty_like(integral[0])
    top_sums, bottom_sums = np.empty_like(box_sums), np.empty_like(box_sums)
    end_x = padding_x + columns
    column_sums = integral[:, padding_x + 1 : end_x + 1] - integral[:, padding_x:end_x]
    scores, bound_sums, row_max_sums = np.empty(columns), np.zeros(columns + 1), np.zeros(rows + 1)
    for top in range(rows):
        _subtract_rows(column_sums[padding_y + top + 1], column_sums[padding_y + top], scores)
        row_max_sums[top + 1] = row_max_sums[top] + _get_positive_max(scores)
    for height in range(1, rows + 1):
        width_weights, depth = weights[height - 1], _get_strip_depth(height)
        max_weight = _get_positive_max(width_weights) * _ROUNDING_MARGIN
        for top in range(rows - height + 1 if max_weight else 0):
            if (row_max_sums[top + height] - row_max_sums[top]) * max_weight <= best_score * height:
                continue
            y = padding_y + top
            if not _compute_column_bounds(column_sums, y, height, best_score / max_weight, scores):
                continue
            peak = _compute_prefix_sums(scores, bound_sums)
            _subtract_rows(integral[y + height], integral[y], box_sums)
            _subtract_rows(integral[y], integral[y - depth], top_sums)
            _subtract_rows(integral[y + height + depth], integral[y + height], bottom_sums)
            for width in range(1, columns + 1):
                weight = width_weights[width - 1]
                if weight * _ROUNDING_MARGIN * peak <= best_score:
                    continue
                min_sum = best_score * width / (weight * _ROUNDING_MARGIN)
                if not _has_window_above(bound_sums, width, min_sum):
                    continue
                box_count = columns - width + 1
                _compute_contrasts(
                    box_sums, top_sums, bottom_sums, padding_x, width, height, scores[:box_count]
                )
                for left in range(box_count):
                    if weight * scores[left] > best_score:
                        candidate = left, top, left + width, top + height
                        if not _is_suppressed(candidate, selected):
                            best_score, best_box = weight * scores[left], candidate
    return best_score, best_box


@helper
def _get_positive_max(values: Array) -> float:
    """Return the maximum of `values` and 0."""
    maximum = 0.0
    for value in values.flat:
        maximum = max(maximum, value)
    return maximum


@helper
def _compute_column_bounds(
    column_sums: Array, top: int, height: int, threshold: float, out: Array
) -> bool:
    """Fill `out` with each column's bound, and return whether any exceeds `threshold`.

    `column_sums` has prefix sums along y. The bound uses that the highest side is at least the
    mean of the top and bottom strips.
    """
    depth, is_exceeded = _get_strip_depth(height), False
    box_scale = 1 / height
    strip_scale = (_MAX_SIDE_WEIGHT / 2 + (1 - _MAX_SIDE_WEIGHT) / 4) / depth
    outer_top, inner_top = column_sums[top - depth], column_sums[top]
    inner_bottom, outer_bottom = column_sums[top + height], column_sums[top + height + depth]
    for x in range(len(out)):
        strip_sum = inner_top[x] - outer_top[x] + outer_bottom[x] - inner_bottom[x]
        out[x] = (inner_bottom[x] - inner_top[x]) * box_scale - strip_sum * strip_scale
        is_exceeded |= out[x] > threshold
    return is_exceeded


@helper
def _compute_prefix_sums(values: Array, out: Array) -> float:
    """Fill `out[1:]` with the prefix sums of `values`, and return the maximum of them and 0."""
    total = maximum = 0.0
    for x in range(len(values)):
        total, maximum = total + values[x], max(maximum, values[x])
        out[x + 1] = total
    return maximum


@helper
def _has_window_above(prefix_sums: Array, length: int, threshold: float) -> bool:
    """Return whether any `length` consecutive values sum to more than `threshold`."""
    end_sums, is_exceeded = prefix_sums[length:], False
    for x in range(len(end_sums)):  # An early exit would prevent vectorization.
        is_exceeded |= end_sums[x] - prefix_sums[x] > threshold
    return is_exceeded


@helper
def _subtract_rows(first: Array, second: Array, out: Array) -> None:
    for x in range(len(out)):
        out[x] = first[x] - second[x]


@helper
def _compute_contrasts(
    box_sums: Array,
    top_sums: Array,
    bottom_sums: Array,
    start: int,
    width: int,
    height: int,
    out: Array,
) -> None:
    """Fill `out` with the contrast of each box whose left edge is column `start` or later.

    The three arrays are prefix sums along x, over the box's rows and its top and bottom strips.
    """
    depth, end = _get_strip_depth(width), start + width
    box_scale, vertical_scale = 1 / (width * height), 1 / (depth * height)
    horizontal_scale = 1 / (width * _get_strip_depth(height))
    outer_left, inner_left = box_sums[start - depth :], box_sums[start:]
    inner_right, outer_right = box_sums[end:], box_sums[end + depth :]
    top_left, top_right = top_sums[start:], top_sums[end:]
    bottom_left, bottom_right = bottom_sums[start:], bottom_sums[end:]
    for x in range(len(out)):
        left = (inner_left[x] - outer_left[x]) * vertical_scale
        right = (outer_right[x] - inner_right[x]) * vertical_scale
        top = (top_right[x] - top_left[x]) * horizontal_scale
        bottom = (bottom_right[x] - bottom_left[x]) * horizontal_scale
        max_side = max(max(left, right), max(top, bottom))
        mean_side = (left + right + top + bottom) / 4
        inside = (inner_right[x] - inner_left[x]) * box_scale
        out[x] = inside - _MAX_SIDE_WEIGHT * max_side - (1 - _MAX_SIDE_WEIGHT) * mean_side


@helper
def _is_suppressed(box: Box, selected: Array) -> bool:
    """Return whether `box` overlaps any of `selected` too much, relative to the smaller area."""
    area = (box[2] - box[0]) * (box[3] - box[1])
    for other in selected:
        width = min(box[2], other[2]) - max(box[0], other[0])
        height = min(box[3], other[3]) - max(box[1], other[1])
        smaller_area = min(area, (other[2] - other[0]) * (other[3] - other[1]))
        if max(width, 0) * max(height, 0) > _MAX_OVERLAP_FRACTION * smaller_area:
            return True
    return False
