"""Every other quality function, on real maps at the pixel grid."""

from functools import partial

import numpy as np

from esslocal import search
from esslocal.detectors.classical.box_prior import build_prior_quality
from esslocal.detectors.classical.search_grid import mask_points_in_box
from esslocal.detectors.classical.words.qualities import build_word_quality
from esslocal.formats.search_inputs.ess import read_points, read_weights
from esslocal.search.qualities.linear import DEFAULT_THETA
from scripts.bench import peers
from scripts.bench.maps import sample_real_cases
from scripts.bench.sums import generate_blobs
from scripts.bench.timing import (
    COMPARISON_HEADER,
    format_comparison,
    format_milliseconds,
    measure_interleaved,
    measure_min_times,
    print_table,
    time_call,
)

TIMEOUT_SECONDS = 5.0
"""Seconds after which a search is stopped and its gap reported."""
CLASS_INDICES = (0, 2, 3)


def measure_pyramids(options):
    rows = []
    if options.examples:
        words = search.Words(*read_points(options.examples / "car.clst"), (151, 101))
        rows.append(
            _compare_pyramid(
                "car-l2",
                [(words, read_weights(options.examples / "car-l2.weight").reshape(5, -1))],
                options,
            )
        )
    else:
        rows.append(format_comparison("car-l2", "The authors' example", None, None))
    if options.runs:
        run = options.runs[0]
        images = [words for words, _ in run.load_words(options.count // 5)]
        for levels, count in ((2, 12), (3, 6)):
            learned = [
                run.fit_structured_weights(
                    label, f"structured.levels={levels}", "structured.beta=absent"
                )
                for label in CLASS_INDICES
            ]
            cases = [(words, learned[i % 3]["cells"]) for i, words in enumerate(images[:count])]
            rows.append(
                _compare_pyramid(f"{len(cases)} real maps, {levels} levels", cases, options)
            )
        learned = [run.fit_structured_weights(label) for label in CLASS_INDICES]
        cases = [(words, learned[i % 3]) for i, words in enumerate(images)]
        (peer_seconds, _), (our_seconds, _) = measure_interleaved(
            [
                options.ess
                and (
                    lambda case: peers.time_authors_search(options.ess, (case[0], case[1]["cells"]))
                ),
                partial(time_call, _search_with_context),
            ],
            cases,
        )
        rows.append(
            format_comparison(
                f"{len(cases)} real maps, sum + ring + prior",
                "The authors' C++, plain sum",
                peer_seconds,
                our_seconds,
            )
        )
    print_table("Pyramids and context", COMPARISON_HEADER, rows)


def _search_with_context(case):
    words, weights = case
    return search.maximise(
        build_word_quality(*case, DEFAULT_THETA) + build_prior_quality(weights["prior"], words.size)
    )


def _compare_pyramid(work, cases, options):
    def search_pyramid(case):
        words, weights = case
        return search.maximise(search.Pyramid([words.weighted(row) for row in weights]))

    (peer_seconds, scores), (our_seconds, results) = measure_interleaved(
        [
            options.ess and partial(peers.time_authors_search, options.ess),
            partial(time_call, search_pyramid),
        ],
        cases,
        rounds=5 if len(cases) == 1 else 1,
    )
    agreement = ""
    if peer_seconds is not None:
        errors = np.divide(scores, [result.score for result in results]) - 1
        agreement = f"scores within {np.abs(errors).max():.0%}"
    return format_comparison(work, "The authors' C++", peer_seconds, our_seconds, agreement)


def _build_qualities(words, weights):
    """Non-linear references and patterns come from the image's own best box, as in a query."""
    points, rng = words.weighted(weights), np.random.default_rng(0)
    plain = search.Sum(points)
    best = search.maximise(plain)
    box_words = words.words[mask_points_in_box(words, np.array(best.box))]
    query = (
        np.bincount(box_words, minlength=len(weights))
        + np.maximum(weights, 0) / np.abs(weights).mean()
    )
    image_histogram = np.bincount(words.words, minlength=len(weights))
    pairs = rng.choice(words.words, (300, 2)).tolist()
    right_of = [search.Relation(0, 1, dx=(0, 150))]
    cross = [[0, 1, 0], [1, 1, 1], [0, 1, 0]]
    return {
        "Sum + prior": plain
        + search.Prior(aspect=(1, 0.4), area=(4e4, 1), weight=0.1 * best.score),
        "Sum + overlap loss": plain + search.OverlapLoss([best.box], best.score),
        "Next-best box, overlap under 0.5": plain + search.Apart([best.box], 0.5),
        "Density, power 0.5": search.Density(points, 0.5),
        "Density, at least 50 × 50": search.Density(points) + search.Prior(min_size=(50, 50)),
        "Mask, a cross": search.Mask(points, cross),
        "Circle": search.Circle(points),
        "Ellipse": search.Ellipse(points),
        "Rotated, 6 angles": search.Rotated(points),
        "Binary histogram": search.BinaryHistogram(words, weights),
        "300 itemsets": search.Patterns(
            words, [search.Pattern(pair, weights[pair].sum()) for pair in pairs]
        ),
        "300 graphs": search.Patterns(
            words, [search.Pattern(pair, weights[pair].sum(), right_of) for pair in pairs]
        ),
        "Histogram intersection": search.Histogram(words, query, "intersection"),
        "χ²": search.Histogram(words, query, "chi2"),
        "Exponential χ², 2 references": search.Histogram(
            words, [query, image_histogram], "exp-chi2", [1, -0.5]
        ),
        "Sum + a bound in plain Python": plain + search.Custom(_bound_width_penalty),
    }


def _bound_width_penalty(boxes):
    return -1e-3 * boxes.widths()[0]


def measure_shapes(options):
    maps, rows = generate_blobs(np.random.default_rng(3), 20, 56), []
    for shape in (search.Circle, search.Ellipse, search.Rotated):
        seconds, _ = measure_min_times(
            lambda scores, shape=shape: search.maximise(shape(scores)), maps
        )
        rows.append([shape.__name__, *map(format_milliseconds, (seconds.mean(), seconds.max()))])
    print_table("Shapes on blobs of 56 × 56", ["Shape", "Mean, ms", "Worst, ms"], rows)


def measure_other_qualities(options):
    header = [
        "Function",
        "Mean, ms",
        "Median, ms",
        "Worst, ms",
        f"Stopped at {TIMEOUT_SECONDS:g} s",
    ]
    if not options.runs:
        return print_table("Other functions", header, [["not measured", "", "", "", ""]])
    cases = [
        _build_qualities(words, weights[0])
        for words, weights in sample_real_cases(options.runs, options.count // 15)
    ]
    rows = []
    for name in cases[0]:
        search.maximise(cases[0][name], search.Budget(steps=1))
        limited = partial(search.maximise, budget=search.Budget(TIMEOUT_SECONDS))
        seconds, results = measure_min_times(limited, [case[name] for case in cases], 1)
        gaps = [result.gap / abs(result.score) for result in results if result.gap]
        stopped = f"{len(gaps)} of {len(results)}" + (
            f", gap up to {max(gaps):.0%}" if gaps else ""
        )
        rows.append(
            [
                name,
                *map(format_milliseconds, (seconds.mean(), np.median(seconds), seconds.max())),
                stopped,
            ]
        )
    return print_table("Other functions", header, rows)
