"""Reading CSV as spreadsheets save it, and escaping cells against formula injection."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from esslocal.utils.errors import InputError
from esslocal.utils.text_io import make_line_error, parse_numbers, read_text
from esslocal.utils.types import Array

ONE_VALUE_PER_COLUMN = "give it one value under each column"

_FORMULA_PATTERN = re.compile(r"'*\s*[=+\-@\t\r]")
"""A spreadsheet evaluates a cell that starts like this, unless an apostrophe precedes it."""
_MAX_HEADER_ROW = 1000
"""The number of rows searched for a header. More makes unrelated CSV files slow to reject."""
_SWAP_COMMA_AND_POINT = str.maketrans(",.", ".,")


class CsvTable(NamedTuple):
    """A CSV file's header, and the non-blank rows below it by the number of their first line."""

    path: Path
    delimiter: str
    header: list[str]
    rows: dict[int, list[str]]

    def iter_cells(self, column_indices: Iterable[int]) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's line number, and its stripped, unescaped cells in `column_indices`."""
        indices, names = [*column_indices], [name.strip().lower() for name in self.header]
        if duplicates := [names[index] for index in indices if names.count(names[index]) > 1]:
            raise InputError(f"{self.path}: has two columns named {duplicates[0]}; keep one")
        for line_number, row in self.rows.items():
            if any(row[len(names) :]):
                raise make_line_error(self.path, line_number, ",".join(row), ONE_VALUE_PER_COLUMN)
            cells = [row[index].strip() if index < len(row) else "" for index in indices]
            yield line_number, [*map(_unescape_formula, cells)]

    def parse_cells(self, cells: Mapping[int, Sequence[str]], names: Sequence[str]) -> Array:
        """Parse `cells`, keyed by line number, as finite numbers of shape (rows, len(names))."""
        rows = [" ".join(row) for row in cells.values()]
        if self.delimiter == ";" and any("," in row for row in rows):
            # With decimal commas, a point is a thousands separator. Swapped, it fails to parse.
            rows = [row.translate(_SWAP_COMMA_AND_POINT) for row in rows]
        expected = f"{', '.join(names)} as finite numbers, with no thousands separator"
        return parse_numbers(self.path, rows, [*cells], len(names), expected)


def read_table(path: Path, is_header: Callable[[list[str]], object]) -> CsvTable | None:
    """Read the table below the first row that `is_header` accepts, or return None if none is.

    The delimiter may be a comma, a semicolon, a tab or a vertical bar.
    """
    lines = io.StringIO(read_text(path), None).readlines()
    for delimiter in ",;\t|":
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        line_number = 0
        try:
            if header := next(filter(is_header, islice(reader, _MAX_HEADER_ROW)), None):
                table, line_number = CsvTable(path, delimiter, header, {}), reader.line_num + 1
                for row in reader:
                    if reader.line_num > line_number:
                        _require_closed_quotes(table, lines, line_number, reader.line_num, row)
                    if "".join(row).strip():
                        table.rows[line_number] = row
                    line_number = reader.line_num + 1
                return table
        except csv.Error as error:
            raise InputError(
                f"{path}, line {line_number or reader.line_num}: {error}; "
                "check that its quotes are closed"
            ) from None
    return None


def _require_closed_quotes(
    table: CsvTable, lines: list[str], first_line: int, last_line: int, row: list[str]
) -> None:
    """Raise an error if the multi-line `row` is several rows that a stray quote has joined.

    It spans `lines` from the 1-based `first_line` to `last_line`, inclusive.
    """
    row_lines, delimiter_count = lines[first_line - 1 : last_line], len(table.header) - 1
    next(csv.reader(row_lines, delimiter=table.delimiter, skipinitialspace=True, strict=True))
    for cell in row:
        # A second stray quote closes the first. The cell then has a row's worth of delimiters.
        counts = [line.count(table.delimiter) for line in cell.split("\n")]
        if len(counts) > 1 and delimiter_count <= min(sum(counts), 2 * max(counts)):
            raise csv.Error(f"a quoted value extends to line {last_line}")


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if _FORMULA_PATTERN.match(text) else text


def _unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA_PATTERN.match(cell) else cell
