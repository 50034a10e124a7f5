"""Streaming detections, image by image, to any of the output formats."""

import csv
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Protocol, TextIO

from esslocal.boxes import SHAPE_COLUMNS, Detections
from esslocal.formats.annotations import yolo
from esslocal.formats.annotations.class_names import casefold_label
from esslocal.formats.annotations.coco_writer import format_dataset
from esslocal.formats.annotations.labelme import format_labelme
from esslocal.formats.annotations.listings import ImageDetections
from esslocal.formats.annotations.voc import format_xml
from esslocal.formats.csv_table import escape_formula
from esslocal.formats.results.csv import FRAME_COLUMNS, RESULT_COLUMNS, make_csv_row
from esslocal.formats.results.json import make_coco_row, make_native_row
from esslocal.utils.errors import InputError
from esslocal.utils.file_names import UniquePathAllocator
from esslocal.utils.files import write_bytes
from esslocal.utils.overwrite import guard_output
from esslocal.utils.paths import match_image_id
from esslocal.utils.relative_paths import make_relative_path
from esslocal.utils.types import Size

PER_IMAGE_SUFFIXES = {"voc": ".xml", "yolo": ".txt", "labelme": ".json"}
"""The file suffix of each format that has one file per image."""
FORMATS_WITH_SHAPES = ("csv", "json", "coco", "yolo", "labelme")

FramePosition = tuple[int, float] | None
"""A video frame's index and time in seconds, or None for a still image."""
_ImageWriter = Callable[[Path, Size, Detections], None]
_RowBuilder = Callable[[Path, Detections], Iterable[dict[str, object]]]


class DetectionWriter(Protocol):
    """Writes the detections in one image of (width, height) `size`, or in one frame of a video."""

    def __call__(
        self, image: Path, size: Size, detections: Detections, frame: FramePosition = None
    ) -> None: ...


@contextmanager
def open_writer(
    format_name: str,
    path: Path | None,
    classes: Sequence[str],
    category_ids: Mapping[str, int],
    image_ids: Mapping[str, int | str] | None = None,
    force: bool = False,
    with_scores: bool = False,
    has_video: bool = False,
    has_shapes: bool = False,
) -> Iterator[DetectionWriter]:
    """Yield a `DetectionWriter`.

    Parameters
    ----------
    format_name
        `voc`, `yolo` and `labelme` create one file per image in the directory `path`. `csv`,
        `json`, `counts`, `coco` and `coco-dataset` write to the file `path`, or to standard output.
    category_ids, image_ids
        The ids that a dataset assigns to its classes and, for COCO, to its images.
    force
        Whether to replace a file that is neither empty nor an unmodified output.
    with_scores
        Whether YOLO lines have the score as a last column.
    has_video, has_shapes
        Whether CSV has columns for the frame index and time, and for shapes.
    """
    if format_name in PER_IMAGE_SUFFIXES:
        if path is None or path.is_file():
            raise InputError(f"{format_name} output is a file per image; name a directory with -o")
        allocator = UniquePathAllocator(path)
        format_file = make_file_formatter(format_name, path, classes, category_ids, with_scores)

        def write_file(image: Path, size: Size, detections: Detections) -> None:
            output_path = allocator.allocate_path(image.stem, PER_IMAGE_SUFFIXES[format_name])
            write_bytes(output_path, format_file(image, size, detections))

        yield _wrap_image_writer(write_file)
        return
    with ExitStack() as stack:
        stream = sys.stdout
        if path:
            stack.enter_context(guard_output(path, force))
            file = path.open("w", encoding="utf-8", errors="backslashreplace", newline="")
            stream = stack.enter_context(file)
        category_ids = assign_category_ids(classes, category_ids, 1)
        if format_name == "csv":
            yield _make_csv_writer(stream, has_video, has_shapes)
        elif format_name == "counts":
            yield _make_count_writer(stream, classes, has_video)
        elif format_name == "json":
            yield from _open_json_writer(stream, _build_native_rows)
        elif format_name == "coco":
            build_rows = _make_coco_row_builder(category_ids, image_ids)
            yield from _open_json_writer(stream, build_rows, frames_as_images=True)
        else:
            yield from _open_coco_dataset_writer(stream, category_ids, image_ids)


def make_file_formatter(
    format_name: str,
    directory: Path,
    classes: Sequence[str],
    category_ids: Mapping[str, int],
    with_scores: bool = False,
) -> Callable[[Path, Size, Detections], bytes]:
    """Return a function from (image path, size, detections) to a label file for `directory`.

    For YOLO, this also writes a class list to `directory` if it needs one.
    """
    if format_name == "voc":
        return format_xml
    if format_name == "labelme":
        return lambda image, size, detections: format_labelme(
            _get_relative_path(image, directory), size, detections
        )
    default_ids = assign_category_ids(classes, category_ids, 0)
    class_ids = yolo.resolve_class_ids(directory, classes, default_ids)
    return lambda _, size, detections: yolo.format_labels(
        size, detections, class_ids, with_scores
    ).encode()


def assign_category_ids(
    classes: Sequence[str], category_ids: Mapping[str, int], first_id: int
) -> dict[str, int]:
    """Return `category_ids` spelled as in `classes`, plus the next ids for classes that it lacks.

    If `category_ids` is empty, the ids start at `first_id`.
    """
    spellings = {casefold_label(label): label for label in classes}
    ids = {
        spellings.get(casefold_label(label), label): category_id
        for label, category_id in category_ids.items()
    }
    next_id = max(ids.values(), default=first_id - 1) + 1
    new_classes = [label for label in classes if label not in ids]
    return ids | {label: category_id for category_id, label in enumerate(new_classes, next_id)}


def _get_relative_path(image: Path, directory: Path) -> str:
    return make_relative_path(image.parent.resolve() / image.name, directory.resolve())


def _get_frame_path(image: Path, frame: FramePosition) -> Path:
    """Return the image name that represents a video frame in formats without frames."""
    return image.with_name(f"{image.stem}_{frame[0]:06}.jpg") if frame else image


def _wrap_image_writer(write_image: _ImageWriter) -> DetectionWriter:
    return lambda image, size, detections, frame=None: write_image(
        _get_frame_path(image, frame), size, detections
    )


def _make_table_writer(
    stream: TextIO,
    columns: tuple[str, ...],
    build_rows: Callable[[Path, Detections], Iterable[list[object]]],
    has_video: bool,
) -> DetectionWriter:
    """Write a CSV header, and return a writer of rows with the frame's cells appended."""
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(columns + FRAME_COLUMNS * has_video)

    def write_rows(
        image: Path, size: Size, detections: Detections, frame: FramePosition = None
    ) -> None:
        frame_cells = frame or ("", "") * has_video
        writer.writerows([*row, *frame_cells] for row in build_rows(image, detections))
        stream.flush()

    return write_rows


def _make_count_writer(stream: TextIO, classes: Sequence[str], has_video: bool) -> DetectionWriter:
    def build_rows(image: Path, detections: Detections) -> Iterator[list[object]]:
        for label in classes:
            count = int((detections.labels == label).sum())
            yield [escape_formula(str(image)), escape_formula(label), count]

    return _make_table_writer(stream, ("image", "class", "count"), build_rows, has_video)


def _make_csv_writer(stream: TextIO, has_video: bool, has_shapes: bool) -> DetectionWriter:
    def build_rows(image: Path, detections: Detections) -> Iterator[list[object]]:
        for detection, shape in zip(detections, detections.shapes, strict=True):
            yield [*make_csv_row(image, detection), *(shape.as_row() if shape else ())]

    columns = RESULT_COLUMNS + SHAPE_COLUMNS * has_shapes
    return _make_table_writer(stream, columns, build_rows, has_video)


def _open_json_writer(
    stream: TextIO, build_rows: _RowBuilder, frames_as_images: bool = False
) -> Iterator[DetectionWriter]:
    """Write a JSON list with one row per line. After a failure it stays unclosed, so invalid."""
    separator = ""

    def write_rows(
        image: Path, size: Size, detections: Detections, frame: FramePosition = None
    ) -> None:
        nonlocal separator
        frame_fields = {"frame": frame[0], "time": frame[1]} if frame else {}
        image_path = _get_frame_path(image, frame) if frames_as_images else image
        for row in build_rows(image_path, detections):
            stream.write(f"{separator}\n{json.dumps(row | frame_fields)}")
            separator = ","
        stream.flush()

    stream.write("[")
    yield write_rows
    stream.write("\n]\n")


def _build_native_rows(image: Path, detections: Detections) -> Iterator[dict[str, object]]:
    for detection, shape in zip(detections, detections.shapes, strict=True):
        yield make_native_row(image, detection) | (shape.as_json() if shape else {})


def _make_coco_row_builder(
    category_ids: Mapping[str, int], image_ids: Mapping[str, int | str] | None
) -> _RowBuilder:
    images_by_id: dict[int | str, Path] = {}

    def build_rows(image: Path, detections: Detections) -> Iterator[dict[str, object]]:
        image_id: int | str = int(image.stem) if image.stem.isdecimal() else image.stem
        if image_ids:
            image_id = _get_coco_id(image, image_ids)
        if images_by_id.setdefault(image_id, image) != image:
            image_id = str(image)
        for detection, shape in zip(detections, detections.shapes, strict=True):
            row = make_coco_row(image, detection, image_id, category_ids[detection.label])
            if shape:
                row["segmentation"] = [shape.outline().round(2).ravel().tolist()]
            yield row

    return build_rows


def _open_coco_dataset_writer(
    stream: TextIO, category_ids: Mapping[str, int], image_ids: Mapping[str, int | str] | None
) -> Iterator[DetectionWriter]:
    """Write the dataset on exit, with each `file_name` relative to the images' common directory."""
    results: list[tuple[int | str, Path, Size, Detections]] = []

    def add_image(image: Path, size: Size, detections: Detections) -> None:
        image_id = _get_coco_id(image, image_ids) if image_ids else len(results) + 1
        results.append((image_id, image.parent.resolve() / image.name, size, detections))

    yield _wrap_image_writer(add_image)
    names = _list_file_names([image for _, image, _, _ in results])
    records = (
        (image_id, ImageDetections(name, size, detections))
        for name, (image_id, _, size, detections) in zip(names, results, strict=True)
    )
    stream.write(format_dataset(records, category_ids).decode())


def _list_file_names(images: Sequence[Path]) -> list[str]:
    """Return the absolute paths `images` relative to their common directory, if they have one."""
    try:
        root = os.path.commonpath([image.parent for image in images])
    except ValueError:  # There are no images, or they are on several Windows drives.
        return [image.as_posix() for image in images]
    return [make_relative_path(image, root) for image in images]


def _get_coco_id(image: Path, image_ids: Mapping[str, int | str]) -> int | str:
    if not (key := match_image_id(str(image.absolute()), image_ids)):
        raise InputError(f"{image}: not in the COCO dataset, so it has no image id; exclude it")
    return image_ids[key]
