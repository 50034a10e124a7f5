"""The per-image JSON files of labelme and X-AnyLabeling. Points are 0-based pixels."""

import json
import math
from pathlib import Path

import msgspec

from esslocal.boxes import Detections
from esslocal.formats.annotations.image_matching import Source, match_annotations_to_images
from esslocal.formats.annotations.records import (
    Corners,
    RawAnnotation,
    RawObject,
    get_bounding_box,
)
from esslocal.utils.paths import filter_by_suffix
from esslocal.utils.text_io import read_file_head, read_json
from esslocal.utils.types import Size

_SIGNATURE_KEYS = (b'"shapes"', b'"imagePath"', b'"imageData"')
_VERTEX_SHAPE_TYPES = (
    *("rectangle", "polygon", "oriented_rectangle"),
    *("rotation", "quadrilateral", "cuboid"),
)
"""The shape types whose bounding box is that of their points."""
_LABELME_VERSION = "5.0.0"
"""The release whose file format is written. labelme warns about a file with no version."""


class _Shape(msgspec.Struct):
    label: str
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | str | None = None
    difficult: bool | None = False


class _LabelmeFile(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_width: int | None = None
    image_height: int | None = None


def find_dataset(root: Path, files: list[str]) -> Source | None:
    """Return the dataset in the labelme files among `files`, or None if there are none."""
    labelme_files = [file for file in filter_by_suffix(files, "json") if _is_labelme(root / file)]
    if not labelme_files:
        return None
    entries = match_annotations_to_images(
        root, labelme_files, files, lambda file: read_labelme(root / file).image_name
    )
    return Source(
        "labelme JSON", root, files, entries, lambda entry: read_labelme(root / str(entry.file))
    )


def _is_labelme(path: Path) -> bool:
    start = read_file_head(path)
    return any(key in start for key in _SIGNATURE_KEYS)


def read_labelme(path: Path) -> RawAnnotation:
    """Read one file. Polygons with the same label and `group_id` are merged into one object."""
    content = read_json(path, _LabelmeFile, "a labelme file")
    objects: dict[object, RawObject] = {}
    skipped_shapes = []
    for number, shape in enumerate(content.shapes, 1):
        shape_type = (shape.shape_type or "polygon").strip().lower()
        if not (corners := _get_shape_bounding_box(shape_type, shape.points)):
            skipped_shapes.append(f"shape {number}, {shape.label!r}, is a {shape_type}")
            continue
        is_grouped = shape_type == "polygon" and shape.group_id is not None
        if (key := (shape.label, shape.group_id) if is_grouped else number) in objects:
            coordinates = (*objects[key].corners, *corners)
            corners = get_bounding_box(coordinates[::2], coordinates[1::2])
        objects[key] = RawObject(shape.label, corners, bool(shape.difficult))
    return RawAnnotation(
        [*objects.values()],
        (content.image_width or 0, content.image_height or 0),
        image_name=content.image_path or "",
        skipped_shapes=skipped_shapes,
    )


def _get_shape_bounding_box(shape_type: str, points: list[tuple[float, float]]) -> Corners | None:
    if len(points) < 2:
        return None
    left, top, right, bottom = get_bounding_box(*zip(*points, strict=True))
    if shape_type == "circle":  # The points are the centre and one on the circumference.
        (x, y), radius = points[0], math.dist(*points[:2])
        return x - radius, y - radius, x + radius, y + radius
    if shape_type == "mask":  # The points are the first and last pixels, inclusive.
        return left, top, right + 1, bottom + 1
    return (left, top, right, bottom) if shape_type in _VERTEX_SHAPE_TYPES else None


def format_labelme(image_path: str, size: Size, detections: Detections) -> bytes:
    """Return one image's labelme file. `image_path` is relative to that file's directory."""
    shapes: list[dict[str, object]] = [
        {
            "label": label,
            "score": score,
            "points": shape.outline().round(2).tolist() if shape else [box[:2], box[2:]],
            "group_id": None,
            "description": "",
            "shape_type": "polygon" if shape else "rectangle",
            "flags": {},
        }
        for (label, score, box, _), shape in zip(detections, detections.shapes, strict=True)
    ]
    content: dict[str, object] = {
        "version": _LABELME_VERSION,
        "flags": {},
        "shapes": shapes,
        "imagePath": image_path,
        "imageData": None,
        "imageHeight": size[1],
        "imageWidth": size[0],
    }
    return json.dumps(content, indent=2).encode() + b"\n"
