"""Converting the coordinate columns of a CSV table to corners and rotations."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from esslocal.formats.csv_columns import (
    CXCYWH_FIELDS,
    XYWH_FIELDS,
    XYXY_FIELDS,
    Columns,
    normalize_column_name,
    parse_column_unit,
)
from esslocal.formats.csv_table import CsvTable
from esslocal.utils.errors import InputError
from esslocal.utils.text_io import make_line_error
from esslocal.utils.types import Array

MAX_NORMALIZED_VALUE = 1.5
"""A file whose box values are all at most this is in fractions of the image size, not pixels."""
_MAX_SUBPIXEL_VALUE_COUNT = 3
"""A column with more distinct values, all at most `MAX_NORMALIZED_VALUE`, is normalized."""
_MAX_DEGENERATE_DETECTION_FRACTION = 0.02
"""The fraction of detections that may look normalized, as boxes clipped to the origin do."""


class CsvBoxes(NamedTuple):
    """The boxes of the n rows of a table that have one."""

    line_numbers: list[int]
    corners: Array
    """(n, 4) left, top, right and bottom, before any rotation."""
    rotation_degrees: Array
    """(n,) rotations about the boxes' centres."""
    is_normalized: bool
    """Whether `corners` are fractions of the image size."""
    scores: Array
    """(n,) scores, or an empty array if they were not requested."""
    unit: str | None = None
    """`percent` or `pixels`, if the header or the cells state it. Percentages are normalized."""


def parse_boxes(table: CsvTable, columns: Columns, with_scores: bool = False) -> CsvBoxes:
    """Parse the boxes of `table`. Raise an `InputError` if their geometry or unit is ambiguous."""
    indices = [columns.indices[field] for field in columns.box_fields + ("score",) * with_scores]
    names = [table.header[index].strip() for index in indices]
    cells_by_line = {line: cells for line, cells in table.iter_cells(indices) if any(cells)}
    for line_number, cells in cells_by_line.items():
        if not all(cells):
            advice = f"give it a number under each of {', '.join(names)}"
            raise make_line_error(table.path, line_number, ",".join(cells), advice)
    field_count = len(columns.box_fields)
    unit = _find_unit(table, names[:field_count], cells_by_line)
    if unit == "percent":
        cells_by_line = {
            line: [*(cell.removesuffix("%") for cell in cells[:field_count]), *cells[field_count:]]
            for line, cells in cells_by_line.items()
        }
    values, scores = np.hsplit(table.parse_cells(cells_by_line, names), [field_count])
    line_numbers = [*cells_by_line]
    if unit == "percent":
        values = values / 100
        for row in np.flatnonzero(abs(values).max(axis=1) > MAX_NORMALIZED_VALUE).tolist():
            line_number, advice = line_numbers[row], "write percentages, from 0 to 100"
            raise make_line_error(
                table.path, line_number, ",".join(cells_by_line[line_number]), advice
            )
    is_normalized = bool(values.size) and bool(abs(values).max() <= MAX_NORMALIZED_VALUE)
    if not is_normalized:
        max_fraction = _MAX_DEGENERATE_DETECTION_FRACTION if with_scores else 0
        _require_pixel_units(table, values, line_numbers, names, max_fraction)
    elif columns.box_fields == XYWH_FIELDS and normalize_column_name(names[0]) == "x":
        raise InputError(
            f"{table.path}: normalized x and y may be a corner or the centre; "
            "rename the columns to left and top, or to x_center and y_center"
        )
    degrees = _parse_rotations(table, columns, cells_by_line, is_normalized)
    corners = _to_corners(values, columns.box_fields)
    return CsvBoxes(line_numbers, corners, degrees, is_normalized, scores.ravel(), unit)


def _find_unit(
    table: CsvTable, names: Sequence[str], cells_by_line: Mapping[int, Sequence[str]]
) -> str | None:
    """Return the unit that the column `names` or their cells state. It must apply to all boxes."""
    units = [*map(parse_column_unit, names)]
    if all(units) and len(set(units)) == 1:
        return units[0]
    has_sign_by_line = {
        line: [
            unit == "percent" or cell.endswith("%")
            for unit, cell in zip(units, cells, strict=False)
        ]
        for line, cells in cells_by_line.items()
    }
    if not any(map(any, has_sign_by_line.values())):
        return "pixels" if "pixels" in units else None
    for line in (line for line, has_sign in has_sign_by_line.items() if not all(has_sign)):
        advice = f"other coordinates are in percent; use one unit for all of {', '.join(names)}"
        raise make_line_error(table.path, line, ",".join(cells_by_line[line]), advice)
    return "percent"


def _require_pixel_units(
    table: CsvTable, values: Array, line_numbers: list[int], names: list[str], max_fraction: float
) -> None:
    """Reject `values` if several columns, or over `max_fraction` of the rows, are normalized.

    `values` is (n, k), with n `line_numbers` and k column `names`.
    """
    is_small = abs(values) <= MAX_NORMALIZED_VALUE
    is_pixel_row = ~is_small.all(axis=1)
    is_normalized_row = ~is_pixel_row & (values % 1 != 0).any(axis=1)
    is_normalized_column = is_small.all(axis=0)
    for index in np.flatnonzero(is_normalized_column):
        is_normalized_column[index] = len(np.unique(values[:, index])) > _MAX_SUBPIXEL_VALUE_COUNT
    if is_normalized_row.sum() > max_fraction * len(values):
        normalized_part = f"line {line_numbers[is_normalized_row.argmax()]}"
        pixel_part = f"line {line_numbers[is_pixel_row.argmax()]}"
    elif is_normalized_column.sum() > 1:
        normalized_part = f"column {names[is_normalized_column.argmax()]!r}"
        pixel_part = f"column {names[is_small.all(axis=0).argmin()]!r}"
    else:
        return
    raise InputError(
        f"{table.path}: {normalized_part} is in fractions of the image size, but {pixel_part} is "
        "in pixels; use one unit for all boxes"
    )


def _parse_rotations(
    table: CsvTable, columns: Columns, line_numbers: Collection[int], is_normalized: bool
) -> Array:
    """Return the rotation in degrees of the box on each of `line_numbers`.

    Corners already give the extent of a rotated object, so their angle is not applied.
    """
    index = columns.indices.get("angle")
    if index is None or columns.box_fields not in (XYWH_FIELDS, CXCYWH_FIELDS):
        return np.zeros(len(line_numbers))
    name = table.header[index].strip()
    cells = {line: [cell or "0"] for line, (cell,) in table.iter_cells([index])}
    angles = table.parse_cells({line: cells[line] for line in line_numbers}, [name])[:, 0]
    if not angles.any():
        return angles
    if columns.box_fields == XYWH_FIELDS or is_normalized:
        raise InputError(
            f"{table.path}: column {name!r} rotates the boxes, which is unambiguous only for "
            "x_center, y_center, width and height in pixels; use those columns, or remove it"
        )
    if "rad" in normalize_column_name(name):
        return np.asarray(np.degrees(angles))
    if "deg" not in normalize_column_name(name) and abs(angles).max() <= 2 * np.pi:
        raise InputError(
            f"{table.path}: column {name!r} may be in degrees or in radians; "
            "rename it to angle_degrees or angle_radians"
        )
    return angles


def _to_corners(values: Array, box_fields: tuple[str, ...]) -> Array:
    if box_fields == XYXY_FIELDS:
        return values
    if box_fields not in (XYWH_FIELDS, CXCYWH_FIELDS):
        vertices = values.reshape(len(values), len(box_fields) // 2, 2)
        return np.hstack([vertices.min(axis=1), vertices.max(axis=1)])
    positions, sizes = values[:, :2], values[:, 2:]
    top_left = positions - sizes / 2 if box_fields == CXCYWH_FIELDS else positions
    return np.hstack([top_left, top_left + sizes])
