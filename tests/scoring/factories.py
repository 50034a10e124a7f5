"""Factories of annotations and detections for the tests."""

import numpy as np

from esslocal.boxes import Annotation, Detections


def make_annotation(image_id, *objects):
    """Build an annotation from (label, box) tuples. A third item marks an object as difficult."""
    labels = tuple(label for label, *_ in objects)
    boxes = np.array([box for _, box, *_ in objects], float).reshape(-1, 4)
    difficult = np.array([bool(flags) for _, _, *flags in objects], bool)
    return Annotation(image_id, labels, boxes, difficult)


def make_ranked_detections(*boxes, image_id="a"):
    """Build detections of the class `cat` with descending scores."""
    return Detections.of("cat", -np.arange(len(boxes)), boxes, image_id)


def make_random_dataset(seed, image_count=25):
    """Return (annotations, detections) on a coarse grid, so that many IoUs and scores tie.

    Image 3 has more detections per class than COCO's limit.
    """
    rng = np.random.default_rng(seed)

    def sample_boxes(count):
        top_left = rng.integers(0, 3, (count, 2))
        return np.hstack([top_left, top_left + rng.integers(3, 7, (count, 2))]) * 10.0

    annotations, image_detections = [], []
    for index in range(image_count):
        gt_count = rng.integers(0, 6)
        detection_count = 260 if index == 3 else rng.integers(0, 12)
        gt_labels = tuple(rng.choice(["cat", "dog"], gt_count).tolist())
        annotations.append(
            Annotation(str(index), gt_labels, sample_boxes(gt_count), rng.random(gt_count) < 0.2)
        )
        labels = rng.choice(["cat", "dog"], detection_count).tolist()
        scores = rng.integers(0, 9, detection_count)
        image_detections.append(
            Detections.of(labels, scores, sample_boxes(detection_count), str(index))
        )
    detections = Detections.concatenate(image_detections)
    return annotations, detections.select(rng.permutation(len(detections)))
