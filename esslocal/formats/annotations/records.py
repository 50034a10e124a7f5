"""One image's labels as stored in a file, and their validation and conversion to `Annotation`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from esslocal.boxes import Annotation
from esslocal.formats.annotations.class_names import create_image_level, normalize_label
from esslocal.utils import limits
from esslocal.utils.errors import InputError
from esslocal.utils.file_names import escape_file_name
from esslocal.utils.types import Size

Corners = tuple[float, float, float, float]
"""Left, top, right and bottom."""
JsonObject = dict[str, Any]

_SNAP_TOLERANCE_PIXELS = 0.05
"""A scaled coordinate this near an integer is rounded. It covers fractions with four decimals."""
FALLBACK_IMAGE_SIZE = (1000, 1000)


class RawObject(NamedTuple):
    """One object as stored in its file. Opposite corners may be swapped."""

    label: str
    corners: Sequence[float]
    difficult: bool = False
    crowd: bool = False
    rotation_degrees: float = 0
    """The rotation of the box about its centre."""

    @property
    def is_ignored(self) -> bool:
        """Whether the object is difficult or a crowd."""
        return self.difficult or self.crowd


class RawAnnotation(NamedTuple):
    """One image's annotation as stored in its file."""

    objects: Sequence[RawObject] = ()
    size: Size | None = None
    one_based: bool = False
    """Whether corners are 1-based and inclusive, as in VOC."""
    image_name: str = ""
    collection: str = ""
    """VOC's `<folder>` or PASCAL's `Database`, which may contain the challenge's year."""
    normalized: bool = False
    """Whether the file stores corners as fractions of the image size, which need `to_pixels`."""
    skipped_shapes: Sequence[str] = ()
    """A description of each shape that has no bounding box, such as a point."""
    areas: Sequence[float] = ()
    """The area of each object in pixels or NaN, for a format that stores it."""
    image_labels: Sequence[str] | None = None
    """The classes in the image, for a format that has image-level labels instead of objects."""
    difficult_image_labels: Sequence[str] = ()

    def to_pixels(self, size: Size | None) -> RawAnnotation:
        """Scale normalized corners to (width, height) `size`.

        If `size` is None, because the image is unreadable, an arbitrary size is used, so that the
        objects still count as missed.
        """
        scales = (size or FALLBACK_IMAGE_SIZE) * 2
        objects = [
            raw_object._replace(
                corners=[*map(scale_to_pixels, raw_object.corners, scales, strict=True)]
            )
            for raw_object in self.objects
        ]
        return self._replace(objects=objects, size=size)

    def to_image_level(self, image_id: str, image: Path | None, file: str) -> Annotation:
        """Validate the class names, and return them with no boxes. Errors name `file`."""
        labels = [raw_object.label for raw_object in self.objects if not raw_object.is_ignored]
        present = [*map(normalize_label, [*labels, *(self.image_labels or ())])]
        labels = [raw_object.label for raw_object in self.objects if raw_object.is_ignored]
        difficult = [*map(normalize_label, [*labels, *self.difficult_image_labels])]
        for error in filter(None, map(_find_label_error, present + difficult)):
            raise InputError(f"{file}, image {image_id}: {error}")
        return create_image_level(image_id, image, present, difficult)

    def to_annotation(self, image_id: str, image: Path | None, file: str) -> Annotation:
        """Validate the objects, and convert them to 0-based exclusive boxes. Errors name `file`."""
        if self.image_labels is not None:
            return self.to_image_level(image_id, image, file)
        if len(self.objects) > limits.MAX_OBJECTS_PER_IMAGE:
            raise InputError(
                f"{file}: image {image_id} is over the limit of "
                f"{limits.MAX_OBJECTS_PER_IMAGE:,} objects; split it into tiles"
            )
        labels, boxes, origin = [], [], int(self.one_based)
        for number, (label, corners, _, _, degrees) in enumerate(self.objects, 1):
            if error := _find_object_error(label := normalize_label(label), corners, degrees):
                raise InputError(f"{file}, object {number} of image {image_id}: {error}")
            x1, y1, x2, y2 = corners
            box = min(x1, x2) - origin, min(y1, y2) - origin, max(x1, x2), max(y1, y2)
            labels.append(label)
            boxes.append(get_rotated_bounding_box(box, degrees) if degrees else box)
        # Rounding removes floating-point noise, so that every format gives identical boxes.
        rounded_boxes = np.array(boxes, np.float64).reshape(-1, 4).round(6)
        crowd = np.array([raw_object.crowd for raw_object in self.objects], bool)
        difficult = np.array([raw_object.is_ignored for raw_object in self.objects], bool)
        size = self.size if self.size and min(self.size) > 0 else None
        areas = np.array(self.areas, np.float64)
        return Annotation(
            image_id, tuple(labels), rounded_boxes, difficult, image, size, crowd, areas
        )


def get_bounding_box(xs: Sequence[float], ys: Sequence[float]) -> Corners:
    """Return the bounding box of the points with coordinates `xs` and `ys`."""
    return min(xs), min(ys), max(xs), max(ys)


def xywh_to_corners(bbox: Sequence[float]) -> Corners:
    """Convert left, top, width and height, as in COCO, to corners."""
    left, top, width, height = bbox
    return left, top, left + width, top + height


def get_ellipse_bounding_box(
    x: float, y: float, radius_x: float, radius_y: float, degrees: float
) -> Corners:
    """Return the bounding box of an ellipse rotated by `degrees` about its centre (x, y)."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    half_width = math.hypot(radius_x * cos, radius_y * sin)
    half_height = math.hypot(radius_x * sin, radius_y * cos)
    return x - half_width, y - half_height, x + half_width, y + half_height


def scale_to_pixels(fraction: float, side: float) -> float:
    """Return `fraction` of `side` pixels, rounded to undo the file's limited precision."""
    if not math.isfinite(value := fraction * side):
        return value
    return round(value) if abs(value - round(value)) < _SNAP_TOLERANCE_PIXELS else round(value, 2)


def get_rotated_bounding_box(box: Corners, degrees: float) -> Corners:
    """Return the bounding box of `box` rotated by `degrees` about its centre."""
    left, top, right, bottom = box
    x, y, width, height = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    half_width, half_height = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    return x - half_width, y - half_height, x + half_width, y + half_height


def _find_label_error(label: str) -> str | None:
    if not 0 < len(escape_file_name(label).encode(errors="replace")) <= limits.MAX_CLASS_NAME_BYTES:
        return f"give it a class name of 1 to {limits.MAX_CLASS_NAME_BYTES} bytes"
    if min(label) < " ":
        return f"its class name {label!r} has a control character; remove that"
    return None


def _find_object_error(label: str, corners: Sequence[float], degrees: float) -> str | None:
    if error := _find_label_error(label):
        return error
    if not all(abs(value) <= limits.MAX_COORDINATE for value in corners):
        return f"its corners {list(corners)} are not pixel coordinates; correct them"
    if not math.isfinite(degrees):
        return f"its rotation is {degrees}; write a finite number of degrees"
    return None
