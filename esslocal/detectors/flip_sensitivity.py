"""Finding the classes whose label a flip or rotation would invalidate, from the training boxes.

Each object is compared with the objects of its class in other images, and its nearest-neighbour
similarity is taken before and after the transform. For an invariant class, either is higher half
the time. For a class such as a left arrow or a letter, the transformed object rarely scores higher.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from esslocal.box_ops import round_boxes
from esslocal.samples import Sample
from esslocal.utils.types import Array

_CROP_SIZE = 24
"""The side in pixels at which objects are compared. Larger crops need more accurate boxes."""
_MAX_OBJECTS_PER_CLASS = 60
_MAX_OBJECTS_PER_IMAGE = 8
"""This limit applies to each class separately."""
_SIMILARITY_MARGIN = 0.02
"""The smallest drop in similarity that counts. Lower values count noise in symmetric objects."""
_MIN_SENSITIVE_FRACTION = 0.8
"""The fraction of objects whose similarity must drop. Lower values would include classes that
only have a preferred orientation."""


def find_flip_sensitive_classes(
    samples: Sequence[Sample], transform: Callable[[Array], Array] = np.fliplr
) -> list[int]:
    """Return the indices of the classes that are not invariant to `transform`.

    `transform` maps a square (rows, columns, 3) array to another; the default is a horizontal flip.
    """
    crops, labels, group_ids = _crop_objects(samples)
    original = _compute_edge_descriptors(crops)
    transformed = _compute_edge_descriptors([transform(crop) for crop in crops])
    is_other_image = group_ids[:, None] != group_ids
    similarities = np.array(
        [np.where(is_other_image, queries @ original.T, -1) for queries in (original, transformed)]
    )
    return [
        label
        for label in np.unique(labels).tolist()
        if _is_sensitive(similarities, labels == label)
    ]


def _is_sensitive(similarities: Array, in_class: Array) -> bool:
    """Test the class whose objects the (n,) mask `in_class` selects.

    `similarities` is (2, n, n): each object's similarities before and after its transform.
    """
    same_before, same_after = similarities[:, in_class][..., in_class].max(axis=2)
    other_before, other_after = similarities[:, in_class][..., ~in_class].max(axis=2, initial=-1)
    dropped = same_before > same_after + _SIMILARITY_MARGIN
    if dropped.mean() >= _MIN_SENSITIVE_FRACTION and _is_significant(dropped, ~dropped):
        return True
    # If two classes are mirror images, the transform moves the nearest neighbour between them.
    left_class = (same_before > other_before) & (other_after > same_after)
    entered_class = (same_before < other_before) & (other_after < same_after)
    net_fraction = left_class.mean() - entered_class.mean()
    if net_fraction >= 1 / 3 and _is_significant(left_class, entered_class):
        return True
    # With too few objects for a sign test, both effects must hold.
    return bool(len(dropped) > 2 and (dropped & left_class).mean() >= _MIN_SENSITIVE_FRACTION)


def _is_significant(successes: Array, failures: Array) -> bool:
    """Apply a one-sided sign test to two masks, at p < 1/500 because many classes are tested."""
    success_count = int(successes.sum())
    trial_count = success_count + int(failures.sum())
    tail_count = sum(math.comb(trial_count, k) for k in range(success_count, trial_count + 1))
    return bool(tail_count * 500 < 2**trial_count)


def _crop_objects(samples: Sequence[Sample]) -> tuple[list[Array], Array, Array]:
    """Return square crops of some objects of each class, their labels and duplicate group ids."""
    crops, labels, group_ids, class_counts = [], [], [], Counter[int]()
    for sample in sorted(samples, key=lambda sample: sample.digest):
        indices: list[int] = []
        for label in set(sample.labels.tolist()):
            if class_counts[label] < _MAX_OBJECTS_PER_CLASS:
                candidates = np.flatnonzero((sample.labels == label) & ~sample.difficult)
                indices += candidates[:_MAX_OBJECTS_PER_IMAGE].tolist()
        if not indices:
            continue
        rgb = sample.pixels(2048)
        height, width = rgb.shape[:2]
        boxes = round_boxes(sample.boxes[indices] * width / sample.size[0], (width, height))
        for (left, top, right, bottom), label in zip(boxes, sample.labels[indices], strict=True):
            crop = rgb[top:bottom, left:right].astype(np.float32)
            crops.append(cv2.resize(crop, (_CROP_SIZE, _CROP_SIZE), interpolation=cv2.INTER_AREA))
            labels.append(label)
            group_ids.append(sample.duplicate_group_id)
            class_counts[label] += 1
    return crops, np.array(labels), np.array(group_ids)


def _compute_edge_descriptors(crops: list[Array]) -> Array:
    """Return a zero-mean, unit-length row per crop: gradient magnitudes in four directions."""
    descriptors = []
    for crop in crops:
        dy, dx = np.gradient(crop, axis=(0, 1))
        gradients = np.stack([dx, dy, (dx + dy) / 2**0.5, (dx - dy) / 2**0.5], -1)
        magnitudes = cv2.GaussianBlur(np.abs(gradients).max(axis=2), (0, 0), 1.2).ravel()
        centred = magnitudes - magnitudes.mean()
        descriptors.append(centred / (np.linalg.norm(centred) + 1e-6))
    return np.array(descriptors)
