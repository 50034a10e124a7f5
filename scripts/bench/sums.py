"""The searches for a plain sum: real maps beside the peers, then hard maps beside Algorithm 1."""

from functools import partial

import cv2
import numpy as np

import esslocal
from esslocal.search.core.score_maps import to_dense
from esslocal.search.max_subarray.best_box import METHODS
from scripts.bench import peers
from scripts.bench.maps import sample_real_cases
from scripts.bench.timing import (
    COMPARISON_HEADER,
    format_comparison,
    format_score_agreement,
    measure_interleaved,
    print_table,
    time_call,
)


def get_scores(results):
    return [max(result.score, 0) if result else 0 for result in results]


def _format_peer_rows(work, peer, peer_seconds, our_seconds, agreement):
    if peer == "authors":
        return [format_comparison(work, "The authors' C++", peer_seconds, our_seconds, agreement)]
    search_seconds, total_seconds = (None, None) if peer_seconds is None else peer_seconds.T
    return [
        format_comparison(work, "I-ESS, given its tables", search_seconds, our_seconds, agreement),
        format_comparison(work, "I-ESS, building them", total_seconds, our_seconds, agreement),
    ]


def measure_real_maps(options):
    first, _ = time_call(lambda: esslocal.best_box_of_points(*np.arange(900).reshape(3, -1)))
    if not options.runs:
        return print_table(
            "Real maps", COMPARISON_HEADER, [format_comparison("Point maps", "VOC2007", None, None)]
        )
    cases = sample_real_cases(options.runs, options.count)
    points = [words.weighted(weights[0]) for words, weights in cases]
    arrays = [to_dense(score_map) for score_map in points]
    smooth = [cv2.GaussianBlur(score_map, (0, 0), 12) for score_map in arrays]
    masses = np.array([np.abs(score_map.weights).sum() for score_map in points])

    def time_point_search(method, index):
        score_map = points[index]
        return time_call(
            esslocal.best_box_of_points, score_map.x, score_map.y, score_map.weights, method
        )

    contenders = {
        "authors": options.ess
        and (lambda index: peers.time_authors_search(options.ess, cases[index])),
        "iess": options.iess and (lambda index: peers.time_iess(options.iess, arrays[index])),
        "iess, smooth": options.iess
        and (lambda index: peers.time_iess(options.iess, smooth[index])),
        "arrays": lambda index: time_call(esslocal.best_box, arrays[index]),
        "smooth": lambda index: time_call(esslocal.best_box, smooth[index]),
    } | {method: partial(time_point_search, method) for method in METHODS}
    runs = dict(
        zip(contenders, measure_interleaved(contenders.values(), range(len(cases))), strict=True)
    )
    rows = []
    for work, peer, our_key in [
        ("Point maps, best_box_of_points", "authors", "rows"),
        ("Point maps, best_box_of_points", "iess", "rows"),
        ("The same as arrays, best_box", "iess", "arrays"),
        ("Smooth arrays, best_box", "iess, smooth", "smooth"),
        ("Point maps, Algorithm 2", "authors", "ess"),
        ("Point maps, Algorithm 1", "authors", "scan"),
    ]:
        (peer_seconds, scores), (our_seconds, results) = runs[peer], runs[our_key]
        agreement = scores and format_score_agreement(scores, get_scores(results), 1e-5 * masses)
        rows += _format_peer_rows(work, peer, peer_seconds, our_seconds, agreement)
    size = np.mean([len(score_map.x) for score_map in points])
    note = f"{len(points)} maps of {size:,.0f} points on average. "
    note += f"The first call, left out, took {first:.1f} s."
    return print_table("Real maps", COMPARISON_HEADER, rows, note)


def generate_blobs(rng, count, side):
    """Generate logit maps with one smooth positive blob on a negative background."""
    y, x = np.indices((side, side)) / side
    centres, radii = (
        rng.uniform(0.32, 0.68, (2, count, 1, 1)),
        rng.uniform(0.11, 0.32, (2, count, 1, 1)),
    )
    distances = np.hypot((x - centres[0]) / radii[0], (y - centres[1]) / radii[1])
    return rng.normal(4 * np.tanh(3 - 3 * distances), 0.3).astype(np.float32)


def measure_synthetic_maps(options):
    """Time kinds and sizes of map that a bag of words does not produce."""
    rng = np.random.default_rng(1)

    def generate_smooth_noise(shape, radius):
        scores = cv2.GaussianBlur(rng.normal(size=shape), (0, 0), radius)
        return scores / scores.std()

    kinds = {
        **{
            f"A blob in float32, {n} × {n}": lambda n=n: generate_blobs(rng, 1, n)[0]
            for n in (28, 56, 224, 1000)
        },
        "Many small objects, 640 × 480": lambda: generate_smooth_noise((480, 640), 4) - 1.5,
        "Smooth noise, 256 × 256": lambda: generate_smooth_noise((256, 256), 10),
        "A mask of ±1, 300 × 400": lambda: np.sign(generate_smooth_noise((400, 300), 25) - 0.5),
        "A mask of 0 and 1, 500 × 375": lambda: 1.0 * (generate_smooth_noise((375, 500), 25) > 1.5),
        "Whole numbers from −5 to 4, 200 × 200": lambda: rng.integers(-5, 5, (200, 200)),
        "Noise, 200 × 200": lambda: rng.normal(size=(200, 200)),
        "A strip, 1,000 × 50": lambda: generate_smooth_noise((50, 1000), 6) - 0.3,
    }
    rows = []
    for work, draw in kinds.items():
        maps = [draw() for _ in range(8)]
        (peer_seconds, scores), (our_seconds, results) = measure_interleaved(
            [
                options.iess and partial(peers.time_iess, options.iess),
                partial(time_call, esslocal.best_box),
            ],
            maps,
        )
        tolerance = [1e-5 * np.abs(score_map).sum() for score_map in maps]
        agreement = scores and format_score_agreement(scores, get_scores(results), tolerance)
        rows += _format_peer_rows(work, "iess", peer_seconds, our_seconds, agreement)
    print_table("Drawn maps", COMPARISON_HEADER, rows)


def measure_batches(options):
    rows = []
    for side in (28, 56, 112):
        (peer_seconds, results), (our_seconds, [(boxes, _)]) = measure_interleaved(
            [
                partial(
                    time_call,
                    lambda stack: [esslocal.best_box(score_map).box for score_map in stack],
                ),
                partial(time_call, esslocal.best_boxes),
            ],
            [generate_blobs(np.random.default_rng(2), 1000, side)],
        )
        agreement = "same boxes" if np.array_equal(results[0], boxes) else "DIFFERENT"
        work = f"1,000 maps of {side} × {side}"
        rows.append(
            format_comparison(work, "A loop over best_box", peer_seconds, our_seconds, agreement)
        )
    print_table("A batch", COMPARISON_HEADER, rows)


def measure_hard_maps(options):
    rng, rows = np.random.default_rng(0), []
    for shape in ((30, 30), (100, 100), (375, 500), (1000, 1000), (9000, 100)):
        noise, board = rng.normal(size=shape), (-1.0) ** np.indices(shape).sum(axis=0)
        forbidden_mask = (
            cv2.resize(rng.random((12, 16)), shape[::-1], interpolation=cv2.INTER_NEAREST) < 0.2
        )
        side = min(shape) // 2
        for name, scores in {
            "Noise": noise,
            "Noise, mean −1": noise - 1,
            "Checkerboard": board,
            "Stripes": board[:, :1] * np.ones(shape),
            "Constant": np.ones(shape),
            "Near-ties": board + 1e-9 * noise,
            "Checkerboard, one cell at 30": board + 30 * (noise == noise.max()),
            "A square on zeros": np.pad(np.ones((side, side)), [(5, n - 5 - side) for n in shape]),
            "Noise, regions at −inf": np.where(forbidden_mask, -np.inf, noise),
            "Noise, cells at −1e30": np.where(rng.random(shape) < 0.01, -1e30, noise),
        }.items():
            (peer_seconds, expected), (our_seconds, results) = measure_interleaved(
                [
                    partial(time_call, partial(esslocal.best_box, method=method))
                    for method in ("scan", "rows")
                ],
                [scores],
            )
            agreement = "same box" if results == expected else "DIFFERENT"
            rows.append(
                format_comparison(
                    f"{name}, {shape[1]} × {shape[0]}",
                    "Algorithm 1",
                    peer_seconds,
                    our_seconds,
                    agreement,
                )
            )
    column_indices = [0, 2, 3, 4, 7]
    print_table(
        "Hard maps",
        ["Map", "Algorithm 1, ms", "Default, ms", "Ratio", "Agreement"],
        ([row[i] for i in column_indices] for row in rows),
    )
