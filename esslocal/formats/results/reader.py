"""Selects the reader of a results file or directory by its suffix or its content."""

from collections.abc import Callable, Collection, Container
from pathlib import Path

from esslocal.boxes import Detections
from esslocal.formats.results.records import RawResults
from esslocal.formats.results.voc import find_class_files, has_class_files, read_class_file


def read_result_files(
    path: Path,
    splits: Collection[str],
    image_names: Container[str],
    compute_recall: Callable[[Detections], float],
    task: str = "detection",
) -> tuple[dict[Path, RawResults], list[str]]:
    """Return the results at `path` by file and, if there is a file per class, those classes.

    `splits` and `task` are as for `find_class_files`, `image_names` as for `read_csv`, and
    `compute_recall` as for `read_yolo_results`.
    """
    suffix = "" if path.is_dir() else path.suffix.lower()
    if suffix == ".json":
        from esslocal.formats.results.json import read_json_results

        return {path: read_json_results(path)}, []
    if suffix in (".csv", ".tsv"):
        from esslocal.formats.results.csv import read_csv

        return {path: read_csv(path, image_names)}, []
    if path.is_dir() and not has_class_files(path):
        from esslocal.formats.results.per_image import read_per_image_results

        if results := read_per_image_results(path, compute_recall):
            return {path: results}, []
    files = find_class_files(path, splits, task)
    results_by_file = {
        file: RawResults(read_class_file(file, label)) for label, file in files.items()
    }
    return results_by_file, [*files]
