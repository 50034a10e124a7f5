"""Reading Label Studio's JSON, JSON-MIN, CSV and TSV. Coordinates are percentages of the image."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from esslocal.formats.annotations.image_matching import Source
from esslocal.formats.annotations.listings import ImageRecord, build_source
from esslocal.formats.annotations.records import (
    Corners,
    JsonObject,
    RawAnnotation,
    RawObject,
    get_bounding_box,
    get_ellipse_bounding_box,
    scale_to_pixels,
)
from esslocal.formats.csv_table import read_table
from esslocal.utils import limits
from esslocal.utils.errors import InputError, format_count
from esslocal.utils.paths import IMAGE_SUFFIXES, filter_standalone_files, get_suffix
from esslocal.utils.text_io import read_bytes, read_file_head, read_json
from esslocal.utils.types import Size

_JSON_LIST_PATTERN = re.compile(rb"(\xef\xbb\xbf)?\s*\[")
_SIGNATURE_KEYS = (b'"original_width"', b'"predictions"', b'"from_name"', b'"lead_time"')
_TABLE_COLUMNS = ("annotation_id", "annotator", "lead_time")
"""Columns that every CSV or TSV export has."""


class _Submission(NamedTuple):
    """One annotation of a task, with the fields that rank it."""

    is_ground_truth: bool
    updated_at: str
    annotation: RawAnnotation


def find_dataset(root: Path, files: list[str]) -> Source | None:
    """Return the dataset in the Label Studio exports among `files`, or None if there are none."""
    exports = [
        file
        for suffix in ("json", "csv", "tsv")
        for file in filter_standalone_files(files, suffix)
        if is_export(root / file)
    ]
    return from_files(root, files, exports) if exports else None


def is_export(path: Path) -> bool:
    """Return whether a JSON, CSV or TSV file appears to be a list of Label Studio tasks."""
    start = read_file_head(path)
    if get_suffix(path.name) != "json":
        return all(column.encode() in start for column in _TABLE_COLUMNS)
    if not _JSON_LIST_PATTERN.match(start):
        return False
    content = read_bytes(path, limits.MAX_JSON_BYTES)
    return any(key in content for key in _SIGNATURE_KEYS)


def from_files(root: Path, files: list[str], exports: list[str]) -> Source:
    """Read the dataset in `exports`, whose images are among `files`."""
    records_by_file = {}
    warnings: list[str] = []
    for file in exports:
        records_by_file[file], repeated = _read_records(root / file)
        warnings += _describe_repeated(file, repeated)
    source = build_source("Label Studio JSON", root, files, records_by_file)
    if all(get_suffix(file) != "json" for file in exports):
        source = replace(source, format_description="Label Studio CSV")
    return replace(source, warnings=warnings)


def select_latest_coco_images(source: Source) -> Source:
    """Return a COCO `source` with one entry for each image that Label Studio lists repeatedly.

    Its export has an image for each annotation of a task, and lists the newest first.
    """
    entries_by_file = defaultdict(list)
    for entry in source.entries:
        entries_by_file[entry.file].append(entry)
    entries, warnings = [], [*source.warnings]
    for file, file_entries in entries_by_file.items():
        groups = defaultdict(list)
        for entry in file_entries:
            groups[entry.listed_name].append(entry)
        repeated = [name for name, group in groups.items() if len(group) > 1]
        if (
            file
            and repeated
            and b'"Label Studio"' in read_bytes(source.root / file, limits.MAX_JSON_BYTES)
        ):
            entries += [group[0] for group in groups.values()]
            warnings += _describe_repeated(file, repeated)
        else:
            entries += file_entries
    return replace(source, entries=entries, warnings=warnings) if warnings else source


def _describe_repeated(file: str, names: list[str]) -> Iterator[str]:
    if names:
        yield (
            f"{file}: annotated more than once, so only the ground truth or else the latest "
            f"annotation is used: {format_count(len(names), 'image')}, such as {names[0]}"
        )


def read_tasks(path: Path) -> list[JsonObject]:
    """Read the tasks of an export, without validating them. Table rows become JSON-MIN tasks."""
    if get_suffix(path.name) == "json":
        return read_json(path, list[JsonObject], "a Label Studio export")
    if not (table := read_table(path, lambda row: {*map(str.strip, row)} >= {*_TABLE_COLUMNS})):
        raise InputError(f"{path}: not a Label Studio export; export it again as JSON")
    names = [*map(str.strip, table.header)]
    rows = {
        line_number: dict(zip(names, cells, strict=True))
        for line_number, cells in table.iter_cells(range(len(names)))
    }
    json_columns = {name for row in rows.values() for name in row if "original_width" in row[name]}
    tasks = []
    for line_number, row in rows.items():
        with _report_invalid_task(f"{path}, line {line_number}"):
            tasks.append(row | {name: json.loads(row[name] or "[]") for name in json_columns})
    return tasks


@contextmanager
def _report_invalid_task(location: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{location}: not a Label Studio task on one image ({cause}); "
            "correct it or export it again"
        ) from None


def _read_records(path: Path) -> tuple[list[ImageRecord], list[str]]:
    """Return a record for each image of an export, and the images that have several annotations.

    An image may be in several tasks or rows. Its record has the ground truth, else the latest
    annotation, else the last predictions as a draft.
    """
    submissions: dict[str, list[_Submission]] = defaultdict(list)
    drafts = {}
    for index, task in enumerate(read_tasks(path)):
        with _report_invalid_task(f"{path}, item {index}"):
            name = _parse_url_path(find_image_url(task)[1])
            submissions[name] += _iter_submissions(task)
            predictions = [item for item in task.get("predictions") or () if isinstance(item, dict)]
            if predictions and not submissions[name]:
                drafts[name] = _parse_results(predictions[-1]["result"])
    records = []
    for name, items in submissions.items():
        items.sort(key=lambda item: (item.is_ground_truth, item.updated_at))
        annotation = items[-1].annotation if items else drafts.get(name)
        records.append(ImageRecord(name, annotation, draft=not items))
    return records, [name for name, items in submissions.items() if len(items) > 1]


def find_image_url(task: JsonObject) -> tuple[str, str]:
    """Return the data key and the URL of a task's image."""
    for key, value in task.get("data", task).items():
        if isinstance(value, str) and get_suffix(_parse_url_path(value)) in IMAGE_SUFFIXES:
            return key, value
    raise ValueError("it names no image file")


def _parse_url_path(url: str) -> str:
    return unquote(url.partition("?d=")[2] or url.partition("?")[0]).strip()


def list_flattened_results(task: JsonObject) -> list[JsonObject]:
    """Return the results of a JSON-MIN task, which has each control's regions under its name."""
    return [
        item | {"from_name": name, "value": item}
        for name, items in task.items()
        if isinstance(items, list) and name != "history"
        for item in items
        if isinstance(item, dict)
    ]


def _iter_submissions(task: JsonObject) -> Iterator[_Submission]:
    if "data" in task:
        annotations = task.get("annotations") or task.get("completions") or []
    else:
        results = list_flattened_results(task)
        is_submitted = results or task.get("annotation_id") or task.get("annotator")
        annotations = [task | {"result": results}] if is_submitted else []
    for item in annotations:
        if not (item.get("was_cancelled") or item.get("skipped")):
            updated_at = str(item.get("updated_at") or item.get("created_at") or "")
            annotation = _parse_results(item["result"])
            yield _Submission(bool(item.get("ground_truth")), updated_at, annotation)


def _parse_results(results: list[JsonObject]) -> RawAnnotation:
    """Merge results with one id into one region, such as a rectangle and its separate label."""
    regions: dict[object, JsonObject] = {}
    size = None
    for index, result in enumerate(results):
        if "value" in result:  # A relation has no value.
            regions.setdefault(result.get("id", index), {}).update(result["value"])
        if result.get("original_width"):
            size = int(result["original_width"]), int(result["original_height"])
    objects, skipped_shapes = [], []
    for number, region in enumerate(regions.values(), 1):
        labels = [label for key in region if key.endswith("labels") for label in region[key]]
        corners = _get_region_bounding_box(region, size)
        objects += [RawObject(str(label), corners) for label in labels if corners]
        if not (corners and labels):
            reason = f"{labels[0]!r}, has no box" if labels else "which has no label"
            skipped_shapes.append(f"region {number}, {reason}")
    normalized = bool(objects) and not size
    return RawAnnotation(objects, size, normalized=normalized, skipped_shapes=skipped_shapes)


def _get_region_bounding_box(region: JsonObject, size: Size | None) -> Corners | None:
    """Return a region's bounding box in pixels or, if `size` is None, normalized."""
    scale_x, scale_y = (side / 100 for side in size or (1, 1))
    degrees = float(region.get("rotation") or 0)
    if degrees and not size:
        raise KeyError("original_width")
    if "radiusX" in region:  # The docs call x and y a corner, but the editor saves the centre.
        x, y, radius_x, radius_y = (float(region[key]) for key in ("x", "y", "radiusX", "radiusY"))
        corners = get_ellipse_bounding_box(
            x * scale_x, y * scale_y, radius_x * scale_x, radius_y * scale_y, degrees
        )
    elif "height" in region:  # A rectangle rotates about its top left corner.
        x, y, width, height = (float(region[key]) for key in ("x", "y", "width", "height"))
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        offsets = [(dx, dy) for dx in (0, width * scale_x) for dy in (0, height * scale_y)]
        corners = get_bounding_box(
            [x * scale_x + dx * cos - dy * sin for dx, dy in offsets],
            [y * scale_y + dx * sin + dy * cos for dx, dy in offsets],
        )
    elif points := region.get("points"):
        corners = get_bounding_box(
            [float(x) * scale_x for x, _ in points], [float(y) * scale_y for _, y in points]
        )
    else:
        return None
    left, top, right, bottom = (scale_to_pixels(edge, 1) for edge in corners) if size else corners
    return left, top, right, bottom
