"""Crops that show one box with its context, and contact sheets of such crops."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from esslocal.box_ops import clip_boxes_to_image
from esslocal.boxes import Annotation, Detection, Detections
from esslocal.images.decoding import read_image, read_image_size
from esslocal.images.value_range import Decoding
from esslocal.report.fonts import get_font
from esslocal.report.overlay import draw_boxes, resize_image
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array, Size

MAX_SHEET_DETECTIONS = 189
"""With this many and seven examples, a contact sheet is 3,450 pixels wide."""

_CROP_SIDE = 360
"""A crop's long side in pixels. A larger one is sharper, and makes the report larger."""
_CONTEXT_FACTOR = 5
"""The width of the cropped region, as a multiple of the box's long side."""

# The layout of a contact sheet, in pixels.
_TILE_WIDTH = 240
_TILE_HEIGHT = 180
_CAPTION_HEIGHT = 20
_CAPTION_FONT_SIZE = 13
_NUMBER_FONT_SIZE = 17
_TILE_GAP = 6


class SheetTile(NamedTuple):
    """One cell of a contact sheet."""

    detection: Detection
    """Its `image` is a path."""
    image_size: Size
    """That image's (width, height), which determines whether its EXIF orientation applies."""
    number: int | None = None
    """The number that starts the caption, if any."""


def render_crop(
    annotation: Annotation, gt_label: str, detections: Detections, decoding: Decoding
) -> Array:
    """Render the region around the first of `detections` as an RGB array.

    It shows the detections, and the annotation's objects of the class `gt_label`.
    """
    if annotation.image is None:
        raise InputError(f"{annotation.id}: the annotation has no image file")
    size = read_image_size(annotation.image, annotation.size, decoding)
    region = _compute_context_region(clip_boxes_to_image(detections.boxes[0], size), np.array(size))
    max_side = round(max(size) * _CROP_SIDE / (region[2:] - region[:2]).max())
    rgb, _ = read_image(annotation.image, annotation.size, max_side, decoding)
    read_scale = rgb.shape[1] / size[0]
    left, top, right, bottom = np.rint(region * read_scale).astype(int)
    crop = rgb[top : max(bottom, top + 1), left : max(right, left + 1)]
    crop_scale = _CROP_SIDE / max(crop.shape[:2])

    def to_crop_coordinates(boxes: Array) -> Array:
        return np.asarray((boxes * read_scale - (left, top, left, top)) * crop_scale)

    in_class = np.array(
        [name.casefold() == gt_label.casefold() for name in annotation.labels], bool
    )
    return draw_boxes(
        resize_image(crop, _CROP_SIDE),
        Detections.of(detections.labels, detections.scores, to_crop_coordinates(detections.boxes)),
        to_crop_coordinates(annotation.boxes[in_class]),
    )


def render_contact_sheet(entries: Sequence[SheetTile]) -> Array:
    """Render a grid of crops as an RGB array, with one tile per entry, in row-major order."""
    column_count = min(len(entries), max(math.ceil(math.sqrt(len(entries))), 7))
    row_count = math.ceil(len(entries) / column_count)
    stride_x, stride_y = _TILE_WIDTH + _TILE_GAP, _TILE_HEIGHT + _CAPTION_HEIGHT + _TILE_GAP
    sheet_size = column_count * stride_x + _TILE_GAP, row_count * stride_y + _TILE_GAP
    sheet = Image.new("RGB", sheet_size, "white")
    for index, entry in enumerate(entries):
        row, column = divmod(index, column_count)
        top_left = _TILE_GAP + column * stride_x, _TILE_GAP + row * stride_y
        sheet.paste(_render_tile(*entry), top_left)
    return np.array(sheet)


def _compute_context_region(box: Array, size: Array) -> Array:
    """Compute a 4:3 region centred on `box`, shifted and clipped to fit an image of `size`."""
    width = max(_CONTEXT_FACTOR * (box[2:] - box[:2]).max(), _CROP_SIDE / 4)
    region_size = np.minimum(size, (width, width * 3 / 4))
    top_left = np.clip((box[:2] + box[2:] - region_size) / 2, 0, size - region_size)
    return np.hstack([top_left, top_left + region_size])


def _render_tile(detection: Detection, size: Size, number: int | None) -> Image.Image:
    """Render the detection's crop, with its `number` and the image's file name below it."""
    path = Path(detection.image)
    annotation = Annotation.create_empty(detection.image, path, size)
    detections = Detections.of(detection.label, [detection.score], detection.box)
    crop = render_crop(annotation, "", detections, Decoding())
    crop = resize_image(crop, min(_TILE_WIDTH, _TILE_HEIGHT * max(crop.shape[:2]) // crop.shape[0]))
    tile = Image.new("RGB", (_TILE_WIDTH, _TILE_HEIGHT + _CAPTION_HEIGHT), "white")
    top_left = (_TILE_WIDTH - crop.shape[1]) // 2, (_TILE_HEIGHT - crop.shape[0]) // 2
    tile.paste(Image.fromarray(crop), top_left)
    caption = " ".join(path.name.encode(errors="replace").decode().split())
    draw, caption_left, caption_y = ImageDraw.Draw(tile), 0.0, _TILE_HEIGHT + _CAPTION_HEIGHT / 2
    if number is not None:
        number_font = get_font("0", _NUMBER_FONT_SIZE)
        caption_left = number_font.getlength(f" {number} ")
        draw.rectangle((0, _TILE_HEIGHT, caption_left, tile.height), "black")
        draw.text((0, caption_y), f" {number} ", "white", number_font, anchor="lm")
    font = get_font(caption, _CAPTION_FONT_SIZE)
    draw.text((caption_left + _TILE_GAP, caption_y), caption, "black", font, anchor="lm")
    return tile
