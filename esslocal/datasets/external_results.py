"""Reads detection results in any supported format, and matches them to a dataset."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from esslocal.boxes import Annotation, Detections
from esslocal.datasets.dataset import Dataset
from esslocal.datasets.result_categories import resolve_category_ids
from esslocal.datasets.result_images import compute_matched_ious, resolve_images
from esslocal.formats.annotations.class_descriptions import (
    MACHINE_ID_PREFIXES,
    read_class_descriptions,
)
from esslocal.formats.annotations.class_names import (
    casefold_label,
    get_canonical_labels,
    list_labels,
    normalize_label,
)
from esslocal.formats.annotations.records import FALLBACK_IMAGE_SIZE
from esslocal.formats.results.reader import read_result_files
from esslocal.formats.results.records import RawResults
from esslocal.images.decoding import read_image_size
from esslocal.utils import limits
from esslocal.utils.errors import InputError
from esslocal.utils.paths import get_basename
from esslocal.utils.types import Array


def read_results(
    path: Path,
    split: str,
    dataset: Dataset,
    annotations: Sequence[Annotation],
    category_shift: int | None = None,
    task: str = "detection",
) -> tuple[Detections, list[str]]:
    """Read any detector's results for `split` of `dataset`.

    Parameters
    ----------
    path
        A directory of VOC results files or one such file; a JSON, COCO or CSV file; or a directory
        with one YOLO, VOC XML or labelme file per image.
    annotations
        The ground truth to score against. Detections on the split's other images are dropped, and
        a detection outside the split is an error.
    category_shift
        The offset to add to category ids. None adds 0, but rejects ids that appear off by one.
    task
        With `classification`, VOC's files of image scores are read too, with empty boxes.

    Returns
    -------
    The detections, and the sorted classes to score: those with a VOC results file or, in any other
    format, all that have objects or detections.
    """
    if not path.exists():
        raise InputError(f"{path}: no such file or directory; check the path")
    gt_names = get_canonical_labels(label for image in annotations for label in list_labels(image))
    results_by_file, file_classes = _read_files(path, split, dataset, annotations, task)
    required_classes = file_classes or [*gt_names.values()]
    labelled_ids = {image.id for image in annotations}
    tables = []
    for file, results in results_by_file.items():
        detections = _locate_detections(file, results, split, dataset, annotations)
        _validate_detections(file, results.detections)
        if results.category_id_by_row:
            ids = dataset.get_category_ids(split)
            if path.is_dir() and ids and max(ids.values()) - min(ids.values()) >= len(ids):
                ids = {}  # YOLO's class ids are consecutive, so they are not these.
            detections = resolve_category_ids(
                file, detections, results.category_id_by_row, ids, annotations, category_shift
            )
        tables.append(detections)
    detections = Detections.concatenate(tables)
    other_labels = set(detections.labels).difference(gt_names.values())
    if any(label.startswith(MACHINE_ID_PREFIXES) for label in other_labels):
        descriptions = read_class_descriptions(dataset.root, dataset.source.files)
        named = _map_strings(detections.labels, lambda label: descriptions.get(label, label))
        detections = replace(detections, labels=named)

    labels = set(detections.labels)
    is_numeric = labels and all(map(str.isdecimal, labels))
    if is_numeric and gt_names and not any(map(str.isdecimal, gt_names)):
        raise InputError(f"{path}: its classes are numbers; write their names, as in the dataset")
    names = get_canonical_labels(map(normalize_label, [*required_classes, *sorted(labels)]))
    names |= gt_names
    canonical_labels = _map_strings(detections.labels, lambda label: names[casefold_label(label)])
    detections = replace(detections, labels=canonical_labels)
    is_scored = np.fromiter(
        map(labelled_ids.__contains__, detections.images), bool, len(detections)
    )
    class_keys = sorted(set(map(casefold_label, {*required_classes, *labels})))
    return detections.select(is_scored), [names[key] for key in class_keys]


def _read_files(
    path: Path, split: str, dataset: Dataset, annotations: Sequence[Annotation], task: str
) -> tuple[dict[Path, RawResults], list[str]]:
    """Return the results at `path` by file and, if there is a file per class, those classes."""
    members = dataset.split_index.get_members(split)
    names = {*members, *(get_basename(entry.image or id) for id, entry in members.items())}
    compute_recall = partial(_compute_recall, path, split, dataset, annotations)
    splits = {split, dataset.split_index.resolve_name(split)}
    return read_result_files(path, splits, names, compute_recall, task)


def _locate_detections(
    path: Path, results: RawResults, split: str, dataset: Dataset, annotations: Sequence[Annotation]
) -> Detections:
    """Return the detections of `results` with the dataset's image ids, and boxes in pixels."""
    image_ids = resolve_images(path, results, dataset, split, annotations)
    images = _map_strings(results.detections.images, image_ids.__getitem__)
    detections = replace(results.detections, images=images)
    if results.is_normalized:
        return _scale_to_pixels(path, detections, dataset, annotations)
    return detections


def _compute_recall(
    path: Path,
    split: str,
    dataset: Dataset,
    annotations: Sequence[Annotation],
    normalized: Detections,
) -> float:
    """Return the class-agnostic recall of `normalized` detections on the images that they name."""
    results = RawResults(normalized, is_normalized=True)
    by_image = _locate_detections(path, results, split, dataset, annotations).group_by_image()
    is_matched = [
        iou > 0
        for image in annotations
        if image.id in by_image
        for iou in compute_matched_ious(by_image[image.id], image.boxes).tolist()
    ]
    return sum(is_matched) / max(len(is_matched), 1)


def _scale_to_pixels(
    path: Path, detections: Detections, dataset: Dataset, annotations: Sequence[Annotation]
) -> Detections:
    """Scale normalized `detections` by the sizes of their images among `annotations`."""
    sizes, image_ids = {}, set(detections.images)
    for image in annotations:
        if image.id in image_ids:
            size = image.size
            with suppress(InputError):
                size = read_image_size(image.image, size, dataset.decoding) if image.image else size
            if not size and image.id not in dataset.normalized_ids:
                raise InputError(
                    f"{path}: its boxes are fractions of the image size, but image {image.id} "
                    f"is missing or unreadable; restore it in {dataset.root}"
                )
            sizes[image.id] = size
    scales = [(sizes.get(id) or FALLBACK_IMAGE_SIZE) * 2 for id in detections.images]
    return replace(detections, boxes=(detections.boxes * np.reshape(scales, (-1, 4))).round(2))


def _map_strings(values: Array, function: Callable[[str], str]) -> Array:
    """Apply `function` to an (n,) object array, calling it once per distinct value."""
    results = {value: function(value) for value in set(values)}
    return np.fromiter(map(results.__getitem__, values), object, len(values))


def _validate_detections(path: Path, detections: Detections) -> None:
    boxes, max_coordinate = detections.boxes, limits.MAX_COORDINATE
    is_in_range = np.isfinite(detections.scores) & (np.abs(boxes) <= max_coordinate).all(axis=1)
    is_ordered = (boxes[:, 2:] >= boxes[:, :2]).all(axis=1)
    for is_valid, cause in (
        (is_in_range, f"needs a finite score and coordinates of magnitude <= {max_coordinate:,}"),
        (is_ordered, "ends before it starts; order its corners"),
    ):
        if not is_valid.all():
            row = is_valid.argmin()
            raise InputError(
                f"{path}: detection {row + 1}, in image {detections.images[row]}, {cause}"
            )
