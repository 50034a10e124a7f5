"""Detection results with one file per image: YOLO text, VOC XML or labelme JSON."""

from pathlib import Path
from urllib.parse import unquote

import msgspec

from esslocal.boxes import Detections
from esslocal.formats.annotations.labelme import read_labelme
from esslocal.formats.annotations.voc import find_objects, parse_xml, read_xml
from esslocal.formats.annotations.yolo import CLASS_LIST_NAME
from esslocal.formats.results.records import RawResults
from esslocal.formats.results.yolo import RecallFunction, read_yolo_results
from esslocal.utils import limits
from esslocal.utils.errors import InputError
from esslocal.utils.text_io import read_file_head, read_json


class _ScoredShape(msgspec.Struct):
    score: float


class _ScoredLabelmeFile(msgspec.Struct):
    shapes: list[_ScoredShape]


def read_per_image_results(directory: Path, compute_recall: RecallFunction) -> RawResults | None:
    """Read the files in `directory` or its `labels`, each named after an image. None if none is.

    `compute_recall` is as for `read_yolo_results`.
    """
    for parent in filter(Path.is_dir, (directory / "labels", directory)):
        files = sorted(
            file
            for file in parent.iterdir()
            if file.is_file() and not file.name.startswith(".") and file.name != CLASS_LIST_NAME
        )
        text_files, xml_files, json_files = (
            [file for file in files if file.suffix.lower() == suffix]
            for suffix in (".txt", ".xml", ".json")
        )
        if text_files:
            return read_yolo_results(text_files, compute_recall)
        if files := xml_files or [
            file for file in json_files if b'"shapes"' in read_file_head(file)
        ]:
            return RawResults(Detections.concatenate(map(_read_scored_annotation, files)))
    return None


def _read_scored_annotation(path: Path) -> Detections:
    """Read a VOC XML or labelme file in which every object has a score."""
    if path.suffix.lower() == ".xml":
        raw, elements = read_xml(path), find_objects(parse_xml(path, limits.MAX_ANNOTATION_BYTES))
        try:
            scores = [float(element.findtext("{*}score", "")) for element in elements]
        except ValueError:
            raise InputError(f"{path}: give every <object> a numeric <score>") from None
    else:
        shapes = read_json(path, _ScoredLabelmeFile, "a labelme file with scores").shapes
        raw, scores = read_labelme(path), [shape.score for shape in shapes]
        if len(scores) != len(raw.objects):
            raise InputError(f"{path}: has points, lines or groups; use one shape per detection")
    annotation = raw.to_annotation(unquote(path.stem), None, str(path))
    return Detections.of(annotation.labels, scores, annotation.boxes, annotation.id)
