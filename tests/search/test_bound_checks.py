import math

import numba
import numpy as np
import pytest

from esslocal import search
from esslocal.search.core.bound_checks import sample_boxes
from esslocal.search.core.box_sets import BoxSpace
from esslocal.utils.errors import InputError
from tests.search.naive import all_boxes

SCORES = np.random.default_rng(0).normal(size=(30, 40))


def sum_box(box):
    left, top, right, bottom = box
    return SCORES[top:bottom, left:right].sum()


def bound_sum(box_set):
    left, top, right, bottom = box_set.largest()
    inner_left, inner_top, inner_right, inner_bottom = box_set.smallest()
    inner = SCORES[inner_top:inner_bottom, inner_left:inner_right]
    return SCORES[top:bottom, left:right].clip(0).sum() + inner.clip(max=0).sum()


def reward_one_box(box_set):
    """An invalid bound, whose only counterexample is the box (3, 2, 5, 4)."""
    return 1.0 if box_set.largest() == box_set.smallest() == (3, 2, 5, 4) else 0.0


@pytest.mark.parametrize(
    "bound",
    [
        lambda box_set: sum_box(box_set.largest()),
        lambda box_set: -box_set.widths()[1],
        lambda box_set: 0 if box_set.widths()[1] < 9 else -math.inf,
    ],
)
def test_an_invalid_bound_raises_an_error(bound):
    with pytest.raises(InputError, match=r"not an upper bound: .* BoxSet\(.* scores"):
        search.maximise(2 * search.Custom(bound, (40, 30)))
    with pytest.raises(InputError, match="not an upper bound"):
        search.check_bound(bound, (40, 30))


@pytest.mark.parametrize("bound", [reward_one_box, numba.njit(reward_one_box)])
def test_the_search_reports_a_counterexample_that_random_boxes_miss(bound):
    scores = np.full((30, 40), -1.0)
    scores[2:4, 3:5] = 1
    with pytest.raises(InputError, match=r"the box \(3, 2, 5, 4\) in that set scores 1"):
        search.maximise(search.Sum(scores) + search.Custom(bound))


def test_the_checker_is_exhaustive_on_a_small_canvas():
    assert sorted(sample_boxes(BoxSpace(4, 3, 1), 999)) == sorted(all_boxes(4, 3, 1))
    with pytest.raises(InputError, match=r"\(3, 2, 5, 4\)"):
        search.check_bound(reward_one_box, (6, 6))


def test_the_checker_compares_single_boxes_with_a_reference():
    search.check_bound(bound_sum, (40, 30), sum_box, box_count=50)
    search.check_bound(search.Sum(SCORES), score=sum_box, box_count=20)
    with pytest.raises(InputError, match="must equal its score"):
        search.check_bound(lambda box_set: bound_sum(box_set) + 1, (40, 30), sum_box)


def test_a_valid_bound_may_be_higher_for_a_subset():
    def bound(box_set):
        return bound_sum(box_set) + (box_set.left_hi - box_set.left_lo) % 2 * 1000

    result = search.maximise(search.Custom(bound, (9, 8)))
    assert result.box == search.best_box(SCORES[:8, :9]).box
