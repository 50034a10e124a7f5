"""`load_results`: any detector's results file, or a run's results, as `Detections`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from esslocal.boxes import Detections
from esslocal.datasets.external_results import read_results
from esslocal.formats.results.reader import read_result_files
from esslocal.formats.results.records import RawResults
from esslocal.formats.results.voc import list_result_splits
from esslocal.utils.arguments import StrPath, make_argument_error, parse_path, parse_split
from esslocal.utils.errors import InputError, log
from esslocal.utils.files import STATE_FILE_NAME
from esslocal.workflows.loaded_dataset import Dataset, load_test_split


def load_results(
    path: StrPath,
    dataset: Dataset | StrPath | None = None,
    split: StrPath | None = None,
    category_shift: int | None = None,
) -> Detections:
    """Read detection results, with boxes in the package's convention.

    Parameters
    ----------
    path
        A run's work directory, or anything that `evaluate --results` reads.
    dataset
        The dataset that the results are for, or its path. Image names then become its ids, and
        category ids its class names. Normalized boxes, such as YOLO's, need it.
    split
        The split that the results are for. The default is the dataset's test split or, with no
        dataset, the only split among VOC results files.
    category_shift
        The offset that converts the results' category ids to those of `dataset`.
    """
    path, split_name = parse_path("path", path), parse_split(split)
    if not path.exists():
        raise InputError(f"{path}: no such file or directory; check the path")
    if category_shift is not None and (dataset is None or not isinstance(category_shift, int)):
        raise make_argument_error("category_shift", "an integer, with a dataset", category_shift)
    if (path / STATE_FILE_NAME).is_file():
        from esslocal.pipeline.workdir import RESULTS_DIRECTORY, WorkDir

        if dataset is None and not split_name:
            record = WorkDir(path).state.stages.get("localize")
            split_name = record.inputs.get("the test split") if record else None
        if not (path := path / RESULTS_DIRECTORY).is_dir():
            raise InputError(f"{path.parent}: has no results; run `esslocal localize --work` on it")
    if dataset is None:
        return _read_unmatched_results(path, split_name)
    dataset = load_test_split(dataset, split_name)
    detections, classes = read_results(
        path, dataset.split or "all", dataset.source, dataset.annotations, category_shift
    )
    return replace(detections, classes=classes)


def _read_unmatched_results(path: Path, split: str | None) -> Detections:
    """Read the results with the image names, and any category ids, that their files state."""
    splits = [split] if split else list_result_splits(path)
    if len(splits) > 1:
        raise InputError(f"{path}: has results for {', '.join(splits)}; choose one with split=")
    reject_normalized = partial(_reject_normalized_boxes, path)
    results_by_file, classes = read_result_files(path, splits or ["SPLIT"], (), reject_normalized)
    if any(results.is_normalized for results in results_by_file.values()):
        reject_normalized()
    tables = (_name_categories(*item) for item in results_by_file.items())
    return replace(Detections.concatenate(tables), classes=sorted(classes, key=str.casefold))


def _reject_normalized_boxes(path: Path, detections: Detections | None = None) -> NoReturn:
    raise InputError(
        f"{path}: its boxes are fractions of the image size; pass dataset= to get them in pixels"
    )


def _name_categories(path: Path, results: RawResults) -> Detections:
    labels = results.detections.labels.copy()
    for row, category_id in results.category_id_by_row.items():
        labels[row] = str(category_id)
    if results.category_id_by_row:
        log.warning("%s: its labels are category ids; pass dataset= to get class names", path)
    return replace(results.detections, labels=labels)
