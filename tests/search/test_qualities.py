import math

import numba
import numpy as np
import pytest

from esslocal import search
from esslocal.box_ops import box_iou
from esslocal.search import solve
from esslocal.search.bounds import regions
from esslocal.search.core.box_sets import BoxSpace
from esslocal.search.core.branch_and_bound import run_search
from esslocal.search.core.frontier import BEST_SLOT, create_frontier
from esslocal.search.core.score_maps import to_dense
from esslocal.search.qualities import shapes
from esslocal.search.solve import build_subproblems
from esslocal.utils.errors import InputError
from tests.search.naive import (
    CASES,
    JIT_ENABLED,
    Scene,
    all_boxes,
    get_trials,
    make_pyramid_case,
    make_sum_case,
)


def approx(value):
    return pytest.approx(value, rel=1e-9, abs=1e-9)


def check_bounds(space, term, score_box, angle, box_set, visited):
    """Check the bound of `box_set` and of all its descendants, and return its best score."""
    bound = term.compute_bound(box_set)
    if space.is_leaf(box_set):
        visited.append(box_set.largest())
        score = score_box(box_set.largest(), angle)
        assert bound == approx(score)
        return score
    children = space.split_set(box_set)
    best_score = max(
        check_bounds(space, term, score_box, angle, child, visited) for child in children
    )
    assert bound >= best_score or bound == approx(best_score)
    return best_score


@pytest.mark.parametrize("name", CASES)
def test_bounds_hold_and_the_search_equals_brute_force(name, monkeypatch):
    for seed in get_trials(10 if name == "rotated" else 20):
        # Alternate between the chord bound and the sparse bound.
        monkeypatch.setattr(shapes, "_MAX_POINTS_PER_ROW", 99 * (seed % 2))
        quality, score_box = CASES[name](Scene(seed))
        best = -math.inf
        for angle, space, term in build_subproblems(quality):
            visited = []
            best = max(best, check_bounds(space, term, score_box, angle, space.get_root(), visited))
            assert sorted(visited) == sorted(all_boxes(*space))
        if best == -math.inf:
            with pytest.raises(InputError, match="allowed"):
                search.maximise(quality)
            continue
        result = search.maximise(quality)
        assert (result.score, score_box(result.box, result.angle), result.gap) == approx(
            (best, best, 0)
        )


def as_points(scores):
    y, x = np.nonzero(scores)
    return search.Points(x, y, scores[y, x], scores.shape[::-1])


@pytest.mark.parametrize("name", ["sum", "pyramid", "ring", "mask"])
def test_sweeps_over_points_bound_every_set(name, monkeypatch):
    monkeypatch.setattr(regions, "_MAX_CACHE_RESIDENT_CELLS", 0)
    for seed in get_trials(12):
        quality, score_box = CASES[name](Scene(seed))
        term = regions.build_region_bound(
            region._replace(scores=as_points(region.scores)) for region in quality.get_regions()
        )
        space = BoxSpace(*quality.size)
        check_bounds(space, term, score_box, 0, space.get_root(), [])


@pytest.mark.skipif(not JIT_ENABLED, reason="too large for plain Python")
def test_sparse_points_on_a_large_canvas_match_their_dense_maps():
    rng = np.random.default_rng(0)
    words = search.Words(*rng.integers(0, 260, (3, 150)), (300, 260))
    cells = [words.weighted(rng.integers(-3, 3, 260)) for _ in range(5)]
    assert isinstance(
        regions.build_region_bound(search.Pyramid(cells).get_regions()), regions.SweepRegionBound
    )
    results, expected = (
        list(search.several(search.Pyramid(inputs), 2))
        for inputs in (cells, list(map(to_dense, cells)))
    )
    assert results == expected


@pytest.mark.parametrize("name", ["sum", "points", "mask", "circle", "ellipse", "rotated"])
def test_evidence_removal_zeroes_the_result_shape(name):
    for seed in get_trials(30):
        quality, _ = CASES[name](Scene(seed))
        result = search.maximise(quality)
        remaining = quality.remove_evidence(lambda x, y: quality.contains_pixels(result, x, y))  # noqa: B023
        term = {angle: term for angle, _, term in build_subproblems(remaining)}[result.angle]
        assert term.compute_bound(search.BoxSet(*np.repeat(result.box, 2).tolist())) == 0


@pytest.mark.parametrize("kernel", ["chi2", "exp-chi2"])
def test_chi2_bounds_hold_with_many_points_per_word(kernel):
    for seed in get_trials(30):
        quality, score_box = CASES[kernel](Scene(seed, max_points=150))
        [(angle, space, term)] = build_subproblems(quality)
        check_bounds(space, term, score_box, angle, space.get_root(), [])


def test_a_plateau_of_empty_boxes_is_not_searched_box_by_box():
    words = search.Words([100, 300], [100, 200], [0, 1], (500, 400))
    [(_, space, term)] = build_subproblems(search.Histogram(words, [0, 0, 1]))
    frontier = create_frontier(1000, -math.inf)
    run_search(space, term, frontier, search.Budget(steps=500))
    assert frontier.is_empty()
    assert frontier.read_slot(BEST_SLOT)[1].largest() == (0, 0, 1, 1)


def test_next_best_boxes_equal_brute_force():
    for seed in get_trials(30):
        scene = Scene(seed)
        quality, score_box = make_sum_case(scene)
        allowed = np.array(all_boxes(*scene.size))
        for result in search.several(quality, 4, -100, max_overlap=0.3):
            assert result.score == approx(max(score_box(box, 0) for box in allowed))
            allowed = allowed[box_iou(allowed, np.array([result.box]))[:, 0] < 0.3]


def test_next_best_boxes_share_their_tables(monkeypatch):
    calls, build_bound = [], solve.build_region_bound
    monkeypatch.setattr(
        solve, "build_region_bound", lambda regions: calls.append(1) or build_bound(regions)
    )
    assert len(list(search.several(search.Sum(np.ones((5, 5))), 4, max_overlap=0.5))) == 4
    assert len(calls) == 1


def test_removal_stops_at_the_threshold():
    results = search.several(search.Sum([[3, -9, 1, -9, 2]]), 5, threshold=1)
    assert [(result.box, result.score) for result in results] == [
        ((0, 0, 1, 1), 3),
        ((4, 0, 5, 1), 2),
    ]


@pytest.mark.parametrize(
    "budget", [search.Budget(steps=n) for n in (0, 40, 900)] + [search.Budget(seconds=0)]
)
def test_a_budget_returns_a_feasible_box_and_a_valid_gap(budget):
    scores = np.random.default_rng(0).normal(size=(120, 150) if JIT_ENABLED else (60, 70))
    result = search.maximise(search.Sum(scores), budget)
    left, top, right, bottom = result.box
    assert result.score == approx(scores[top:bottom, left:right].sum())
    assert result.gap > 0
    assert result.score - 1e-9 <= search.best_box(scores).score <= result.score + result.gap


def test_a_full_heap_keeps_the_search_exact(monkeypatch):
    qualities = [make_pyramid_case(Scene(seed))[0] for seed in get_trials(40)]
    expected = [search.maximise(quality) for quality in qualities]
    monkeypatch.setattr(solve, "_HEAP_CAPACITY", 1)
    assert [search.maximise(quality) for quality in qualities] == expected


def test_compiled_custom_bounds_do_not_share_code():
    wide = numba.njit(lambda box_set: box_set.widths()[1] - box_set.heights()[0])
    tall = numba.njit(lambda box_set: box_set.heights()[1] - box_set.widths()[0])
    assert search.maximise(search.Custom(wide, (6, 4))).box == (0, 0, 6, 1)
    assert search.maximise(search.Custom(tall, (6, 4))).box == (0, 0, 1, 4)


TWO_WORDS = search.Words([0, 1], [0, 1], [0, 7], (2, 2))
ONES_MAP = np.ones((3, 3))


@pytest.mark.parametrize(
    ("build_quality", "message"),
    [
        (lambda: search.Sum(ONES_MAP) + search.Prior(min_size=(4, 1)), "no box is allowed"),
        (lambda: search.Prior(min_size=(4, 4), max_size=(3, 9)), "exceeds"),
        (lambda: search.Prior(aspect=(1, 0)), "deviation"),
        (lambda: search.Prior(), "image size"),
        (lambda: search.Circle(ONES_MAP * np.nan), "NaN"),
        (lambda: search.Density(ONES_MAP * np.inf), r"\+inf"),
        (lambda: search.Ring(-np.inf * ONES_MAP), "finite"),
        (lambda: search.Sum(TWO_WORDS.weighted([1, 2])), "word 7 has no weight"),
        (lambda: search.Histogram(TWO_WORDS, [1, 2]), "word 7 has no weight"),
        (lambda: search.BinaryHistogram(TWO_WORDS, np.full(8, np.nan)), "finite"),
        (lambda: search.Words([2], [0], [0], (2, 2)), "outside the 2x2"),
        (lambda: search.Pyramid([ONES_MAP] * 4), "1, 5, 14"),
        (lambda: search.Sum(ONES_MAP) + search.Ring(np.ones((2, 2))), "one canvas"),
        (lambda: search.Circle(ONES_MAP) + search.Rotated(ONES_MAP), "same shape"),
        (lambda: search.Custom(lambda _: math.nan, (2, 2)), "custom bound"),
        (lambda: search.Ring(search.Points([0], [0], [1], (10**5, 10**5))), "limit"),
    ],
)
def test_invalid_input_raises_a_specific_error(build_quality, message):
    with pytest.raises(InputError, match=message):
        search.maximise(build_quality())
