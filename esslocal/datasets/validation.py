"""Checks a dataset for every problem that would stop a run or distort its results."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from esslocal.box_ops import box_area, clip_boxes_to_image
from esslocal.boxes import Annotation
from esslocal.datasets.dataset import Dataset, open_dataset
from esslocal.datasets.diagnostics import describe_ambiguities, find_ambiguous_orientations
from esslocal.datasets.file_usage import compute_file_usage
from esslocal.datasets.plausibility import find_implausibilities
from esslocal.datasets.selection import select_data
from esslocal.formats.annotations.class_names import (
    casefold_label,
    get_canonical_labels,
    list_labels,
)
from esslocal.formats.annotations.image_matching import AmbiguousLabelsError, Entry
from esslocal.formats.annotations.records import RawAnnotation
from esslocal.images.bands import warn_unused_bands
from esslocal.images.decoding import verify_image, warn_unused_pages
from esslocal.images.value_range import ExifMode
from esslocal.settings import EmptyImages
from esslocal.utils import limits
from esslocal.utils.errors import InputError, log
from esslocal.utils.text_tables import render_table
from esslocal.utils.types import Size

_DISJOINT_SPLITS = (("train", "val"), ("train", "test"), ("trainval", "test"))


class Problem(NamedTuple):
    """One finding of `validate_dataset`."""

    kind: str
    message: str
    is_error: bool = False
    """Whether it stops a run or makes it skip an image. Otherwise it is a warning."""


@dataclass
class ValidationReport:
    """The statistics and problems of a dataset."""

    root: Path
    format_description: str
    year: int | None
    image_counts: dict[str, int] = field(default_factory=dict)
    """The number of labelled images in each split."""
    object_counts: dict[str, dict[str, int]] = field(default_factory=dict)
    """The number of objects and image-level labels by class, and then by split."""
    image_level_counts: dict[str, int] = field(default_factory=dict)
    """The number of images in each split that have image-level labels and no box annotation."""
    difficult_counts: dict[str, int] = field(default_factory=dict)
    """The number of difficult objects in each split."""
    problems: list[Problem] = field(default_factory=list)
    annotations: list[Annotation] = field(default_factory=list)
    """The readable annotations of all splits."""

    @property
    def ok(self) -> bool:
        """Whether no problem is an error."""
        return not any(problem.is_error for problem in self.problems)

    def render_text(self) -> str:
        """Return the report as plain text."""
        rows = [[label, *counts.values()] for label, counts in self.object_counts.items()]
        rows.append(["(difficult)", *self.difficult_counts.values()])
        rows.append(["(images)", *self.image_counts.values()])
        if any(self.image_level_counts.values()):
            rows.append(["(with image-level labels only)", *self.image_level_counts.values()])
        year = f", VOC{self.year}" if self.year else ""
        title = f"{self.root}: {self.format_description}{year}"
        lines = [title, "", render_table(["class", *self.image_counts], rows), ""]
        for kind, count in Counter(problem.kind for problem in self.problems).items():
            lines.append(f"{kind}: {count}")
            lines += [f"  {problem.message}" for problem in self.problems if problem.kind == kind]
        return "\n".join(lines if self.problems else [*lines, "No problems found."])


def check_dataset(
    path: Path, exif: ExifMode = "auto", empty_images: EmptyImages = "auto"
) -> ValidationReport:
    """Open and validate the dataset at `path`. The arguments are as for `open_dataset`."""
    with _record_warnings() as warnings:
        dataset = open_dataset(path, exif, empty_images=empty_images)
    report = validate_dataset(dataset)
    report.problems += warnings
    return report


def validate_dataset(dataset: Dataset) -> ValidationReport:
    """Read every split list, annotation and image, and report the problems instead of raising."""
    # These functions log each message once per process.
    warn_unused_bands.cache_clear()
    warn_unused_pages.cache_clear()
    with _record_warnings() as warnings:
        report = _build_report(dataset)
    report.problems += warnings
    report.problems.sort(key=lambda problem: (not problem.is_error, problem.kind))
    return report


@contextmanager
def _record_warnings() -> Iterator[list[Problem]]:
    """Collect the block's warnings, such as the image decoders', instead of logging them."""
    warnings = list[Problem]()

    def record_warning(record: logging.LogRecord) -> bool:
        if is_warning := record.levelno == logging.WARNING:
            warnings.append(Problem("Data that is not read", record.getMessage()))
        return not is_warning

    log.addFilter(record_warning)
    try:
        yield warnings
    finally:
        log.removeFilter(record_warning)


def _build_report(dataset: Dataset) -> ValidationReport:
    report = ValidationReport(dataset.root, dataset.source.format_description, dataset.year)
    problems = report.problems
    members: dict[str, dict[str, Entry]] = {}
    for split in dataset.splits:
        with _record_errors(problems, "Unreadable split lists"):
            members[split] = dataset.split_index.get_members(split)
    for first, second in _DISJOINT_SPLITS:
        if first in members and second in members:
            problems += [
                Problem("Shared ids", f"{id}: in both {first} and {second}", is_error=True)
                for id in dataset.split_index.list_shared_ids(first, second)
            ]

    readable: dict[Entry, Annotation] = {}
    ids = {entry: id for entries in members.values() for id, entry in entries.items()}
    for entry, id in ids.items():
        if entry.labelled and (annotation := _validate_entry(dataset, id, entry, problems)):
            readable[entry] = annotation
    report.annotations = dataset.rescale_boxes([*readable.values()])
    if len(members) == len(dataset.splits):
        problems += _find_excluded_files(dataset, ids)
        problems += _find_cross_split_duplicates(dataset, ids)
    with _record_errors(problems, "Images that may not be labelled yet"):
        dataset.require_decided(readable)
    with suppress(InputError):  # The other errors of a run are listed separately.
        try:
            select_data(dataset)
        except AmbiguousLabelsError as error:
            if not any(entry.undecided for entry in readable):
                problems.append(Problem("Classes that may be partly labelled", str(error)))
    problems += _list_reading_problems(dataset, report.annotations)
    problems += _list_implausibilities(dataset, ids, report.annotations)

    labels = [label for annotation in readable.values() for label in list_labels(annotation)]
    names = get_canonical_labels(labels)
    problems += [
        Problem("Other spellings", f"{label!r} is read as {names[casefold_label(label)]!r}")
        for label in sorted(set(labels) - set(names.values()))
    ]
    for split, entries in members.items():
        images = [readable[entry] for entry in entries.values() if entry in readable]
        counts = Counter(casefold_label(label) for image in images for label in list_labels(image))
        report.image_counts[split] = len(images)
        report.difficult_counts[split] = sum(
            int(image.difficult.sum()) + len(image.difficult_image_labels) for image in images
        )
        report.image_level_counts[split] = sum(image.image_labels is not None for image in images)
        for key in sorted(names):
            report.object_counts.setdefault(names[key], {})[split] = counts[key]
    return report


@contextmanager
def _record_errors(problems: list[Problem], kind: str) -> Iterator[None]:
    """Append an `InputError` of the block to `problems` instead of raising it."""
    try:
        yield
    except InputError as error:
        problems.append(Problem(kind, str(error), is_error=True))


def _list_reading_problems(dataset: Dataset, images: list[Annotation]) -> Iterator[Problem]:
    for warning in describe_ambiguities(dataset, images):
        yield Problem("Notes", warning)
    for id in find_ambiguous_orientations(dataset, images):
        yield Problem("Rotated by an EXIF tag (see the notes)", id)
    for shapes in dataset.skipped_shapes.values():
        yield from (Problem("Shapes with no box", shape) for shape in shapes)


def _list_implausibilities(
    dataset: Dataset, ids: dict[Entry, str], images: list[Annotation]
) -> Iterator[Problem]:
    groups = dataset.group_images({id: entry for entry, id in ids.items() if entry.labelled})
    for kind, locations, advice, is_error in find_implausibilities(dataset, images, groups):
        yield from (Problem(f"{kind} ({advice})", location, is_error) for location in locations)


def _find_excluded_files(dataset: Dataset, ids: dict[Entry, str]) -> Iterator[Problem]:
    usage = compute_file_usage(dataset, [entry for entry in ids if entry.labelled])
    for reason, files in usage.excluded.items():
        for name in usage.collapse_directories(files):
            yield Problem(f"Excluded, {reason}", name)


def _find_cross_split_duplicates(dataset: Dataset, ids: dict[Entry, str]) -> Iterator[Problem]:
    labelled = {id: entry for entry, id in ids.items() if entry.labelled}
    members = {split: dataset.split_index.get_members(split) for split in dataset.splits}
    groups = defaultdict(list)
    for id, canonical_id in sorted(dataset.group_images(labelled)["duplicates"].items()):
        groups[canonical_id].append(id)
    for group in groups.values():
        splits = {id: "/".join(split for split in members if id in members[split]) for id in group}
        if len(set(splits.values())) > 1:
            message = ", ".join(f"{id} ({split})" for id, split in splits.items())
            yield Problem("Duplicates of one image in several splits (not scored)", message)


def _validate_entry(
    dataset: Dataset, id: str, entry: Entry, problems: list[Problem]
) -> Annotation | None:
    """Append one image's problems to `problems`, and return its annotation if it is readable."""
    annotation, location = None, f"{dataset.root}/{entry.file or ''} (image {id})"
    with _record_errors(problems, "Unreadable annotations"):
        annotation = dataset.read_annotation(id, entry)

    size = stated_size = annotation.size if annotation else None
    if entry.image:
        with _record_errors(problems, "Unreadable images"):
            size = verify_image(dataset.root / entry.image, stated_size, dataset.decoding)
    else:
        problems.append(Problem("Annotations with no image", location, is_error=True))
    if stated_size and size and stated_size != size:
        mismatch = "says {}x{}, but the image is {}x{}".format(*stated_size, *size)
        problems.append(Problem("Wrong sizes", f"{location}: {mismatch}"))
    if annotation:
        with_drafts = dataset.read_annotation(id, entry, drafts=True)
        size = size or (limits.MAX_COORDINATE, limits.MAX_COORDINATE)
        problems += _validate_boxes(location, dataset.read_raw_annotation(entry), with_drafts, size)
    return annotation


def _validate_boxes(
    location: str, raw: RawAnnotation, annotation: Annotation, size: Size
) -> Iterator[Problem]:
    for number, (raw_object, box) in enumerate(zip(raw.objects, annotation.boxes, strict=True), 1):
        x1, y1, x2, y2 = raw_object.corners
        corners = f"{x1:g} {y1:g} {x2:g} {y2:g}"
        message = f"{location}: object {number}, {raw_object.label!r}, at {corners}"
        if x1 > x2 or y1 > y2:
            yield Problem("Boxes with swapped corners (ordered)", message)
        if not box_area(clipped := clip_boxes_to_image(box, size)):
            yield Problem("Boxes with no area in the image (excluded from training)", message)
        elif (clipped != box).any():
            yield Problem("Boxes past the edge (clipped for training)", message)
