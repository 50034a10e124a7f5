"""How time and memory grow with the input, on maps that hold an object."""

import tracemalloc

import numpy as np
from matplotlib.figure import Figure

import esslocal
from scripts.bench.timing import format_milliseconds, measure_min_times, print_table

SEEDED_RNG = np.random.default_rng(0)


def sample_weights(x, y):
    """Sample unit noise with mean 0.3 on the object and −0.3 off it, at x and y in [0, 1]."""
    return SEEDED_RNG.normal(np.where((abs(x - 0.4) < 0.2) & (abs(y - 0.55) < 0.25), 0.3, -0.3))


def make_point_arguments(count, width):
    x, y = SEEDED_RNG.random((2, count))
    return (x * width).astype(int), (y * width * 0.75).astype(int), sample_weights(x, y)


def make_array_arguments(side):
    return (sample_weights(*np.indices((side, side)) / side),)


def measure_growth(options):
    series = {
        "Points, canvas 500 wide": [
            (n, esslocal.best_box_of_points, make_point_arguments(n, 500))
            for n in (1600, 16_000, 160_000)
        ],
        "Points, canvas 100,000 wide": [
            (n, esslocal.best_box_of_points, make_point_arguments(n, 10**5))
            for n in (10**3, 10**4, 10**5, 10**6)
        ],
        "Dense cells": [
            (n * n, esslocal.best_box, make_array_arguments(n))
            for n in (250, 500, 1000, 2000, 4000)
        ],
    }
    figure, rows = Figure((9, 3.4), layout="constrained"), []
    time_axes, memory_axes = figure.subplots(1, 2)
    for name, cases in series.items():
        sizes = [size for size, *_ in cases]
        seconds, _ = measure_min_times(lambda case: case[1](*case[2]), cases)
        peaks = [_measure_peak_megabytes(search, arguments) for _, search, arguments in cases]
        rows += [
            [name, f"{n:,}", format_milliseconds(t), f"{1e9 * t / n:.0f}", f"{m:.1f}"]
            for n, t, m in zip(sizes, seconds, peaks, strict=True)
        ]
        time_axes.loglog(sizes, 1e3 * seconds, "o-", label=name)
        memory_axes.loglog(sizes, peaks, "o-")
    time_axes.loglog([1e3, 1e7], [0.01, 100], ":", color="grey", label="Linear")
    time_axes.set(xlabel="Points or cells", ylabel="Milliseconds")
    memory_axes.set(xlabel="Points or cells", ylabel="Peak memory, MB")
    time_axes.legend(frameon=False, fontsize=8)
    figure.savefig(options.out / "growth.png", dpi=100)
    print_table(
        "Growth",
        ["Input", "Size", "ms", "ns each", "Peak MB"],
        rows,
        f"Plotted in {options.out / 'growth.png'}.",
    )


def _measure_peak_megabytes(search, arguments):
    tracemalloc.start()
    search(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6
