"""Tensors, fractional coordinates, and arithmetic on quality functions."""

import itertools

import numpy as np
import pytest

from esslocal import search
from esslocal.box_ops import contains_points
from esslocal.utils.errors import InputError
from tests.search.naive import JIT_ENABLED, get_trials

SCORES = np.random.default_rng(0).integers(-9, 8, (2, 6, 7)).astype(np.float32)


@pytest.mark.skipif(not JIT_ENABLED, reason="the conversion does not depend on the JIT")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_tensors_that_require_gradients_give_the_same_result_as_arrays(dtype):
    torch = pytest.importorskip("torch")
    maps = torch.tensor(SCORES, dtype=getattr(torch, dtype), requires_grad=True)
    expected = search.best_box(SCORES[0])
    assert search.best_box(maps[0]) == search.best_box(maps[0].to_sparse()) == expected
    assert search.maximise(search.Sum(maps[0]) + search.Prior()) == expected
    for stack in maps, list(maps):
        assert search.best_boxes(stack)[0].tolist() == search.best_boxes(SCORES)[0].tolist()
    assert search.best_box_of_points(*maps[0, :3]) == search.best_box_of_points(*SCORES[0, :3])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fractional_points_equal_brute_force(dtype):
    for seed in get_trials(20):
        rng = np.random.default_rng(seed)
        (x, y), weights = rng.uniform(-1, 1, (2, 8)).round(1).astype(dtype), rng.normal(size=8)
        x_ranges, y_ranges = (
            itertools.combinations([*np.unique(values), 2], 2) for values in (x, y)
        )
        expected = max(
            weights[contains_points((left, top, right, bottom), x, y)].sum()
            for (left, right), (top, bottom) in itertools.product(x_ranges, y_ranges)
        )
        result = search.best_box_of_points(x, y, weights)
        is_inside = contains_points(result.box, x, y)
        assert (result.score, weights[is_inside].sum()) == pytest.approx((expected, expected))
        x, y = x[is_inside], y[is_inside]
        assert result.box == pytest.approx((x.min(), y.min(), x.max(), y.max()), abs=1e-6)


def test_fractional_points_on_a_canvas_belong_to_their_pixels():
    points = search.Points([0.9, 2.1, 4.99], [1.5, 2.7, 0], [1, 2, -1], (5, 4))
    assert search.maximise(search.Sum(points))[:2] == ((0, 1, 3, 3), 3)
    with pytest.raises(InputError, match="outside"):
        search.Points([-0.2], [0], [1], (5, 4))


def test_operators_scale_every_part_and_leave_their_operands_unchanged():
    first, second = map(search.Sum, SCORES)
    assert search.maximise((first - second * 3) / 2) == search.best_box(
        (SCORES[0] - 3 * SCORES[1]) / 2
    )
    assert list(search.several(2 * first, 3, 9)) == list(
        search.several(search.Sum(2 * SCORES[0]), 3, 9)
    )
    assert search.maximise(first) == search.best_box(SCORES[0])


@pytest.mark.parametrize(
    ("build_quality", "message"),
    [
        (lambda: -2 * search.Density(SCORES[0]), "Density must be 0 or more"),
        (lambda: search.Sum(SCORES[0]) - search.Prior(), "Prior must be 0 or more"),
        (lambda: search.Sum(SCORES[0]) * np.nan, "must be finite"),
        (lambda: -search.Sum([[1, -np.inf]]), r"\+inf"),
        (lambda: search.Prior(min_aspect=2, max_aspect=1), "min_aspect=2"),
        (lambda: search.Sum(SCORES[0]) + search.Prior(min_aspect=7.5), "no box is allowed"),
    ],
)
def test_invalid_factors_and_limits_are_rejected(build_quality, message):
    with pytest.raises(InputError, match=message):
        search.maximise(build_quality())
