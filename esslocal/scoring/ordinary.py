"""The standard detection metrics: AP50, COCO AP, and precision, recall and F1 at a threshold."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from esslocal.boxes import Annotation, Detections
from esslocal.scoring.confusion import compute_confusion_matrix
from esslocal.scoring.evaluate import (
    average_ap,
    average_defined,
    get_coco_limit_warnings,
    rankings_under,
    sort_by_coco_id,
)
from esslocal.scoring.matching import match_coco, match_detections
from esslocal.scoring.ranking import Ranking
from esslocal.scoring.thresholds import compute_threshold_curve, compute_threshold_metrics

COCO_AREA_RANGES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, math.inf)}
"""Ranges of object area, in the original image's pixels."""
MIN_RELIABLE_IMAGE_COUNT = 30
"""A smaller test set gets a warning."""
MIN_RELIABLE_OBJECT_COUNT = 20
"""A class with fewer test objects gets a warning. With 20, recall is only accurate to ±0.2."""


class ClassMetrics(NamedTuple):
    """One class's number of ground-truth objects, and its metrics, which are None if that is 0."""

    objects: int
    ap50: float | None = None
    coco_ap: float | None = None
    precision: float | None = None
    recall: float | None = None
    f1: float | None = None
    count_error: float | None = None
    """The mean over images of |detection count − object count|."""
    count_bias: float | None = None
    """The mean over images of detection count − object count."""


class Ordinary:
    """The standard detection metrics of `detections` on the images of `annotations`.

    Parameters
    ----------
    detections, annotations, classes, image_ids
        As for `evaluate.evaluate`.
    threshold
        The score threshold for precision, recall, F1, counts and the confusion matrix. None selects
        the one with the highest mean F1 on these images, which makes those metrics optimistic.

    Attributes
    ----------
    classes
        The `ClassMetrics` of each class.
    sizes
        (object count, mean COCO AP) for each of `COCO_AREA_RANGES`.
    confusion
        The result of `compute_confusion_matrix`.
    thresholds, curve
        The result of `compute_threshold_curve`.
    best
        (threshold, F1) at the highest mean F1, or None if there is no true positive.
    notes
        Warnings about the reliability of the metrics.
    """

    def __init__(
        self,
        detections: Detections,
        annotations: Sequence[Annotation],
        classes: Sequence[str],
        threshold: float | None = None,
        image_ids: Mapping[str, int | str] | None = None,
    ) -> None:
        self.image_count = len(annotations)
        self.rankings = rankings_under("voc2010", detections, annotations, classes)
        self.matchings = {
            label: match_detections(ranking, "voc2010")[0]
            for label, ranking in self.rankings.items()
        }
        self.thresholds, self.curve = compute_threshold_curve([*self.matchings.values()])
        self.best: tuple[float, float] | None = None
        if len(self.thresholds):
            best_index = self.curve.f1.argmax()
            self.best = float(self.thresholds[best_index]), float(self.curve.f1[best_index])
        self.is_threshold_tuned = threshold is None
        self.threshold = (self.best[0] if self.best else 0) if threshold is None else threshold
        self.confusion = compute_confusion_matrix(
            [*self.rankings.values()], [*self.matchings.values()], self.threshold
        )

        annotations = sort_by_coco_id(annotations, image_ids)
        coco_rankings = rankings_under("coco", detections, annotations, classes)
        self.classes: dict[str, ClassMetrics] = {}
        self.notes: list[str] = []
        for label, ranking in coco_rankings.items():
            matchings = match_coco(ranking)
            self.classes[label] = self._compute_class_metrics(label, average_ap(matchings, "coco"))
            self.notes += get_coco_limit_warnings(label, ranking, matchings[0])
        self.notes += self._get_sample_size_warnings()
        self.sizes = {
            name: _evaluate_area_range(coco_rankings.values(), area_range)
            for name, area_range in COCO_AREA_RANGES.items()
        }

    @property
    def mean(self) -> ClassMetrics:
        """The total object count, and each metric's mean over the classes that have objects."""
        rows = self.classes.values()
        columns = range(1, len(ClassMetrics._fields))
        means = (average_defined(row[column] for row in rows) for column in columns)
        return ClassMetrics(sum(row.objects for row in rows), *means)

    def as_json(self) -> dict[str, Any]:
        """Return the keys that `evaluate --json` adds to those of an `Evaluation`."""
        curve = {"threshold": self.thresholds, **self.curve._asdict()}
        return {
            "classes": {label: metrics._asdict() for label, metrics in self.classes.items()},
            "mean": self.mean._asdict(),
            "images": self.image_count,
            "threshold": self.threshold if math.isfinite(self.threshold) else None,
            "best_threshold": self.best and self.best[0],
            "sizes": {
                name: {"objects": gt_count, "coco_ap": ap}
                for name, (gt_count, ap) in self.sizes.items()
            },
            "confusion": {"classes": [*self.classes, None], "counts": self.confusion.tolist()},
            "curve": {name: values.tolist() for name, values in curve.items()},
            "notes": self.notes,
        }

    def _compute_class_metrics(self, label: str, coco_ap: float | None) -> ClassMetrics:
        ranking, matching = self.rankings[label], self.matchings[label]
        if not matching.objects:
            return ClassMetrics(0)
        threshold_metrics = compute_threshold_metrics(matching, np.array([self.threshold]))
        precision, recall, f1 = np.ravel(threshold_metrics).tolist()
        is_counted = (matching.scores >= self.threshold) & ~matching.ignored
        gt_image_indices = ranking.ground_truth.image_indices[~ranking.ground_truth.difficult]
        count_differences = np.subtract(
            np.bincount(ranking.image_indices[is_counted], minlength=self.image_count),
            np.bincount(gt_image_indices, minlength=self.image_count),
        )
        return ClassMetrics(
            matching.objects,
            average_ap([matching], "voc2010"),
            coco_ap,
            precision,
            recall,
            f1,
            count_error=float(abs(count_differences).mean()),
            count_bias=float(count_differences.mean()),
        )

    def _get_sample_size_warnings(self) -> list[str]:
        if self.image_count < MIN_RELIABLE_IMAGE_COUNT:
            return [
                f"the test set is too small to trust, with {self.image_count} of the "
                f"{MIN_RELIABLE_IMAGE_COUNT} or more images needed; other images could give quite "
                "other figures"
            ]
        rare_classes = ", ".join(
            f"{label} ({metrics.objects})"
            for label, metrics in self.classes.items()
            if 0 < metrics.objects < MIN_RELIABLE_OBJECT_COUNT
        )
        if not rare_classes:
            return []
        return [f"too few test objects to trust, under {MIN_RELIABLE_OBJECT_COUNT}: {rare_classes}"]


def _evaluate_area_range(
    rankings: Iterable[Ranking], area_range: tuple[float, float]
) -> tuple[int, float | None]:
    """Return the number of objects in `area_range`, and their COCO AP averaged over classes."""
    class_matchings = [match_coco(ranking, area_range) for ranking in rankings]
    gt_count = sum(matchings[0].objects for matchings in class_matchings)
    return gt_count, average_defined(average_ap(matchings, "coco") for matchings in class_matchings)
