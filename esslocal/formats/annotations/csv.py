"""CSV annotations with one row per box, under common column names. Coordinates are 0-based."""

import csv
import io
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from esslocal.formats.annotations.class_descriptions import read_class_descriptions
from esslocal.formats.annotations.class_names import casefold_label
from esslocal.formats.annotations.image_matching import Source, collect_image_names
from esslocal.formats.annotations.listings import (
    CopiedImages,
    ImageDetections,
    ImageRecord,
    build_source,
)
from esslocal.formats.annotations.records import Corners, RawAnnotation, RawObject
from esslocal.formats.annotations.split_names import parse_split_name
from esslocal.formats.csv_boxes import CsvBoxes, parse_boxes
from esslocal.formats.csv_columns import (
    CXCYWH_FIELDS,
    XYWH_FIELDS,
    XYXY_FIELDS,
    Columns,
    describe_unused_columns,
    identify_columns,
    normalize_column_name,
    parse_header,
)
from esslocal.formats.csv_table import CsvTable, escape_formula, read_table
from esslocal.images.decoding import try_read_image_size
from esslocal.utils.errors import InputError
from esslocal.utils.paths import filter_by_suffix, get_basename, sample_evenly
from esslocal.utils.text_io import make_line_error, read_file_head

_DETECTIONS_REASON = "as detections (to use them as labels, give the file's path as the dataset)"
_X_COLUMN_PATTERN = re.compile(
    rb"(?i)\b(x|x[_ ]?min|x_?1|left|xtl|b?box[_ ]?x|x[_ ]?cent\w*|cent\w* ?x|cx|xc)"
    rb"(_?(in_)?(px|pixels?|pct|perc\w*))?\b"
)
_TRUE_PATTERN = re.compile(r"(?i)[1-9](?:[.,]0+)?|t|true|y|yes")
_FALSE_PATTERN = re.compile(r"(?i)|(?:0|-1)(?:[.,]0+)?|f|false|n|no|none|nan?")
"""-1 and NA mean that the flag is unknown."""
_CERTAIN_PATTERN = re.compile(r"|1(?:[.,]0+)?")
_SIZE_CHECK_IMAGE_COUNT = 5
"""The number of images whose size is compared with that of their boxes."""
_MAX_PERCENTAGE = 101
"""Rounding may take a percentage slightly above 100."""
_PERCENT_SIGNIFICANCE_LEVEL = 0.01
"""Boxes may be in percent if pixel boxes would all end below 100 with a lower probability."""
_INTEGER_PERCENT_SIGNIFICANCE_LEVEL = 1e-5
"""The same if all values are integers, which percentages seldom are."""
_MIN_INTEGER_PERCENT_SPREAD = 20
"""Integer boxes whose centres span less than this on an axis are at a fixed position, in pixels."""
_MIN_PERCENT_IMAGE_SIDE = 150
"""A shorter side is no evidence, since objects may keep away from its border."""
_PERCENT_CHECK_IMAGE_COUNT = 100


def find_dataset(root: Path, files: list[str]) -> Source:
    """Return the dataset in the CSV files of boxes among `files`, skipping those of detections."""
    tables = {
        file: table
        for file in filter_by_suffix(files, "csv", "tsv")
        if _X_COLUMN_PATTERN.search(read_file_head(root / file))
        and (table := read_table(root / file, parse_header))
    }
    skipped = [file for file, table in tables.items() if _has_detections(table)]
    source = _read_tables(
        root, files, {file: tables[file] for file in tables if file not in skipped}
    )
    skipped_files = source.skipped_files | dict.fromkeys(skipped, _DETECTIONS_REASON)
    return replace(source, skipped_files=skipped_files)


def from_files(root: Path, files: list[str], csv_files: list[str]) -> Source:
    """Read the dataset in `csv_files`, whose images are among `files`."""
    return _read_tables(root, files, {file: _read_box_table(root / file) for file in csv_files})


def _read_box_table(path: Path) -> CsvTable:
    if not (table := read_table(path, parse_header)):
        raise InputError(
            f"{path}: no header row names an image and a box; add one such as "
            "filename,class,xmin,ymin,xmax,ymax or filename,class,x,y,width,height; or, for "
            "image-level labels, filename,label"
        )
    return table


def _has_detections(table: CsvTable) -> bool:
    """Return whether `table` has scores. A `confidence` of 1 in every row marks ground truth."""
    columns = parse_header(table.header)
    if not columns or (index := columns.indices.get("score")) is None:
        return False
    return normalize_column_name(table.header[index]) != "confidence" or not all(
        _CERTAIN_PATTERN.fullmatch(row[index].strip())
        for row in table.rows.values()
        if index < len(row)
    )


def _read_tables(root: Path, files: list[str], tables: Mapping[str, CsvTable]) -> Source:
    image_names = collect_image_names(files if tables else [])
    class_names = read_class_descriptions(root, files) if tables else {}
    columns = {file: identify_columns(table, image_names) for file, table in tables.items()}
    boxes = {file: parse_boxes(tables[file], columns[file]) for file in tables}
    records = {
        file: _parse_records(tables[file], columns[file], boxes[file], class_names)
        for file in tables
    }
    source = build_source("CSV", root, files, records)
    warnings = [*source.warnings]
    for file, table in tables.items():
        _reject_image_sized_boxes(source, file, table, columns[file])
        _reject_unmarked_percentages(source, file, table, columns[file], boxes[file])
        warnings += describe_unused_columns(table, columns[file])
    return replace(source, warnings=warnings)


def _parse_records(
    table: CsvTable, columns: Columns, boxes: CsvBoxes, class_names: Mapping[str, str]
) -> list[ImageRecord]:
    """Group the rows by image and split. A row with only an image marks a background.

    `class_names` maps the values of the class column that are machine ids to names.
    """
    geometries = zip(boxes.corners.tolist(), boxes.rotation_degrees.tolist(), strict=True)
    geometry_by_line = dict(zip(boxes.line_numbers, geometries, strict=True))
    objects_by_image: dict[tuple[str, str | None], list[RawObject]] = {}
    skipped_shapes, sizes = defaultdict(list), {}
    for line_number, cells in table.iter_cells(columns.indices.values()):
        row = dict(zip(columns.indices, cells, strict=True))
        label = row.get("class", "object")
        if not row["image"] or (line_number in geometry_by_line and not label):
            advice = "give it an image, a class and a box, or an image alone"
            raise make_line_error(table.path, line_number, ",".join(cells), advice)
        key = row["image"], parse_split_name(row.get("split", ""))
        objects, box_size = objects_by_image.setdefault(key, []), None
        if line_number in geometry_by_line:
            corners, degrees = geometry_by_line[line_number]
            difficult = _parse_flag(table, line_number, "difficult", row.get("difficult"))
            crowd = _parse_flag(table, line_number, "crowd", row.get("crowd"))
            label = class_names.get(label, label)
            objects.append(RawObject(label, corners, difficult, crowd, degrees))
            box_size = corners[2] - corners[0], corners[3] - corners[1]
        elif row.get("class"):
            skipped_shapes[key].append(f"line {line_number}, {label!r}, has no box")
        sides = [row.get(f"image {side}", "").removesuffix(".0") for side in ("width", "height")]
        if all(side.isdecimal() and len(side) < 10 for side in sides):
            size = int(sides[0]), int(sides[1])
            if size != box_size:  # Beside corners, `width` and `height` may repeat the box's.
                sizes[key] = size

    records = []
    for key, objects in objects_by_image.items():
        annotation = RawAnnotation(
            objects,
            sizes.get(key),
            normalized=boxes.is_normalized,
            skipped_shapes=skipped_shapes[key],
        )
        records.append(ImageRecord(key[0], annotation, split=key[1]))
    return records


def _parse_flag(table: CsvTable, line_number: int, field: str, cell: str | None) -> bool:
    if not cell or _FALSE_PATTERN.fullmatch(cell):
        return False
    if not _TRUE_PATTERN.fullmatch(cell):
        raise make_line_error(table.path, line_number, cell, f"write its {field} flag as 1 or 0")
    return True


def _reject_image_sized_boxes(source: Source, file: str, table: CsvTable, columns: Columns) -> None:
    """Raise an `InputError` if the columns that are read as a box's size hold its image's."""
    if columns.box_fields not in (XYWH_FIELDS, CXCYWH_FIELDS):
        return
    first_boxes = (
        (entry.image, objects[0].corners)
        for entry in source.entries
        if entry.file == file and entry.image and (objects := source.read(entry).objects)
    )
    offsets = []
    for image, (left, top, right, bottom) in islice(first_boxes, _SIZE_CHECK_IMAGE_COUNT):
        if size := try_read_image_size(source.root / image):
            if sorted(size) != sorted([round(right - left, 3), round(bottom - top, 3)]):
                return
            offsets += [left, top]
    if any(abs(offset) > 1 for offset in offsets):  # A box at the origin may cover its image.
        width, height = (table.header[columns.indices[field]] for field in ("width", "height"))
        raise InputError(
            f"{table.path}: columns {width!r} and {height!r} hold the size of the image, not of "
            "the box; name the box's size columns box_width and box_height"
        )


def _reject_unmarked_percentages(
    source: Source, file: str, table: CsvTable, columns: Columns, boxes: CsvBoxes
) -> None:
    """Raise an `InputError` if the boxes of `file` all lie in a corner of 100 × 100 pixels.

    They may then be percentages, if they fill that corner and the images are much larger.
    """
    if boxes.unit or boxes.is_normalized or not boxes.corners.size:
        return
    if not _MAX_PERCENTAGE / 2 < boxes.corners.max() <= _MAX_PERCENTAGE:
        return
    entries = [entry for entry in source.entries if entry.file == file and entry.image]
    log_probability, distinct_boxes = 0.0, set[tuple[float, ...]]()
    for entry in sample_evenly(entries, _PERCENT_CHECK_IMAGE_COUNT):
        new_boxes = {(*item.corners,) for item in source.read(entry).objects} - distinct_boxes
        if new_boxes and (size := try_read_image_size(source.root / str(entry.image))):
            distinct_boxes |= new_boxes
            sides = [side for side in size if side > _MIN_PERCENT_IMAGE_SIDE]
            log_probability += len(new_boxes) * sum(math.log(100 / side) for side in sides)
    is_integer = not (2 * boxes.corners % 1).any()  # A centre and a size give halves.
    centres = (boxes.corners[:, :2] + boxes.corners[:, 2:]) / 2
    if is_integer and np.ptp(centres, axis=0).min() < _MIN_INTEGER_PERCENT_SPREAD:
        return
    level = _INTEGER_PERCENT_SIGNIFICANCE_LEVEL if is_integer else _PERCENT_SIGNIFICANCE_LEVEL
    if log_probability < math.log(level):
        name = table.header[columns.indices[columns.box_fields[0]]].strip()
        raise InputError(
            f"{table.path}: no coordinate exceeds 100, though the images are larger, so they may "
            f"be percentages; add the unit to each box column's name, as in {name}_percent or "
            f"{name}_px"
        )


def format_rows(
    records: Iterable[ImageDetections], template_path: Path | None, copied: CopiedImages
) -> bytes:
    """Return a CSV file of the `copied` images and of `records`, whose boxes are in pixels.

    The columns and the delimiter are those of `template_path`, the only file that rows are copied
    from. If those rows are normalized or in percent, so are the others.
    """
    default_header = ["filename", "class", "xmin", "ymin", "xmax", "ymax"]
    table = _read_box_table(template_path) if template_path else None
    table = table or CsvTable(Path(), ",", default_header, {})
    excluded_by_name = copied.get(table.path, {})
    columns = identify_columns(table, {*map(get_basename, excluded_by_name)})
    header, indices = table.header, columns.indices
    if "class" not in indices:
        header, indices["class"] = [*header, "class"], len(header)
    field_by_index = {index: field for field, index in indices.items()}
    fields = [field_by_index.get(index, "") for index in range(len(header))]
    writer = csv.writer(buffer := io.StringIO(), delimiter=table.delimiter, lineterminator="\n")
    writer.writerow(header)
    copied_rows, copied_names = {}, set()
    if excluded_by_name:
        cells = table._replace(header=header).iter_cells([indices["image"], indices["class"]])
        for line_number, (name, label) in cells:
            if name in excluded_by_name and casefold_label(label) not in excluded_by_name[name]:
                copied_rows[line_number] = table.rows[line_number]
                copied_names.add(name)
    writer.writerows(copied_rows.values())
    copied_table = table._replace(rows=copied_rows)
    copied_boxes = parse_boxes(copied_table, columns)
    is_percent = copied_boxes.unit == "percent"
    has_decimal_commas = table.delimiter == ";" and any(
        "," in "".join(cells)
        for _, cells in copied_table.iter_cells(indices[field] for field in columns.box_fields)
    )
    for name, (width, height), detections, split, difficult in records:
        image_row: dict[str, object] = {
            "image": escape_formula(name),
            "image width": width,
            "image height": height,
            "split": split or "",
        }
        if copied_boxes.is_normalized or is_percent:
            fractions = detections.boxes / ((width, height) * 2)
            detections = replace(detections, boxes=fractions * (100 if is_percent else 1))
        rows = [
            image_row
            | {"class": escape_formula(label)}
            | _make_box_cells(
                box, columns.box_fields, "," if has_decimal_commas else ".", "%" * is_percent
            )
            for label, _, box, _ in detections
        ]
        for row, is_difficult in zip(rows, difficult, strict=False):
            row["difficult"] = int(is_difficult)
        if not rows and name not in copied_names:
            rows = [image_row]
        writer.writerows([row.get(field, "") for field in fields] for row in rows)
    return buffer.getvalue().encode(errors="backslashreplace")


def _make_box_cells(
    box: Corners, box_fields: tuple[str, ...], decimal_mark: str, suffix: str
) -> dict[str, str]:
    """Return the value of every coordinate field, including any vertices in `box_fields`."""
    left, top, right, bottom = box
    vertices = box if len(box_fields) == 4 else (left, top, right, top, right, bottom, left, bottom)
    centre_and_size = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
    values = (
        dict(zip(box_fields, cycle(vertices), strict=False))
        | dict(zip(XYXY_FIELDS, box, strict=True))
        | dict(zip(CXCYWH_FIELDS, centre_and_size, strict=True))
    )
    return {
        field: str(value).replace(".", decimal_mark) + suffix for field, value in values.items()
    }
