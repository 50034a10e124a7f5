"""Timing, and tables of times beside a peer's."""

import itertools
import time

import numpy as np

from esslocal.utils.text_tables import render_table

COMPARISON_HEADER = ["Work", "Peer", "Peer, ms", "Ours, ms", "Mean", "Median", "Worst", "Agreement"]


def time_call(function, *arguments):
    """Return a call's CPU seconds and its result."""
    start = time.process_time()
    result = function(*arguments)
    return time.process_time() - start, result


def measure_min_times(function, inputs, repeats=3):
    """Return each input's minimum time over `repeats` calls, and each input's result."""
    runs = [[time_call(function, item) for _ in range(repeats)] for item in inputs]
    return np.array([min(seconds for seconds, _ in input_runs) for input_runs in runs]), [
        input_runs[0][1] for input_runs in runs
    ]


def measure_interleaved(contenders, inputs, rounds=2):
    """Return each contender's minimum time and result per input; Nones if it is None.

    A contender returns its own seconds and result. They take turns on each input, so that a busy
    machine slows all alike, and a turn is two calls, so that each gets a warm processor cache.
    """
    runs = [[[] for _ in inputs] for _ in contenders]
    for (index, item), _ in itertools.product(enumerate(inputs), range(rounds)):
        for contender, contender_runs in zip(contenders, runs, strict=True):
            contender_runs[index] += (
                [contender(item), contender(item)] if contender else [(None, None)]
            )
    return [
        (
            np.array(
                [np.min([run[0] for run in input_runs], axis=0) for input_runs in contender_runs]
            ),
            [input_runs[0][1] for input_runs in contender_runs],
        )
        if contender
        else (None, None)
        for contender, contender_runs in zip(contenders, runs, strict=True)
    ]


def format_milliseconds(seconds):
    return f"{float(f'{1e3 * seconds:.3g}'):,g}"


def format_comparison(work, peer, peer_seconds, our_seconds, agreement=""):
    """Format a row with the peer's time over ours: of the means, then the median and worst."""
    if peer_seconds is None:
        return [
            work,
            f"{peer}: not measured",
            "",
            "" if our_seconds is None else format_milliseconds(our_seconds.mean()),
            "",
            "",
            "",
            "",
        ]
    ratios = (
        np.mean(peer_seconds) / our_seconds.mean(),
        np.median(peer_seconds / our_seconds),
        np.min(peer_seconds / our_seconds),
    )
    times = map(format_milliseconds, (np.mean(peer_seconds), our_seconds.mean()))
    return [work, peer, *times, *(f"{ratio:.1f}×" for ratio in ratios), agreement]


def format_score_agreement(peer_scores, our_scores, tolerance):
    agree = np.isclose(peer_scores, our_scores, rtol=0, atol=tolerance)
    return f"{agree.sum()} of {len(agree)} scores"


def print_table(title, header, rows, note=""):
    print(f"\n## {title}\n\n{render_table(header, list(rows), 'markdown')}", flush=True)
    if note:
        print(f"\n{note}")
