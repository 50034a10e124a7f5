"""Combines new detections with what an image already has, into its next draft."""

from collections.abc import Iterable, Set
from typing import NamedTuple

import numpy as np

from esslocal.box_ops import clip_boxes_to_image, round_boxes, scale_boxes
from esslocal.boxes import Annotation, Detections
from esslocal.datasets.drafts.manifest import Version
from esslocal.datasets.drafts.manifest_matching import round_objects
from esslocal.formats.annotations.class_names import casefold_label
from esslocal.utils.types import Array, Size


class Draft(NamedTuple):
    """An image's next draft."""

    size: Size
    detections: Detections
    """The model's boxes, including those of other classes from an earlier draft."""
    version: Version


def build_draft(
    size: Size,
    detections: Detections,
    classes: Set[str],
    previous: Version,
    annotation: Annotation | None,
) -> Draft | None:
    """Return `previous` with `detections` as its draft of the case-folded `classes`.

    `annotation` is `previous` as its file states it. Returns None if a person labelled the image
    in another orientation than `size`.
    """
    detections = detections.select(get_class_mask(detections.labels, classes))
    boxes = detections.boxes
    if previous.labels is not None and annotation and annotation.size not in (None, size):
        assert annotation.size
        if (annotation.size[0] > annotation.size[1]) != (size[0] > size[1]):
            return None
        boxes, size = scale_boxes(boxes, size, annotation.size), annotation.size
    # Some tools need whole pixels inside the image.
    boxes = round_boxes(clip_boxes_to_image(boxes, size), size)
    parts = [Detections.of(detections.labels, detections.scores.round(4), boxes)]
    if annotation:
        parts.insert(0, get_draft_boxes(previous, annotation, set(previous.classes) - classes))
    merged = Detections.concatenate(parts)
    objects = round_objects(merged.labels, merged.boxes, [False] * len(merged))
    rows = sorted(zip(objects, merged.scores.tolist(), strict=True))
    draft, scores = [row[0] for row in rows], [row[1] for row in rows]
    return Draft(
        size, merged, Version(previous.labels, draft, scores, sorted({*previous.classes, *classes}))
    )


def get_draft_boxes(version: Version, annotation: Annotation, classes: Set[str]) -> Detections:
    """Return the objects of `classes` in `annotation`, with their scores in `version`, or 0."""
    kept = annotation.select(get_class_mask(annotation.labels, classes))
    scores = dict(zip(version.draft, version.scores, strict=False))
    objects = round_objects(kept.labels, kept.boxes, kept.difficult)
    return Detections.of(kept.labels, [scores.get(item, 0) for item in objects], kept.boxes.round())


def get_class_mask(labels: Iterable[str], classes: Set[str]) -> Array:
    """Return a mask of the `labels` that are among the case-folded `classes`."""
    return np.array([casefold_label(label) in classes for label in labels], bool)
