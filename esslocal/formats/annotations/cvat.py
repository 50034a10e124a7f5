"""Reading CVAT XML, for images and for video tracks. Coordinates are 0-based pixels."""

import math
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from esslocal.formats.annotations.cvat_frames import map_frames_to_images, parse_integer
from esslocal.formats.annotations.image_matching import Source
from esslocal.formats.annotations.listings import ImageRecord, build_source
from esslocal.formats.annotations.records import (
    Corners,
    RawAnnotation,
    RawObject,
    get_bounding_box,
    get_ellipse_bounding_box,
    xywh_to_corners,
)
from esslocal.formats.annotations.split_names import parse_split_name
from esslocal.formats.annotations.voc import Element, parse_xml
from esslocal.utils import limits
from esslocal.utils.errors import InputError
from esslocal.utils.paths import (
    IMAGE_SUFFIXES,
    filter_by_suffix,
    filter_standalone_files,
    get_directory,
)
from esslocal.utils.text_io import read_file_head

_ROOT_TAG_PATTERN = re.compile(rb"<annotations[\s>]")

_Shape = RawObject | str
"""An object, or the description of a shape that has no bounding box."""


class _Keyframe(NamedTuple):
    frame: int
    shape: _Shape
    is_outside: bool


def find_dataset(root: Path, files: list[str]) -> Source | None:
    """Return the dataset in the CVAT files among `files`, or None if there are none."""
    xml_files = filter_standalone_files(files, "xml")
    cvat_files = [
        file for file in xml_files if _ROOT_TAG_PATTERN.search(read_file_head(root / file))
    ]
    return from_files(root, files, cvat_files) if cvat_files else None


def from_files(root: Path, files: list[str], cvat_files: list[str]) -> Source:
    """Read the dataset in `cvat_files`, whose images are among `files`."""
    records_by_file = {}
    for file in cvat_files:
        document = parse_xml(path := root / file, limits.MAX_JSON_BYTES)
        if document.tag != "annotations":
            raise InputError(f"{path}: not a CVAT export; for VOC XML, give the dataset directory")
        if document.find("track") is None or document.find("image") is not None:
            records_by_file[file] = _parse_images(path, document)
        else:
            images = filter_by_suffix(files, *IMAGE_SUFFIXES)
            prefix = f"{get_directory(file)}/"
            images = [image for image in images if image.startswith(prefix)] or images
            records_by_file[file] = _parse_video(path, document, images)
    return build_source("CVAT XML", root, files, records_by_file)


def _parse_images(path: Path, document: Element) -> list[ImageRecord]:
    """Return a record for each `<image>`, with the shapes of any tracks at its frame, its `id`."""
    images = document.findall("image")
    if document.find("track") is None:
        return [_parse_image(path, image, []) for image in images]
    frames = [int(_parse_attributes(path, image, "id")[0]) for image in images]
    shapes = _collect_track_shapes(path, document, frames)
    if len(set(frames)) < len(frames) or not shapes.keys() <= set(frames):
        raise InputError(
            f"{path}: the frames of its tracks do not each match the id of one <image>; "
            'export the task as "CVAT for images"'
        )
    return [
        _parse_image(path, image, shapes[frame])
        for frame, image in zip(frames, images, strict=True)
    ]


def _parse_image(path: Path, image: Element, track_shapes: list[_Shape]) -> ImageRecord:
    shapes = [_parse_shape(path, shape, shape.get("label", "")) for shape in image] + track_shapes
    size = _parse_attributes(path, image, "width", "height") if image.get("width") else (0, 0)
    split = parse_split_name(image.get("subset", ""))
    return ImageRecord(image.get("name", ""), _build_annotation(shapes, size), split=split)


def _build_annotation(shapes: Sequence[_Shape], size: Sequence[float]) -> RawAnnotation:
    objects = [shape for shape in shapes if isinstance(shape, RawObject)]
    skipped_shapes = [shape for shape in shapes if isinstance(shape, str)]
    return RawAnnotation(objects, (int(size[0]), int(size[1])), skipped_shapes=skipped_shapes)


def _parse_shape(path: Path, shape: Element, label: str) -> _Shape:
    degrees = _parse_attributes(path, shape, "rotation")[0] if shape.get("rotation") else 0
    corners: Corners
    if shape.tag == "box":
        values = _parse_attributes(path, shape, "xtl", "ytl", "xbr", "ybr")
        return RawObject(label, values, rotation_degrees=degrees)
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = _parse_attributes(path, shape, "cx", "cy", "rx", "ry")
        corners = get_ellipse_bounding_box(x, y, radius_x, radius_y, degrees)
    elif shape.tag == "mask":
        corners = xywh_to_corners(_parse_attributes(path, shape, "left", "top", "width", "height"))
    elif shape.tag == "cuboid":
        vertices = [f"{row}{side}{face}" for face in "12" for side in "lr" for row in "tb"]
        values = _parse_attributes(
            path, shape, *(axis + name for name in vertices for axis in "xy")
        )
        corners = get_bounding_box(values[::2], values[1::2])
    elif shape.tag == "polygon" and len(values := _parse_attributes(path, shape, "points")) > 1:
        corners = get_bounding_box(values[::2], values[1::2])
    else:
        return f"line {shape.sourceline}, {label!r}, is a <{shape.tag}>"
    return RawObject(label, corners)


def _parse_attributes(path: Path, element: Element, *names: str) -> list[float]:
    """Parse each named attribute as one number, except `points`, which gives x, y, x, y, ..."""
    values: list[float] = []
    for name in names:
        text = element.get(name, "")
        try:
            values += map(float, re.split("[,;]", text) if name == "points" else [text])
        except ValueError:
            values.append(math.nan)
        if not all(abs(value) <= limits.MAX_COORDINATE for value in values):
            raise InputError(
                f"{path}, line {element.sourceline}: <{element.tag}> has {name}={text[:40]!r}; "
                "write a number such as 45 or 45.7"
            )
    return values


def _parse_video(path: Path, document: Element, images: list[str]) -> list[ImageRecord]:
    """Return each frame of the task that has a shape or one of `images`."""
    names = map_frames_to_images(path, document, images)
    shapes = _collect_track_shapes(path, document, names)
    size = [
        parse_integer(document, f"meta//original_size/{side}", 0) for side in ("width", "height")
    ]
    return [
        ImageRecord(
            names.get(frame, f"frame_{frame:06}.png"), _build_annotation(shapes[frame], size)
        )
        for frame in sorted(shapes)
    ]


def _collect_track_shapes(
    path: Path, document: Element, frames: Iterable[int]
) -> dict[int, list[_Shape]]:
    """Return the shapes of all tracks in each of `frames`, and in any other that has a keyframe."""
    sorted_frames = sorted(frames)
    shapes: dict[int, list[_Shape]] = defaultdict(list, {frame: [] for frame in sorted_frames})
    for track in document.iterfind("track"):
        for frame, shape in _interpolate_track(path, track, sorted_frames):
            shapes[frame].append(shape)
    return shapes


def _interpolate_track(
    path: Path, track: Element, frames: list[int]
) -> Iterator[tuple[int, _Shape]]:
    """Yield (frame, shape) for each keyframe, then linearly interpolate sorted `frames` between."""
    keyframes = [
        _Keyframe(
            int(_parse_attributes(path, element, "frame")[0]),
            _parse_shape(path, element, track.get("label", "")),
            element.get("outside") == "1",
        )
        for element in track
        if element.tag != "attribute"
    ]
    keyframes.sort(key=lambda keyframe: keyframe.frame)
    yield from ((frame, shape) for frame, shape, is_outside in keyframes if not is_outside)
    for (start, start_shape, is_outside), (end, end_shape, _) in pairwise(keyframes):
        if end - start < 2 or is_outside:
            continue
        if isinstance(start_shape, RawObject) and isinstance(end_shape, RawObject):
            velocity = np.subtract(end_shape.corners, start_shape.corners) / (end - start)
            for frame in frames[bisect_left(frames, start + 1) : bisect_left(frames, end)]:
                corners = (start_shape.corners + velocity * (frame - start)).tolist()
                yield frame, start_shape._replace(corners=corners)
