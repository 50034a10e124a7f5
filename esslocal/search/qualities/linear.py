"""Linear quality functions: sums of scores over rectangles relative to the box."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from esslocal.box_ops import contains_points
from esslocal.search.bounds.regions import interpolate_edge, to_fixed_point
from esslocal.search.core.quality import WHOLE_BOX, Quality, Region, RelativeBox, ScoreMapQuality
from esslocal.search.core.score_maps import (
    Found,
    PixelPredicate,
    Points,
    as_map,
    as_scores,
    erase_scores,
    get_canvas_size,
)
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array

DEFAULT_THETA = math.sqrt(2) / 2
"""The talk's width of the context ring, as a fraction of the box's width or height."""


class Sum(ScoreMapQuality):
    """The sum of `scores`, a (height, width) map or `Points`, inside the box."""

    def get_regions(self) -> Iterator[Region]:
        yield Region(self.scores)


class Likelihood(Sum):
    """The log-likelihood ratio that exactly the pixels in the box are foreground (§6.3).

    `probabilities` is a (height, width) map of posteriors from a classifier that was trained with
    the fraction `base_rate` of foreground pixels. Add a `Prior` to get the MAP rectangle.
    """

    def __init__(self, probabilities: ArrayLike, base_rate: float = 0.5) -> None:
        posteriors = as_map(probabilities)
        if not ((posteriors >= 0) & (posteriors <= 1)).all() or not 0 < base_rate < 1:
            raise InputError(
                "probabilities must lie in [0, 1], and base_rate in (0, 1); got probabilities "
                f"from {posteriors.min():g} to {posteriors.max():g} and base_rate={base_rate}"
            )
        posteriors = np.clip(posteriors, 1e-12, 1 - 1e-12)
        super().__init__(np.log(posteriors / (1 - posteriors) * ((1 - base_rate) / base_rate)))


class Pyramid(Quality):
    """A spatial pyramid (§6.5): level l divides the box into l × l cells with separate scores.

    `cells` holds 1 + 4 + 9 + … maps or point sets of one size, by level and then in row-major
    order. `level_weights` has one factor per level, 1 by default. A pixel belongs to the cell that
    contains its centre.
    """

    def __init__(
        self, cells: Sequence[ArrayLike | Points], level_weights: Sequence[float] | None = None
    ) -> None:
        self.cells = [as_scores(cell) for cell in cells]
        level_count = next(n for n in itertools.count(1) if count_pyramid_cells(n) >= len(cells))
        if (
            count_pyramid_cells(level_count) != len(cells)
            or len({get_canvas_size(cell) for cell in self.cells}) != 1
        ):
            raise InputError(
                "a pyramid needs 1, 5, 14, 30… maps of one size as cells; "
                f"got {len(cells)} of sizes {sorted(set(map(get_canvas_size, self.cells)))}"
            )
        self.size = get_canvas_size(self.cells[0])
        self.level_weights = [1.0] * level_count if level_weights is None else list(level_weights)
        if len(self.level_weights) != level_count:
            raise InputError(
                f"a pyramid of {level_count} levels needs {level_count} level weights; "
                f"got {len(self.level_weights)}"
            )

    def get_regions(self) -> Iterator[Region]:
        cells = iter(self.cells)
        for level, weight in enumerate(self.level_weights, 1):
            for relative_box in list_grid_cells(level):
                scores = next(cells)
                if weight:
                    yield Region(scores, relative_box, weight)

    def remove_evidence(self, is_covered: PixelPredicate) -> Quality:
        return self._copy_with(cells=[erase_scores(cell, is_covered) for cell in self.cells])


def count_pyramid_cells(level_count: int) -> int:
    """Return 1 + 4 + … + `level_count`², the number of cells in a pyramid."""
    return level_count * (level_count + 1) * (2 * level_count + 1) // 6


def list_grid_cells(level: int) -> list[RelativeBox]:
    """Return the `level` × `level` cells of one pyramid level, in row-major order."""
    intervals = list(itertools.pairwise(index / level for index in range(level + 1)))
    return [(left, top, right, bottom) for top, bottom in intervals for left, right in intervals]


def make_context_box(theta: float) -> RelativeBox:
    """Return Θ: the box with each side moved outwards by `theta` times its width or height."""
    return -theta, -theta, 1 + theta, 1 + theta


def to_absolute_boxes(relative_box: RelativeBox, boxes: Array) -> Array:
    """Return the pixel rectangle at `relative_box` of integer `boxes`, (..., 4).

    Edges are rounded exactly as in the search, and are not clipped.
    """
    starts, stops = boxes[..., [0, 1, 0, 1]], boxes[..., [2, 3, 2, 3]]
    return np.asarray(interpolate_edge(np.array(to_fixed_point(relative_box)), starts, stops))  # type: ignore[arg-type]


class Ring(ScoreMapQuality):
    """The talk's local context: the sum of `scores` between the box and Θ(box), within the image.

    Θ moves each side outwards by `theta` times the box's width or height.
    """

    def __init__(self, scores: ArrayLike | Points, theta: float = DEFAULT_THETA) -> None:
        super().__init__(scores)
        values = self.scores.weights if isinstance(self.scores, Points) else self.scores
        if not (np.isfinite(values).all() and 0 <= theta <= 100):
            raise InputError(
                f"a ring needs finite scores, and a theta from 0 to 100; got theta={theta}"
            )
        self.theta = theta

    def get_regions(self) -> Iterator[Region]:
        yield Region(self.scores, make_context_box(self.theta))
        yield Region(self.scores, WHOLE_BOX, -1.0)


class Mask(ScoreMapQuality):
    """The sum of `scores` under the nonzero cells of a 2-D `mask`, resized to the box (§6.6)."""

    def __init__(self, scores: ArrayLike | Points, mask: ArrayLike) -> None:
        super().__init__(scores)
        self.rectangles = list(_decompose_mask(as_map(mask) != 0))
        if not self.rectangles:
            raise InputError("the mask is empty; it must have at least one nonzero cell")

    def get_regions(self) -> Iterator[Region]:
        for relative_box in self.rectangles:
            yield Region(self.scores, relative_box)

    def contains_pixels(self, result: Found, x: Array, y: Array) -> Array:
        return np.asarray(
            np.any(
                [
                    contains_points(rectangle.box, x, y)
                    for rectangle in self._locate_rectangles(result)
                ],
                axis=0,
            )
        )

    def get_outlines(self, result: Found) -> list[Array]:
        return [rectangle.corners() for rectangle in self._locate_rectangles(result)]

    def _locate_rectangles(self, result: Found) -> list[Found]:
        return [
            result._replace(box=to_absolute_boxes(relative_box, np.array(result.box)).tolist())
            for relative_box in self.rectangles
        ]


def _decompose_mask(mask: Array) -> Iterator[RelativeBox]:
    """Decompose `mask` into rectangles by merging identical runs of adjacent rows."""
    height, width = mask.shape
    top_by_run: dict[tuple[int, int], int] = {}
    for row, cells in enumerate([*mask, np.zeros(width, bool)]):
        changes = np.flatnonzero(np.diff(cells, prepend=False, append=False)).tolist()
        runs = list(zip(changes[::2], changes[1::2], strict=True))
        for (left, right), top in top_by_run.items():
            if (left, right) not in runs:
                yield left / width, top / height, right / width, row / height
        top_by_run = {run: top_by_run.get(run, row) for run in runs}
