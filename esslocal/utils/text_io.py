"""Reads bytes, lines, typed JSON and numeric tables, with errors that name the file and line."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import count, islice
from pathlib import Path

import msgspec
import numpy as np

from esslocal.utils import limits
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array

_ROWS_PER_BLOCK = 2**12
"""Rows per parser call. This bounds the latency of Ctrl-C and of locating an invalid row."""
_HEAD_BYTES = 2**13


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Return the content of a file, or raise an `InputError` if it exceeds `max_bytes`."""
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(
                f"{path}: larger than the limit of {max_bytes // limits.MEGABYTE} MB for this "
                "file type; check that it is the right file, or split it"
            )
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; check the path") from None


def read_file_head(path: Path) -> bytes:
    """Return the first 8 KiB of a file for format detection, or no bytes if it is unreadable."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(_HEAD_BYTES)
    return b""


def read_text(path: Path, max_bytes: int = limits.MAX_TABLE_BYTES) -> str:
    """Return the content of a UTF-8 file, with or without a byte order mark."""
    try:
        return read_bytes(path, max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from None


def read_lines(path: Path, max_bytes: int = limits.MAX_TABLE_BYTES) -> dict[int, str]:
    """Return the stripped non-blank lines of a UTF-8 file, by 1-based line number."""
    lines = map(str.strip, read_text(path, max_bytes).splitlines())
    return {number: line for number, line in enumerate(lines, 1) if line}


def make_line_error(path: Path, line_number: int, line: str, advice: str) -> InputError:
    """Return the error for an invalid `line`, with its 1-based number and how to correct it."""
    return InputError(f"{path}, line {line_number}: cannot use {line.strip()[:60]!r}; {advice}")


def parse_numbers(
    path: Path,
    rows: Iterable[str],
    line_numbers: Sequence[int],
    column_count: int,
    expected_form: str,
    is_valid: Callable[[Array], Array] = np.isfinite,
) -> Array:
    """Parse the n non-blank `rows` into an (n, `column_count`) float array.

    Parameters
    ----------
    path, line_numbers, expected_form
        For the error message: the file, each row's line number, and a description of a valid row.
    rows
        Whitespace-separated numbers. They are consumed in blocks, which bounds memory use.
    is_valid
        Maps a block of parsed rows to a mask, all of which must be true.
    """

    def parse_block(rows: Sequence[str]) -> Array | None:
        if not any(map(str.strip, rows)):
            return np.empty((0, column_count))
        try:
            table = np.loadtxt(rows, ndmin=2, comments=None)
        except ValueError:
            return None
        return table if table.shape[1] == column_count and is_valid(table).all() else None

    tables, remaining_rows, start = [np.empty((0, column_count))], iter(rows), 0
    while block := list(islice(remaining_rows, _ROWS_PER_BLOCK)):
        if (table := parse_block(block)) is None:
            invalid_index = next(
                row for row in count() if parse_block(block[row : row + 1]) is None
            )
            raise make_line_error(
                path,
                line_numbers[start + invalid_index],
                block[invalid_index],
                f"write {expected_form}",
            )
        tables.append(table)
        start += len(block)
    return np.concatenate(tables)


def read_json[T](path: Path, schema: type[T], description: str) -> T:
    """Decode a JSON file as `schema`, which errors call `description`. Numbers may be quoted."""
    try:
        return msgspec.json.decode(
            read_text(path, limits.MAX_JSON_BYTES), type=schema, strict=False
        )
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(
            f"{path}: not {description} ({error}); correct it or export it again"
        ) from None
