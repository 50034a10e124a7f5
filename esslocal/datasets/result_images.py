"""Maps the image names or COCO ids in results to a dataset's images."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from esslocal.box_ops import box_iou
from esslocal.boxes import Annotation, Detections
from esslocal.datasets.dataset import Dataset
from esslocal.formats.results.records import RawResults
from esslocal.utils.errors import InputError, log
from esslocal.utils.paths import match_image_id, sample_evenly
from esslocal.utils.types import Array

_MAX_COMPARED_IMAGES = 500
_MAX_COMPARED_DETECTIONS = 100
"""The top-scoring detections per image on which two readings are compared. More add only noise."""
_MATCH_IOU = 0.5
_MIN_EVIDENCE_IMAGE_COUNT = 5
"""The number of better matched images that is not attributed to chance."""


def resolve_images(
    path: Path, results: RawResults, dataset: Dataset, split: str, annotations: Sequence[Annotation]
) -> dict[str, str]:
    """Map each distinct value of `results.detections.images` to the id of an image in `split`.

    A number may be a COCO image id or a file stem. The format of `results` defines which, unless
    only the other mapping is valid, or it matches `annotations` far better. Errors name `path`.
    """
    members, names = (
        dataset.split_index.get_members(split),
        dict.fromkeys(results.detections.images),
    )
    by_stem = _map_names(names, {*members, *(image.id for image in annotations)})
    coco_ids = {
        id: str(entry.coco_id) for id, entry in members.items() if entry.coco_id is not None
    }
    mapping = by_stem
    if coco_ids:
        counts = Counter(coco_ids.values())  # Two COCO files may use the same id.
        ids = {coco_id: id if counts[coco_id] == 1 else "" for id, coco_id in coco_ids.items()}
        by_coco_id = {
            name: ids.get(name, "" if name.isdecimal() else by_stem[name]) for name in names
        }
        mapping, other = (by_coco_id, by_stem) if results.has_coco_ids else (by_stem, by_coco_id)
        if other != mapping and all(other.values()):
            # Numbers that are valid in another split suggest that the wrong split is being scored.
            all_numbers = {*map(str, dataset.image_ids.values())}
            is_invalid = results.has_coco_ids and not all_numbers.issuperset(names)
            if is_invalid or (
                not results.is_normalized
                and _matches_far_better(other, mapping, results.detections, annotations)
            ):
                mapping, meanings = other, ["COCO image ids", "file stems"]
                log.warning(
                    "%s: its image numbers match the dataset as %s, not as %s, and are read so",
                    path,
                    *(meanings[::-1] if results.has_coco_ids else meanings),
                )
        if shared_ids := [name for name in names if not mapping[name] and counts[name] > 1]:
            raise InputError(
                f"{path}: several images of split {split} have the id {shared_ids[0]}; "
                "add file_name to the results, or give one COCO file as the dataset"
            )
    if unknown_names := [name for name in names if not mapping[name]]:
        name = f"id {unknown_names[0]}" if results.has_coco_ids and coco_ids else unknown_names[0]
        raise InputError(
            f"{path}: image {name[:80]!r} is not in split {split} of "
            f"{dataset.root} ({len(unknown_names)} unknown in all); check --split and --dataset"
        )
    return mapping


def _map_names(names: Iterable[str], ids: set[str]) -> dict[str, str]:
    """Map each id, image path or unpadded number in `names` to one of `ids`, or else to ""."""
    numbers = {id: id.lstrip("0") or "0" for id in ids if id.isdecimal()}
    counts = Counter(numbers.values())
    id_by_number = {number: id for id, number in numbers.items() if counts[number] == 1}
    return {name: match_image_id(name, ids) or id_by_number.get(name, "") for name in names}


def compute_matched_ious(detections: Detections, gt_boxes: Array) -> Array:
    """Return the best IoU of one image's top `detections` with each of the (n, 4) `gt_boxes`.

    Classes are ignored, and an IoU that is too low for a match is returned as 0.
    """
    rows = np.argsort(-detections.scores, kind="stable")[:_MAX_COMPARED_DETECTIONS]
    ious = box_iou(detections.boxes[rows], gt_boxes).max(axis=0)
    return np.where(ious >= _MATCH_IOU, ious, 0)


def _matches_far_better(
    mapping: Mapping[str, str],
    default_mapping: Mapping[str, str],
    detections: Detections,
    annotations: Sequence[Annotation],
) -> bool:
    """Return whether `mapping` gives a higher IoU than `default_mapping` on clearly more images."""
    gt_boxes = {image.id: image.boxes for image in annotations if image.labels}
    detections_by_name = detections.group_by_image()
    differing_names = [name for name in mapping if mapping[name] != default_mapping[name]]
    names = sample_evenly(differing_names, _MAX_COMPARED_IMAGES)

    def compute_mean_iou(name: str, image_id: str) -> float:
        if image_id not in gt_boxes:
            return 0
        return float(compute_matched_ious(detections_by_name[name], gt_boxes[image_id]).mean())

    differences = [
        compute_mean_iou(name, mapping[name]) - compute_mean_iou(name, default_mapping[name])
        for name in names
    ]
    better_count, worse_count = np.sum(np.greater(differences, 0)), np.sum(np.less(differences, 0))
    min_count = min(_MIN_EVIDENCE_IMAGE_COUNT, math.ceil(len(names) / 2))
    return bool(better_count >= min_count and better_count > 3 * worse_count)
