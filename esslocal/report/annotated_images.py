"""Rendering whole images as JPEG files, with detections or annotations drawn on them."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from esslocal.boxes import Annotation, Detections
from esslocal.images.decoding import fit_decoding, read_image, read_image_size
from esslocal.images.origin import ImageOrigin
from esslocal.images.value_range import Decoding, ExifMode
from esslocal.model import Model
from esslocal.report.overlay import draw_boxes, draw_evidence, encode_image, resize_image
from esslocal.utils.errors import InputError
from esslocal.utils.file_names import UniquePathAllocator
from esslocal.utils.files import write_bytes
from esslocal.utils.progress import show_progress
from esslocal.utils.types import Array, Size

_DEFAULT_CANVAS_SIDE = 1600
"""The long side, in pixels, that larger images are shrunk to unless their boxes are small."""
_MAX_CANVAS_SIDE = 4000
"""The limit for large images with small boxes. More shows tiny objects better, in larger files."""
_TARGET_BOX_SIDE = 32
"""The canvas is enlarged, within its limits, until the lower quartile of box sides is this."""


def render_prediction_images(
    model: Model,
    image_path: Path,
    detections: Detections,
    evidence: bool,
    ground_truth: Annotation | None = None,
) -> dict[str, bytes]:
    """Render a model's detections as JPEG files, keyed by the suffix for the image's stem.

    The key `""` shows the boxes, with those of `ground_truth` if given. With `evidence`,
    `"-evidence"` shows the evidence for the class of the top detection.
    """
    annotated_size = ground_truth.size if ground_truth else None
    boxes = np.vstack([detections.boxes, *([ground_truth.boxes] if ground_truth else [])])
    canvas, scale = load_canvas(_get_origin(image_path, annotated_size, model.decoding), boxes)
    scaled = detections.scale_by(scale)
    gt_boxes = ground_truth.boxes * scale if ground_truth else None
    image_by_suffix = {"": draw_boxes(canvas, scaled, gt_boxes)}
    if evidence and len(detections):
        label = detections.labels[np.argmax(detections.scores)]
        rgb, _ = read_image(image_path, annotated_size, _DEFAULT_CANVAS_SIDE, model.decoding)
        x, y, weights = model.evidence(rgb, label)
        evidence_scale = canvas.shape[1] / rgb.shape[1]
        overlay = draw_evidence(canvas, x * evidence_scale, y * evidence_scale, weights)
        image_by_suffix["-evidence"] = draw_boxes(overlay, scaled.select(scaled.labels == label))
    return {suffix: encode_image(image) for suffix, image in image_by_suffix.items()}


def render_detections(image_path: Path, detections: Detections) -> bytes:
    """Render detections that do not come from a `Model` on their image, as a JPEG file."""
    canvas, scale = load_canvas(_get_origin(image_path, None, Decoding()), detections.boxes)
    return encode_image(draw_boxes(canvas, detections.scale_by(scale)))


def write_annotation_images(
    annotations: Sequence[Annotation], output_directory: Path, exif: ExifMode
) -> None:
    """Write a JPEG file per annotation, showing the pixels and boxes as training would read them.

    Unreadable images are skipped, because dataset validation already reports them.
    """
    paths = UniquePathAllocator(output_directory)
    image_paths = [annotation.image for annotation in annotations if annotation.image]
    decoding = fit_decoding(image_paths, exif)
    for annotation in show_progress("draw", annotations):
        if annotation.image:
            with suppress(InputError):
                origin = _get_origin(annotation.image, annotation.size, decoding)
                jpeg = encode_image(draw_annotation(annotation, origin))
                stem = annotation.id.removeprefix("./").replace("/", "-")
                write_bytes(paths.allocate_path(stem, ".jpg"), jpeg)


def draw_annotation(annotation: Annotation, origin: ImageOrigin) -> Array:
    """Draw the annotation's objects on the image that `origin` reads, as an RGB array."""
    canvas, scale = load_canvas(origin, annotation.boxes)
    if annotation.image_labels is not None:  # One box around the image carries its labels.
        caption = ", ".join(annotation.image_labels) or "(no class)"
        return draw_boxes(canvas, Detections.of(caption, [np.nan], [0, 0, *canvas.shape[1::-1]]))
    flags = np.select([annotation.crowd, annotation.difficult], [" (crowd)", " (difficult)"], "")
    captions = [label + flag for label, flag in zip(annotation.labels, flags, strict=True)]
    objects = Detections.of(captions, np.full(len(captions), np.nan), annotation.boxes * scale)
    return draw_boxes(canvas, objects)


def _get_origin(image_path: Path, annotated_size: Size | None, decoding: Decoding) -> ImageOrigin:
    size = read_image_size(image_path, annotated_size, decoding)
    return ImageOrigin(size, image_path, decoding=decoding)


def load_canvas(origin: ImageOrigin, boxes: Array) -> tuple[Array, float]:
    """Read the image at a size at which `boxes` are legible. Returns it and its scale factor."""
    image_side = max(origin.size)
    canvas_side = min(image_side, _DEFAULT_CANVAS_SIDE)
    if len(boxes):
        small_box_side = np.quantile((boxes[:, 2:] - boxes[:, :2]).max(axis=1), 0.25)
        target_side = round(image_side * _TARGET_BOX_SIDE / max(small_box_side, 1))
        is_large = image_side > _DEFAULT_CANVAS_SIDE
        max_side = _MAX_CANVAS_SIDE if is_large else max(2 * image_side, _DEFAULT_CANVAS_SIDE)
        canvas_side = max(canvas_side, min(target_side, max_side))
    canvas = resize_image(origin.read_pixels(canvas_side), canvas_side)
    return canvas, canvas.shape[1] / origin.size[0]
