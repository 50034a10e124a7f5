"""Chooses a detector's offset and score threshold from a few labelled boxes."""

from collections.abc import Sequence

import numpy as np

from esslocal.box_ops import box_iou, scale_boxes
from esslocal.detectors.calibration import match_detections
from esslocal.detectors.classifier.detector import ClassifierDetector
from esslocal.samples import Sample
from esslocal.utils.errors import log
from esslocal.utils.types import Array


def calibrate_detector(detector: ClassifierDetector, samples: Sequence[Sample]) -> None:
    """Set `detector.offset`, unless it is set already, and `detector.min_score`.

    The offset maximizes the mean IoU of the ground-truth boxes with as many of the best detections,
    which is smoother than AP on few boxes. The threshold then maximizes F1. Only the classes that
    have a box in `samples` count, and the classifier runs once per image.
    """
    offsets = detector.offset_candidates if detector.offset is None else np.array([detector.offset])
    class_indices = np.unique(np.concatenate([sample.labels for sample in samples])).tolist()
    iou_sums, matches = np.zeros(len(offsets)), [list[Array]() for _ in offsets]
    for sample in samples:
        rgb = sample.pixels(detector.longest)
        activations = detector.compute_activations(rgb, class_indices)
        for class_index, activation in zip(class_indices, activations, strict=True):
            gt_boxes = sample.boxes[sample.labels == class_index]
            for index, offset in enumerate(offsets):
                scores, boxes = activation.find_boxes(offset, detector.max_boxes)
                boxes = scale_boxes(boxes, rgb.shape[1::-1], sample.size)
                iou_sums[index] += box_iou(gt_boxes, boxes[: len(gt_boxes)]).max(1, initial=0).sum()
                labels = np.full(len(scores), class_index)
                matches[index].append(match_detections(sample, labels, scores, boxes))
    tied_indices = np.flatnonzero(iou_sums >= iou_sums.max() - 1e-9)
    best_index = tied_indices[len(tied_indices) // 2]
    _, scores, true_positive = np.vstack(matches[best_index]).T
    if not true_positive.any():
        log.warning(
            "calibration changed nothing: at no offset does a detection reach an IoU of 0.5 with "
            "one of the boxes; check their labels and their order, left, top, right, bottom"
        )
        return
    detector.offset = float(offsets[best_index])
    gt_count = sum(int((~sample.difficult).sum()) for sample in samples)
    detector.min_score = choose_min_score(scores, true_positive, gt_count)


def choose_min_score(scores: Array, true_positive: Array, gt_count: int) -> float:
    """Return the threshold with the best F1, halfway between the scores on either side of it.

    `scores`, of any range, and `true_positive` are (n,). `gt_count` is the number of objects.
    """
    order = np.argsort(-scores, kind="stable")
    scores = scores[order]
    f1 = 2 * true_positive[order].cumsum() / (np.arange(1, len(scores) + 1) + gt_count)
    next_scores = np.append(scores[1:], scores[-1] - abs(scores[-1]))
    best_index = np.where(np.append(scores[1:] < scores[:-1], True), f1, -1).argmax()
    return float(scores[best_index] + next_scores[best_index]) / 2
