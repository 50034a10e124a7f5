"""Detection results as CSV, with one row per detection."""

from collections.abc import Container
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from esslocal.boxes import Detection, Detections
from esslocal.formats.annotations.records import get_rotated_bounding_box
from esslocal.formats.csv_boxes import parse_boxes
from esslocal.formats.csv_columns import (
    XYXY_FIELDS,
    Columns,
    describe_unused_columns,
    identify_columns,
    normalize_column_name,
    parse_header,
)
from esslocal.formats.csv_table import ONE_VALUE_PER_COLUMN, CsvTable, escape_formula, read_table
from esslocal.formats.results.records import RawResults
from esslocal.utils.errors import InputError, log
from esslocal.utils.text_io import make_line_error

RESULT_COLUMNS = ("image", "class", "score", *XYXY_FIELDS)
FRAME_COLUMNS = ("frame", "time")


def read_csv(path: Path, image_names: Container[str] = ()) -> RawResults:
    """Read a table with `RESULT_COLUMNS`, or with the columns of CSV labels and a score.

    `image_names` is as for `identify_columns`.
    """
    if not (table := read_table(path, _is_results_header)):
        raise InputError(f"{path}: no header row names all of {','.join(RESULT_COLUMNS)}; add them")
    names = [*map(normalize_column_name, table.header)]
    if set(names).issuperset(RESULT_COLUMNS):
        columns = Columns({field: names.index(field) for field in RESULT_COLUMNS}, XYXY_FIELDS)
    else:
        columns = identify_columns(table, image_names)
        for warning in describe_unused_columns(table, columns):
            log.warning("%s", warning)
    if "class" not in columns.indices:
        raise InputError(f"{path}: no column names the classes; add one named class")
    rows = dict(table.iter_cells(columns.indices[field] for field in ("image", "class", "score")))
    for line_number, cells in rows.items():
        if not all(cells):
            raise make_line_error(path, line_number, ",".join(cells), ONE_VALUE_PER_COLUMN)
    boxes = parse_boxes(table, columns, with_scores=True)
    images, labels = ([cells[column] for cells in rows.values()] for column in (0, 1))
    corners, degrees = boxes.corners, boxes.rotation_degrees
    for row in np.flatnonzero(degrees):
        corners[row] = get_rotated_bounding_box(corners[row], degrees[row])
    detections = Detections.of(labels, boxes.scores, corners, images)
    if set(names).issuperset(RESULT_COLUMNS + FRAME_COLUMNS):
        with suppress(InputError):  # Another program's `time` may be a date, which is not read.
            detections = _add_frames(detections, table, [*map(names.index, FRAME_COLUMNS)])
    return RawResults(detections, is_normalized=boxes.is_normalized)


def _add_frames(detections: Detections, table: CsvTable, column_indices: list[int]) -> Detections:
    """Add the frame indices and times in `column_indices`, which a still image leaves empty."""
    rows = dict(table.iter_cells(column_indices))
    is_frame = np.array([any(cells) for cells in rows.values()], bool)
    frames, times = np.full(len(rows), -1), np.full(len(rows), np.nan)
    if frame_rows := {line_number: cells for line_number, cells in rows.items() if any(cells)}:
        frames[is_frame], times[is_frame] = table.parse_cells(frame_rows, FRAME_COLUMNS).T
    return replace(detections, frames=frames, times=times)


def _is_results_header(row: list[str]) -> bool:
    columns = parse_header(row)
    return columns is not None and "score" in columns.indices


def make_csv_row(image_path: Path, detection: Detection) -> list[object]:
    """Return one detection's cells, in the order of `RESULT_COLUMNS`."""
    label, score, box, _ = detection
    return [escape_formula(str(image_path)), escape_formula(label), score, *box]
