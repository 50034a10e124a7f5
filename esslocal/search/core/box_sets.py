"""Sets of boxes as four intervals (the report's Figure 1), and the space of all boxes."""

from typing import NamedTuple

from esslocal.utils.jit import methods
from esslocal.utils.types import Box

EMPTY_BOX: Box = (0, 0, 0, 0)
"""The result of a maximum subarray search in which no box scores above zero."""


@methods
class BoxSet(NamedTuple):
    """The set of all boxes whose edges lie in four closed intervals.

    Formulas in this package unpack it as `l0, l1, t0, t1, r0, r1, b0, b1`: the lower (0) and upper
    (1) limits of the left, top, right and bottom edges.
    """

    left_lo: int
    left_hi: int
    top_lo: int
    top_hi: int
    right_lo: int
    right_hi: int
    bottom_lo: int
    bottom_hi: int

    def largest(self) -> Box:
        """Return Rmax, the union of the members."""
        return self.left_lo, self.top_lo, self.right_hi, self.bottom_hi

    def smallest(self) -> Box:
        """Return Rmin, the members' intersection. If it is empty, its edges may be inverted."""
        return self.left_hi, self.top_hi, self.right_lo, self.bottom_lo

    def widths(self) -> tuple[int, int]:
        """Return the minimum and maximum width of a member."""
        return max(self.right_lo - self.left_hi, 1), self.right_hi - self.left_lo

    def heights(self) -> tuple[int, int]:
        """Return the minimum and maximum height of a member."""
        return max(self.bottom_lo - self.top_hi, 1), self.bottom_hi - self.top_lo

    def can_win_tie(self, other: BoxSet) -> bool:
        """Return whether some member may win a tie against every member of `other`.

        Ties go to the smallest bottom, then the largest top, the smallest right and the largest
        left. Every search method therefore returns the same box, and that box is tight.
        """
        top, left = min(self.top_hi, self.bottom_lo - 1), min(self.left_hi, self.right_lo - 1)
        sort_key = self.bottom_lo, -top, self.right_lo, -left
        return sort_key < (other.bottom_lo, -other.top_hi, other.right_lo, -other.left_hi)


@methods
class BoxSpace(NamedTuple):
    """The space of all boxes on a grid that is extended by `margin` pixels on each side."""

    width: int
    height: int
    margin: int = 0

    def get_root(self) -> BoxSet:
        start, right, bottom = -self.margin, self.width + self.margin, self.height + self.margin
        return BoxSet(start, right - 1, start, bottom - 1, start + 1, right, start + 1, bottom)

    def is_leaf(self, box_set: BoxSet) -> bool:
        l0, l1, t0, t1, r0, r1, b0, b1 = box_set
        return (l1 - l0) | (t1 - t0) | (r1 - r0) | (b1 - b0) == 0

    def split_set(self, box_set: BoxSet) -> tuple[BoxSet, BoxSet]:
        """Bisect the interval whose edge sweeps the largest area, and drop infeasible positions.

        A nonzero margin means that boxes are rotated. Each edge then moves every side of the
        rotated box, so the longest interval is bisected instead.
        """
        l0, l1, t0, t1, r0, r1, b0, b1 = box_set
        x_range, y_range = max(l1 - l0, r1 - r0), max(t1 - t0, b1 - b0)
        split_x = x_range > y_range if self.margin else x_range * (b1 - t0) > y_range * (r1 - l0)
        split_range = x_range if split_x else y_range
        half = split_range >> 1
        if not split_x and t1 - t0 == split_range:
            return (
                BoxSet(l0, l1, t0, t0 + half, r0, r1, b0, b1),
                BoxSet(l0, l1, t0 + half + 1, t1, r0, r1, max(b0, t0 + half + 2), b1),
            )
        if not split_x:
            return (
                BoxSet(l0, l1, t0, min(t1, b0 + half - 1), r0, r1, b0, b0 + half),
                BoxSet(l0, l1, t0, t1, r0, r1, b0 + half + 1, b1),
            )
        if l1 - l0 == split_range:
            return (
                BoxSet(l0, l0 + half, t0, t1, r0, r1, b0, b1),
                BoxSet(l0 + half + 1, l1, t0, t1, max(r0, l0 + half + 2), r1, b0, b1),
            )
        return (
            BoxSet(l0, min(l1, r0 + half - 1), t0, t1, r0, r0 + half, b0, b1),
            BoxSet(l0, l1, t0, t1, r0 + half + 1, r1, b0, b1),
        )
