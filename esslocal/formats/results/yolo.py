"""Detection results as YOLO text: one file per image, with a normalized line per detection."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from esslocal.boxes import Detections
from esslocal.formats.annotations.records import get_bounding_box
from esslocal.formats.annotations.yolo import CLASS_LIST_NAME, find_class_list, read_class_list
from esslocal.formats.csv_boxes import MAX_NORMALIZED_VALUE
from esslocal.formats.results.records import RawResults
from esslocal.formats.results.yolo_pose import infer_pose_layout
from esslocal.utils.errors import InputError, log
from esslocal.utils.paths import sample_evenly
from esslocal.utils.text_io import make_line_error, read_lines

_MAX_COMPARED_FILES = 100
_MIN_RECALL_GAIN = 0.25
"""The recall that another layout must add to the standard one's to be used instead."""
_MIN_INSIDE_FRACTION = 0.8
"""The fraction of keypoints inside their boxes that a polygon's vertices are unlikely to reach."""

RecallFunction = Callable[[Detections], float]
"""Returns the recall of normalized detections, on the images that they name."""
_ScoredBox = tuple[float, float, float, float, float]
"""Left, top, right, bottom, and the confidence or NaN."""
_LineParser = Callable[[Sequence[float]], _ScoredBox]


def read_yolo_results(files: Sequence[Path], compute_recall: RecallFunction) -> RawResults:
    """Read `files`, whose class ids refer to the class list for their directory, if there is one.

    Nothing in a file declares the layout of its lines, so `compute_recall` decides between them.
    """
    directory, parse_values = files[0].parent, _choose_parser(files, compute_recall)
    class_ids, tables = [], []
    for file in files:
        rows = _read_rows(file)
        class_ids += [int(row[0]) for row in rows]
        tables.append(_parse_rows(file, rows, parse_values))
    detections = Detections.concatenate(tables)
    if (has_no_score := np.isnan(detections.scores)).any():
        if not has_no_score.all():
            file = files[int(np.argmax([np.isnan(table.scores).any() for table in tables]))]
            raise InputError(f"{file}: some lines have no confidence, unlike others; append it")
        log.warning(
            "%s: its lines have no confidence, so all detections tie and AP depends on their "
            "order; write them with `localize --scores`, or with Ultralytics' save_conf=True",
            directory,
        )
        detections = replace(detections, scores=np.ones(len(detections)))
    if not (class_list_path := find_class_list(directory)):
        return RawResults(detections, dict(enumerate(class_ids)), is_normalized=True)
    if class_list_path.parent != directory.resolve():
        log.info("%s: its class ids are read by %s", directory, class_list_path)
    class_names = read_class_list(class_list_path)
    if unknown_ids := set(class_ids) - class_names.keys():
        raise InputError(
            f"{directory}: class id {min(unknown_ids)} is not in {class_list_path}; "
            f"put the detector's {CLASS_LIST_NAME} beside the results"
        )
    labels = np.array([class_names[class_id] for class_id in class_ids], object)
    return RawResults(replace(detections, labels=labels), is_normalized=True)


def _choose_parser(files: Sequence[Path], compute_recall: RecallFunction) -> _LineParser:
    """Return the standard parser, unless another has a far higher recall on some of `files`.

    Any higher recall suffices for poses whose keypoints lie inside their boxes.
    """
    rows_by_file = {file: _read_rows(file) for file in sample_evenly(files, _MAX_COMPARED_FILES)}
    lengths = {len(row) for rows in rows_by_file.values() for row in rows}
    if len(lengths) != 1 or lengths == {5}:
        return _parse_box_or_polygon
    parser: _LineParser = _parse_confidence_first
    layout, min_gain, pose = "CLASS_ID CONFIDENCE X Y WIDTH HEIGHT", _MIN_RECALL_GAIN, None
    if lengths != {6}:
        pose = infer_pose_layout([np.array(rows)[:, 1:] for rows in rows_by_file.values() if rows])
        parser = partial(_parse_pose, bool(pose.trailing_count))
        layout = "CLASS_ID X Y WIDTH HEIGHT KEYPOINTS" + " CONFIDENCE" * bool(pose.trailing_count)
        if pose.keypoint_count > 2 and pose.inside_fraction >= _MIN_INSIDE_FRACTION:
            min_gain = 0
    standard_recall, recall = (
        compute_recall(
            Detections.concatenate(
                _parse_rows(file, rows, candidate) for file, rows in rows_by_file.items()
            )
        )
        for candidate in (_parse_box_or_polygon, parser)
    )
    if recall <= standard_recall or recall < standard_recall + min_gain:
        return _parse_box_or_polygon
    if pose and pose.trailing_count:
        for file, rows in rows_by_file.items():
            if any(pose.trailing_count > 1 or row[-1] > 1 for row in rows):
                raise InputError(f"{file}: remove the track id at the end of each line")
    log.warning("%s: its lines match the dataset as %s, and are read so", files[0].parent, layout)
    return parser


def _read_rows(path: Path) -> list[list[float]]:
    """Return the numbers on each line: a class id, then at least four normalized values."""
    rows = []
    for line_number, line in read_lines(path).items():
        try:
            row = [*map(float, line.split())]
        except ValueError:
            row = []
        is_normalized = all(abs(value) <= MAX_NORMALIZED_VALUE for value in row[1:5])
        if not (
            len(row) >= 5 and row[0].is_integer() and is_normalized and math.isfinite(sum(row))
        ):
            advice = "write CLASS_ID X Y WIDTH HEIGHT CONFIDENCE, with coordinates from 0 to 1"
            raise make_line_error(path, line_number, line, advice)
        if len(row) == 7 and row[6] > MAX_NORMALIZED_VALUE:
            advice = "remove the track id after its confidence"
            raise make_line_error(path, line_number, line, advice)
        rows.append(row)
    return rows


def _parse_rows(path: Path, rows: list[list[float]], parse_values: _LineParser) -> Detections:
    table = np.array([parse_values(row[1:]) for row in rows]).reshape(-1, 5)
    return Detections.of("", table[:, 4], table[:, :4], unquote(path.stem))


def _parse_box_or_polygon(values: Sequence[float]) -> _ScoredBox:
    """Parse a centre and a size, or polygon vertices. An odd last value is the confidence."""
    score = values[-1] if len(values) % 2 else math.nan
    if len(values) > 5:
        return *get_bounding_box(values[:-1:2], values[1::2]), score
    x, y, width, height = values[:4]
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2, score


def _parse_confidence_first(values: Sequence[float]) -> _ScoredBox:
    return _parse_box_or_polygon([*values[1:5], values[0]])


def _parse_pose(has_confidence: bool, values: Sequence[float]) -> _ScoredBox:
    return _parse_box_or_polygon([*values[:4], values[-1] if has_confidence else math.nan])
