"""Evaluation of a run, a model or external results, formatted as a table or as JSON."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from esslocal.boxes import Annotation, Detections
from esslocal.datasets.dataset import Dataset, open_dataset
from esslocal.datasets.external_results import read_results
from esslocal.datasets.selection import has_box_annotations, select_scored
from esslocal.detectors.registry import find_family
from esslocal.formats.annotations.class_names import (
    casefold_label,
    get_canonical_labels,
    list_labels,
    resolve_class_names,
)
from esslocal.images.value_range import ExifMode
from esslocal.pipeline.evaluate import (
    compute_baseline,
    read_score_threshold,
    read_scored_detections,
    write_classification_results,
)
from esslocal.pipeline.lineage import warn_of_training_images
from esslocal.pipeline.localize import ModelFile, load_cached_model, localize_annotations
from esslocal.pipeline.plan import Plan, load_saved_plan, open_plan
from esslocal.pipeline.previous_round import PreviousResults, read_previous_results
from esslocal.pipeline.workdir import PICTURES_DIRECTORY
from esslocal.pipeline.workers import Workers
from esslocal.report.extra_metrics import (
    RoundMetrics,
    append_corloc,
    append_fold_aps,
    append_rounds,
)
from esslocal.report.metric_tables import (
    format_detection_metrics,
    format_metrics_json,
    format_voc_metrics,
)
from esslocal.report.published import is_official_test_set
from esslocal.scoring.classification import score_classification
from esslocal.scoring.evaluate import Evaluation, evaluate, get_default_protocol
from esslocal.scoring.ordinary import Ordinary
from esslocal.settings import EmptyImages
from esslocal.utils.errors import InputError, format_count, log
from esslocal.utils.file_names import escape_file_name
from esslocal.utils.files import write_bytes
from esslocal.utils.json_cache import get_user_cache_path


@dataclass(frozen=True)
class MetricOptions:
    """Which metrics to compute, and how to format them."""

    output_format: str = "text"
    """`text`, `json`, `markdown` or `latex`."""
    protocol: str | None = None
    """The AP protocol. None selects it by the dataset's year."""
    table: str | None = None
    """`ordinary` or `voc`. None selects `voc` for a VOC dataset."""
    min_score: float | None = None
    """The threshold for precision, recall and F1. None selects the model's, else the best."""
    task: str = "detection"
    """`detection` or `classification`. Images with no box annotations are always classified."""

    def is_ordinary_table(self, dataset: Dataset) -> bool:
        """Return whether to report AP50, COCO AP and F1 instead of the VOC metrics."""
        return self.table == "ordinary" if self.table else dataset.year is None

    def is_classification(self, annotations: Sequence[Annotation]) -> bool:
        """Return whether to report classification metrics for the ground truth `annotations`."""
        has_only_labels = bool(annotations) and not has_box_annotations(annotations)
        return self.task == "classification" or has_only_labels


class ScoredDetections(NamedTuple):
    """Detections with no score threshold, and the ground truth to score them against."""

    dataset: Dataset
    annotations: list[Annotation]
    classes: list[str]
    detections: Detections


def evaluate_work_directory(
    path: Path, overrides: Sequence[str], options: MetricOptions, split: str | None = None
) -> str:
    """Return the formatted metrics of the run at `path`, and save the setting `overrides`.

    `split` selects the kept results of an earlier test split, and then nothing is written.
    """
    if not overrides:
        plan = load_saved_plan(path, split)
        if split and plan.work.get_stale_reason(
            "localize", plan.get_stage_inputs("localize"), False
        ):
            raise InputError(
                f"{path}: has no current results for split {split}; run `esslocal run --work "
                f"{path} --test-split {split}` first"
            )
        if split or not options.is_classification(plan.selection.scored_images):
            return _format_run(plan, _read_run(plan), options)
    with open_plan(path, overrides) as plan:
        metrics_text = evaluate_run(plan, options)
        plan.work.save()
    return metrics_text


def evaluate_run(plan: Plan, options: MetricOptions) -> str:
    """Return the formatted metrics of a finished run.

    The classification task also writes its results files and, if the test split has no boxes, a
    contact sheet per class. So it needs a locked work directory.
    """
    scored = _read_run(plan)
    if options.is_classification(scored.annotations):
        write_classification_results(plan, scored.detections)
    if not plan.selection.has_test_boxes:
        _write_class_sheets(plan, scored)
    return _format_run(plan, scored, options)


def _read_run(plan: Plan) -> ScoredDetections:
    selection, detections = plan.selection, read_scored_detections(plan)
    return ScoredDetections(
        plan.dataset, selection.scored_images, selection.scored_classes, detections
    )


def _write_class_sheets(plan: Plan, scored: ScoredDetections) -> None:
    from esslocal.report.classification import render_class_sheets

    plan.work.delete_outputs(f"{PICTURES_DIRECTORY}/")
    for label, jpeg in render_class_sheets(scored.detections, scored.annotations, scored.classes):
        name = f"{PICTURES_DIRECTORY}/{escape_file_name(label)}.jpg"
        write_bytes(plan.work.register_output(name), jpeg)
    log.info("each class's top detections are drawn in %s", plan.work.path / PICTURES_DIRECTORY)


def _format_run(plan: Plan, scored: ScoredDetections, options: MetricOptions) -> str:
    if options.is_classification(scored.annotations):
        metrics_text = _format_classification(scored, options)
    else:
        min_score = options.min_score
        if min_score is None and options.is_ordinary_table(plan.dataset):
            min_score = read_score_threshold(plan)
        baseline = compute_baseline(scored.detections, scored.annotations, plan.config.data.exif)
        metrics_text = _format_detection(
            scored, baseline, min_score, options, not plan.family.uses_boxes
        )
    if fold_by_image := plan.selection.fold_by_image:
        metrics_text = _append_fold_metrics(metrics_text, scored, fold_by_image, options)
    if previous := read_previous_results(plan):
        metrics_text = _append_round_metrics(metrics_text, plan, scored, previous, options)
    return metrics_text


def _append_round_metrics(
    metrics_text: str,
    plan: Plan,
    scored: ScoredDetections,
    previous: PreviousResults,
    options: MetricOptions,
) -> str:
    """Append the mean metrics of the previous round and this one, on the images of `previous`."""
    image_ids, number = set(previous.image_ids), len(plan.work.state.rounds)
    images = [image for image in scored.annotations if image.id in image_ids]
    is_compared = np.array([image_id in image_ids for image_id in scored.detections.images], bool)

    def compute_metrics(detections: Detections) -> dict[str, float | None]:
        if options.is_classification(images):
            return {"AP": score_classification(detections, images, scored.classes).mean.ap}
        if options.is_ordinary_table(plan.dataset):
            mean = Ordinary(detections, images, scored.classes, None, plan.dataset.image_ids).mean
            return {"AP50": mean.ap50, "COCO AP": mean.coco_ap}
        subset = scored._replace(annotations=images, detections=detections)
        return {"AP": _evaluate_boxes(subset, options).mean.ap}

    current_metrics = compute_metrics(scored.detections.select(is_compared))
    rounds = [
        RoundMetrics(
            number, previous.train_image_count, compute_metrics(previous.get_detections())
        ),
        RoundMetrics(number + 1, len(plan.train_samples), current_metrics),
    ]
    return append_rounds(metrics_text, rounds, len(images), options.output_format)


def _append_fold_metrics(
    metrics_text: str,
    scored: ScoredDetections,
    fold_by_image: dict[str, int],
    options: MetricOptions,
) -> str:
    """Append each fold's mean AP to the pooled `metrics_text`."""
    fold_aps = []
    for fold in range(max(fold_by_image.values()) + 1):
        images = [image for image in scored.annotations if fold_by_image[image.id] == fold]
        if options.is_classification(scored.annotations):
            fold_aps.append(score_classification(scored.detections, images, scored.classes).mean.ap)
        else:
            fold_aps.append(_evaluate_boxes(scored._replace(annotations=images), options).mean.ap)
    return append_fold_aps(metrics_text, fold_aps, len(scored.annotations), options.output_format)


def evaluate_model(
    model_path: Path,
    dataset_path: Path,
    options: MetricOptions,
    workers: Workers,
    *,
    split: str | None = None,
    classes: Sequence[str] = (),
    empty_images: EmptyImages = "auto",
) -> tuple[str, list[str]]:
    """Return a saved model's formatted metrics on any dataset, and a message per skipped image.

    `split` and `classes` are as for `detect_in_split`, and `empty_images` as the setting
    `data.empty_images`.
    """
    model_file, errors = ModelFile.from_path(model_path, workers.device), list[str]()
    model = load_cached_model(model_file)
    dataset = _open_cached_dataset(dataset_path, model.decoding.exif, empty_images)
    scored = detect_in_split(model_file, dataset, split, classes, workers, errors)
    if options.is_classification(scored.annotations):
        return _format_classification(scored, options), errors
    min_score = model.detector.min_score if options.min_score is None else options.min_score
    baseline = compute_baseline(scored.detections, scored.annotations, model.decoding.exif)
    with_corloc = not find_family(model.config.family).uses_boxes
    return _format_detection(scored, baseline, min_score, options, with_corloc), errors


def detect_in_split(
    model_file: ModelFile,
    dataset: Dataset,
    split: str | None,
    classes: Sequence[str],
    workers: Workers,
    errors: list[str],
) -> ScoredDetections:
    """Run a model on the images of `split` that a run would score, and log the warnings about them.

    Parameters
    ----------
    split
        The split to score; None selects the test split.
    classes
        The classes to score; if empty, those of the model and those of the ground truth.
    errors
        Receives the error message of each unreadable image, whose objects count as missed.
    """
    model = load_cached_model(model_file)
    split, annotations = _select_split(dataset, split)
    gt_names = get_canonical_labels(label for image in annotations for label in list_labels(image))
    model_names = get_canonical_labels(model.classes)
    if gt_names and gt_names.keys().isdisjoint(model_names):
        raise InputError(
            f"{dataset.root}: split {split} has the classes {_format_names(gt_names.values())}, "
            f"and the model has {_format_names(model.classes)}; rename the dataset's to match"
        )
    names = [*(gt_names | model_names).values()]
    scored_classes = resolve_class_names(classes or names, names)
    if unknown := [name for name in scored_classes if casefold_label(name) not in model_names]:
        log.warning(
            "not in the model, so their AP is 0 (to exclude them, pass --classes): %s",
            ", ".join(unknown),
        )
    log.info("scoring split %s: %s", split, format_count(len(annotations), "image"))
    warn_of_training_images(model.lineage, ((image.id, image.image) for image in annotations))
    detections = localize_annotations(model_file, annotations, workers, errors)
    return ScoredDetections(dataset, annotations, scored_classes, detections)


def _format_names(names: Iterable[str]) -> str:
    return textwrap.shorten(", ".join(sorted(names)), 200, placeholder=" and more")


def evaluate_external_results(
    results_path: Path,
    dataset_path: Path,
    options: MetricOptions,
    *,
    split: str | None = None,
    classes: Sequence[str] = (),
    category_shift: int | None = None,
    empty_images: EmptyImages = "auto",
) -> str:
    """Return the formatted metrics of any detector's results on a dataset.

    Parameters
    ----------
    results_path
        A file or a directory, in any format that `read_results` accepts.
    split
        The split to score; by default the test split.
    classes
        The classes to score; by default those of the results.
    category_shift
        The offset that converts the results' category ids to the dataset's.
    empty_images
        As the setting `data.empty_images`.
    """
    dataset = _open_cached_dataset(dataset_path, "auto", empty_images)
    split, annotations = _select_split(dataset, split)
    task = "classification" if options.is_classification(annotations) else "detection"
    detections, scored_classes = read_results(
        results_path, split, dataset, annotations, category_shift, task
    )
    gt_classes = {label for annotation in annotations for label in list_labels(annotation)}
    if classes:
        scored_classes = resolve_class_names(classes, [*gt_classes, *scored_classes])
    scored_names, detected = set(scored_classes), set(detections.labels)
    for problem, names in (
        ("no results file, so not scored", set() if classes else gt_classes - scored_names),
        ("no detections, so AP is 0", (gt_classes & scored_names) - detected),
        ("no objects, so no AP", scored_names - gt_classes),
    ):
        if names:
            log.warning("%s: %s", problem, ", ".join(sorted(names)))
    scored = ScoredDetections(dataset, annotations, scored_classes, detections)
    if task == "classification":
        return _format_classification(scored, options)
    return _format_detection(scored, None, options.min_score, options)


def _open_cached_dataset(path: Path, exif: ExifMode, empty_images: EmptyImages) -> Dataset:
    return open_dataset(path, exif, get_user_cache_path(path), empty_images)


def _select_split(dataset: Dataset, split: str | None) -> tuple[str, list[Annotation]]:
    """Return `split` or the default test split, with its scored images. Log their warnings."""
    split = split or dataset.choose_splits(None, None)[1] or "all"
    annotations, warnings = select_scored(dataset, split)
    if not annotations:
        raise InputError(f"{dataset.root}: split {split!r} has no annotations to score against")
    for warning in warnings:
        log.warning("%s", warning)
    return split, annotations


def _evaluate_boxes(scored: ScoredDetections, options: MetricOptions) -> Evaluation:
    dataset, annotations, classes, detections = scored
    protocol = options.protocol or get_default_protocol(dataset.year)
    return evaluate(detections, annotations, classes, protocol, dataset.image_ids)


def _format_detection(
    scored: ScoredDetections,
    baseline: Detections | None,
    min_score: float | None,
    options: MetricOptions,
    with_corloc: bool = False,
) -> str:
    """Format the detection metrics. CorLoc is added `with_corloc`, or for image-level data."""
    dataset, annotations, classes, detections = scored
    evaluation, output_format = _evaluate_boxes(scored, options), options.output_format
    baseline_evaluation = detection_metrics = None
    if baseline is not None:
        baseline_evaluation = _evaluate_boxes(scored._replace(detections=baseline), options)
    if options.is_ordinary_table(dataset):
        detection_metrics = Ordinary(detections, annotations, classes, min_score, dataset.image_ids)
    for warning in (detection_metrics or evaluation).notes:
        log.warning("%s", warning)
    if output_format == "json":
        text = format_metrics_json(evaluation, baseline_evaluation, detection_metrics)
    elif detection_metrics:
        text = format_detection_metrics(evaluation, detection_metrics, output_format)
    else:
        is_official = is_official_test_set(annotations)
        text = format_voc_metrics(evaluation, baseline_evaluation, output_format, is_official)
    if with_corloc or any(entry.image_level for entry in dataset.source.entries):
        return append_corloc(text, evaluation, output_format)
    return text


def _format_classification(scored: ScoredDetections, options: MetricOptions) -> str:
    from esslocal.report.classification import format_classification

    if options.task != "classification":
        log.info("the test images have no box annotations, so these are classification metrics")
    if options.protocol or options.table or options.min_score is not None:
        log.warning("--protocol, --table and --min-score have no effect on classification metrics")
    evaluation = score_classification(scored.detections, scored.annotations, scored.classes)
    return format_classification(evaluation, options.output_format)
