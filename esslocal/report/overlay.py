"""Drawing detections, evidence and score maps. Images are (height, width, 3) uint8 RGB arrays."""

import io
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from esslocal.box_ops import elementwise_box_intersection, elementwise_box_ioa
from esslocal.boxes import Detections
from esslocal.report.fonts import get_font
from esslocal.utils.errors import InputError
from esslocal.utils.files import write_bytes
from esslocal.utils.types import Array

GROUND_TRUTH_COLOUR = "#2f7bff"
CLASS_COLOURS = (
    "#e6194b",
    "#e06c00",
    "#1f9d3a",
    "#911eb4",
    "#008b8b",
    "#d11fc0",
    "#8a5a1e",
    "#7a7a00",
)

_MAX_CAPTION_COUNT = 25
"""More captions show more scores, but hide the objects."""
_MAX_OCCLUDED_FRACTION = 0.25
"""The fraction of another box that a caption may cover."""
_CAPTION_HEIGHT_RATIO = 1.3
"""A caption's height, as a multiple of the font size."""

_POSITIVE_COLOUR = "#14d23c"
_NEGATIVE_COLOUR = "#f0281e"
_NEUTRAL_COLOUR = "#b4b4b4"
_MAX_NEUTRAL_WEIGHT = 0.12
"""Evidence is drawn as neutral up to this magnitude, after `_normalize_weights`."""
_SUPERSAMPLING_FACTOR = 3
"""Pillow draws without antialiasing, so markers are drawn this much larger and then shrunk."""

_TARGET_MAP_SIDE = 800
_MAP_COLOURS = np.array([(33, 102, 172), (247, 247, 247), (178, 24, 43)])
"""The colours of the normalized scores −1, 0 and 1."""
_FORBIDDEN_COLOUR = (70, 70, 70)


def draw_boxes(image: Array, detections: Detections, truth: Array | None = None) -> Array:
    """Draw detections on a copy of `image`.

    Outlines lie outside their boxes and are thinner for small boxes, so that they hide no object.
    A caption is omitted if it would cover another box or caption; a legend then names the colours.

    Parameters
    ----------
    detections
        In the pixels of `image`. A shape is drawn instead of its box, and a NaN score is not shown.
    truth
        (n, 4) ground-truth boxes, which are drawn in blue beneath the detections.
    """
    canvas = Image.fromarray(image).convert("RGB")
    draw = ImageDraw.Draw(canvas)
    unit_length = max(canvas.size) / 250  # Line widths and font sizes are multiples of this.
    for box in () if truth is None else np.asarray(truth).tolist():
        _draw_rectangle(draw, box, GROUND_TRUTH_COLOUR, _compute_line_width(box, unit_length))

    detections = detections.select(np.argsort(-detections.scores, kind="stable"))
    colours = _assign_colours(detections.labels)
    for detection, shape in reversed([*zip(detections, detections.shapes, strict=True)]):
        line_width = _compute_line_width(detection.box, unit_length)
        if shape:
            _draw_polygon(draw, shape.outline() - 0.5, colours[detection.label], line_width)
        else:
            _draw_rectangle(draw, detection.box, colours[detection.label], line_width)

    if _draw_captions(draw, detections, colours, canvas.width, unit_length) < len(detections):
        font_size = max(12, round(4 * unit_length))
        for row, (label, count) in enumerate(sorted(Counter(detections.labels).items())):
            top_left = 0, row * font_size * _CAPTION_HEIGHT_RATIO
            _draw_caption(draw, top_left, f"{label}: {count}", label, colours[label], font_size)
    return np.array(canvas)


def draw_evidence(image: Array, x: Array, y: Array, weights: Array) -> Array:
    """Draw weighted points on a dimmed greyscale copy of `image`.

    `x`, `y` and `weights` are (n,), and the weights of coincident points are summed. Positive
    weights are green circles, negative ones red squares, and those near zero grey dots. A marker's
    area is proportional to its weight, and is limited by the point spacing to avoid overlaps.
    """
    grey = Image.fromarray(image).convert("L").point(lambda value: 20 + value * 3 // 5)
    scale = _SUPERSAMPLING_FACTOR if max(grey.size) <= 1500 else 1
    markers = Image.new("RGBA", (grey.width * scale, grey.height * scale))
    draw = ImageDraw.Draw(markers)
    points, point_indices = np.unique(np.column_stack([x, y]), axis=0, return_inverse=True)
    weights = _normalize_weights(np.bincount(point_indices.ravel(), weights, len(points)))
    spacing = np.sqrt(grey.width * grey.height / max(len(points), 1))
    max_radius = float(np.clip(0.44 * spacing, 1, max(2, max(grey.size) / 70))) * scale
    for index in np.argsort(abs(weights)):
        centre, weight = (points[index] + 0.5) * scale, weights[index]
        radius = max_radius * max(abs(weight), _MAX_NEUTRAL_WEIGHT / 2) ** 0.5
        if weight < -_MAX_NEUTRAL_WEIGHT:
            half_side = radius * 0.886  # The square has the circle's area.
            draw.rectangle((*(centre - half_side), *(centre + half_side)), _NEGATIVE_COLOUR)
        else:
            colour = _POSITIVE_COLOUR if weight > _MAX_NEUTRAL_WEIGHT else _NEUTRAL_COLOUR
            draw.circle(tuple(centre), radius, colour)
    composite = Image.alpha_composite(grey.convert("RGBA"), markers.reduce(scale))
    return np.array(composite.convert("RGB"))


def draw_map(scores: Array, outlines: Sequence[Array]) -> Array:
    """Draw a 2-D score map: red where positive, blue where negative and dark grey where -inf.

    Each of `outlines` is a (k, 2) polygon of (x, y) vertices in cell coordinates, where cell x
    spans x to x + 1. The map is scaled by an integer factor towards a long side of 800 pixels.
    Shrinking sums the cells.
    """
    shrink_factor = -(-max(scores.shape) // _TARGET_MAP_SIDE)
    zoom_factor = max(1, _TARGET_MAP_SIDE // max(scores.shape))
    values = np.asarray(scores)
    for axis, length in enumerate(scores.shape):
        values = np.add.reduceat(values, np.arange(0, length, shrink_factor), axis, np.float64)
    is_forbidden = ~(values > -1e29)  # Some maps mask cells with -1e30 instead of -inf.
    values = np.where(is_forbidden, 0, values)
    if zoom_factor < 3 and np.count_nonzero(values) < values.size / 20:
        values = _apply_box_filter(values)
    values = _normalize_weights(values)
    shades = np.sign(values) * np.sqrt(abs(values))
    rgb = np.dstack([np.interp(shades, (-1, 0, 1), channel) for channel in _MAP_COLOURS.T])
    rgb[is_forbidden] = _FORBIDDEN_COLOUR

    canvas = Image.fromarray(rgb.astype(np.uint8).repeat(zoom_factor, 0).repeat(zoom_factor, 1))
    draw = ImageDraw.Draw(canvas)
    for outline in outlines:
        vertices = np.asarray(outline) * zoom_factor / shrink_factor
        vertices = np.clip(vertices, 0, np.subtract(canvas.size, 1))
        _draw_polygon(draw, vertices, "white", 5)
        _draw_polygon(draw, vertices, "black", 3)
    return np.array(canvas)


def resize_image(image: Array, long_side: int) -> Array:
    """Scale `image` up or down to a long side of `long_side` pixels."""
    scale = long_side / max(image.shape[:2])
    width, height = np.maximum(np.rint(np.multiply(image.shape[1::-1], scale)), 1)
    return np.array(Image.fromarray(image).resize((int(width), int(height))))


def save_image(path: Path, array: Array) -> None:
    """Write an RGB array atomically, in the image format that the suffix of `path` names."""
    image_format = Image.registered_extensions().get(path.suffix.lower())
    if image_format not in ("PNG", "JPEG", "WEBP", "TIFF", "BMP"):
        raise InputError(
            f"{path}: cannot write an image with the suffix {path.suffix!r}; "
            "use .png, .jpg, .webp, .tiff or .bmp"
        )
    write_bytes(path, encode_image(array, image_format))


def encode_image(image: Array, image_format: str = "JPEG", quality: int = 90) -> bytes:
    """Encode an RGB array in a Pillow `image_format`. `quality` applies only to JPEG."""
    buffer = io.BytesIO()
    options = {"quality": quality} if image_format == "JPEG" else {}
    Image.fromarray(image).save(buffer, image_format, **options)
    return buffer.getvalue()


def _assign_colours(labels: Array) -> dict[str, str]:
    """Choose each class's colour by a hash of its name; on a collision, the next unused one."""
    colours: dict[str, str] = {}
    for label in sorted(set(labels)):
        start = zlib.crc32(label.encode(errors="replace")) % len(CLASS_COLOURS)
        candidates = *CLASS_COLOURS[start:], *CLASS_COLOURS
        unused = (colour for colour in candidates if colour not in colours.values())
        colours[label] = next(unused, CLASS_COLOURS[start])
    return colours


def _draw_captions(
    draw: ImageDraw.ImageDraw,
    detections: Detections,
    colours: Mapping[str, str],
    canvas_width: int,
    unit_length: float,
) -> int:
    """Caption the detections in order, where there is room. Returns the number of captions."""
    if not len(detections):
        return 0
    median_side = np.median((detections.boxes[:, 2:] - detections.boxes[:, :2]).max(axis=1))
    font_size = round(max(11, min(6.5 * unit_length, max(median_side / 3, 3 * unit_length))))
    caption_boxes = np.empty((0, 4))
    for index, (label, score, box, _) in enumerate(detections):
        if len(caption_boxes) == _MAX_CAPTION_COUNT:
            break
        text = " ".join(label.split()) + ("" if np.isnan(score) else f" {score:.2f}")
        width = get_font(label, font_size).getlength(text) + font_size / 2
        height = font_size * _CAPTION_HEIGHT_RATIO
        left, top = max(0, min(box[0], canvas_width - width)), max(0, box[1] - height)
        caption_box = np.array([left, top, left + width, top + height])
        occluded_fractions = np.delete(elementwise_box_ioa(detections.boxes, caption_box), index)
        covers_caption = elementwise_box_intersection(caption_boxes, caption_box).any()
        if not (covers_caption or (occluded_fractions > _MAX_OCCLUDED_FRACTION).any()):
            caption_boxes = np.vstack([caption_boxes, caption_box])
            _draw_caption(draw, (left, top), text, label, colours[label], font_size)
    return len(caption_boxes)


def _draw_caption(
    draw: ImageDraw.ImageDraw,
    top_left: tuple[float, float],
    text: str,
    label: str,
    colour: str,
    font_size: int,
) -> None:
    """Draw white `text` on a `colour` background, in the font for the class name `label`."""
    (left, top), font = top_left, get_font(label, font_size)
    height = font_size * _CAPTION_HEIGHT_RATIO
    draw.rectangle((left, top, left + font.getlength(text) + font_size / 2, top + height), colour)
    draw.text((left + font_size / 4, top + height / 2), text, "white", font, anchor="lm")


def _draw_rectangle(
    draw: ImageDraw.ImageDraw, box: Sequence[float], colour: str, line_width: int
) -> None:
    """Draw an outline whose innermost pixels are the box's outermost."""
    left, top, right, bottom = np.clip(box, -1e6, 1e6).tolist()
    right, bottom, padding = max(left, right - 1), max(top, bottom - 1), line_width - 1
    corners = left - padding, top - padding, right + padding, bottom + padding
    draw.rectangle(corners, None, colour, line_width)


def _draw_polygon(draw: ImageDraw.ImageDraw, vertices: Array, colour: str, line_width: int) -> None:
    # Repeating two vertices closes the polygon and rounds its first joint.
    draw.line(np.vstack([vertices, vertices[:2]]).ravel().tolist(), colour, line_width, "curve")


def _compute_line_width(box: Sequence[float], unit_length: float) -> int:
    short_side = min(box[2] - box[0], box[3] - box[1])
    return max(2, round(min(1.3 * unit_length, max(unit_length / 3, short_side / 30))))


def _normalize_weights(weights: Array) -> Array:
    """Divide by the 97th percentile of the finite non-zero magnitudes, and clip to [−1, 1]."""
    magnitudes = abs(weights[(weights != 0) & np.isfinite(weights)])
    scale = np.quantile(magnitudes, 0.97) if magnitudes.size else 1
    return np.asarray(np.clip(weights / scale, -1, 1))


def _apply_box_filter(values: Array) -> Array:
    """Sum each cell's 5 × 5 neighbourhood, so that isolated points are visible."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(values, 2), (5, 5))
    return np.asarray(windows.sum(axis=(2, 3)))
