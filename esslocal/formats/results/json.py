"""Detection results as JSON, in esslocal's native format or COCO's."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from esslocal.boxes import Detection, Detections
from esslocal.formats.annotations.records import Corners, xywh_to_corners
from esslocal.formats.csv_boxes import MAX_NORMALIZED_VALUE
from esslocal.formats.results.records import RawResults
from esslocal.utils.errors import InputError
from esslocal.utils.text_io import read_json


class _ResultRow(msgspec.Struct, gc=False):
    """One detection in either format."""

    score: float
    image: str | int | None = None
    label: str | None = msgspec.field(name="class", default=None)
    box: Corners | None = None
    image_id: int | str | None = None
    category_id: int | None = None
    bbox: Corners | None = None
    file_name: str | None = None
    category_name: str | None = None
    frame: Any = None
    """With `time`, a video frame's index and seconds. Other programs give these other types."""
    time: Any = None


class _Image(msgspec.Struct):
    id: int | str
    file_name: str


class _Category(msgspec.Struct):
    id: int
    name: str


class _ResultDataset(msgspec.Struct):
    """A COCO dataset whose annotations have scores."""

    images: list[_Image]
    categories: list[_Category]
    annotations: list[_ResultRow]


def read_json_results(path: Path) -> RawResults:
    """Read a list of detections in either format, or a COCO dataset with scores."""
    schema: Any = list[_ResultRow] | _ResultDataset
    content = read_json(path, schema, "a list of detections")
    rows = _list_named_rows(content) if isinstance(content, _ResultDataset) else content
    detections, category_ids, has_coco_ids = [], {}, False
    for index, row in enumerate(rows):
        has_category = row.category_name or row.category_id is not None
        if row.box and row.label and row.image is not None:
            detections.append((row.label, row.score, row.box, str(row.image)))
        elif row.bbox and row.image_id is not None and has_category:
            box, image = xywh_to_corners(row.bbox), row.file_name or str(row.image_id)
            detections.append((row.category_name or "", row.score, box, image))
            has_coco_ids = has_coco_ids or not row.file_name
            if not row.category_name and row.category_id is not None:
                category_ids[index] = row.category_id
        else:
            raise InputError(
                f"{path}, item {index}: give it image, class, score and box, "
                "or COCO's image_id, category_id, score and bbox"
            )
    table = Detections.of(*(list(zip(*detections, strict=True)) or [()] * 4))
    if (table.boxes % 1).any() and abs(table.boxes).max() <= MAX_NORMALIZED_VALUE:
        raise InputError(f"{path}: its boxes are fractions of the image size; write them in pixels")
    if any(map(_has_frame, rows)):
        positions = [(row.frame, row.time) if _has_frame(row) else (-1, np.nan) for row in rows]
        frames, times = np.array(positions, float).T
        table = replace(table, frames=frames.astype(int), times=times)
    return RawResults(table, category_ids, has_coco_ids=has_coco_ids)


def _has_frame(row: _ResultRow) -> bool:
    return isinstance(row.frame, int) and isinstance(row.time, int | float)


def _list_named_rows(dataset: _ResultDataset) -> list[_ResultRow]:
    """Return the annotations of `dataset`, with the names of their images and categories."""
    file_names = {str(image.id): image.file_name for image in dataset.images}
    class_names: dict[int | None, str] = {item.id: item.name for item in dataset.categories}
    for row in dataset.annotations:
        row.file_name = file_names.get(str(row.image_id))
        row.category_name = class_names.get(row.category_id)
    return dataset.annotations


def make_native_row(image_path: Path, detection: Detection) -> dict[str, object]:
    """Return one detection in esslocal's JSON format."""
    label, score, box, _ = detection
    return {"image": str(image_path), "class": label, "score": score, "box": box}


def make_coco_row(
    image_path: Path, detection: Detection, image_id: int | str, category_id: int
) -> dict[str, object]:
    """Return one detection in COCO's results format, plus the image and class names."""
    left, top, right, bottom = detection.box
    return {
        "image_id": image_id,
        "category_id": category_id,
        "bbox": [left, top, right - left, bottom - top],
        "score": detection.score,
        "file_name": str(image_path),
        "category_name": detection.label,
    }
