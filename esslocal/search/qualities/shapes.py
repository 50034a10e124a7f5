"""Circles, ellipses and rotated boxes (§6.6).

Each shape is parameterized by a box, so it uses the same search space and can be added to priors
and IoU terms. A pixel belongs to a shape that contains its centre.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from esslocal.search.bounds.outlines import (
    EllipseOutline,
    OvalPointsBound,
    RotatedOutline,
    RotatedPointsBound,
    build_chord_bound,
    to_pixel_range,
)
from esslocal.search.bounds.point_sweeps import build_sweep
from esslocal.search.bounds.sorted_points import sort_points
from esslocal.search.core.box_sets import BoxSet
from esslocal.search.core.branch_and_bound import Term
from esslocal.search.core.integral_images import split_layers
from esslocal.search.core.quality import ScoreMapQuality
from esslocal.search.core.score_maps import Found, Points, find_nonzero_pixels, to_dense
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array, Size

_MAX_POINTS_PER_ROW = 24
"""Up to this mean density, testing each point is faster than computing a chord per row."""


class ShapeQuality(ScoreMapQuality):
    """The sum of the scores inside an outline."""

    def make_outline(self, angle: float) -> EllipseOutline | RotatedOutline:
        """Return the outline's geometry at `angle`, in degrees."""
        raise NotImplementedError

    def build_terms(self, size: Size, angle: float) -> Iterator[Term]:
        x, y, weights = find_nonzero_pixels(self.scores)
        if (
            len(x) <= _MAX_POINTS_PER_ROW * size[1]
            and len(layers := list(split_layers(weights))) == 1
        ):
            unit = layers[0][2]
            fixed_weights = np.rint(weights / unit).astype(np.int64)
            yield self.build_sparse_bound(x + 0.5, y + 0.5, fixed_weights, unit, angle)
        else:
            yield build_chord_bound(self.make_outline(angle), to_dense(self.scores))

    def build_sparse_bound(
        self, x: Array, y: Array, weights: Array, unit: float, angle: float
    ) -> Term:
        """Build the bound for points in row-major order, with `weights` in multiples of `unit`."""
        raise NotImplementedError

    def contains_pixels(self, result: Found, x: Array, y: Array) -> Array:
        box_set = BoxSet(*np.repeat(result.box, 2).tolist())
        outline = self.make_outline(result.angle)
        starts, stops = np.zeros((2, self.size[1]), int)
        for row in range(*outline.get_row_range(box_set, *self.size)):
            chord = outline.compute_chords(box_set, row + 0.5)[0]
            starts[row], stops[row] = to_pixel_range(chord, self.size[0])
        return np.asarray((starts[y] <= x) & (x < stops[y]))


class Ellipse(ShapeQuality):
    """The sum of `scores` inside the axis-aligned ellipse inscribed in the box."""

    def make_outline(self, angle: float) -> EllipseOutline:
        return EllipseOutline(circular=False)

    def build_sparse_bound(
        self, x: Array, y: Array, weights: Array, unit: float, angle: float
    ) -> Term:
        order, edges = np.argsort(weights < 0, kind="stable"), np.arange(2 * self.size[1] + 2)
        sort_keys = y[order] + (weights[order] < 0) * (self.size[1] + 1)
        row_starts = np.searchsorted(sort_keys, edges).astype(np.uint64).reshape(2, -1)
        return OvalPointsBound(
            self.make_outline(angle), x[order], y[order], weights[order], row_starts, unit
        )

    def get_outlines(self, result: Found) -> list[Array]:
        top_left, bottom_right = np.reshape(result.box, (2, 2))
        angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)
        return [
            (
                top_left
                + bottom_right
                + (bottom_right - top_left) * np.column_stack([np.cos(angles), np.sin(angles)])
            )
            / 2
        ]


class Circle(Ellipse):
    """The sum of `scores` inside the circle inscribed in the box, which must be square."""

    def make_outline(self, angle: float) -> EllipseOutline:
        return EllipseOutline(circular=True)


class Rotated(ShapeQuality):
    """The sum of `scores` inside the box rotated clockwise by one of `angles`, in degrees.

    A rotation by 90° only swaps width and height, so angles are reduced to [−45, 45).
    """

    def __init__(
        self, scores: ArrayLike | Points, angles: Sequence[float] = range(0, 90, 15)
    ) -> None:
        super().__init__(scores)
        if not (0 < len(angles) <= 360 and np.isfinite(angles).all()):
            raise InputError(
                f"a rotated box needs from 1 to 360 finite angles; got {len(angles)} angles, "
                f"{np.isfinite(angles).sum()} of them finite"
            )
        self.angles = sorted({(angle + 45.0) % 90 - 45 for angle in angles}, key=abs)

    def make_outline(self, angle: float) -> RotatedOutline:
        return RotatedOutline(math.cos(math.radians(angle)), math.sin(math.radians(angle)))

    def build_sparse_bound(
        self, x: Array, y: Array, weights: Array, unit: float, angle: float
    ) -> Term:
        cos, sin = outline = self.make_outline(angle)
        u, v = x * cos + y * sin, y * cos - x * sin
        points = sort_points(u, v, np.arange(len(u)))
        sweep = build_sweep(points, weights[None], np.array([[0, 0, 1, 2, 3]]), np.arange(4) % 2)
        return RotatedPointsBound(outline, self.size, points, sweep, unit)
