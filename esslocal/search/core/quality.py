"""Base classes of the public quality functions, which can be added and scaled."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

from numpy.typing import ArrayLike

from esslocal.box_ops import contains_points
from esslocal.search.core.branch_and_bound import Term
from esslocal.search.core.score_maps import (
    Found,
    PixelPredicate,
    Points,
    Scores,
    Words,
    as_scores,
    erase_scores,
    get_canvas_size,
)
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array, Size

RelativeBox = tuple[float, float, float, float]
"""(left, top, right, bottom) of a rectangle, as fractions of a box's width and height."""
WHOLE_BOX: RelativeBox = (0.0, 0.0, 1.0, 1.0)


class Region(NamedTuple):
    """A linear term: `factor` times the sum of `scores` in a rectangle relative to the box."""

    scores: Scores
    relative_box: RelativeBox = WHOLE_BOX
    factor: float = 1.0


class Quality:
    """A function that scores every box. Subclasses yield regions, terms, or both."""

    size: Size | None = None
    """The canvas (width, height) in pixels, if this function's data defines it."""
    angles: Sequence[float] = (0.0,)
    """The rotation angles to search, in degrees."""
    scale_factor = 1.0
    """The constant by which the search multiplies this function's regions and terms."""
    __array_ufunc__ = None  # Makes a NumPy scalar defer to `__rmul__`.

    @property
    def parts(self) -> tuple[Quality, ...]:
        return (self,)

    def get_regions(self) -> Iterator[Region]:
        """Yield the linear terms. Those of all parts are merged, so they cancel before bounding."""
        yield from ()

    def build_terms(self, size: Size, angle: float) -> Iterator[Term]:
        """Yield the terms that compute their own bound, on a canvas of `size` at `angle`."""
        yield from ()

    def contains_pixels(self, result: Found, x: Array, y: Array) -> Array:
        """Return a mask of the pixels at `x` and `y` (broadcast) that are inside `result`."""
        return contains_points(result.box, x, y)

    def get_outlines(self, result: Found) -> list[Array]:
        """Return the polygons that outline `result`, each as (n, 2) coordinates (x, y)."""
        return [result.corners()]

    def remove_evidence(self, is_covered: PixelPredicate) -> Quality:
        """Return this function without the evidence at the pixels that `is_covered` selects."""
        return self

    def _copy_with(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def __add__(self, other: Quality) -> Quality:
        return CompositeQuality(*self.parts, *other.parts)

    def __mul__(self, factor: float) -> Quality:
        """Scale by a constant. A negative one is valid only for sums over rectangles."""
        if isinstance(factor, Quality):
            return NotImplemented
        if not math.isfinite(scale_factor := self.scale_factor * float(factor)):
            raise InputError(f"a quality function's factor must be finite, not {factor}")
        if factor < 0 and type(self).build_terms is not Quality.build_terms:
            raise InputError(
                f"the factor of {type(self).__name__} must be 0 or more, not {factor}: a negative "
                "factor would turn its upper bound into a lower bound"
            )
        return self._copy_with(scale_factor=scale_factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Quality:
        return self * (1 / divisor)

    def __neg__(self) -> Quality:
        return self * -1

    def __sub__(self, other: Quality) -> Quality:
        return self + -other


class ScoreMapQuality(Quality):
    """A quality function of one (height, width) score map, or of weighted points."""

    size: Size

    def __init__(self, scores: ArrayLike | Points) -> None:
        self.scores = as_scores(scores)
        self.size = get_canvas_size(self.scores)

    def remove_evidence(self, is_covered: PixelPredicate) -> Quality:
        return self._copy_with(scores=erase_scores(self.scores, is_covered))


class WordQuality(Quality):
    """A quality function of visual words."""

    size: Size

    def __init__(self, words: Words) -> None:
        self.words, self.size = words, words.size

    def remove_evidence(self, is_covered: PixelPredicate) -> Quality:
        return self._copy_with(words=self.words.remove_evidence(is_covered))


class CompositeQuality(Quality):
    """The sum of several quality functions, which must agree on canvas, shape and angles."""

    def __init__(self, *parts: Quality) -> None:
        sizes = {part.size for part in parts if part.size}
        if len(sizes) > 1:
            raise InputError(f"added parts must share one canvas; got the sizes {sorted(sizes)}")
        shapes = [
            part for part in parts if type(part).contains_pixels is not Quality.contains_pixels
        ]
        if len({(type(shape), tuple(shape.angles)) for shape in shapes}) > 1:
            raise InputError(
                "added parts must have the same shape and angles; got "
                f"{[(type(shape).__name__, list(shape.angles)) for shape in shapes]}"
            )
        self._parts, self._shape = parts, shapes[0] if shapes else Quality()
        self.size, self.angles = next(iter(sizes), None), self._shape.angles

    @property
    def parts(self) -> tuple[Quality, ...]:
        return self._parts

    def __mul__(self, factor: float) -> Quality:
        return CompositeQuality(*(part * factor for part in self._parts))

    __rmul__ = __mul__

    def contains_pixels(self, result: Found, x: Array, y: Array) -> Array:
        return self._shape.contains_pixels(result, x, y)

    def get_outlines(self, result: Found) -> list[Array]:
        return self._shape.get_outlines(result)

    def remove_evidence(self, is_covered: PixelPredicate) -> Quality:
        return CompositeQuality(*(part.remove_evidence(is_covered) for part in self._parts))
