"""A dataset's annotations and their manifest records, for the commands that change drafts."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

from msgspec.structs import replace

from esslocal.datasets.discovery import ANNOTATION_FORMATS
from esslocal.datasets.drafts.attributes import Attribute
from esslocal.datasets.drafts.manifest import DraftManifest, Record, Version
from esslocal.datasets.drafts.manifest_matching import (
    DraftMatcher,
    EntryKey,
    Match,
    Status,
    convert_annotation,
    get_entry_key,
    is_drafts_file,
    round_annotation,
)
from esslocal.datasets.root_discovery import find_enclosing_dataset
from esslocal.formats.annotations.image_matching import Entry, Source
from esslocal.formats.annotations.records import RawAnnotation
from esslocal.images.decoding import try_read_image_size
from esslocal.settings import EmptyImages
from esslocal.utils.errors import InputError
from esslocal.utils.files import get_stat_signature
from esslocal.utils.overwrite import is_replaceable
from esslocal.utils.paths import get_directory, get_suffix
from esslocal.utils.types import Size


class DraftState:
    """The dataset that `directory` belongs to, as last read."""

    def __init__(self, directory: Path, empty_images: EmptyImages) -> None:
        self._directory, self._empty_images = directory, empty_images
        self._stat_signatures: dict[str, str] = {}
        self.source = find_enclosing_dataset(directory, empty_images)
        self.manifest = DraftManifest(self.source.root, self.source.files)
        self._match_annotations()

    def _match_annotations(self) -> None:
        self._matcher = DraftMatcher(self.manifest, self.source.files)
        self.entries = {entry.image: entry for entry in self.source.entries if entry.image}
        """The entry that counts, for each image."""
        sources = [*_find_all_sources(self.source), self.source]
        self._matches = self._matcher.match_sources(sources)
        self._sources: dict[EntryKey, tuple[Source, Entry]] = {}
        self.entries_by_file: dict[str, list[Entry]] = defaultdict(list)
        """Every annotation, including those that others supersede."""
        self._matches_by_image: dict[str | None, list[Match]] = defaultdict(list)
        for source in sources:
            for entry in source.entries:
                if entry.file and (key := get_entry_key(entry)) not in self._sources:
                    self._sources[key] = source, entry
                    self.entries_by_file[entry.file].append(entry)
        for match in self._matches.values():
            self._matches_by_image[match.entry.image].append(match)

    @contextmanager
    def lock_multi_image_files(self, always_read: bool = False) -> Iterator[None]:
        """Lock the files that list many drafts and, if there are any, read the dataset again."""
        files = self._find_multi_image_files()
        with self.manifest.lock_directories(map(get_directory, files)):
            if files or always_read:
                self._read_dataset(files)
            if self._find_multi_image_files() <= files:
                yield
                return
        with self.lock_multi_image_files():  # Another process has added a file.
            yield

    def _find_multi_image_files(self) -> set[str]:
        files = {
            str(match.entry.file) for match in self._matches.values() if match.entry.listed_name
        }
        return files.union(filter(is_drafts_file, self.entries_by_file))

    def _read_dataset(self, multi_image_files: set[str]) -> None:
        root = self.source.root
        self._stat_signatures = {
            file: get_stat_signature(root / file)
            for file in multi_image_files
            if (root / file).exists()
        }
        self.source = find_enclosing_dataset(self._directory, self._empty_images)
        if self.source.root != root:
            raise InputError(f"{self._directory}: its labels have moved; run the command again")
        self.manifest.read_files(self.source.files)
        self._match_annotations()

    def check_unchanged(self, file: str) -> None:
        """Raise an `InputError` if `file` has changed since `lock_multi_image_files` read it."""
        path = self.source.root / file
        if not is_replaceable(
            path, lambda _: get_stat_signature(path) == self._stat_signatures.get(file)
        ):
            raise InputError(f"{path}: changed while drafts were written; run the command again")

    def get_entry(self, image: str) -> Entry | None:
        """Return the entry of `image`, if it has an annotation."""
        entry = self.entries.get(image)
        return entry if entry and entry.file else None

    def get_format(self, entry: Entry) -> str:
        """Return the format of the file of `entry`."""
        return self._sources[get_entry_key(entry)][0].format

    def read_annotation(self, entry: Entry) -> RawAnnotation:
        """Return the annotation of any entry of `entries` or `entries_by_file`."""
        source, original = self._sources[get_entry_key(entry)]
        return source.read(original)

    def read_attributes(self, entry: Entry) -> list[Attribute]:
        """Return the attributes of `entry` that are not known to have their default value."""
        return self._matcher.read_attributes(self._sources[get_entry_key(entry)][0], entry)

    def has_draft_attributes(self, match: Match) -> bool:
        """Return whether replacing the draft in `match` would discard any attribute's value."""
        copies = self._matches_by_image[match.entry.image]
        return any(
            self._matcher.read_draft_attributes(
                self._sources[get_entry_key(copy.entry)][0], copy.entry, match.version
            )
            for copy in (match, *copies)
            if copy.version == match.version and (copy is match or copy.entry.listed_name)
        )

    def get_match(self, entry: Entry) -> Match | None:
        """Return the match of `entry` as last read, or None if its image has no record."""
        return self._matches.get(get_entry_key(entry))

    def read_match(self, entry: Entry) -> Match:
        """Match `entry` again. Without a record, it gets an unsaved one of a person's labels."""
        (source, _), image = self._sources[get_entry_key(entry)], str(entry.image)
        match = self.get_match(entry)
        if not entry.listed_name:
            match = self._matcher.match_entry(source, entry._replace(draft=False))
        if match:
            return match
        size, raw = try_read_image_size(source.root / image), self.read_annotation(entry)
        objects = round_annotation(convert_annotation(raw, size))
        classes = sorted({item[0] for item in objects})
        is_draft = entry.draft and bool(entry.listed_name)
        version = Version(draft=objects, classes=classes) if is_draft else Version(objects)
        record = self.create_record(image, size, replace(version, files=[str(entry.file)]))
        return Match(entry, record, Status.LATEST, version)

    def create_record(self, image: str, size: Size | None, latest: Version) -> Record:
        """Return a record of `image` with no history."""
        return self._matcher.index.create_record(image, size, latest)

    def build_record(self, match: Match) -> Record:
        """Return the record that states `match` as its image's latest version."""
        image, file, previous = str(match.entry.image), str(match.entry.file), match.record
        others = [other for other in self._matches_by_image[image] if other.entry.file != file]

        def find_files(version: Version) -> list[str]:
            holders = (other for other in others if other.version.objects == version.objects)
            return sorted({str(other.entry.file) for other in holders})

        # A file of drafts that only repeats a person's labels is not their origin.
        copies = find_files(match.version)
        if match.version.labels is not None and not match.version.classes:
            copies = [other for other in copies if not is_drafts_file(other)]
        latest = replace(match.version, files=sorted([file, *copies]))
        superseded = [
            replace(version, files=find_files(version))
            for version in (*previous.superseded, previous.latest)
            if version.objects != latest.objects
        ]
        record = previous
        if previous.image != image or previous.modified_ns != self._get_modified_ns(image):
            identity = self.create_record(image, previous.size, latest)
            record = replace(
                identity, drafted_ns=previous.drafted_ns, recorded_ns=previous.recorded_ns
            )
        return replace(
            record, latest=latest, superseded=superseded, reviewed=match.reviewed, is_writing=False
        )

    def update_manifest(self, draftable_images: Iterable[str] = ()) -> None:
        """Record renamed images and a person's edits, and migrate legacy manifests.

        Labelled duplicates of `draftable_images` are recorded too, or a draft with the same boxes
        would turn them into drafts.
        """
        duplicates = set()
        for image in draftable_images:
            if image not in duplicates:
                with suppress(OSError):
                    duplicates.update(self._matcher.index.find_duplicates(image))
        for image, entry in self.entries.items():
            is_known = image in self._matches_by_image or image in duplicates
            if not (entry.file and is_known) or entry.undecided:
                continue
            with self.manifest.lock_directories([get_directory(entry.file)]), suppress(InputError):
                record = self.build_record(self._attach_legacy_record(self.read_match(entry)))
                if record != self.manifest.records.get(image):
                    self.manifest.append_records(get_directory(entry.file), [record])
        migrated = set(map(get_directory, self.entries_by_file))
        migrated -= set(map(get_directory, self._matcher.unreadable_files))
        for file in self._matcher.legacy.files:
            if get_directory(file) in migrated:
                (self.source.root / file).unlink(missing_ok=True)

    def record_copy(self, entry: Entry, file: str) -> None:
        """Record the labels of `entry` before `file` repeats them, so that the copy is known."""
        record = self.build_record(self.read_match(entry))
        latest = record.latest
        if self.get_format(entry) not in ("cvat", "coco") and any(row[5] for row in latest.objects):
            objects = sorted((*row[:5], False) for row in latest.objects)  # CVAT has no such flag.
            record = replace(
                record, superseded=[*record.superseded, Version(objects, files=[file])]
            )
        if record != self.manifest.records.get(record.image):
            self.manifest.append_records(get_directory(str(entry.file)), [record])

    def _attach_legacy_record(self, match: Match) -> Match:
        """Give an unrecorded label the legacy record of a draft of its image in another file."""
        image = match.entry.image
        if image in self.manifest.records or self.get_match(match.entry):
            return match
        drafts = self._matches_by_image.get(image)
        return match._replace(record=drafts[0].record, status=Status.EDITED) if drafts else match

    def _get_modified_ns(self, image: str) -> int:
        return (self.source.root / image).stat().st_mtime_ns


def supersede_version(
    record: Record, version: Version, start_ns: int, replaced: Sequence[str]
) -> Record:
    """Return `record` with `version` as its latest, which is written over the files `replaced`."""
    history = [*record.superseded, record.latest]
    repeated = [old for old in history if old.objects == version.objects]
    created_ns = min((old.created_ns for old in repeated if old.draft), default=0)
    superseded = [
        replace(old, files=[file for file in old.files if file not in replaced])
        for old in history
        if old not in repeated
    ]
    return replace(
        record,
        latest=replace(version, created_ns=(created_ns or start_ns) if version.draft else 0),
        superseded=superseded,
        drafted_ns=record.drafted_ns
        if record.drafted_ns and record.latest in repeated
        else start_ns,
    )


def _find_all_sources(selected_source: Source) -> Iterator[Source]:
    """Yield the annotations of each format, including those superseded in `selected_source`."""
    suffixes = set(map(get_suffix, selected_source.files))
    for name, (module, *format_suffixes) in ANNOTATION_FORMATS.items():
        if suffixes.intersection(format_suffixes):
            with suppress(InputError):
                source = import_module(f"esslocal.formats.annotations.{module}").find_dataset(
                    selected_source.root, selected_source.files
                )
                if source and source.root == selected_source.root:
                    yield dataclasses.replace(source, format=name)
