"""Identifying the columns of a CSV table of boxes, from its header and its values."""

import re
from collections.abc import Container, Sequence
from itertools import count, takewhile
from typing import Literal, NamedTuple

from esslocal.formats.csv_table import CsvTable
from esslocal.utils.errors import InputError
from esslocal.utils.paths import (
    IMAGE_SUFFIXES,
    get_basename,
    get_suffix,
    match_image_id,
    sample_evenly,
)

IMAGE_COLUMN_NAMES = (
    *("filename", "file", "imagepath", "imagename", "imagefile", "image", "img", "path"),
    *("filepath", "imageid", "imagefilename", "imgname", "imgpath", "imgfile", "imgid"),
    *("id", "name"),
)
COLUMN_NAMES_BY_FIELD = {
    "image": " ".join(IMAGE_COLUMN_NAMES),
    "class": "class label classname labelname category categoryname name objectclass objectname "
    "species classes labels cls classid labelid categoryid",
    "left": "xmin x1 left xtl x bboxx boxx",
    "top": "ymin y1 top ytl y bboxy boxy",
    "right": "xmax x2 right xbr",
    "bottom": "ymax y2 bottom ybr",
    "centre x": "xcenter xcentre centerx centrex cx xc",
    "centre y": "ycenter ycentre centery centrey cy yc",
    "width": "bboxwidth bboxw boxwidth boxw objectwidth bw w width",
    "height": "bboxheight bboxh boxheight boxh objectheight bh h height",
    "image width": "imagewidth imgwidth imagew imgw width",
    "image height": "imageheight imgheight imageh imgh height",
    "angle": "angledegrees angledeg rotationdegrees rotationdeg degrees "
    "angleradians anglerad rotationradians rotationrad radians angle rotation theta",
    "split": "split subset set",
    "difficult": "difficult isdifficult",
    "crowd": "iscrowd crowd isgroupof groupof",
    "score": "score confidence conf scores probability prob",
}
"""The accepted column names in order of precedence, as `normalize_column_name` returns them."""
_METADATA_COLUMN_PATTERN = re.compile(
    r"|unnamed\d+|(?:row|box|bbox|object|annotation|track)?(?:id|index)|source|pose|area|depth"
    r"|(?:is)?(?:occluded|truncated)|isdepiction|isinside|xclick\d[xy]|notes?|comments?"
)
"""The names of columns that cannot affect a class or a box, and so are not reported."""
_UNIT_PATTERN = re.compile(
    r"(?i)(?:[\W_]in)?(?:[\W_](?P<pixels>px|pixels?)|%|pct|per ?cent(?:age)?|perc)[\W_]*$"
)
_SAMPLE_ROW_COUNT = 200
"""The number of rows whose values decide which column names the images."""
_MAX_FLAG_VALUE_COUNT = 3
"""A column with so few distinct values, such as -1, 0 and 1, matches numbered images by chance."""

XYXY_FIELDS = ("left", "top", "right", "bottom")
XYWH_FIELDS = ("left", "top", "width", "height")
CXCYWH_FIELDS = ("centre x", "centre y", "width", "height")


class Columns(NamedTuple):
    """The column index of each field in a header, and the fields that define a box."""

    indices: dict[str, int]
    box_fields: tuple[str, ...]
    """`XYXY_FIELDS`, `XYWH_FIELDS`, `CXCYWH_FIELDS`, or the x and y of each polygon vertex."""


def normalize_column_name(name: str) -> str:
    """Reduce a column name to lower-case letters and digits, without a unit of length."""
    return re.sub(r"[\W_]", "", _UNIT_PATTERN.sub("", name).lower())


def parse_column_unit(name: str) -> Literal["percent", "pixels"] | None:
    """Return the unit that ends a column name, such as `xmin (%)` or `xmin_px`, if there is one."""
    if not (match := _UNIT_PATTERN.search(name)):
        return None
    return "pixels" if match["pixels"] else "percent"


def parse_header(header: Sequence[str], image_index: int | None = None) -> Columns | None:
    """Identify the fields in `header`. Return None unless they include an image and a box.

    `image_index` overrides the choice of the image column by its name.
    """
    names = [*map(normalize_column_name, header)]
    vertex_fields = _find_vertex_fields(names)
    indices = {field: names.index(field) for field in vertex_fields}
    if image_index is not None:
        indices["image"] = image_index
    for field, accepted_names in COLUMN_NAMES_BY_FIELD.items():
        # With corners and no centre, `width` is the image's, as in TensorFlow's files.
        has_corners = vertex_fields or indices.keys() >= set(XYXY_FIELDS)
        if field in ("width", "height") and has_corners and "centre x" not in indices:
            continue
        candidates = (names.index(name) for name in accepted_names.split() if name in names)
        if unassigned := [index for index in candidates if index not in indices.values()]:
            indices.setdefault(field, unassigned[0])
    for box_fields in (XYXY_FIELDS, vertex_fields, XYWH_FIELDS, CXCYWH_FIELDS):
        if box_fields and indices.keys() >= {"image", *box_fields}:
            return Columns(indices, box_fields)
    return None


def _find_vertex_fields(names: Sequence[str]) -> tuple[str, ...]:
    """Return the names `x1, y1, x2, y2, x3, y3, …` or `x0, y0, x1, y1, …`, if they are present."""
    first_number = 0 if "x0" in names else 1
    pairs = ((f"x{number}", f"y{number}") for number in count(first_number))
    fields = [name for pair in takewhile(set(names).issuperset, pairs) for name in pair]
    return tuple(fields) if len(fields) > (2 if first_number == 0 else 4) else ()


class ImageColumn(NamedTuple):
    """The column that names the images, and the others that could."""

    column_index: int
    candidates: list[int]
    """If that column is an `id` with no file names, the others whose values also match images."""


def choose_image_column(table: CsvTable, image_names: Container[str]) -> ImageColumn:
    """Choose the image column by its values, since `id` may be a row number and `name` a class.

    `image_names` has the base names of the known images, with and without their suffixes.
    """
    names = [*map(normalize_column_name, table.header)]
    rows = [*table.rows.values()]
    sample = sample_evenly(rows, _SAMPLE_ROW_COUNT)
    values_by_index = {
        index: [get_basename(row[index].strip()) if index < len(row) else "" for row in sample]
        for index, name in enumerate(names)
        if "mask" not in name
    }
    file_name_indices = {
        index
        for index, values in values_by_index.items()
        if 2 * sum(get_suffix(value) in IMAGE_SUFFIXES for value in values) > len(values)
    }
    matching_indices = {
        index
        for index, values in values_by_index.items()
        if 2 * sum(match_image_id(value, image_names) is not None for value in values) > len(values)
    }
    named_indices = [names.index(name) for name in IMAGE_COLUMN_NAMES if name in names]
    if names[named_indices[0]] != "id":  # Beside a more specific column, `id` is a row number.
        named_indices = [index for index in named_indices if names[index] != "id"]
    image_index = max(
        [*named_indices, *sorted(file_name_indices & matching_indices)],
        key=lambda index: (
            index in file_name_indices and index in matching_indices,
            index in file_name_indices,
            index in matching_indices,
        ),
    )
    candidates = [
        index
        for index in sorted((file_name_indices | matching_indices) - {image_index})
        if len(set(values_by_index[index])) > _MAX_FLAG_VALUE_COUNT
        and not _METADATA_COLUMN_PATTERN.fullmatch(names[index])
    ]
    is_id = names[image_index] == "id" and image_index not in file_name_indices
    return ImageColumn(image_index, candidates if is_id else [])


def identify_columns(table: CsvTable, image_names: Container[str] = ()) -> Columns:
    """Identify the fields of `table`, whose header `parse_header` accepts.

    `image_names` is as for `choose_image_column`.
    """
    image_index, candidates = choose_image_column(table, image_names)
    columns = parse_header(table.header, image_index) or parse_header(table.header)
    assert columns
    numeric_indices = {index for field, index in columns.indices.items() if field != "class"}
    for index in (index for index in candidates if index not in numeric_indices):
        raise InputError(
            f"{table.path}: either column {table.header[image_index]!r} or column "
            f"{table.header[index]!r} may name the images; rename that one to filename"
        )
    return columns


def list_unused_columns(table: CsvTable, used_indices: Container[int | None]) -> list[int]:
    """Return the indices of the other columns that have values and are not metadata."""
    return [
        index
        for index, name in enumerate(table.header)
        if index not in used_indices
        and not _METADATA_COLUMN_PATTERN.fullmatch(normalize_column_name(name))
        and any(row[index].strip() for row in table.rows.values() if index < len(row))
    ]


def describe_unused_columns(table: CsvTable, columns: Columns) -> list[str]:
    """Return a warning if columns that could be a class, a coordinate or a flag are not read."""
    unused_fields = {*XYXY_FIELDS, *CXCYWH_FIELDS} - {*columns.box_fields}
    if columns.box_fields not in (XYWH_FIELDS, CXCYWH_FIELDS):
        unused_fields.add("angle")
    used_indices = {index for field, index in columns.indices.items() if field not in unused_fields}
    unused_names = [repr(table.header[index]) for index in list_unused_columns(table, used_indices)]
    if not unused_names:
        return []
    image, label, *box = (
        repr(table.header[columns.indices[field]]) if field in columns.indices else "none"
        for field in ("image", "class", *columns.box_fields)
    )
    return [
        f"{table.path}: columns not read: {', '.join(unused_names)}. The image column is {image}, "
        f"the class column {label}, and the box columns {', '.join(box)}; to use others, rename "
        "them to filename, class, xmin, ymin, xmax, ymax, difficult or iscrowd"
    ]
