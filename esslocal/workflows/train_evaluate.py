"""`train` and `evaluate` of the Python API, for a dataset, its path, or images in memory."""

import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from esslocal.boxes import Annotation, Detections
from esslocal.config import from_table, get_default_name, load_config
from esslocal.datasets.result_images import resolve_images
from esslocal.datasets.selection import has_box_annotations, select_scored
from esslocal.formats.annotations.class_names import (
    casefold_label,
    list_labels,
    resolve_class_names,
)
from esslocal.formats.results.records import RawResults
from esslocal.inference.thresholds import ClassNames
from esslocal.model import Model, load_model
from esslocal.pipeline import in_memory
from esslocal.pipeline.in_memory import Labels
from esslocal.pipeline.initial_model import load_initial_model
from esslocal.pipeline.plan import open_plan
from esslocal.pipeline.stages import run_stages
from esslocal.pipeline.workdir import MODEL_FILE
from esslocal.pipeline.workers import Workers
from esslocal.samples import ImageSource
from esslocal.scoring import evaluate as scoring
from esslocal.scoring.classification import ClassificationEvaluation, score_classification
from esslocal.settings import as_table
from esslocal.utils.arguments import (
    StrPath,
    check_count,
    check_device,
    make_argument_error,
    parse_names,
    parse_path,
    parse_split,
)
from esslocal.utils.errors import InputError, format_count, log
from esslocal.utils.overrides import format_overrides
from esslocal.workflows.loaded_dataset import (
    Dataset,
    check_split,
    load_test_split,
)
from esslocal.workflows.loaded_results import load_results

ImagesOrDataset = Dataset | StrPath | Iterable[ImageSource]


def train(
    images: ImagesOrDataset,
    boxes: Sequence[ArrayLike] | None = None,
    labels: Labels = "object",
    config: StrPath | None = None,
    settings: Mapping[str, object] | None = None,
    jobs: int | None = None,
    device: str = "auto",
    *,
    split: StrPath | None = None,
    classes: ClassNames = None,
    init: Model | StrPath | None = None,
) -> Model:
    """Train a detector as `esslocal run` does, with its cache in a temporary directory.

    Parameters
    ----------
    images
        A dataset or its path. Or a list of paths, or of arrays of shape (height, width) or
        (height, width, 3 or 4) in RGB order, which `boxes` and `labels` annotate.
    boxes
        For each image, an (n, 4) array of left, top, right and bottom in pixels; n may be 0.
    labels
        For each image its n class names, or one class name for all boxes. With no `boxes`, the
        names of the classes that each image contains.
    config
        The name of a built-in config, or the path of a config file. The default is that of
        `esslocal run`.
    settings
        Overrides of the config, such as `{"refiner.steps": 500}`.
    jobs
        The number of cores to use; all by default.
    device
        `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
    split
        The split of a dataset to train on. The default is the split that it was loaded with, or
        else the training split of `esslocal run`.
    classes
        The classes to train; by default all that have enough examples.
    init
        A model or its file, whose weights training starts from, as with `esslocal run --init`. Its
        settings are then the default `config`.
    """
    if isinstance(init, Model):
        with tempfile.TemporaryDirectory(prefix="esslocal-") as directory:
            init.save(path := Path(directory, MODEL_FILE))
            arguments = images, boxes, labels, config, settings, jobs, device
            return train(*arguments, split=split, classes=classes, init=path)
    initial_path = None if init is None else parse_path("init", init)
    workers, overrides = _create_workers(jobs, device), format_overrides(settings)
    config_name = None if config is None else _parse_config(config)
    class_names = None if classes is None else parse_names("classes", classes)
    sources: Sequence[in_memory.Source]
    if isinstance(images, Dataset | str | os.PathLike):
        _reject_annotations(boxes, labels)
        if not (isinstance(images, Dataset) and images.is_subset):
            return _train_on_split(
                images, split, config_name, overrides, class_names, workers, initial_path
            )
        check_split(images, split)
        sources = annotations = images.annotations
        category_ids = images.source.get_category_ids(images.split or "all")
    else:
        sources, annotations = _parse_arrays(images, boxes, labels, split)
        category_ids = {}
    if initial_path and not config_name:
        run_config = from_table(as_table(load_model(initial_path, "cpu").config), overrides)
    else:
        if not config_name:
            config_name = get_default_name(has_box_annotations(annotations))
            log.info("config: %s, the default here", config_name)
        run_config = load_config(config_name, overrides)
    initial = load_initial_model(initial_path, run_config, "init") if initial_path else None
    return in_memory.train_model(
        sources, annotations, run_config, class_names, category_ids, workers, initial
    )


def _train_on_split(
    dataset: Dataset | StrPath,
    split: StrPath | None,
    config_name: str | None,
    overrides: list[str],
    classes: list[str] | None,
    workers: Workers,
    initial_path: Path | None,
) -> Model:
    """Run the training stages in a temporary work directory, and load their model."""
    if isinstance(dataset, Dataset):
        check_split(dataset, split)
        path, split_name = dataset.path, dataset.split or parse_split(split)
        if dataset.empty_images != "auto":
            overrides = [f"data.empty_images={dataset.empty_images}", *overrides]
    else:
        path, split_name = parse_path("images", dataset), parse_split(split)
    with (
        tempfile.TemporaryDirectory(prefix="esslocal-", ignore_cleanup_errors=True) as directory,
        open_plan(
            Path(directory),
            overrides,
            config_name,
            dataset=path,
            train_split=split_name,
            test_split="none" if split_name else None,
            classes=classes,
            init=initial_path,
        ) as plan,
    ):
        image_count = format_count(len(plan.selection.train_images), "image")
        log.info("training on %s of split %s", image_count, plan.selection.train_split)
        for message in run_stages(plan, ["extract", "codebook", "train"], workers):
            log.warning("skipped %s", message)
        return load_model(plan.work.path / MODEL_FILE, workers.device)


def evaluate(
    model: Model | Detections | StrPath,
    images: ImagesOrDataset,
    boxes: Sequence[ArrayLike] | None = None,
    labels: Labels = "object",
    protocol: str | None = None,
    jobs: int | None = None,
    *,
    split: StrPath | None = None,
    classes: ClassNames = None,
    task: str = "detection",
) -> scoring.Evaluation | ClassificationEvaluation:
    """Run `model` with no score threshold, and evaluate it against the ground truth.

    Parameters
    ----------
    model
        A model or its file. With a dataset, also `Detections` or a path for `load_results`.
    images, boxes, labels, jobs
        As for `train`.
    protocol
        `voc2006`, `voc2007`, `voc2010` or `coco`. The default is that of a VOC dataset's year, and
        otherwise `voc2010`.
    split
        The split of a dataset to score. The default is the split that it was loaded with, or else
        its test split.
    classes
        The classes to score. The default is all, so that one that the model lacks has an AP of 0;
        for VOC results files, it is those that have a file.
    task
        `detection` or `classification`. Images with no box annotations are always classified.

    Returns
    -------
    `.classes`, by name, and their `.mean`, each with `ap`, `total_recall` and `total_precision`.
    For classification each has `ap` and `auc`, and the result has `.accuracy`.
    """
    workers, dataset = _create_workers(jobs, "auto"), None
    if protocol not in (None, *scoring.PROTOCOL_NAMES):
        raise make_argument_error(
            "protocol", f"one of {', '.join(scoring.PROTOCOL_NAMES)}", protocol
        )
    if task not in ("detection", "classification"):
        raise make_argument_error("task", "detection or classification", task)
    if not isinstance(model, Model | Detections | str | os.PathLike):
        raise make_argument_error("model", "a Model, Detections or a path", model)
    if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() in (".npz", ".onnx"):
        model = load_model(model)
    sources: Sequence[in_memory.Source]
    if isinstance(images, Dataset | str | os.PathLike):
        _reject_annotations(boxes, labels)
        dataset = load_test_split(images, split)
        sources = annotations = _select_annotations(dataset)
    else:
        sources, annotations = _parse_arrays(images, boxes, labels, split)
    if isinstance(model, Model):
        detections = in_memory.localize_images(model, sources, annotations, workers)
    elif dataset is None:
        raise InputError("results need a dataset, since they name their images; pass it as images")
    elif isinstance(model, Detections):
        detections = _match_images(model, dataset)
    else:
        detections = load_results(model, dataset)
    scored_classes = _select_classes(detections, annotations, classes, isinstance(model, Model))
    if task == "classification" or not has_box_annotations(annotations):
        return score_classification(detections, annotations, scored_classes)
    evaluation = scoring.evaluate(
        detections,
        annotations,
        scored_classes,
        protocol or scoring.get_default_protocol(dataset.source.year if dataset else None),
        dataset.source.image_ids if dataset else None,
    )
    for warning in evaluation.notes:
        log.warning("%s", warning)
    return evaluation


def _select_annotations(dataset: Dataset) -> list[Annotation]:
    """Return a subset's images, or those of a split that the command line would score."""
    if dataset.is_subset:
        annotations = [*{annotation.id: annotation for annotation in dataset}.values()]
        if not annotations:
            raise InputError("images must not be an empty subset of a dataset")
        boxless_ids = [image.id for image in annotations if image.image_labels]
        if boxless_ids and has_box_annotations(annotations):
            raise InputError(
                f"the subset mixes images with boxes and images with only image-level labels, such "
                f"as {boxless_ids[0]}; select one kind"
            )
        return annotations
    annotations, warnings = select_scored(dataset.source, dataset.split or "all")
    for warning in warnings:
        if warning not in dataset.warnings:
            log.warning("%s", warning)
    return annotations


def _match_images(detections: Detections, dataset: Dataset) -> Detections:
    """Return `detections` with the ids of `dataset` in place of their image names."""
    if not all(detections.images):
        raise InputError("the detections name no image; get them from localize_each(dataset)")
    is_numeric = len(detections) and all(map(str.isdecimal, set(detections.labels)))
    if is_numeric and not any(map(str.isdecimal, dataset.classes)):
        raise InputError("the labels are category ids; pass dataset= to load_results to name them")
    image_ids = resolve_images(
        Path("model"),
        RawResults(detections),
        dataset.source,
        dataset.split or "all",
        dataset.annotations,
    )
    images = np.array([image_ids[name] for name in detections.images], object)
    return replace(detections, images=images)


def _select_classes(
    detections: Detections, annotations: Sequence[Annotation], classes: ClassNames, is_model: bool
) -> list[str]:
    """Return the requested `classes`, or else the default that `evaluate` documents."""
    gt_labels = [label for annotation in annotations for label in list_labels(annotation)]
    labels = *gt_labels, *sorted(set(detections.labels)), *detections.classes
    name_by_key = {casefold_label(name): name for name in labels}
    all_classes = [name_by_key[key] for key in sorted(name_by_key)]
    if classes is not None:
        return resolve_class_names(parse_names("classes", classes), all_classes)
    known_classes = resolve_class_names(detections.classes or all_classes, all_classes)
    if unknown_classes := [name for name in all_classes if name not in known_classes]:
        effect = "model, so their AP is 0" if is_model else "results, so not scored"
        log.warning("not in the %s: %s", effect, ", ".join(unknown_classes))
    return all_classes if is_model else known_classes


def _create_workers(jobs: int | None, device: str) -> Workers:
    if jobs is not None:
        check_count("jobs", jobs)
    check_device(device)
    return Workers(jobs and int(jobs), None, device)


def _parse_config(config: object) -> str:
    if not isinstance(config, str | os.PathLike) or not os.fspath(config):
        raise make_argument_error("config", "the name of a config or the path of one", config)
    return os.fsdecode(config)


def _reject_annotations(boxes: object, labels: object) -> None:
    if boxes is not None or not isinstance(labels, str) or labels != "object":
        raise InputError(
            "boxes and labels annotate a list of images, but images is a dataset or its path; "
            "pass split=, classes= or config= by keyword"
        )


def _parse_arrays(
    images: object, boxes: Sequence[ArrayLike] | None, labels: Labels, split: object
) -> tuple[Sequence[in_memory.Source], list[Annotation]]:
    if split is not None:
        raise InputError(f"split needs a dataset or its path as images; got split={split!r}")
    sources = in_memory.parse_images(images)
    return sources, in_memory.build_annotations(len(sources), boxes, labels)
