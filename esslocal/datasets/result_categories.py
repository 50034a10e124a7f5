"""Maps the category ids in results to class names, and detects ids that are off by one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from esslocal.box_ops import box_iou
from esslocal.boxes import Annotation, Detections
from esslocal.formats.annotations.class_names import casefold_label
from esslocal.utils.errors import InputError

_MAX_COMPARED_DETECTIONS = 2000
"""Shifts are compared on the top-scoring detections. More are slower, and add mostly noise."""
_MATCH_IOU = 0.5


def resolve_category_ids(
    path: Path,
    detections: Detections,
    id_by_row: Mapping[int, int],
    id_by_class: Mapping[str, int],
    annotations: Sequence[Annotation],
    shift: int | None,
) -> Detections:
    """Return `detections`, with a class name for each row that has a category id.

    Parameters
    ----------
    path
        The results file, for error messages.
    id_by_row, id_by_class
        The category ids of the detections, and those of the dataset.
    annotations
        The ground truth.
    shift
        The offset to add to `id_by_row`. With None, it is an error if an offset of 1 or -1 matches
        the ground truth far better: Ultralytics counts from 1 in results and from 0 in labels.
    """
    class_by_id = {id: label for label, id in id_by_class.items()}
    used_ids = set(id_by_row.values())
    valid_shifts = [
        offset for offset in (-1, 1) if all(id + offset in class_by_id for id in used_ids)
    ]
    if shift is None and valid_shifts:
        match_counts = _count_matches_by_shift(detections, id_by_row, id_by_class, annotations)
        best_shift = max(valid_shifts, key=match_counts.__getitem__)
        is_valid_unshifted = used_ids <= class_by_id.keys()
        if match_counts[best_shift] > 2 * match_counts[0] or not is_valid_unshifted:
            raise InputError(
                f"{path}: its category ids appear to be off by one from the dataset's, which start "
                f"at {min(class_by_id)}; pass --category-shift={best_shift} to match them"
                + (", or --category-shift=0 to score them unchanged" if is_valid_unshifted else "")
            )
    labels = detections.labels.copy()
    for row, id in id_by_row.items():
        if (shifted_id := id + (shift or 0)) not in class_by_id:
            raise InputError(
                f"{path}, item {row}: the dataset has no category_id {shifted_id}; score against "
                "the COCO or YOLO dataset that defines it, or add "
                + ("a classes.txt to the directory" if path.is_dir() else "category_name")
            )
        labels[row] = class_by_id[shifted_id]
    return replace(detections, labels=labels)


def _count_matches_by_shift(
    detections: Detections,
    id_by_row: Mapping[int, int],
    id_by_class: Mapping[str, int],
    annotations: Sequence[Annotation],
) -> Counter[int]:
    """Count, per shift, the detections that match an object whose id is their own plus it."""
    id_by_key = {casefold_label(label): id for label, id in id_by_class.items()}
    ground_truth = {image.id: image for image in annotations if image.labels}
    rows = np.array([*id_by_row])
    top_rows = rows[np.argsort(-detections.scores[rows], kind="stable")[:_MAX_COMPARED_DETECTIONS]]
    match_counts: Counter[int] = Counter()
    for row in top_rows.tolist():
        if image := ground_truth.get(detections.images[row]):
            iou = box_iou(detections.boxes[row : row + 1], image.boxes)[0]
            gt_indices = np.flatnonzero(iou >= _MATCH_IOU)
            keys = {casefold_label(image.labels[index]) for index in gt_indices}
            match_counts.update(id_by_key[key] - id_by_row[row] for key in keys & id_by_key.keys())
    return match_counts
