"""The statistics of one run that a comparison needs, without its detections or ground truth."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from esslocal.boxes import Annotation, Detections
from esslocal.formats.annotations.class_names import casefold_label, to_image_level
from esslocal.scoring.bootstrap import resampled_ap
from esslocal.scoring.classification import compute_image_scores
from esslocal.scoring.curves import interpolate_precision
from esslocal.scoring.evaluate import Evaluation, evaluate, rankings_under, sort_by_coco_id
from esslocal.scoring.matching import match_detections
from esslocal.scoring.ordinary import ClassMetrics
from esslocal.scoring.significance import compute_effective_object_count
from esslocal.settings import Table, flatten_table
from esslocal.utils.types import Array

RECALL_LEVELS = np.linspace(0, 1, 201)
"""The recalls at which the curves of a method's runs are averaged."""
_UNIT_BOX = 0.0, 0.0, 1.0, 1.0
_VOC_TITLES = {
    "total_recall": "total recall",
    "total_precision": "total precision",
    "central_box_ap": "central box AP",
}
_DETECTION_TITLES = {"coco_ap": "COCO AP", "precision": "precision", "recall": "recall", "f1": "F1"}
METRIC_TITLES_BY_TABLE = {
    "voc": _VOC_TITLES,
    "ordinary": _DETECTION_TITLES,
    "all": _VOC_TITLES | _DETECTION_TITLES,
}
"""The secondary metrics that each value of `--table` adds to a comparison."""


@dataclass
class ScoredRun:
    """One run's metrics on one test set."""

    name: str
    path: str
    """The work directory or results, as the user gave it."""
    evaluation: Evaluation
    metrics: dict[str, float | None]
    """The means over classes of the secondary metrics; see `METRIC_TITLES_BY_TABLE`."""
    ap_samples: Array
    """The result of `resampled_ap`."""
    precisions: dict[str, Array]
    """The interpolated precision at `RECALL_LEVELS` and an IoU of 0.5, by class with objects."""
    object_count: float
    """The result of `compute_effective_object_count`."""
    test_key: str
    """A digest of the ground truth, the classes and the protocol. Comparable runs share it."""
    config_name: str = ""
    settings: Table = field(default_factory=dict)
    """The settings but `seed`, and the training data, by dotted key. Empty for results files."""
    seed: int | None = None
    has_explicit_name: bool = False
    """Whether the user gave `name`, which then determines the run's method."""

    def set_settings(self, settings: Table) -> None:
        """Set `settings` and `seed` from a nested table."""
        self.settings = flatten_table(settings)
        self.seed = self.settings.pop("seed", None)

    def add_detection_metrics(self, mean_metrics: ClassMetrics) -> None:
        """Add the secondary metrics of the `ordinary` table to `metrics`."""
        self.metrics |= {key: getattr(mean_metrics, key) for key in _DETECTION_TITLES}

    def add_baseline(self, baseline: Evaluation) -> None:
        """Add the AP of the central box `baseline` to `metrics`."""
        self.metrics["central_box_ap"] = baseline.mean.ap

    def get_class_ap(self, label: str) -> float | None:
        """Return the AP of the class `label`, or None if it is not scored or has no objects."""
        return self.evaluation.classes[label].ap if label in self.evaluation.classes else None

    def get_method_key(self) -> str:
        """Return a string that is the same for the runs of one method."""
        if self.has_explicit_name:
            return json.dumps(["name", self.name])
        return json.dumps(self.settings or ["path", self.path], sort_keys=True)

    def is_copy_of(self, other: ScoredRun) -> bool:
        """Return whether both runs have the same settings, seed and metrics."""
        return (self.settings, self.seed) == (other.settings, other.seed) and np.array_equal(
            self.ap_samples, other.ap_samples, equal_nan=True
        )


def format_setting(value: object) -> str:
    """Format a setting's value as `--set` accepts it, at full precision; None as a dash."""
    if value is None:
        return "-"
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def score_run(
    name: str,
    path: str,
    detections: Detections,
    annotations: Sequence[Annotation],
    classes: Sequence[str],
    protocol: str,
    image_ids: Mapping[str, int | str] | None = None,
) -> ScoredRun:
    """Score `detections`. The arguments after `name` and `path` are those of `evaluate`."""
    annotations = sort_by_coco_id(annotations, image_ids)
    evaluation = evaluate(detections, annotations, classes, protocol)
    rankings = rankings_under(protocol, detections, annotations, classes)
    precisions = {
        label: interpolate_precision(matching.true, matching.false, matching.objects, RECALL_LEVELS)
        for label, ranking in rankings.items()
        if (matching := match_detections(ranking, protocol)[0]).objects
    }
    digest = hashlib.sha256(ascii([protocol, [image.id for image in annotations]]).encode())
    for label in sorted(precisions, key=str.casefold):
        ground_truth = rankings[label].ground_truth
        digest.update(ascii(label.casefold()).encode())
        for column in (ground_truth.image_indices, ground_truth.boxes, ground_truth.difficult):
            digest.update(column.tobytes())
    return ScoredRun(
        name,
        path,
        evaluation,
        {key: value for key, value in evaluation.mean._asdict().items() if key != "ap"},
        resampled_ap(rankings, len(annotations), protocol),
        precisions,
        compute_effective_object_count([*rankings.values()]),
        digest.hexdigest(),
    )


def score_image_level_run(
    name: str,
    path: str,
    detections: Detections,
    annotations: Sequence[Annotation],
    classes: Sequence[str],
) -> ScoredRun:
    """Score by the image-level AP of `score_classification`, for test images that have no boxes.

    That equals box AP if every label and every image score has the same box.
    """
    images = [to_image_level(annotation) for annotation in annotations]
    box_annotations = []
    for image in images:
        labels = *(image.image_labels or ()), *image.difficult_image_labels
        is_difficult = np.arange(len(labels)) >= len(image.image_labels or ())
        boxes = np.tile(_UNIT_BOX, (len(labels), 1))
        box_annotations.append(Annotation(image.id, labels, boxes, is_difficult))
    image_ids, class_detections = np.array([image.id for image in images], object), []
    for label, scores in compute_image_scores(detections, annotations, classes).items():
        key = casefold_label(label)
        is_positive = [key in map(casefold_label, image.image_labels or ()) for image in images]
        order = np.argsort(is_positive, kind="stable")  # A tie counts as an error.
        boxes = np.tile(_UNIT_BOX, (len(images), 1))
        class_detections.append(Detections.of(label, scores[order], boxes, image_ids[order]))
    run = score_run(
        name, path, Detections.concatenate(class_detections), box_annotations, classes, "voc2010"
    )
    return replace(run, evaluation=replace(run.evaluation, protocol="image-level AP"), metrics={})
