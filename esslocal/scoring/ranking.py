"""Each class's detections, sorted by score, with its ground truth, as flat arrays."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat

import numpy as np

from esslocal.box_ops import box_area, elementwise_box_ioa, elementwise_box_iou
from esslocal.boxes import Annotation, Detections
from esslocal.scoring.pairs import iter_candidate_pairs
from esslocal.utils.types import Array

MATCH_IOU_THRESHOLD = 0.5
"""The lowest IoU at which a detection matches a ground-truth object."""


@dataclass(frozen=True)
class GroundTruth:
    """The annotated objects of many images, ordered by image.

    The methods take (n, 4) query `boxes` with their (n,) `image_indices`, and compare each box
    only with the objects in its image.
    """

    boxes: Array
    image_indices: Array
    """The index of each object's image in the list of annotations."""
    difficult: Array
    crowd: Array
    areas: Array
    """Each object's area in pixels: the one that its file states, or else that of its box."""

    def select(self, mask: Array) -> GroundTruth:
        """Return the objects for which `mask` is true."""
        return GroundTruth(*(column[mask] for column in vars(self).values()))

    def iter_pairs(self, boxes: Array, image_indices: Array) -> Iterator[tuple[Array, Array]]:
        """Yield batches of (query indices, object indices) that cover all intersecting pairs."""
        return iter_candidate_pairs(boxes, image_indices, self.boxes, self.image_indices)

    def find_best_matches(self, boxes: Array, image_indices: Array) -> tuple[Array, Array]:
        """Return the index of each box's highest-IoU object, and that IoU.

        Crowds are skipped, and the first object wins a tie. The index is -1 if no object overlaps.
        """
        no_match = len(self.boxes)
        best_gt_indices, best_ious = np.full(len(boxes), no_match), np.zeros(len(boxes))
        for query_indices, gt_indices in self.iter_pairs(boxes, image_indices):
            ious = elementwise_box_iou(boxes[query_indices], self.boxes[gt_indices])
            ious[self.crowd[gt_indices]] = 0
            best_gt_indices[query_indices[ious > best_ious[query_indices]]] = no_match
            np.maximum.at(best_ious, query_indices, ious)
            is_best = ious == best_ious[query_indices]
            np.minimum.at(best_gt_indices, query_indices[is_best], gt_indices[is_best])
        return np.where(best_ious > 0, best_gt_indices, -1), best_ious

    def compute_max_ioa(self, boxes: Array, image_indices: Array) -> Array:
        """Compute the largest fraction of each box's area that lies inside any one object."""
        max_ioas = np.zeros(len(boxes))
        for query_indices, gt_indices in self.iter_pairs(boxes, image_indices):
            ioas = elementwise_box_ioa(boxes[query_indices], self.boxes[gt_indices])
            np.maximum.at(max_ioas, query_indices, ioas)
        return max_ioas


@dataclass(frozen=True)
class Ranking:
    """One class's detections by descending score. A *rank* is an index into these arrays."""

    detection_indices: Array
    """Each detection's index in the original `Detections`."""
    scores: Array
    boxes: Array
    image_indices: Array
    ground_truth: GroundTruth
    """The objects of this class."""
    all_ground_truth: GroundTruth
    """The objects of every class."""

    def filter_by_score(self, min_score: float) -> Ranking:
        """Return the ranking of the detections whose score is at least `min_score`."""
        keep = self.scores >= min_score
        return replace(
            self,
            detection_indices=self.detection_indices[keep],
            scores=self.scores[keep],
            boxes=self.boxes[keep],
            image_indices=self.image_indices[keep],
        )

    @cached_property
    def candidate_pairs(self) -> tuple[Array, Array, Array]:
        """(ranks, object indices, IoUs) of all possible matches with non-difficult objects."""
        ground_truth = self.ground_truth
        batches = [(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0))]
        for ranks, gt_indices in ground_truth.iter_pairs(self.boxes, self.image_indices):
            ious = elementwise_box_iou(self.boxes[ranks], ground_truth.boxes[gt_indices])
            keep = (ious >= MATCH_IOU_THRESHOLD) & ~ground_truth.difficult[gt_indices]
            batches.append((ranks[keep], gt_indices[keep], ious[keep]))
        ranks, gt_indices, ious = map(np.concatenate, zip(*batches, strict=True))
        return ranks, gt_indices, ious


def build_rankings(
    detections: Detections,
    annotations: Sequence[Annotation],
    classes: Sequence[str],
    ties_by_image: bool = False,
) -> dict[str, Ranking]:
    """Build a ranking for each of `classes`. Class names are matched case-insensitively.

    Tied scores keep their order in `detections`, or with `ties_by_image` follow the order of
    `annotations`. Detections in images that have no annotation are excluded.
    """
    index_by_class = {label.casefold(): index for index, label in enumerate(classes)}
    index_by_image = {annotation.id: index for index, annotation in enumerate(annotations)}

    def get_class_indices(labels: Sequence[str]) -> Array:
        index_by_label = {label: index_by_class.get(label.casefold(), -1) for label in set(labels)}
        return _lookup_indices(labels, index_by_label)

    all_ground_truth = _concatenate_annotations(annotations)
    gt_labels = [label for annotation in annotations for label in annotation.labels]
    gt_classes = get_class_indices(gt_labels)
    image_indices = _lookup_indices(detections.images, index_by_image)
    predicted_classes = get_class_indices(detections.labels.tolist())

    def build_ranking(class_index: int) -> Ranking:
        indices = np.flatnonzero((predicted_classes == class_index) & (image_indices >= 0))
        order = np.lexsort((image_indices[indices] * ties_by_image, -detections.scores[indices]))
        indices = indices[order]
        return Ranking(
            indices,
            detections.scores[indices],
            detections.boxes[indices],
            image_indices[indices],
            all_ground_truth.select(gt_classes == class_index),
            all_ground_truth,
        )

    return {label: build_ranking(index_by_class[label.casefold()]) for label in classes}


def mark_first_occurrences(values: Array) -> Array:
    """Return a mask that is true at the first occurrence of each distinct value."""
    is_first = np.zeros(len(values), bool)
    is_first[np.unique(values, return_index=True)[1]] = True
    return is_first


def _concatenate_annotations(annotations: Sequence[Annotation]) -> GroundTruth:
    gt_counts = [len(annotation.labels) for annotation in annotations]
    annotations = [Annotation.create_empty("", None), *annotations]  # NumPy needs at least one.
    boxes = np.concatenate([annotation.boxes for annotation in annotations])
    stated_areas, start = np.full(len(boxes), np.nan), 0
    for annotation in annotations:
        stated_areas[start : start + len(annotation.areas)] = annotation.areas
        start += len(annotation.labels)
    return GroundTruth(
        boxes,
        np.repeat(np.arange(len(gt_counts)), gt_counts),
        np.concatenate([annotation.difficult for annotation in annotations]).astype(bool),
        np.concatenate([annotation.crowd for annotation in annotations]).astype(bool),
        np.where(np.isnan(stated_areas), box_area(boxes), stated_areas),
    )


def _lookup_indices(keys: Iterable[str], index_by_key: Mapping[str, int]) -> Array:
    """Return each key's index, or -1 for an unknown key."""
    return np.fromiter(map(index_by_key.get, keys, repeat(-1)), np.intp)
