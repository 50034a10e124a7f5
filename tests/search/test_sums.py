import numpy as np
import pytest

from esslocal import search
from esslocal.formats.search_inputs.ess import read_points, read_weights
from esslocal.search import best_box, best_box_of_points, best_boxes
from esslocal.search.core.fixed_point import FixedPointScale
from esslocal.search.max_subarray import best_box as best_box_module
from esslocal.search.max_subarray import row_intervals
from esslocal.search.max_subarray.best_box import METHODS
from esslocal.utils.errors import InputError
from tests.search.naive import JIT_ENABLED, compute_max_sum, get_trials


def make_edge_case_map(rng, max_side):
    shape = rng.integers(1, max_side, 2)
    noise, cells = rng.normal(-rng.random() / 3, 1, shape), np.indices(shape)
    variants = [
        noise,
        noise.round(),
        noise.round() * (rng.random(shape) < 0.15),
        -abs(noise),
        noise[:1],
        noise * 0,
        noise * 0 + 1,
        (-1.0) ** cells.sum(0),
        (-1.0) ** cells.sum(0) + 1e-7 * noise,
        np.where((rng.random(shape) < 0.1) & (cells.sum(0) > 0), -np.inf, noise),
        np.where((rng.random(shape) < 0.1) & (cells.sum(0) > 0), -1e30, noise),
        noise * 10.0 ** rng.integers(-12, 3, shape),
        noise.round() + 2.0**-40 * rng.integers(-1, 2, shape),
        noise.round(1) * (rng.random(shape) < 0.01),
        np.where(noise > 0, 1, -1e4) * rng.random(shape),
        (-1.0) ** cells[0] + 0.01 * noise.round(),
        1.0 * (np.hypot(*(cells.T - rng.random(2) * shape).T) < 0.3 * shape.min()),
        np.where(noise > 1, 1, 2.0 ** -rng.integers(45, 65) * rng.normal(size=shape).round()),
    ]
    return variants[rng.integers(len(variants))]


def assert_methods_agree(run_method):
    first, *others = (run_method(method) for method in METHODS)
    assert others == [first] * len(others)
    return first


@pytest.fixture(params=["32 bits first", "64 bits"])
def _precision(request, monkeypatch):
    """Force the int64 search in one variant, since the int32 search decides most maps."""
    if request.param == "64 bits":
        monkeypatch.setattr(row_intervals, "_SCAN_CELLS_PER_WEIGHT", 0)
        monkeypatch.setattr(
            best_box_module, "_search_map_int32", lambda cells: search.Found(None, 0)
        )
        monkeypatch.setattr(best_box_module, "_search_points_int32", lambda *points: (None, 0))


@pytest.mark.usefixtures("_precision")
def test_maps_equal_brute_force():
    rng = np.random.default_rng(0)
    for _ in get_trials(2000):
        scores = make_edge_case_map(rng, 9)
        result = assert_methods_agree(lambda method: best_box(scores, method))  # noqa: B023
        left, top, right, bottom = result.box
        assert scores[top:bottom, left:right].size
        assert result.score == pytest.approx(scores[top:bottom, left:right].sum(), rel=1e-13)
        assert result.score == pytest.approx(compute_max_sum(scores), abs=1e-9)


@pytest.mark.usefixtures("_precision")
def test_points_equal_brute_force_and_the_box_is_tight():
    rng = np.random.default_rng(1)
    for trial in get_trials(2000):
        x, y = rng.integers(0, 8, (2, rng.integers(0, 30)))
        weights = rng.normal(-0.2, 1, len(x)).round(trial % 3)
        scores = np.zeros((8, 8))
        np.add.at(scores, (y, x), weights)
        x, y = x * rng.choice([1, 10**9]) - 5, y * 3
        result = assert_methods_agree(lambda method: best_box_of_points(x, y, weights, method))  # noqa: B023
        assert (result.score if result else 0) == pytest.approx(
            max(compute_max_sum(scores), 0), abs=1e-9
        )
        if result:
            inside = search.Quality().contains_pixels(result, x, y)
            assert result.box == (
                x[inside].min(),
                y[inside].min(),
                x[inside].max() + 1,
                y[inside].max() + 1,
            )


@pytest.mark.usefixtures("_precision")
def test_methods_agree_on_maps_that_overflow_the_caches():
    rng = np.random.default_rng(2)
    for _ in get_trials(120):
        scores = make_edge_case_map(rng, 220 if JIT_ENABLED else 80)
        y, x = np.nonzero(scores)
        dense, sparse = best_box(scores), best_box_of_points(x, y, scores[y, x])
        assert dense.box == best_box(scores, "scan").box
        assert sparse == best_box_of_points(x, y, scores[y, x], "scan")
        assert (sparse.score if sparse else 0) == pytest.approx(max(dense.score, 0))


def test_tall_noise_falls_back_to_the_int64_search():
    scores = np.random.default_rng(8).normal(size=(700, 9) if JIT_ENABLED else (200, 2))
    assert best_box(scores) == best_box(scores, "scan")


@pytest.mark.parametrize("transposed", [False, True])
def test_a_small_object_is_tight_though_many_rows_tie(transposed):
    scores = np.full((40, 150), -1.0)
    scores[8:30, 60:70], scores[8:30, 0] = 0, 0.01
    scores[15:19, 63:66] = 1
    box = best_box(scores.T if transposed else scores).box
    assert box == ((15, 63, 19, 66) if transposed else (63, 15, 66, 19))


def test_a_batch_matches_separate_searches(monkeypatch):
    monkeypatch.setattr(best_box_module, "_CELLS_PER_BATCH", 500)
    rng = np.random.default_rng(4)
    maps = np.array(
        [np.resize(make_edge_case_map(rng, 30), (17, 12)) for _ in get_trials(300)], np.float32
    )
    expected = [best_box(score_map, "scan")[:2] for score_map in maps]
    boxes, scores = best_boxes(maps)
    assert list(zip(map(tuple, boxes), scores, strict=True)) == expected
    assert [array.shape for array in best_boxes(maps[:0])] == [(0, 4), (0,)]


def test_a_sparse_map_breaks_ties_as_a_dense_one(monkeypatch):
    monkeypatch.setattr(best_box_module, "_MAX_ALWAYS_DENSE_CELLS", 0)
    rng = np.random.default_rng(5)
    for _ in get_trials(500):
        shape = rng.integers(15, 30, 2)
        scores = rng.choice([0, 1, -2, -np.inf], shape, p=[0.988, 0.005, 0.005, 0.002])
        assert best_box(scores) == best_box(scores, "scan")


@pytest.mark.skipif(not JIT_ENABLED, reason="too large for plain Python")
def test_a_long_thin_map():
    scores = np.random.default_rng(3).normal(size=(3, 70_000))
    assert best_box(scores) == best_box(scores, "scan")


@pytest.mark.parametrize("scale", [1e-320, 1e-200, 1e200])
def test_any_magnitude(scale):
    assert best_box(np.array([[2, -1, 3, -9, 1]]) * scale).box == (0, 0, 3, 1)
    rng = np.random.default_rng(6)
    for _ in get_trials(200):
        scores = rng.integers(-9, 9, (12, 20))
        power = 2.0 ** np.frexp(scale)[1]
        assert best_box(scores * power).box == best_box(scores, "scan").box


def test_weights_round_to_the_nearest_unit():
    rng = np.random.default_rng(7)
    weights = np.append(rng.uniform(-1, 1, 500) * 2.0 ** rng.integers(0, 62, 500), [0.5, -1.5, 2.5])
    assert [
        FixedPointScale(-np.inf, 0.25).quantize_weight(weight / 4) for weight in weights
    ] == list(map(round, weights))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.float16, ">f4", np.longdouble])
def test_any_real_type_and_layout(dtype):
    scores = np.array([[0, 0, 0], [0, 1, 1]], dtype).T
    scores.flags.writeable = False
    assert best_box(scores)[:2] == ((1, 1, 2, 3), 2)


def test_masked_arrays_forbid_their_cells():
    assert best_box(np.ma.array([[1, 5, 2]], mask=[[0, 1, 0]])).box == (2, 0, 3, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: best_box([[1, np.nan]]), "NaN"),
        (lambda: best_box([[-1, np.nan]]), "NaN"),
        (lambda: best_box([[np.inf, -np.inf]]), r"\+inf"),
        (lambda: best_box([[-np.inf]]), "every cell"),
        (lambda: best_box([1, 2]), "shape"),
        (lambda: best_boxes([[1, 2]]), "shape"),
        (lambda: best_boxes([[[1]], [[np.nan]]]), "NaN"),
        (lambda: best_box(np.pad([[np.nan]], 99)), "NaN"),
        (lambda: best_box([[1j]]), "real numbers"),
        (lambda: best_box([[1]], "fast"), "choose from"),
        (lambda: best_box_of_points([0.5], [np.nan], [1]), "y must be finite"),
        (lambda: best_box_of_points([0, 1], [0], [1]), "equally long"),
    ],
)
def test_invalid_input_raises_a_specific_error(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.skipif(not JIT_ENABLED, reason="too large for plain Python")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("points", "weights", "size", "scores"),
    [
        ("cow", "cow", (368, 272), [10978.8779297]),
        ("car", "car-l1", (151, 101), [1.51183950901, 0.286267101765, 0.138369500637]),
        ("test_corners", "test_corners", (5, 5), [1.4, 1.3, 1.2, 1.1]),
    ],
)
def test_the_authors_examples(shared, method, points, weights, size, scores):
    words = search.Words(*read_points(shared / f"ess-examples/{points}.clst"), size)
    quality = search.Sum(words.weighted(read_weights(shared / f"ess-examples/{weights}.weight")))
    results = search.several(quality, len(scores), method=method)
    assert [result.score for result in results] == pytest.approx(scores, rel=1e-6)
