"""Writes detections as drafts (pre-annotations), in the format and layout that a dataset uses.

A draft never replaces a person's labels, only an earlier draft that nobody has touched.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace as replace_fields
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from esslocal.boxes import Detections
from esslocal.datasets.drafts.backgrounds import find_implicit_backgrounds
from esslocal.datasets.drafts.manifest import Version
from esslocal.datasets.drafts.state import DraftState
from esslocal.datasets.drafts.writer import DraftWriter
from esslocal.formats.annotations.class_names import (
    casefold_label,
    get_canonical_labels,
    normalize_label,
)
from esslocal.formats.annotations.image_matching import filter_images
from esslocal.formats.annotations.listings import ImageDetections
from esslocal.formats.annotations.split_names import get_image_group
from esslocal.settings import EmptyImages
from esslocal.utils.errors import InputError, format_count, log
from esslocal.utils.paths import (
    get_basename,
    get_directory,
    get_suffix,
    sample_evenly,
    strip_suffix,
)
from esslocal.utils.relative_paths import make_relative_path
from esslocal.utils.types import Size


def write_drafts(
    folder: Path,
    found: Iterable[tuple[Path, Size, Detections]],
    classes: Sequence[str],
    format: str | None = None,
    category_ids: Mapping[str, int] | None = None,
    added_classes: Iterable[str] = (),
) -> list[Path]:
    """Write drafts for those images of `found` that nobody has labelled.

    Parameters
    ----------
    folder
        A dataset, a part of one, or a directory of images alone.
    found
        Each image with its (width, height) and its detections, which may be none.
    classes
        Every class that the detections may have. Earlier drafts of other classes are kept.
    format
        One of `voc`, `yolo`, `labelme`, `coco`, `cvat`, `csv` and `label-studio`. The default is
        the dataset's format, or else `voc`.
    category_ids
        The id of each class, for a dataset that defines none.
    added_classes
        Those of `classes` to draft in labelled images too, where they have no box of the class.

    Returns
    -------
    The images that got a draft.
    """
    drafts = Drafts(folder, format)
    drafts.add_classes(added_classes)
    return drafts.write(found, classes, category_ids or {})


class Drafts:
    """The images of `directory` that await labels, and their drafts."""

    def __init__(
        self, directory: Path, format_name: str | None = None, empty_images: EmptyImages = "auto"
    ) -> None:
        self._directory, self._state = directory, DraftState(directory, empty_images)
        self.source = source = self._state.source
        self.root, self._manifest = source.root, self._state.manifest
        self.format = format_name or source.format.replace("pascal", "voc")
        self._added_classes: set[str] = set()
        self._backgrounds = find_implicit_backgrounds(source, empty_images)
        prefix = (
            self._get_relative_path(directory / "x").removesuffix("x") if directory.is_dir() else ""
        )
        prefix = "" if prefix.startswith("../") else prefix
        self._images_in_scope = sorted(
            image
            for image in filter_images(source.files)
            if image.startswith(prefix) and not (image.startswith("../") and directory.is_dir())
        )
        used = {file for entry in source.entries for file in (entry.file, entry.placeholder)}
        self._unused_files = defaultdict(list)
        for file in source.files:
            if get_suffix(file) in ("xml", "txt", "json") and file not in used:
                entries = self._state.entries_by_file.get(file, ())
                if not (entries and entries[0].listed_name):
                    self._unused_files[_get_stem_key(file)].append(file)

    @property
    def images(self) -> list[Path]:
        """The images that can take a draft."""
        return [self.root / image for image in self._images_in_scope if self._is_draftable(image)]

    @property
    def unreadable_files(self) -> list[str]:
        """Files that may hold a person's labels for unlabelled images, but cannot be read."""
        images = (image for image in self._images_in_scope if not self._state.get_entry(image))
        return [file for image in images for file in self._unused_files[_get_stem_key(image)]]

    def is_labelled(self, image: Path) -> bool:
        """Return whether a person has labelled `image`."""
        entry = self._state.get_entry(self._get_relative_path(image))
        return entry is not None and entry.labelled

    def add_classes(self, classes: Iterable[str]) -> None:
        """Make `write` draft `classes` in the labelled images that have no box of them."""
        self._added_classes.update(map(casefold_label, classes))

    def find_new_classes(self, classes: Iterable[str]) -> list[str]:
        """Return those of `classes` that no person's label has."""
        new_classes = {casefold_label(label): label for label in classes}
        for entry in self.source.entries:
            if new_classes and entry.file and entry.labelled:
                with suppress(InputError):
                    labels = {
                        casefold_label(item.label) for item in self.source.read(entry).objects
                    }
                    for label in labels - entry.draft_classes:
                        new_classes.pop(label, None)
        return [*new_classes.values()]

    def write(
        self,
        results: Iterable[tuple[Path, Size, Detections]],
        classes: Sequence[str],
        category_ids: Mapping[str, int],
    ) -> list[Path]:
        """Write drafts as `write_drafts` does: per-image files at once, shared ones at the end."""
        if unknown := sorted(self._added_classes - set(map(casefold_label, classes))):
            raise InputError(f"cannot add class {unknown[0]!r}; choose among {', '.join(classes)}")
        canonical_labels = self._get_canonical_labels()
        classes = [canonical_labels.get(casefold_label(label), label) for label in classes]
        draftable = set(filter(self._is_draftable, self._images_in_scope))

        def select_images() -> Iterator[ImageDetections]:
            for path, size, detections in results:
                if (image := self._get_relative_path(path)) in draftable:
                    draftable.remove(image)
                    labels = [
                        canonical_labels.get(casefold_label(label), label)
                        for label in detections.labels
                    ]
                    yield ImageDetections(
                        image, size, replace_fields(detections, labels=np.array(labels, object))
                    )

        writer = DraftWriter(self._state, self.format, classes, category_ids, self._added_classes)
        written = writer.write_drafts(select_images(), draftable)
        self._report_backgrounds(written)
        return [self.root / image for image in written]

    def accept(self, images: Iterable[Path] | None = None) -> int:
        """Turn the drafts of `images`, or all drafts, into labels. Returns their number."""
        state, accepted_count = self._state, 0
        requested_images = (
            None if images is None else dict.fromkeys(map(self._find_annotated_image, images))
        )
        if requested_images is None and not any(map(self._state.get_entry, self._images_in_scope)):
            raise InputError(f"{self._directory}: has no drafts to accept; check the path")
        with state.lock_multi_image_files():
            entries = filter(
                None,
                map(
                    self._state.get_entry,
                    self._images_in_scope if requested_images is None else requested_images,
                ),
            )
            pending_entries = [entry for entry in entries if entry.draft or entry.draft_classes]
            for entry in pending_entries:
                match = state.get_match(entry)
                if state.get_format(entry) == "label-studio" and (
                    entry.draft or (match and match.record.latest.draft)
                ):
                    raise InputError(
                        "drafts for Label Studio are accepted there, by submitting their tasks"
                    )
            state.update_manifest()
            for entry in pending_entries:
                with self._manifest.lock_directories([directory := get_directory(str(entry.file))]):
                    match = state.read_match(entry)
                    record = state.build_record(match)
                    reviewed = sorted({*(record.reviewed or ()), *match.version.classes})
                    latest = Version(match.version.objects, files=[str(entry.file)])
                    accepted = replace(record, latest=latest, reviewed=reviewed)
                    self._manifest.append_records(directory, [accepted])
                accepted_count += 1
        self._manifest.compact_files()
        if labelled := sorted(
            set(requested_images or ()) - {entry.image for entry in pending_entries}
        ):
            log.warning("already labelled: %s", ", ".join(labelled))
        return accepted_count

    def _report_backgrounds(self, drafted_images: Iterable[str]) -> None:
        """Warn about the images that were backgrounds by having no label file."""
        if kept := [image for image in self._images_in_scope if self._backgrounds.get(image)]:
            log.warning(
                "not drafted, as a missing label file marks a background in this dataset: %s, such "
                "as %s. If they are not labelled yet, run `prelabel --empty-images unlabelled`",
                format_count(len(kept), "image"),
                kept[0],
            )
        if drafted := [image for image in drafted_images if image in self._backgrounds]:
            log.warning(
                "drafted, and no longer backgrounds until reviewed: %s with no label file, such as "
                "%s. To keep such images as backgrounds, run `prelabel --empty-images background`",
                format_count(len(drafted), "image"),
                drafted[0],
            )

    def _find_annotated_image(self, path: Path) -> str:
        """Return the image at `path`, which may be relative to the directory."""
        image = self._get_relative_path(path if path.exists() else self._directory / path)
        if not self._state.get_entry(image):
            cause = "has no draft" if image in self._images_in_scope else "is not an image"
            raise InputError(f"{path}: {cause} in {self._directory}; name an image with a draft")
        return image

    def _is_draftable(self, image: str) -> bool:
        if not (entry := self._state.get_entry(image)):
            is_background = self._backgrounds.get(image, False)
            return not (is_background or self._unused_files.get(_get_stem_key(image)))
        added = self._added_classes - entry.reviewed_classes
        return entry.draft or bool(not entry.undecided and (entry.draft_classes or added))

    def _get_canonical_labels(self) -> dict[str, str]:
        """Return how the dataset spells its classes, judged on a sample of its images."""
        labels = [label for ids in self.source.category_ids.values() for label in ids]
        labelled = [entry for entry in self.source.entries if entry.file and entry.labelled]
        for entry in sample_evenly(labelled, 50):
            with suppress(InputError):
                labels += [normalize_label(item.label) for item in self.source.read(entry).objects]
        return get_canonical_labels(labels)

    def _get_relative_path(self, image: Path) -> str:
        """Return the path as the dataset lists it, which follows links without resolving them."""
        for path in (Path(os.path.normpath(image.absolute())), image.parent.resolve() / image.name):
            if path.is_relative_to(self.root):
                return path.relative_to(self.root).as_posix()
        return make_relative_path(image, self.root)


def _get_stem_key(file: str) -> tuple[str, str]:
    return get_image_group(get_directory(file)), get_basename(strip_suffix(file))
