"""Writes drafts and their manifest records, so that a killed run leaves no false label."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from esslocal.boxes import Detections
from esslocal.datasets.drafts.annotation_files import MultiImageWriter, remove_redundant_files
from esslocal.datasets.drafts.manifest import Record, Version
from esslocal.datasets.drafts.manifest_matching import convert_annotation, is_drafts_file
from esslocal.datasets.drafts.paths import DraftPaths
from esslocal.datasets.drafts.state import DraftState, supersede_version
from esslocal.datasets.drafts.versions import Draft, build_draft
from esslocal.formats.annotations import yolo
from esslocal.formats.annotations.class_names import casefold_label
from esslocal.formats.annotations.image_matching import Entry
from esslocal.formats.annotations.listings import ImageDetections
from esslocal.formats.annotations.merging import merge_objects
from esslocal.formats.results.writer import PER_IMAGE_SUFFIXES, make_file_formatter
from esslocal.utils.errors import InputError, log
from esslocal.utils.files import write_bytes
from esslocal.utils.overwrite import is_replaceable
from esslocal.utils.paths import get_directory
from esslocal.utils.types import Size

Plan = tuple[Draft, Record | None]
"""An image's next draft, and its present record."""


class DraftWriter:
    """One round of drafts of `classes`. `added_classes` are case-folded, as in `write_drafts`."""

    def __init__(
        self,
        state: DraftState,
        format_name: str,
        classes: Sequence[str],
        category_ids: Mapping[str, int],
        added_classes: set[str],
    ) -> None:
        self._state, self._manifest, self._root = state, state.manifest, state.source.root
        self._format, self._category_ids = format_name, category_ids
        self._classes, self._added_classes = classes, added_classes
        self._start_ns = time.time_ns()
        self._skipped_images: dict[str, list[str]] = defaultdict(list)

    def write_drafts(self, results: Iterable[ImageDetections], images: Iterable[str]) -> list[str]:
        """Write the drafts of `results`, which are among `images`. Returns the drafted images."""
        state = self._state
        if self._format in PER_IMAGE_SUFFIXES:
            with state.lock_multi_image_files():
                state.update_manifest(images)
            written = self._write_per_image_files(results)
        else:
            records = list(results)  # Detection takes long, so it runs before the lock is taken.
            with state.lock_multi_image_files(always_read=True):
                state.update_manifest(record.name for record in records)
                written = self._write_multi_image_files(records)
        if any(map(is_drafts_file, state.entries_by_file)):
            with state.lock_multi_image_files():
                remove_redundant_files(state)
        self._manifest.compact_files()
        for cause, skipped in self._skipped_images.items():
            log.warning("not drafted, as %s: %s", cause, ", ".join(skipped))
        return written

    def _plan_draft(self, result: ImageDetections) -> Plan | None:
        """Return an image's next draft and its present record, or None to leave it as it is."""
        state, drafted = self._state, set(map(casefold_label, self._classes))
        previous, annotation, record = Version(), None, None
        if entry := self._state.get_entry(result.name):
            try:
                match = state.read_match(entry)
                annotation = convert_annotation(state.read_annotation(entry), result.size)
            except InputError:
                self._skipped_images["their labels cannot be read"].append(result.name)
                return None
            previous, record = match.version, state.build_record(match)
            if previous.labels is not None:
                known = {item[0] for item in previous.labels}.union(record.reviewed or ())
                drafted &= (self._added_classes - known).union(previous.classes)
                if not drafted:
                    return None
                if state.get_format(entry) != self._format:
                    self._skipped_images[f"their labels are not {self._format}"].append(result.name)
                    return None
            if state.has_draft_attributes(match):
                cause = "a person may have set their drafts' attributes; accept or delete those"
                self._skipped_images[cause].append(result.name)
                return None
        if draft := build_draft(result.size, result.detections, drafted, previous, annotation):
            return draft, record
        self._skipped_images["they were labelled in another orientation"].append(result.name)
        return None

    def _publish_file(self, file: str, content: bytes, plans: Mapping[str, Plan]) -> None:
        """Write `file`. Its records come first, so that a killed run leaves no false label."""
        pending, finished = [], []
        for image, (draft, previous) in plans.items():
            version = replace(draft.version, files=[file])
            entry = self._state.get_entry(image)
            previous_files = [str(entry.file)] if entry and not entry.listed_name else []
            base = previous or self._state.create_record(image, draft.size, Version())
            record = supersede_version(base, version, self._start_ns, [file, *previous_files])
            record = replace(record, size=draft.size)
            if record != self._manifest.records.get(image):
                pending.append(replace(record, is_writing=base.latest.objects != version.objects))
                finished.append(record if previous else replace(record, superseded=[]))
        path, directory = self._root / file, get_directory(file)
        self._manifest.append_records(directory, pending)
        if not (path.is_file() and path.read_bytes() == content):
            write_bytes(path, content)
        for image in plans:
            if (
                (entry := self._state.get_entry(image))
                and not entry.listed_name
                and entry.file != file
            ):
                (self._root / str(entry.file)).unlink(missing_ok=True)
        self._manifest.append_records(directory, finished)

    def _write_per_image_files(self, results: Iterable[ImageDetections]) -> list[str]:
        state, paths, written = self._state, DraftPaths(self._state.source, self._format), []
        dataset_ids = (
            state.source.category_ids.get(None) if self._format == state.source.format else {}
        )
        formatters: dict[object, Callable[[Path, Size, Detections], bytes]] = {}
        for record in results:
            image, entry = record.name, self._state.get_entry(record.name)
            is_same_format = entry is not None and state.get_format(entry) == self._format
            file = str(entry.file) if entry and is_same_format else paths.get_label_file(image)
            path, previous_file = self._root / file, str(entry.file) if entry else file
            # A person may be labelling or accepting, so each image is read again under the lock.
            with self._manifest.lock_directories(
                {get_directory(file), get_directory(previous_file)}
            ):
                is_placeholder = partial(self._is_empty_placeholder, image, file)
                if not (is_same_format or is_replaceable(path, is_placeholder)):
                    self._skipped_images["their label file is taken"].append(image)
                    continue
                if not (plan := self._plan_draft(record)):
                    continue
                draft = plan[0]
                labels = tuple(dict.fromkeys([*self._classes, *draft.detections.labels]))
                if (key := (path.parent, labels)) not in formatters:
                    if self._format == "yolo":
                        yolo.extend_class_list(path.parent, labels)
                    ids = dataset_ids or self._category_ids
                    formatters[key] = make_file_formatter(self._format, path.parent, labels, ids)
                content = formatters[key](self._root / image, draft.size, draft.detections)
                if entry and draft.version.labels is not None:
                    content = self._merge_draft(entry, draft, content)
                self._publish_file(file, content, {image: plan})
            written.append(image)
        return written

    def _merge_draft(self, entry: Entry, draft: Draft, addition: bytes) -> bytes:
        """Return the person's file with `addition` in place of its earlier drafts."""
        path, raw = self._root / str(entry.file), self._state.read_annotation(entry)
        classes = draft.version.classes
        if not (
            draft.detections or any(casefold_label(item.label) in classes for item in raw.objects)
        ):
            return path.read_bytes()
        return merge_objects(self._format, path, raw, classes, addition)

    def _is_empty_placeholder(self, image: str, file: str, _: Path) -> bool:
        """Return whether `file` is still the empty annotation that a task export gave `image`."""
        entry, annotations = self._state.entries.get(image), self._state.entries_by_file.get(file)
        if entry and annotations and entry.placeholder == file:
            with suppress(InputError):
                raw = self._state.read_annotation(annotations[0])
                return not (raw.objects or raw.skipped_shapes)
        return False

    def _write_multi_image_files(self, results: Iterable[ImageDetections]) -> list[str]:
        state, writer = self._state, MultiImageWriter(self._state, self._format)
        plans_by_file: dict[str, dict[str, Plan]] = defaultdict(dict)
        for record in results:
            if plan := self._plan_draft(record):
                plans_by_file[writer.get_file(record.name)][record.name] = plan
        contents = {}
        for file, plans in plans_by_file.items():
            drafts = {image: draft for image, (draft, _) in plans.items()}
            repeated = writer.find_repeated_labels(file, drafts)
            contents[file] = writer.format_file(
                file, drafts, repeated, self._classes, self._category_ids
            )
            for entry in repeated:
                state.record_copy(entry, file)
        for file, content in contents.items():
            with self._manifest.lock_directories([get_directory(file)]):
                state.check_unchanged(file)
                self._publish_file(file, content, plans_by_file[file])
        return sorted(image for plans in plans_by_file.values() for image in plans)
