"""Validation of an index into a table's rows, for `__getitem__`."""

from contextlib import suppress

import numpy as np

from esslocal.utils.arguments import make_argument_error
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array


class RowIndexError(InputError, IndexError):
    """An index is out of range. Python's sequence protocol requires an `IndexError`."""


def parse_index(index: object, row_count: int) -> int | Array:
    """Convert an integer to a row index, and a slice, a mask or a list to an array of them."""
    with suppress(TypeError, ValueError):
        if isinstance(index, slice):
            return np.arange(*index.indices(row_count))
        index = index if isinstance(index, str | tuple | None) else np.asarray(index)
    if isinstance(index, np.ndarray) and index.ndim <= 1:
        if index.dtype == bool and index.ndim:
            if len(index) != row_count:
                raise RowIndexError(f"a mask must have {row_count} values; got {len(index)}")
            return np.flatnonzero(index)
        if index.dtype.kind in "iu" or not index.size:
            if (is_outside := (index < -row_count) | (index >= row_count)).any():
                raise RowIndexError(
                    f"index {index[is_outside][0]} is out of range for {row_count} rows"
                )
            rows = index.astype(int) % max(row_count, 1)
            return rows if index.ndim else int(rows)
    expected = "an integer, a slice, a boolean mask or a list of integers"
    raise make_argument_error("index", expected, index)
