"""The text formats of the authors' ESS program: points, weights and result boxes."""

import io
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from esslocal.utils import limits
from esslocal.utils.errors import InputError
from esslocal.utils.text_io import parse_numbers, read_text
from esslocal.utils.types import Array

_COMMENT_PATTERN = re.compile("#[^\r\n]*")


def read_points(path: Path) -> tuple[Array, Array, Array]:
    """Read lines of `X Y WORD`, all 0-based, as three int64 arrays of shape (n,).

    A fractional X or Y becomes the pixel that contains it.
    """
    expected = f"X Y WORD as numbers from 0 to {limits.MAX_COORDINATE:,}, with an integer WORD"
    x, y, words = np.ascontiguousarray(_read_table(path, 3, expected, _is_valid_point).T, np.int64)
    return x, y, words


def read_weights(path: Path) -> Array:
    """Read one weight per line, as an array of shape (n,). A weight of -inf forbids its word."""
    expected = "one number, with a decimal point"
    weights = _read_table(path, 1, expected, lambda values: values < np.inf)
    if not len(weights):
        raise InputError(f"{path}: contains no weights; write one number per line")
    return weights[:, 0]


def format_box(score: float, box: Sequence[float]) -> str:
    """Format `SCORE LEFT TOP RIGHT BOTTOM`, 0-based and inclusive, without a newline."""
    left, top, right, bottom = map(int, box)
    return f"{score:.12g} {left} {top} {right - 1} {bottom - 1}"


def _read_table(
    path: Path, column_count: int, expected: str, is_valid: Callable[[Array], Array]
) -> Array:
    """Read numbers separated by spaces or commas. `expected` describes a valid line in errors."""
    text = _COMMENT_PATTERN.sub("", read_text(path))
    rows: Iterable[str] = io.StringIO(text, None)
    if "," in text:
        rows = (
            row.replace(",", " ") if row.count(",") == column_count - 1 else row for row in rows
        )
    return parse_numbers(path, rows, range(1, len(text) + 2), column_count, expected, is_valid)


def _is_valid_point(rows: Array) -> Array:
    in_range = (rows >= 0) & (rows <= limits.MAX_COORDINATE)
    return np.asarray(in_range & (rows[:, 2:] == np.floor(rows[:, 2:])))
