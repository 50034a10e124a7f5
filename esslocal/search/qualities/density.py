"""The area-normalized sum."""

from collections.abc import Iterator
from typing import NamedTuple

from numpy.typing import ArrayLike

from esslocal.search.bounds.regions import build_region_bound
from esslocal.search.core.box_sets import BoxSet
from esslocal.search.core.branch_and_bound import Term
from esslocal.search.core.quality import Region, ScoreMapQuality
from esslocal.search.core.score_maps import Points
from esslocal.utils.errors import InputError
from esslocal.utils.jit import methods
from esslocal.utils.types import Size


class Density(ScoreMapQuality):
    """The sum of `scores` in the box divided by area ** `power`, for a power from 0 to 4.

    At power 1 the best single pixel is optimal, unless a `Prior` sets a minimum size.
    """

    def __init__(self, scores: ArrayLike | Points, power: float = 1.0) -> None:
        super().__init__(scores)
        if not 0 <= power <= 4:
            raise InputError(f"the power of the area must be from 0 to 4, not {power}")
        self.power = float(power)

    def build_terms(self, size: Size, angle: float) -> Iterator[Term]:
        yield DensityBound(build_region_bound([Region(self.scores)]), self.power)


@methods
class DensityBound(NamedTuple):
    """Divides the sum's bound by the minimum area if it is positive, or else by the maximum."""

    numerator: Term
    power: float

    def compute_bound(self, box_set: BoxSet) -> float:
        score: float = self.numerator.compute_bound(box_set)
        size_index = int(score < 0)
        return score / float(
            float(box_set.widths()[size_index] * box_set.heights()[size_index]) ** self.power
        )
