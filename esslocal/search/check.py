"""A checker for the bounds of user-defined quality functions."""

import math
from collections.abc import Callable

from esslocal.search.core.bound_checks import (
    RELATIVE_TOLERANCE,
    InvalidBoundError,
    check_ancestors,
    sample_boxes,
    to_leaf,
)
from esslocal.search.core.quality import Quality
from esslocal.search.qualities.custom import BoundFunction, Custom
from esslocal.search.solve import build_subproblems
from esslocal.utils.errors import InputError
from esslocal.utils.types import Box, Size


def check_bound(
    bound: BoundFunction | Quality,
    size: Size | None = None,
    score: Callable[[Box], float] | None = None,
    box_count: int = 5000,
    seed: int = 0,
) -> None:
    """Raise an `InputError` with a counterexample if `bound` is not a valid bound.

    Each box's score is compared with the bound of every set that contains it in the search tree.

    Parameters
    ----------
    bound
        A function as for `Custom`, or any quality function.
    size
        The canvas (width, height), unless `bound` is a quality function that defines it.
    score
        A reference implementation that scores one (left, top, right, bottom) box. If it is given,
        the bound of each single box must equal it.
    box_count
        The number of random boxes to check. The check is exhaustive if the canvas has no more
        boxes than this: by default, up to 11 × 11 pixels.
    seed
        The seed of the random boxes.
    """
    if box_count < 1:
        raise InputError(f"box_count must be 1 or more, not {box_count}")
    quality = bound if isinstance(bound, Quality) else Custom(bound)
    if size is not None:
        quality += Custom(_bound_zero, size)
    for _, space, term in build_subproblems(quality):
        for box in sample_boxes(space, box_count, seed):
            if score:
                actual, expected = term.compute_bound(to_leaf(box)), float(score(box))
                if not math.isclose(actual, expected, rel_tol=RELATIVE_TOLERANCE, abs_tol=1e-9):
                    raise InvalidBoundError(
                        f"the bound of a single box must equal its score: for {box} it is "
                        f"{actual:.8g}, but score returns {expected:.8g}"
                    )
            check_ancestors(space, term, box)


def _bound_zero(box_set: object) -> float:
    return 0.0
