"""The regions, relative to a box, in which the linear kernels count words.

Training scores every box of a coarse grid at once. A box is an interval of rows and an interval of
columns, and so is each of its regions. The sums of all boxes are therefore two matrix products.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from esslocal.box_ops import box_area
from esslocal.detectors.classical.words.settings import Structured
from esslocal.search.core.quality import RelativeBox
from esslocal.search.qualities.linear import (
    count_pyramid_cells,
    list_grid_cells,
    make_context_box,
    to_absolute_boxes,
)
from esslocal.utils.types import Array, Size


def list_strips(width: float) -> list[RelativeBox]:
    """List the strips above, below, left and right of a box. `width` is a fraction of its size."""
    return [(0, -width, 1, 0), (0, 1, 1, 1 + width), (-width, 0, 0, 1), (1, 0, 1 + width, 1)]


class RegionLayout(NamedTuple):
    """The cells of each pyramid level, followed by any context ring and any strips."""

    regions_by_kernel: tuple[tuple[RelativeBox, ...], ...]
    level_count: int

    @classmethod
    def from_settings(cls, settings: Structured) -> RegionLayout:
        """Create the layout that `settings` describe."""
        groups = [list_grid_cells(level) for level in range(1, settings.levels + 1)]
        if settings.has_context:
            groups.append([make_context_box(settings.theta)])
            if settings.strip_width:
                groups.append(list_strips(settings.strip_width))
        return cls(tuple(map(tuple, groups)), settings.levels)

    @property
    def regions(self) -> list[RelativeBox]:
        """All regions, in order."""
        return [region for regions in self.regions_by_kernel for region in regions]

    @property
    def ring_slice(self) -> slice:
        """The index of the ring among the regions, if any. Its rectangle includes the box."""
        return slice(start := count_pyramid_cells(self.level_count), start + 1)


class BoxTable(NamedTuple):
    """Every box of a search grid with its regions, indexed by a y interval and an x interval."""

    size: Size
    ring_slice: slice
    x_intervals: Array
    """(x intervals, 2): every pair of left and right edges, in lexicographic order."""
    y_intervals: Array
    column_masks: Array
    """(x intervals, columns, regions): 1 where the region includes the column."""
    row_masks: Array
    """(regions, y intervals, rows): 1 where the region includes the row."""

    def enumerate_boxes(self) -> Array:
        """Return every box, as (y intervals, x intervals, 4)."""
        (left, right), (top, bottom) = self.x_intervals.T[:, None], self.y_intervals.T[..., None]
        return np.stack(np.broadcast_arrays(left, top, right, bottom), axis=-1)

    def sum_scores(self, scores: Array) -> Array:
        """Return each box's total, as (y intervals, x intervals), of (cells, regions) `scores`."""
        maps = np.array(scores.T).reshape(-1, *self.size[::-1])
        maps[0] -= maps[self.ring_slice].sum(axis=0)
        row_sums = (self.row_masks @ maps).transpose(1, 2, 0).reshape(len(self.y_intervals), -1)
        return np.asarray(row_sums @ self.column_masks.reshape(len(self.x_intervals), -1).T)

    def sum_region_masks(self, boxes: Array, factors: Array) -> Array:
        """Return (cells, regions): the region masks of (n, 4) `boxes`, weighted by `factors`."""
        starts, ends = boxes[:, :2], boxes[:, 2:]
        x_indices, y_indices = (starts * self.size - starts * (starts + 1) // 2 + ends - 1).T
        row_masks = self.row_masks[:, y_indices].transpose(0, 2, 1) * factors
        masks = row_masks @ self.column_masks[x_indices].transpose(2, 0, 1)
        masks[self.ring_slice] -= masks[0]
        return np.asarray(masks.reshape(len(masks), -1).T)

    def compute_max_iou(self, gt_boxes: Array) -> Array:
        """Return each box's highest IoU with (n, 4) `gt_boxes`, as (y intervals, x intervals).

        Unlike `box_iou`, this intersects the intervals of each axis separately, which is faster.
        """
        edges, common_lengths, lengths = gt_boxes.astype(np.float32)[..., None], [], []
        for axis, intervals in enumerate((self.x_intervals, self.y_intervals)):
            starts, ends = intervals.T.astype(np.float32)
            common = np.minimum(ends, edges[:, axis + 2]) - np.maximum(starts, edges[:, axis])
            common_lengths.append(np.maximum(common, 0))
            lengths.append(ends - starts)
        intersections = common_lengths[1][:, :, None] * common_lengths[0][:, None]
        unions = np.outer(*lengths[::-1]) + box_area(edges[..., 0])[:, None, None] - intersections
        return np.asarray((intersections / unions).max(axis=0))


@cache
def build_box_table(layout: RegionLayout, size: Size) -> BoxTable:
    """Build the table of `layout` for a grid of `size` (columns, rows)."""
    intervals_by_axis = [np.column_stack(np.triu_indices(length + 1, 1)) for length in size]
    masks = []
    for axis, intervals in enumerate(intervals_by_axis):
        boxes = intervals.repeat(2, axis=1)
        edges = np.array([to_absolute_boxes(region, boxes) for region in layout.regions])
        cells = np.arange(size[axis])
        is_inside = (edges[..., axis, None] <= cells) & (cells < edges[..., axis + 2, None])
        masks.append(is_inside.astype(np.float32))
    x_intervals, y_intervals = intervals_by_axis
    column_masks = np.ascontiguousarray(masks[0].transpose(1, 2, 0))
    return BoxTable(size, layout.ring_slice, x_intervals, y_intervals, column_masks, masks[1])
