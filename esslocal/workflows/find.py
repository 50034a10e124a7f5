"""Search by example, with its outputs: detections, visualizations and drafts."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from esslocal.boxes import Detection, Detections
from esslocal.datasets.drafts.output_guard import check_results_output
from esslocal.formats.annotations.class_names import casefold_label, resolve_class_names
from esslocal.formats.results.hit_list import read_hit_list, write_hit_list
from esslocal.formats.results.writer import open_writer
from esslocal.images.decoding import find_images
from esslocal.inference.drafts import Drafts
from esslocal.retrieval.collection import Collection
from esslocal.retrieval.examples import Example, canonicalize_labels, load_dataset_examples
from esslocal.utils.errors import InputError, format_count, log
from esslocal.utils.file_names import UniquePathAllocator
from esslocal.utils.files import write_bytes
from esslocal.utils.overwrite import check_output, guard_output
from esslocal.utils.progress import show_progress
from esslocal.utils.types import Size
from esslocal.workflows.hits import HitReference, get_hit_key, load_hits, number_hits
from esslocal.workflows.output import OutputOptions

_DEFAULT_LABEL = "object"
"""The class of an unnamed example. It is drafted in labelled images only on request."""
_MAX_SHEET_EXAMPLES = 7
_ROW_FORMATS = "csv", "json", "coco"
"""The formats that have a row per box, and so can preserve the ranking."""

ImageBox = tuple[Path, Sequence[float]]
"""An image file, and a box in it as left, top, right and bottom in pixels."""


class Query(NamedTuple):
    """The examples to search for, and the limits on the results."""

    positives: Sequence[ImageBox]
    labels: Sequence[str | None]
    """The class of each of `positives`. None selects `object`."""
    negatives: Sequence[ImageBox]
    dataset_path: Path | None
    """A labelled dataset whose boxes are further positive examples."""
    classes: Sequence[str]
    """The classes to take from that dataset; all if empty."""
    top_k: int
    """The maximum number of detections per class."""
    min_score: float
    positive_hits: Sequence[HitReference] = ()
    """Hits of earlier searches that are further positive examples."""
    negative_hits: Sequence[HitReference] = ()
    hit_label: str | None = None
    """The class of all `positive_hits`. With None, each has its class on its sheet."""


class DraftOptions(NamedTuple):
    """How detections are written into the collection's directory as drafts."""

    format_name: str | None
    """None selects the format of the existing labels, else `voc`."""
    added_classes: Sequence[str]
    """Classes to also draft in the labelled images that have no box of them."""


def find_by_example(
    paths: Sequence[Path],
    open_collection: Callable[[Sequence[Path]], Collection],
    query: Query,
    output: OutputOptions,
    *,
    draw_directory: Path | None = None,
    sheet_path: Path | None = None,
    drafting: DraftOptions | None = None,
) -> list[str]:
    """Search a collection and write the detections. Return a message per unreadable image.

    Parameters
    ----------
    paths
        The collection's image files and directories. With `drafting`, one directory.
    open_collection
        Indexes `paths`. It is called once the examples and outputs have been validated.
    draw_directory
        Receives each image with its detections, and the contact sheet unless `sheet_path` is given.
    sheet_path
        The `.jpg` or `.png` file of the contact sheet.
    """
    positive_hits, negative_hits = load_hits(query.positive_hits), load_hits(query.negative_hits)
    if shared_keys := {*map(get_hit_key, positive_hits)} & {*map(get_hit_key, negative_hits)}:
        raise InputError(
            f"a hit in {min(shared_keys)[0]} is in both --like-hits and --unlike-hits; remove one"
        )
    positives = _load_positives(query, positive_hits)
    negatives = [Example.from_image(image, box) for image, box in query.negatives]
    negatives += [Example.from_image(hit.image, hit.box) for hit in negative_hits]
    earlier_hits = _read_replaced_hits(query, sheet_path)
    images = find_images(paths)
    inputs = [*images, *(Path(example.sample.id) for example in (*positives, *negatives))]
    for path in filter(None, (output.path, sheet_path)):
        if not path.is_dir():  # The output is a directory for the formats with a file per image.
            check_output(path, output.force, inputs)
    check_results_output(output.path, output.format_name, images)
    labels = [*dict.fromkeys(example.label for example in positives)]
    drafts = _open_drafts(paths[0], drafting, labels) if drafting else None
    with open_writer(
        output.format_name, output.path, labels, {}, None, output.force, output.with_scores
    ) as write:
        collection = open_collection(paths)
        detections = collection.find(positives, negatives, query.top_k)
        detections = detections.select(detections.scores >= query.min_score)
        sizes = {sample.id: sample.size for sample in collection.index.samples}
        # The images precede the rows, as a pipe into `head` ends the process.
        write_sheet = partial(_write_sheet, detections, sizes, positives, earlier_hits)
        if draw_directory:
            _draw_images(detections, allocator := UniquePathAllocator(draw_directory))
            if not sheet_path:
                write_sheet(allocator.allocate_path("contact-sheet", ".jpg"))
        if sheet_path:
            with guard_output(sheet_path, output.force):
                write_sheet(sheet_path)
        if drafts:
            _write_drafts(drafts, detections, sizes, labels)
        rows = (detections.select(slice(index, index + 1)) for index in range(len(detections)))
        is_row_format = output.format_name in _ROW_FORMATS
        for group in rows if is_row_format else detections.group_by_image().values():
            write(Path(group.images[0]), sizes[group.images[0]], group)
    for label in labels:
        if label not in detections.labels:
            log.warning("found nothing like the examples of %r", label)
    return collection.skipped


def _load_positives(query: Query, hits: Sequence[Detection]) -> list[Example]:
    """Load the given examples, `hits`, then the dataset's, whose spelling of a class is kept."""
    dataset_examples = (
        load_dataset_examples(query.dataset_path, query.classes) if query.dataset_path else []
    )
    examples = [
        Example.from_image(image, box, label or _DEFAULT_LABEL)
        for (image, box), label in zip(query.positives, query.labels, strict=True)
    ]
    dataset_labels = [example.label for example in dataset_examples]
    labels = {example.label for example in examples + dataset_examples}
    for hit in hits:
        label = query.hit_label or hit.label
        # As a class of its own, the hit would be a negative for the examples that it should join.
        if labels and casefold_label(label) not in map(casefold_label, labels):
            raise InputError(
                f"--like-hits names a hit of the class {label!r}, but the other examples are of "
                f"{', '.join(sorted(labels))}; give them the same --name"
            )
        examples.append(Example.from_image(hit.image, hit.box, label))
    return canonicalize_labels(examples + dataset_examples, dataset_labels)


def _read_replaced_hits(query: Query, sheet_path: Path | None) -> dict[int, Detection]:
    """Return the hits of `sheet_path` if `query` names any, since their numbers must stay valid."""
    references = *query.positive_hits, *query.negative_hits
    named_sheets = {reference.sheet_path.resolve() for reference in references}
    return read_hit_list(sheet_path) if sheet_path and sheet_path.resolve() in named_sheets else {}


def _open_drafts(directory: Path, options: DraftOptions, labels: list[str]) -> Drafts:
    """Prepare to draft the requested classes, and any named class that `directory` lacks."""
    drafts = Drafts(directory, options.format_name)
    drafts.add_classes(resolve_class_names(options.added_classes, labels))
    named_labels = [label for label in labels if label != _DEFAULT_LABEL]
    drafts.add_classes(drafts.find_new_classes(named_labels))
    return drafts


def _draw_images(detections: Detections, allocator: UniquePathAllocator) -> None:
    from esslocal.report.annotated_images import render_detections

    for image, group in show_progress("draw", detections.group_by_image().items()):
        path = allocator.allocate_path(Path(image).stem, ".jpg")
        write_bytes(path, render_detections(Path(image), group))


def _write_sheet(
    detections: Detections,
    sizes: Mapping[str, Size],
    examples: Sequence[Example],
    earlier_hits: dict[int, Detection],
    path: Path,
) -> None:
    """Write the contact sheet and its list of hits, in which `earlier_hits` keep their numbers."""
    from esslocal.report.crops import MAX_SHEET_DETECTIONS, SheetTile, render_contact_sheet
    from esslocal.report.overlay import save_image

    if len(examples) > _MAX_SHEET_EXAMPLES or len(detections) > MAX_SHEET_DETECTIONS:
        log.info(
            "the contact sheet shows at most %d examples and the best %d boxes",
            _MAX_SHEET_EXAMPLES,
            MAX_SHEET_DETECTIONS,
        )
    tiles = [
        SheetTile(Detection(f"{label} example", math.nan, tuple(box), sample.id), sample.size)
        for sample, box, label in examples[:_MAX_SHEET_EXAMPLES]
    ]
    hits = [*zip(number_hits(detections, earlier_hits), detections, strict=True)]
    tiles += [
        SheetTile(hit, sizes[hit.image], number) for number, hit in hits[:MAX_SHEET_DETECTIONS]
    ]
    save_image(path, render_contact_sheet(tiles))
    write_hit_list(path, earlier_hits | dict(hits))
    log.info("%s: --like-hits and --unlike-hits take this file and its hits' numbers", path)


def _write_drafts(
    drafts: Drafts, detections: Detections, sizes: Mapping[str, Size], labels: list[str]
) -> None:
    """Draft the images that have a detection, and any added class in every labelled image."""
    by_image, no_detections = detections.group_by_image(), detections.select(slice(0))
    rows = [
        (Path(image), size, by_image.get(image, no_detections))
        for image, size in sizes.items()
        if image in by_image or drafts.is_labelled(Path(image))
    ]
    drafted_images = drafts.write(rows, labels, {})
    log.info("wrote %s drafts for %s", drafts.format, format_count(len(drafted_images), "image"))
    detected_images = {Path(image).resolve() for image in by_image}
    if unchanged := detected_images - {image.resolve() for image in drafted_images}:
        log.info("left the labels of %s unchanged", format_count(len(unchanged), "image"))
    if drafted_images:
        log.info("when you correct a draft, also add any objects that it lacks")
