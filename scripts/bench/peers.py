"""Calling the search peers, given as shared libraries. Converting their input is not timed."""

import ctypes
import os
from contextlib import contextmanager

import numba
import numpy as np

from scripts.bench.timing import time_call


class _SearchResult(ctypes.Structure):
    _fields_ = (("edges", ctypes.c_int * 4), ("score", ctypes.c_double))


def time_authors_search(library, case):
    """Return the seconds and score of `pyramid_search`, given words and per-cell weights."""
    words, weights = case
    search = ctypes.CDLL(library).pyramid_search
    search.restype = _SearchResult
    arrays = [
        np.ascontiguousarray(values, float) for values in (words.x, words.y, words.words, weights)
    ]
    x, y, ids, table = (ctypes.c_void_p(array.ctypes.data) for array in arrays)
    levels = {1: 1, 5: 2, 14: 3}[len(weights)]
    seconds, result = time_call(
        search, len(words.x), *words.size, x, y, ids, weights.shape[1], levels, table
    )
    return seconds, result.score


def time_iess(library, scores):
    """Return the seconds and score of `solve_iess`, which takes column sums of an int32 square.

    The seconds are a pair: the search alone, and with those sums built from the square.
    """
    peer, side, scale = ctypes.CDLL(library), max(scores.shape), 2**30 / np.abs(scores).sum()
    square = np.zeros((side, side), np.int32)
    square[: scores.shape[0], : scores.shape[1]] = np.rint(scores * scale)
    tables = np.ones((2, side, side), np.int32)
    table_seconds, _ = time_call(_compute_column_sums, square, *tables)
    rows = [table.ctypes.data + 4 * side * np.arange(side) for table in tables]
    arrays = [*rows, *np.empty((2, side), np.int32)]
    for name, array in zip(("AplusRSum", "AminusRSum", "aplus", "aminus"), arrays, strict=True):
        ctypes.c_void_p.in_dll(peer, name).value = array.ctypes.data
    ctypes.c_int.in_dll(peer, "N").value = side
    with _suppress_stdout():
        seconds, score = time_call(peer["_Z10solve_iessv"])
    return np.array([seconds, seconds + table_seconds]), score / scale


@numba.njit
def _compute_column_sums(square, positive, negative):
    positive_sums, negative_sums = np.zeros(len(square), np.int32), np.zeros(len(square), np.int32)
    for y in range(len(square)):
        for x in range(len(square)):
            positive[y, x] = positive_sums[x] = positive_sums[x] + max(square[y, x], 0)
            negative[y, x] = negative_sums[x] = negative_sums[x] + min(square[y, x], 0)


@contextmanager
def _suppress_stdout():
    saved, sink = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    os.dup2(sink, 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)
        os.close(sink)
