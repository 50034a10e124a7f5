"""A run's results, and all the statistics that the report shows about them."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from esslocal.boxes import Annotation, Detections
from esslocal.images.value_range import Decoding
from esslocal.report.scored_run import score_run
from esslocal.scoring.evaluate import average_defined, evaluate, rankings_under
from esslocal.scoring.label_issues import find_missing_annotations, find_wrong_annotations
from esslocal.scoring.matching import match_detections
from esslocal.scoring.mistakes import ERROR_TYPES, Diagnosis, diagnose
from esslocal.scoring.ordinary import Ordinary
from esslocal.scoring.significance import compute_ap_interval, compute_effective_object_count
from esslocal.scoring.thresholds import ThresholdMetrics, compute_threshold_curve
from esslocal.utils.types import Array

_AXIS_POINT_COUNT = 201
"""Evenly spaced thresholds keep a curve exact where there is no true positive."""


@dataclass
class RunResults:
    """One model's detections on one test split, with the ground truth."""

    name: str
    dataset: str
    year: int | None
    """The VOC year, or None for other datasets."""
    split: str
    protocol: str
    classes: list[str]
    annotations: list[Annotation]
    detections: Detections
    baseline: Detections
    """The detections of the central box baseline."""
    settings: dict[str, Any]
    threshold: float | None = None
    """The model's score threshold, if it has one."""
    decoding: Decoding = field(default_factory=Decoding)
    path: str = ""
    """The work directory, as the user gave it."""
    config_name: str = ""


class Summary:
    """A run's metrics, their confidence intervals, its error analysis and its label issues."""

    def __init__(self, run: RunResults) -> None:
        annotations, classes, protocol = run.annotations, run.classes, run.protocol
        self.run = run
        self.scored = score_run(
            run.name, run.path or run.name, run.detections, annotations, classes, protocol
        )
        self.scored.set_settings(run.settings)
        self.scored.config_name = run.config_name
        self.evaluation = self.scored.evaluation
        self.rankings = rankings_under(protocol, run.detections, annotations, classes)

        self.baseline_evaluation = evaluate(run.baseline, annotations, classes, protocol)
        self.scored.add_baseline(self.baseline_evaluation)
        baseline_rankings = rankings_under(protocol, run.baseline, annotations, classes)
        self.baseline_matchings = {
            label: match_detections(ranking, protocol)[0]
            for label, ranking in baseline_rankings.items()
        }

        *class_samples, mean_samples = self.scored.ap_samples.T
        self.mean_interval = compute_ap_interval(
            self.evaluation.mean.ap, mean_samples, self.scored.object_count
        )
        self.intervals = {
            label: compute_ap_interval(
                self.scored.get_class_ap(label), samples, compute_effective_object_count([ranking])
            )
            for (label, ranking), samples in zip(self.rankings.items(), class_samples, strict=True)
        }

        self.diagnoses = {
            label: diagnose(ranking, protocol) for label, ranking in self.rankings.items()
        }
        diagnoses = self.diagnoses.values()
        self.gt_count = sum(diagnosis.matching.objects for diagnosis in diagnoses)
        self.error_costs = {
            error_type: average_defined(diagnosis.costs[error_type] for diagnosis in diagnoses)
            for error_type in ERROR_TYPES
        }
        self.error_counts = _sum_error_counts(list(diagnoses))

        self.metrics = Ordinary(run.detections, annotations, classes, run.threshold)
        self.scored.add_detection_metrics(self.metrics.mean)
        # These use the threshold and the matching rule of the confusion matrix.
        self.thresholded_error_counts = _sum_error_counts(
            [
                diagnose(ranking.filter_by_score(self.metrics.threshold), "voc2010")
                for ranking in self.metrics.rankings.values()
            ]
        )
        self.missing_annotations = find_missing_annotations(self.metrics)
        self.wrong_annotations = find_wrong_annotations(self.metrics)

    def compute_threshold_plot(self) -> tuple[Array, ThresholdMetrics]:
        """Compute the metrics at ascending thresholds that span the axis and include the run's.

        The axis is from 0 to 1 if the thresholds could be probabilities. The run must have a true
        positive.
        """
        metrics = self.metrics
        marked = [metrics.threshold] if math.isfinite(metrics.threshold) else []
        thresholds = [*metrics.thresholds.tolist(), *marked]
        low, high = min(thresholds), max(thresholds)
        bounds = (0, 1) if low >= 0 and high <= 1 else (low, high if high > low else low + 1)
        axis_points = np.linspace(*bounds, _AXIS_POINT_COUNT).tolist()
        return compute_threshold_curve([*metrics.matchings.values()], [*axis_points, *marked])


def _sum_error_counts(diagnoses: list[Diagnosis]) -> dict[str, int]:
    return {
        error_type: sum(diagnosis.counts[error_type] for diagnosis in diagnoses)
        for error_type in ERROR_TYPES
    }
