"""The geometric prior (§6.2): a penalty on a box's aspect ratio, area and position."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from esslocal.search.core.box_sets import BoxSet
from esslocal.search.core.branch_and_bound import Term
from esslocal.search.core.quality import Quality
from esslocal.utils.errors import InputError
from esslocal.utils.jit import helper, methods
from esslocal.utils.types import Size

Normal = tuple[float, float]
"""(mean, standard deviation). For aspect ratio and area, the mean is geometric."""
_UNLIMITED_SIDE = 2**31


class Prior(Quality):
    """A Gaussian log-prior, −`weight` · ½ Σ ((value − mean) / deviation)², with hard limits.

    The sum is over the properties given, each as (mean, deviation). `aspect` is width / height and
    `area` is in pixels. Both are compared by their natural logarithms, so their deviations are
    relative. `x` and `y` are the box centre in pixels. Boxes outside `min_size` and `max_size`,
    each (width, height), or outside `min_aspect` and `max_aspect`, are forbidden. Limits are
    inclusive.
    """

    def __init__(
        self,
        *,
        aspect: Normal | None = None,
        area: Normal | None = None,
        x: Normal | None = None,
        y: Normal | None = None,
        weight: float = 1.0,
        min_size: Size = (1, 1),
        max_size: Size = (_UNLIMITED_SIDE, _UNLIMITED_SIDE),
        min_aspect: float = 0.0,
        max_aspect: float = math.inf,
    ) -> None:
        if not 0 <= weight < math.inf:
            raise InputError(f"the prior's weight must be finite and 0 or more, not {weight}")
        if min_size[0] > max_size[0] or min_size[1] > max_size[1]:
            raise InputError(f"the minimum size {min_size} exceeds the maximum size {max_size}")
        if not (0 <= min_aspect <= max_aspect and max_aspect > 0):
            raise InputError(
                "the aspect ratio limits must satisfy 0 <= min_aspect <= max_aspect, and "
                f"max_aspect > 0; got min_aspect={min_aspect}, max_aspect={max_aspect}"
            )
        self.aspect_limits = float(min_aspect), float(max_aspect)
        self.term = PriorBound(
            _make_penalty("aspect", aspect, weight, logarithmic=True),
            _make_penalty("area", area, weight, logarithmic=True),
            _make_penalty("x", x, weight),
            _make_penalty("y", y, weight),
            (math.ceil(min_size[0]), math.ceil(min_size[1])),
            (int(min(max_size[0], _UNLIMITED_SIDE)), int(min(max_size[1], _UNLIMITED_SIDE))),
        )

    def build_terms(self, size: Size, angle: float) -> Iterator[Term]:
        yield self.term
        if self.aspect_limits != (0, math.inf):
            yield AspectLimits(*self.aspect_limits, self.term.min_size, self.term.max_size)


def _make_penalty(
    name: str, normal: Normal | None, weight: float, logarithmic: bool = False
) -> tuple[float, float]:
    """Return (mean, coefficient) of the penalty coefficient · (value − mean)²."""
    mean, deviation = normal or (1.0, math.inf)
    if not (deviation > 1e-100 and math.isfinite(mean) and (mean > 0 or not logarithmic)):
        raise InputError(
            f"the prior's {name} needs a finite mean{' above 0' if logarithmic else ''} "
            f"and a deviation above 0; got {normal}"
        )
    return float(mean), weight / 2 / deviation**2


@helper
def _clip_value(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


@helper
def _minimize_log_penalty(penalty: tuple[float, float], low: float, high: float) -> float:
    mean, coefficient = penalty
    if not coefficient or low <= mean <= high:
        return 0.0
    return coefficient * math.log(_clip_value(mean, low, high) / mean) ** 2


@helper
def _minimize_penalty(penalty: tuple[float, float], low: float, high: float) -> float:
    mean, coefficient = penalty
    return coefficient * (_clip_value(mean, low, high) - mean) ** 2


@helper
def _clip_sides(box_set: BoxSet, min_size: Size, max_size: Size) -> tuple[int, int, int, int]:
    """Return the minimum and maximum width, then height, of the members within the size limits."""
    (w0, w1), (h0, h1) = box_set.widths(), box_set.heights()
    return max(w0, min_size[0]), min(w1, max_size[0]), max(h0, min_size[1]), min(h1, max_size[1])


@methods
class AspectLimits(NamedTuple):
    """Forbids a set in which no box within the size limits has an allowed width / height."""

    min_aspect: float
    max_aspect: float
    min_size: Size
    max_size: Size

    def compute_bound(self, box_set: BoxSet) -> float:
        w0, w1, h0, h1 = _clip_sides(box_set, self.min_size, self.max_size)
        is_allowed = h0 <= h1 and w1 / h0 >= self.min_aspect and w0 / h1 <= self.max_aspect
        return 0.0 if is_allowed else -math.inf


@methods
class PriorBound(NamedTuple):
    """Bounds the prior by minimizing each penalty over its property's range in the set."""

    aspect: tuple[float, float]
    area: tuple[float, float]
    x: tuple[float, float]
    y: tuple[float, float]
    min_size: Size
    max_size: Size

    def compute_bound(self, box_set: BoxSet) -> float:
        w0, w1, h0, h1 = _clip_sides(box_set, self.min_size, self.max_size)
        if w0 > w1 or h0 > h1:
            return -math.inf
        l0, l1, t0, t1, r0, r1, b0, b1 = box_set
        return -(
            _minimize_log_penalty(self.aspect, w0 / h1, w1 / h0)
            + _minimize_log_penalty(self.area, float(w0 * h0), float(w1 * h1))
            + _minimize_penalty(self.x, (l0 + r0) / 2, (l1 + r1) / 2)
            + _minimize_penalty(self.y, (t0 + b0) / 2, (t1 + b1) / 2)
        )
