"""The report's galleries: crops of top true positives, top false positives and label issues."""

import base64
from collections.abc import Iterable, Iterator
from itertools import chain, islice, zip_longest
from typing import NamedTuple

import numpy as np

from esslocal.boxes import Detections
from esslocal.report.crops import render_crop
from esslocal.report.overlay import encode_image
from esslocal.report.summary import RunResults, Summary
from esslocal.scoring.label_issues import LabelIssue
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array

GALLERY_SIZE = 12
_MAX_CANDIDATES_PER_CLASS = 40 * GALLERY_SIZE
"""Well above `GALLERY_SIZE`, because repeated and unreadable images are skipped."""


class GalleryItem(NamedTuple):
    """A box to show in a gallery."""

    image_index: int
    label: str
    box: Array
    score: float | None
    predicted_label: str = ""
    """The class drawn on the box, if it differs from `label`."""
    error_type: str = ""
    rank: int | None = None
    """A detection's 1-based rank within its class."""


def render_detection_gallery(
    summary: Summary, true_positives: bool
) -> list[tuple[GalleryItem, str]]:
    """Render the top true or false positives, at most one per image, as (item, data URL) pairs.

    The classes alternate, because their scores are not comparable.
    """
    class_queues = []
    for label, diagnosis in summary.diagnoses.items():
        mask = diagnosis.matching.true if true_positives else diagnosis.matching.false
        ranks = np.flatnonzero(mask)[:_MAX_CANDIDATES_PER_CLASS].tolist()
        class_queues.append([(label, rank) for rank in ranks])
    item_by_image: dict[int, GalleryItem] = {}
    for label, rank in filter(None, chain.from_iterable(zip_longest(*class_queues))):
        ranking = summary.rankings[label]
        item = GalleryItem(
            ranking.image_indices[rank],
            label,
            ranking.boxes[rank],
            ranking.scores[rank],
            error_type=str(summary.diagnoses[label].kinds[rank]),
            rank=rank + 1,
        )
        item_by_image.setdefault(item.image_index, item)
    return list(islice(_render_items(summary.run, item_by_image.values()), GALLERY_SIZE))


def render_issue_gallery(
    summary: Summary, issues: Iterable[LabelIssue]
) -> list[tuple[GalleryItem, str]]:
    """Render the first `GALLERY_SIZE` label issues as (item, data URL) pairs."""
    items = (GalleryItem(**issue._asdict()) for issue in issues)
    return list(islice(_render_items(summary.run, items), GALLERY_SIZE))


def _render_items(
    run: RunResults, items: Iterable[GalleryItem]
) -> Iterator[tuple[GalleryItem, str]]:
    """Yield each item whose image is readable, with its crop as a JPEG data URL."""
    for item in items:
        score = np.nan if item.score is None else item.score
        detections = Detections.of(item.predicted_label or item.label, [score], item.box)
        try:
            crop = render_crop(
                run.annotations[item.image_index], item.label, detections, run.decoding
            )
        except InputError:
            continue
        jpeg = encode_image(crop, quality=80)
        yield item, f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
