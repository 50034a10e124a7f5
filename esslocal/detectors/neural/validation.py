"""The validation split, and the default score threshold that is chosen on it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from esslocal.box_ops import box_area, clip_boxes_to_image, scale_boxes
from esslocal.detectors import calibration
from esslocal.detectors.interface import Detector
from esslocal.detectors.neural.augmentation import resize_region
from esslocal.detectors.neural.metadata import ResizeConfig
from esslocal.inference.batches import detect_samples
from esslocal.samples import Sample
from esslocal.scoring.curves import compute_average_precision
from esslocal.utils.types import Array

_VALIDATION_FRACTION = 1 / 6
_MAX_VALIDATION_IMAGES = 150
"""A larger split gives a more stable threshold, but leaves fewer training images."""
_MAX_UNSEEN_FRACTION = 1 / 3
"""The validation split's largest share of the images that a warm start has yet to learn."""
_FALLBACK_SCORE_THRESHOLD = 0.3
"""The threshold if the validation split has no true positive."""
_F1_TOLERANCE = 0.98
"""A small split cannot distinguish the thresholds whose F1 reaches this fraction of the best."""


def split_validation(
    samples: Sequence[Sample], rng: np.random.Generator, is_seen: Array | None = None
) -> Array:
    """Return a mask of the `samples` that form the validation split.

    Duplicate images stay together, and two thirds of each class's objects remain for training.
    `is_seen` marks the samples that the initial weights were trained on, which are excluded.
    """
    group_ids = np.array([sample.duplicate_group_id for sample in samples])
    is_validation = np.zeros(len(samples), bool)
    target_count = min(int(_VALIDATION_FRACTION * len(samples)), _MAX_VALIDATION_IMAGES)
    is_unseen = ~np.isin(group_ids, [] if is_seen is None else group_ids[is_seen])
    target_count = min(target_count, int(_MAX_UNSEEN_FRACTION * is_unseen.sum()))
    class_quotas = np.bincount(np.concatenate([sample.labels for sample in samples])) // 3
    for group_id in rng.permutation(np.unique(group_ids[is_unseen])):
        if is_validation.sum() >= target_count:
            break
        indices = np.flatnonzero(group_ids == group_id)
        labels = np.concatenate([samples[index].labels for index in indices.tolist()])
        class_counts = np.bincount(labels, minlength=len(class_quotas))
        if (class_counts <= class_quotas).all():
            is_validation[indices] = True
            class_quotas -= class_counts
    return is_validation


def cut_working_tile(sample: Sample, pixels: Array, config: ResizeConfig) -> Sample:
    """Return `sample` at the working scale, cut to one tile so that validation time is bounded.

    `pixels` is its image at any size. The tile contains an object, and ignores truncated ones.
    """
    scale = config.compute_scale(sample.size)
    size = np.maximum(np.rint(np.multiply(sample.size, scale)), 1)
    boxes, ignored = (
        scale_boxes(original, sample.size, size.tolist())
        for original in (sample.boxes, sample.ignored)
    )
    tile_size = np.minimum(size, config.tile_size)
    centre = (boxes[0, :2] + boxes[0, 2:]) / 2 if len(boxes) else size / 2
    top_left = np.clip(centre - tile_size / 2, 0, size - tile_size)
    width, height = tile_size.astype(int).tolist()
    region = np.append(top_left, top_left + tile_size) / np.tile(size, 2)
    boxes, ignored = (original - np.tile(top_left, 2) for original in (boxes, ignored))
    clipped = clip_boxes_to_image(boxes, (width, height))
    is_whole = box_area(clipped) > 0.9 * box_area(boxes)
    return replace(
        Sample.from_image(resize_region(pixels, region, (width, height))),
        boxes=clipped[is_whole],
        labels=sample.labels[is_whole],
        difficult=sample.difficult[is_whole],
        ignored=np.vstack([ignored, boxes[~is_whole]]),
    )


def count_objects(samples: Sequence[Sample], class_count: int) -> Array:
    """Count the objects of each class that are not difficult."""
    labels = [np.empty(0, int), *(sample.labels[~sample.difficult] for sample in samples)]
    return np.bincount(np.concatenate(labels), minlength=class_count)


def compute_mean_ap(matches: Array, gt_counts: Array) -> float:
    """Compute the mean AP50 of the classes that have objects, from `detect_and_match`'s rows."""
    labels, _, true_positive = matches[np.argsort(-matches[:, 1], kind="stable")].T
    aps = []
    for label in np.flatnonzero(gt_counts):
        is_true = true_positive[labels == label] > 0
        aps.append(compute_average_precision(is_true, ~is_true, gt_counts[label], "voc2010"))
    return float(np.mean(aps))


def detect_and_match(detector: Detector, samples: Sequence[Sample]) -> Array:
    """Run `detector` on `samples`, and return the rows of `calibration.match_detections`."""
    class_indices = {name: index for index, name in enumerate(detector.classes)}
    tables = [np.empty((0, 3))]
    for sample, detections in detect_samples(detector, samples):
        labels = np.array([class_indices[name] for name in detections.labels], int)
        scores, boxes = detections.scores, detections.boxes
        tables.append(calibration.match_detections(sample, labels, scores, boxes))
    return np.vstack(tables)


def choose_score_threshold(scores: Array, true_positive: Array, gt_count: int) -> float:
    """Return the median of the thresholds whose F1 is close to the best.

    `scores` and `true_positive` are (n,), and `gt_count` is the number of ground-truth objects.
    """
    if not true_positive.any():
        return _FALLBACK_SCORE_THRESHOLD
    thresholds = np.arange(5, 96) / 100
    keep = scores >= thresholds[:, None]
    f1 = 2 * (keep @ true_positive.astype(float)) / (keep.sum(axis=1) + gt_count)
    candidates = thresholds[f1 >= _F1_TOLERANCE * f1.max()]
    return float(candidates[len(candidates) // 2])
