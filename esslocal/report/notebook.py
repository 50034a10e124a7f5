"""How `Detections` and a dataset's items display themselves: as text, HTML and Pillow images."""

import base64
import html
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from esslocal.boxes import Annotation, Detections
from esslocal.images.decoding import read_image_size
from esslocal.images.origin import ImageOrigin
from esslocal.images.sources import parse_image
from esslocal.report.annotated_images import draw_annotation, load_canvas
from esslocal.report.crops import MAX_SHEET_DETECTIONS, SheetTile, render_contact_sheet
from esslocal.report.overlay import draw_boxes, encode_image, resize_image
from esslocal.samples import Sample
from esslocal.utils.errors import InputError, format_count
from esslocal.utils.text_tables import format_cell, render_table
from esslocal.utils.types import Array

_MAX_DISPLAYED_ROWS = 21
"""Three rows of a contact sheet."""
_MAX_DISPLAYED_SIDE = 1200
"""The long side, in pixels, of an image that is embedded in a notebook."""


def plot_detections(detections: Detections, image: object) -> Image.Image:
    """Implement `Detections.plot`."""
    return Image.fromarray(_draw_detections(detections, image))


def plot_annotation(annotation: Annotation) -> Image.Image:
    """Implement `Annotation.plot`."""
    return Image.fromarray(draw_annotation(annotation, _get_annotation_origin(annotation)))


def format_text(detections: Detections) -> str:
    """Return a summary line and a table of the first rows."""
    summary = _summarize_rows(detections)
    return f"{summary}\n{render_table(*_list_cells(detections))}" if len(detections) else summary


def format_html(detections: Detections) -> str:
    """Return the plot, if its image can be read, above the content of `format_text`."""
    parts = []
    with suppress(InputError):
        is_one_image = detections.origin or len(set(detections.images)) == 1
        rgb = _draw_detections(detections if is_one_image else detections[:_MAX_DISPLAYED_ROWS])
        rgb = resize_image(rgb, min(max(rgb.shape[:2]), _MAX_DISPLAYED_SIDE))
        jpeg = base64.b64encode(encode_image(rgb, quality=85)).decode()
        parts.append(f'<img alt="The detections" src="data:image/jpeg;base64,{jpeg}">')
    parts.append(f"<p>{html.escape(_summarize_rows(detections))}</p>")
    if len(detections):
        header, rows = _list_cells(detections)
        body = "".join(_format_html_row(row, "td") for row in rows)
        parts.append(f"<table>{_format_html_row(header, 'th')}{body}</table>")
    return "\n".join(parts)


def _draw_detections(detections: Detections, image: object = None) -> Array:
    image_ids, gt_boxes, origin = set(detections.images), np.empty((0, 4)), detections.origin
    if isinstance(image, Annotation):
        if not origin and any(image_ids):
            names = {image.id, str(image.image)}
            detections = detections[[name in names for name in detections.images]]
        origin, gt_boxes = _get_annotation_origin(image), image.boxes
    elif image is not None:
        if len(image_ids) > 1:
            raise InputError(
                f"the detections are from {len(image_ids)} images, so select one image's rows to "
                "plot, as `group_by_image()` does"
            )
        origin = _get_image_origin(image)
    elif not origin:
        are_files = all(Path(name).is_file() for name in image_ids)
        if not (image_ids and are_files) or detections.frames is not None:
            raise InputError("the detections name no image file; call plot(image)")
        if len(image_ids) > 1:
            return _render_sheet(detections)
        origin = _get_image_origin(image_ids.pop())
    canvas, scale = load_canvas(origin, np.vstack([detections.boxes, gt_boxes]))
    return draw_boxes(canvas, detections.scale_by(scale), gt_boxes * scale)


def _render_sheet(detections: Detections) -> Array:
    if len(detections) > MAX_SHEET_DETECTIONS:
        raise InputError(
            f"a contact sheet holds at most {MAX_SHEET_DETECTIONS} detections; got "
            f"{len(detections):,}, so plot a slice of them"
        )
    return render_contact_sheet(
        [
            SheetTile(detection, read_image_size(Path(detection.image)), index)
            for index, detection in enumerate(detections)
        ]
    )


def _get_image_origin(image: object) -> ImageOrigin:
    source = parse_image(image)
    size = Sample.from_image(source).size
    return (
        ImageOrigin(size, source) if isinstance(source, Path) else ImageOrigin(size, pixels=source)
    )


def _get_annotation_origin(annotation: Annotation) -> ImageOrigin:
    if annotation.image is None:
        raise InputError(f"{annotation.id}: has an annotation but no image file")
    return ImageOrigin(read_image_size(annotation.image, annotation.size), annotation.image)


def _summarize_rows(detections: Detections) -> str:
    summary, origin = format_count(len(detections), "detection"), detections.origin
    if origin and origin.path:
        frame_text = "" if origin.frame is None else f"frame {origin.frame} of "
        summary += f" in {frame_text}{format_cell(origin.path.name)}"
    if len(detections) > _MAX_DISPLAYED_ROWS:
        summary += f"; the table has the first {_MAX_DISPLAYED_ROWS}"
    return summary


def _list_cells(detections: Detections) -> tuple[list[str], list[list[str]]]:
    """Return the header and the first rows, each starting with its index."""
    table = detections[:_MAX_DISPLAYED_ROWS].to_dict()
    if detections.origin or not any(table["image"]):
        del table["image"]
    columns = [
        [_format_value(value, name == "score") for value in column.tolist()]
        for name, column in table.items()
    ]
    return ["", *table], [
        [str(index), *row] for index, row in enumerate(zip(*columns, strict=True))
    ]


def _format_value(value: object, is_score: bool) -> str:
    if isinstance(value, float) and math.isfinite(value) and not is_score:
        return f"{round(value, 3):.10g}"
    return format_cell(value)


def _format_html_row(cells: Sequence[str], tag: str) -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"
