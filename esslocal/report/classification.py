"""The classification task's output: its table, its contact sheets and its HTML page."""

import base64
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from esslocal.boxes import Annotation, Detections
from esslocal.formats.annotations.class_names import casefold_label, list_labels
from esslocal.images.decoding import verify_image
from esslocal.report.crops import SheetTile, render_contact_sheet
from esslocal.report.overlay import encode_image
from esslocal.report.templating import create_environment
from esslocal.scoring.classification import ClassificationEvaluation, score_classification
from esslocal.scoring.ranking import build_rankings, mark_first_occurrences
from esslocal.utils.errors import InputError, format_count
from esslocal.utils.text_tables import format_cell, format_comment, render_table

SHEET_IMAGE_COUNT = 14
_HEADER = ("class", "positive images", "image-level AP", "ROC AUC")


def format_classification(evaluation: ClassificationEvaluation, output_format: str) -> str:
    """Format the metrics as `text`, `json`, `markdown` or `latex`."""
    if output_format == "json":
        return json.dumps(evaluation.as_json(), indent=2)
    blocks = [render_table(_HEADER, _list_rows(evaluation), output_format)]
    if evaluation.accuracy is not None:
        blocks.append(format_comment(f"Top-1 accuracy: {evaluation.accuracy:.3f}", output_format))
    return "\n\n".join(blocks)


def _list_rows(evaluation: ClassificationEvaluation) -> list[list[object]]:
    named_metrics = [*evaluation.classes.items(), ("mean", evaluation.mean)]
    return [[name, *metrics] for name, metrics in named_metrics]


def render_class_sheets(
    detections: Detections, annotations: Sequence[Annotation], classes: Sequence[str]
) -> Iterator[tuple[str, bytes]]:
    """Yield each class that has detections, with a JPEG contact sheet of its top-scoring images.

    A tile shows an image's best box, and says so if the image does not have that label.
    """
    for label, ranking in build_rankings(detections, annotations, classes).items():
        tiles = list[SheetTile]()
        for rank in np.flatnonzero(mark_first_occurrences(ranking.image_indices)).tolist():
            image = annotations[ranking.image_indices[rank]]
            is_labelled = casefold_label(label) in map(casefold_label, list_labels(image))
            caption = label if is_labelled else f"{label} (not labelled)"
            (detection,) = Detections.of(
                caption, [ranking.scores[rank]], ranking.boxes[rank], str(image.image)
            )
            with suppress(InputError):  # The run reports an unreadable image.
                if image.image:
                    size = verify_image(image.image, image.size)
                    tiles.append(SheetTile(detection, size, len(tiles) + 1))
            if len(tiles) == SHEET_IMAGE_COUNT:
                break
        if tiles:
            yield label, encode_image(render_contact_sheet(tiles), quality=80)


def render_classification_page(
    runs: Sequence[tuple[str, Detections, Sequence[Annotation], Sequence[str]]],
) -> str:
    """Render the HTML report on `runs`, each a name, detections, annotations and class names."""
    environment = create_environment()
    environment.filters["format_cell"] = format_cell
    sections = [
        {
            "name": name,
            "image_count": format_count(len(annotations), "test image"),
            "evaluation": (evaluation := score_classification(detections, annotations, classes)),
            "rows": _list_rows(evaluation),
            "sheets": [
                (label, base64.b64encode(jpeg).decode())
                for label, jpeg in render_class_sheets(detections, annotations, classes)
            ],
        }
        for name, detections, annotations, classes in runs
    ]
    return environment.get_template("classification.html").render(
        sections=sections, header=_HEADER, sheet_image_count=SHEET_IMAGE_COUNT
    )
