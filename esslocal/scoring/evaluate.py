"""Average precision (AP), total recall and total precision for each class."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from esslocal.boxes import Annotation, Detections
from esslocal.scoring.curves import compute_average_precisions
from esslocal.scoring.matching import (
    COCO_MAX_DETECTIONS,
    Matching,
    exceeds_coco_limit,
    match_detections,
)
from esslocal.scoring.ranking import (
    MATCH_IOU_THRESHOLD,
    Ranking,
    build_rankings,
    mark_first_occurrences,
)
from esslocal.utils.errors import InputError

PROTOCOL_NAMES = ("voc2006", "voc2007", "voc2010", "coco")


class Metrics(NamedTuple):
    """Fractions from 0 to 1, or None for a class with no ground-truth objects."""

    ap: float | None
    total_recall: float | None
    total_precision: float | None

    @property
    def corloc(self) -> float | None:
        """The fraction of positive images whose top detection is correct: the total precision."""
        return self.total_precision


@dataclass(frozen=True)
class Evaluation:
    """The metrics of each class under one protocol."""

    protocol: str
    classes: dict[str, Metrics]
    notes: tuple[str, ...] = ()
    """Warnings about the classes that COCO's limit on detections per image affects."""

    @property
    def mean(self) -> Metrics:
        """Each metric's mean over the classes for which it is defined."""
        rows = self.classes.values()
        return Metrics(*(average_defined(row[column] for row in rows) for column in range(3)))

    def as_json(self) -> dict[str, Any]:
        """Return the document that `evaluate --json` prints."""
        classes = {label: metrics._asdict() for label, metrics in self.classes.items()}
        return {"protocol": self.protocol, "classes": classes, "mean": self.mean._asdict()}


def get_default_protocol(year: int | None) -> str:
    """Return the protocol of a VOC year, or the latest VOC protocol if `year` is None."""
    return "voc2010" if year is None or year >= 2010 else "voc2007" if year >= 2007 else "voc2006"


def evaluate(
    detections: Detections,
    annotations: Sequence[Annotation],
    classes: Sequence[str],
    protocol: str,
    image_ids: Mapping[str, int | str] | None = None,
) -> Evaluation:
    """Compute each class's AP, total recall and total precision.

    Parameters
    ----------
    detections
        The column `images` holds annotation ids. Detections in other images are excluded.
    annotations
        The ground truth, with one item per test image.
    classes
        The names of the classes to score, matched case-insensitively.
    protocol
        One of `PROTOCOL_NAMES`.
    image_ids
        The COCO image id for each annotation id. Under `coco`, tied scores are ordered by it, as
        in pycocotools. The default is the order of `annotations`.
    """
    annotations = sort_by_coco_id(annotations, image_ids)
    metrics_by_class, warnings = {}, []
    for label, ranking in rankings_under(protocol, detections, annotations, classes).items():
        matchings = match_detections(ranking, protocol)
        ap = average_ap(matchings, protocol)
        metrics_by_class[label] = Metrics(ap, *_compute_total_recall_and_precision(ranking))
        if protocol == "coco":
            warnings += get_coco_limit_warnings(label, ranking, matchings[0])
    return Evaluation(protocol, metrics_by_class, tuple(warnings))


def match(
    detections: Detections, annotations: Sequence[Annotation], label: str, protocol: str
) -> Matching:
    """Match the detections of the class `label` to the ground truth, at an IoU of 0.5."""
    ranking = rankings_under(protocol, detections, annotations, [label])[label]
    return match_detections(ranking, protocol)[0]


def rankings_under(
    protocol: str, detections: Detections, annotations: Sequence[Annotation], classes: Sequence[str]
) -> dict[str, Ranking]:
    """Build each class's ranking, with tied scores in the order that `protocol` specifies."""
    if protocol not in PROTOCOL_NAMES:
        raise InputError(f"protocol must be one of {', '.join(PROTOCOL_NAMES)}; got {protocol!r}")
    return build_rankings(detections, annotations, classes, ties_by_image=protocol == "coco")


def get_coco_limit_warnings(label: str, ranking: Ranking, matching: Matching) -> list[str]:
    """Return a warning if COCO's detection limit was lifted, or discarded any true positives."""
    limit = f"COCO's limit of {COCO_MAX_DETECTIONS} detections an image"
    if exceeds_coco_limit(ranking):
        return [f"{label}: an image has more objects than {limit}, so all detections count"]
    if count := matching.discarded_match_count:
        return [f"{label}: {limit} leaves out the only hits on {count:,} of its objects"]
    return []


def average_ap(matchings: Sequence[Matching], protocol: str) -> float | None:
    """Average one class's AP over its matchings, one per IoU threshold; None with no objects."""
    true_positive = np.array([matching.true for matching in matchings])
    false_positive = np.array([matching.false for matching in matchings])
    aps = compute_average_precisions(true_positive, false_positive, matchings[0].objects, protocol)
    return average_defined(aps.tolist())


def average_defined(values: Iterable[float | None]) -> float | None:
    """Average the values that are neither None nor NaN. Returns None if there are none."""
    defined = [value for value in values if value is not None and not np.isnan(value)]
    return sum(defined) / len(defined) if defined else None


def sort_by_coco_id(
    annotations: Sequence[Annotation], image_ids: Mapping[str, int | str] | None
) -> Sequence[Annotation]:
    """Sort the annotations by their ids in `image_ids`, integers first, if that is given."""
    if not image_ids:
        return annotations

    def get_sort_key(annotation: Annotation) -> tuple[bool, int | str]:
        coco_id = image_ids.get(annotation.id, annotation.id)
        return isinstance(coco_id, str), coco_id

    return sorted(annotations, key=get_sort_key)


def _compute_total_recall_and_precision(ranking: Ranking) -> tuple[float | None, float | None]:
    """Count the images whose top detection is correct, per object and per positive image."""
    ground_truth = ranking.ground_truth.select(~ranking.ground_truth.crowd)
    if not (gt_count := len(ground_truth.boxes)):
        return None, None
    is_top = mark_first_occurrences(ranking.image_indices)
    _, ious = ground_truth.find_best_matches(ranking.boxes[is_top], ranking.image_indices[is_top])
    correct_count = int((ious >= MATCH_IOU_THRESHOLD).sum())
    return correct_count / gt_count, correct_count / len(np.unique(ground_truth.image_indices))
