"""Terms that combine other terms: their sum, and their product with a constant."""

import math
from typing import NamedTuple

from esslocal.search.core.box_sets import BoxSet
from esslocal.search.core.branch_and_bound import Term
from esslocal.utils.jit import methods


@methods
class TermSum(NamedTuple):
    """The sum of two terms, whose upper bound is the sum of their upper bounds."""

    first: Term
    second: Term

    def compute_bound(self, box_set: BoxSet) -> float:
        score: float = self.first.compute_bound(box_set)
        return score if score == -math.inf else score + self.second.compute_bound(box_set)


@methods
class ScaledTerm(NamedTuple):
    """A term times a `factor` of 0 or more. A forbidden box stays forbidden, even at 0."""

    term: Term
    factor: float

    def compute_bound(self, box_set: BoxSet) -> float:
        score: float = self.term.compute_bound(box_set)
        return score if score == -math.inf else self.factor * score
