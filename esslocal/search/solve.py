"""Maximization of any quality function: the best box, and the k best boxes (§5.3)."""

import functools
import math
import time
from collections.abc import Iterable, Iterator

from esslocal.search.bounds.regions import build_region_bound
from esslocal.search.core.box_sets import BoxSpace
from esslocal.search.core.branch_and_bound import (
    UNLIMITED_BUDGET,
    Budget,
    Term,
    run_search,
)
from esslocal.search.core.frontier import BEST_SLOT, create_frontier, get_upper_bound
from esslocal.search.core.quality import Quality
from esslocal.search.core.score_maps import Found, Points
from esslocal.search.core.terms import ScaledTerm, TermSum
from esslocal.search.max_subarray.best_box import Method, best_box, best_box_of_points
from esslocal.search.qualities.custom import Custom, run_checked_search
from esslocal.search.qualities.iou import Apart, as_iou_limit
from esslocal.search.qualities.linear import Sum
from esslocal.utils.errors import InputError
from esslocal.utils.types import Box

_HEAP_CAPACITY = 2**14
"""Without a budget: a small heap finishes the search sooner."""
_BUDGETED_HEAP_CAPACITY = 2**20
"""With a budget: a large heap reduces the optimality gap sooner."""
_ROTATION_MARGIN_FRACTION = 0.21
"""Before rotation by 45°, a box in the image can extend past it by (√2 − 1) / 2 of its side."""
_NO_BOX_MESSAGE = (
    "no box is allowed: check the size and aspect ratio limits, and the cells that are -inf"
)


Subproblem = tuple[float, BoxSpace, Term]
"""A rotation angle in degrees, the search space at that angle, and the term to maximize."""


def build_subproblems(quality: Quality) -> Iterator[Subproblem]:
    """Yield one subproblem per angle of `quality`, with all its parts combined into one term."""
    if quality.size is None:
        raise InputError(
            "no part of this quality function defines the image size; add a part with scores "
            "or words, or pass size to Custom"
        )
    linear_terms = list(_build_linear_terms(quality))
    for angle in quality.angles:
        # Sorted, so that a + b and b + a have one Numba type and share their machine code.
        terms = [
            term if part.scale_factor == 1 else ScaledTerm(term, part.scale_factor)
            for part in quality.parts
            for term in part.build_terms(quality.size, angle)
        ]
        terms.sort(key=lambda term: type(term).__name__)
        margin = math.ceil(_ROTATION_MARGIN_FRACTION * max(quality.size)) if angle else 0
        if not terms + linear_terms:
            raise InputError("every part of this quality function has weight zero")
        yield (
            angle,
            BoxSpace(*quality.size, margin),
            functools.reduce(TermSum, terms + linear_terms),
        )


def _build_linear_terms(quality: Quality) -> Iterator[Term]:
    """Yield one term for the scaled regions of all parts, and one for those with a factor of 0."""
    regions, zeroed_regions = [], []
    for part in quality.parts:
        for region in part.get_regions():
            if part.scale_factor == 0:
                zeroed_regions.append(region)  # Their -inf cells still forbid boxes.
            else:
                regions.append(region._replace(factor=part.scale_factor * region.factor))
    if regions:
        yield build_region_bound(regions)
    if zeroed_regions:
        yield ScaledTerm(build_region_bound(zeroed_regions), 0.0)


def maximise(quality: Quality, budget: Budget = UNLIMITED_BUDGET, method: Method = "rows") -> Found:
    """Return the box with the highest score under `quality`.

    If `budget` runs out first, the result is the best box so far, with its optimality gap. `method`
    selects the algorithm for a plain `Sum` without a budget, as in `best_box`. Raises `InputError`
    if every box is forbidden.
    """
    result = _find_best_above(-math.inf, quality, build_subproblems(quality), budget, method)
    if result is None:
        raise InputError(_NO_BOX_MESSAGE)
    return result


def several(
    quality: Quality,
    count: int,
    threshold: float | None = None,
    max_overlap: float | None = None,
    budget: Budget = UNLIMITED_BUDGET,
    method: Method = "rows",
) -> Iterator[Found]:
    """Yield up to `count` boxes that score above `threshold`, by one search per box.

    `threshold` defaults to zero. With the default, the first box is yielded whatever its score,
    unless `quality` is a plain sum over points.

    By default, the evidence inside each box is removed before the next search. With `max_overlap`
    it is kept, and the next box is the best one whose IoU with every earlier box is below
    `max_overlap`. `budget` and `method` apply to each search, as in `maximise`.
    """
    iou_limit = None if max_overlap is None else as_iou_limit(max_overlap, "max_overlap")
    is_first_exempt = threshold is None and not (
        isinstance(quality, Sum) and isinstance(quality.scores, Points)
    )
    boxes: list[Box] = []
    lower_bound = threshold or 0.0
    subproblems = build_subproblems(quality) if iou_limit is None else _CachedSubproblems(quality)
    result = _find_best_above(
        -math.inf if is_first_exempt else lower_bound, quality, subproblems, budget, method
    )
    if is_first_exempt and not result:
        raise InputError(_NO_BOX_MESSAGE)
    while result and len(boxes) < count:
        yield result
        boxes.append(result.box)
        if len(boxes) == count:
            return
        if iou_limit is None:
            quality = quality.remove_evidence(functools.partial(quality.contains_pixels, result))
            result = _find_best_above(
                lower_bound, quality, build_subproblems(quality), budget, method
            )
        else:
            iou_constraint = Apart(boxes, iou_limit).term
            constrained_subproblems = (
                (angle, space, TermSum(iou_constraint, term)) for angle, space, term in subproblems
            )
            result = _solve_subproblems(lower_bound, quality, constrained_subproblems, budget)


class _CachedSubproblems:
    """The subproblems of a quality function, for repeated iteration.

    Their tables are built once, unless there are several angles, which would take too much memory.
    """

    def __init__(self, quality: Quality) -> None:
        self.quality, self.cached = quality, list[Subproblem]()

    def __iter__(self) -> Iterator[Subproblem]:
        if len(self.quality.angles) > 1:
            return build_subproblems(self.quality)
        self.cached = self.cached or list(build_subproblems(self.quality))
        return iter(self.cached)


def _find_best_above(
    lower_bound: float,
    quality: Quality,
    subproblems: Iterable[Subproblem],
    budget: Budget,
    method: Method,
) -> Found | None:
    """Return the best box that scores above `lower_bound`, or None.

    `subproblems` is lazy, and is not consumed if the maximum subarray search finds the result.
    """
    if isinstance(quality, Sum) and quality.scale_factor > 0 and budget == UNLIMITED_BUDGET:
        scores = quality.scores
        if isinstance(scores, Points):
            result = best_box_of_points(scores.x, scores.y, scores.weights, method)
        else:
            result = best_box(scores, method)
        if result and quality.scale_factor != 1:
            result = result._replace(score=quality.scale_factor * result.score)
        if result or lower_bound >= 0:
            return result if result and result.score > lower_bound else None
    return _solve_subproblems(lower_bound, quality, subproblems, budget)


def _solve_subproblems(
    lower_bound: float, quality: Quality, subproblems: Iterable[Subproblem], budget: Budget
) -> Found | None:
    """Run branch and bound on each subproblem in turn, with one budget and one best score."""
    custom_parts = [part for part in quality.parts if isinstance(part, Custom)]
    best, lower_bound, upper_bound = None, float(lower_bound), -math.inf
    for angle, space, term in subproblems:
        frontier = create_frontier(
            _HEAP_CAPACITY if budget == UNLIMITED_BUDGET else _BUDGETED_HEAP_CAPACITY, lower_bound
        )
        start_time = time.perf_counter()
        if custom_parts:
            step_count = run_checked_search(custom_parts, space, term, frontier, budget)
        else:
            step_count = run_search(space, term, frontier, budget)
        budget = Budget(
            budget.seconds - (time.perf_counter() - start_time), budget.steps - step_count
        )
        upper_bound = max(upper_bound, get_upper_bound(frontier))
        if frontier.bounds[BEST_SLOT] > lower_bound:
            lower_bound = float(frontier.bounds[BEST_SLOT])
            left, top, right, bottom = frontier.sets[BEST_SLOT, ::2].tolist()
            best = Found((left, top, right, bottom), lower_bound + 0.0, angle=angle)
    return best and best._replace(gap=upper_bound - lower_bound)
