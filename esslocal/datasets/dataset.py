"""Opens an annotated dataset in any supported format."""

import hashlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from esslocal.boxes import Annotation
from esslocal.datasets.box_rescaling import rescale_annotations
from esslocal.datasets.discovery import ImageLabelUse, find_source, read_in_pixels
from esslocal.datasets.empty_images import describe_undecided
from esslocal.datasets.holdout import ImageGroups, draw_holdout, group_images
from esslocal.datasets.splits import SplitIndex
from esslocal.formats.annotations.class_names import (
    canonicalize_labels,
    casefold_label,
    create_image_level,
)
from esslocal.formats.annotations.image_matching import AmbiguousLabelsError, Entry, Source
from esslocal.formats.annotations.records import RawAnnotation
from esslocal.images.value_range import Decoding, ExifMode
from esslocal.settings import EmptyImages
from esslocal.utils.errors import InputError
from esslocal.utils.files import get_stat_signature
from esslocal.utils.json_cache import load_or_compute
from esslocal.utils.paths import get_basename
from esslocal.utils.relative_paths import make_relative_path
from esslocal.utils.types import Size

_VOC_YEAR = re.compile(r"(?i)VOC[ _-]?(200[5-9]|201[0-2])(?!\d)")
_INVALID_ID_CHARACTER = re.compile("[\x00-\x1f\x85\u2028\u2029\ud800-\udfff]")
_MAX_OTHER_CACHE_ENTRIES = 3
"""A run caches results for several functions and subsets of the images in one file."""
_IMAGE_LABEL_USES: dict[bool | None, ImageLabelUse] = {
    True: "fallback",
    None: "supplement",
    False: "prefer",
}


def open_dataset(
    path: Path,
    exif: ExifMode = "auto",
    cache_path: Path | None = None,
    empty_images: EmptyImages = "auto",
    uses_boxes: bool | None = None,
) -> Dataset:
    """Detect a dataset's format and list its files.

    Parameters
    ----------
    path
        A directory; `DIRECTORY:FORMAT`, to select one of several formats there; a `data.yaml`; or
        a file that annotates many images.
    exif
        The orientation in which the images were annotated, for normalized coordinates.
    cache_path
        A file that caches the results of passes over all the images, if its directory exists.
    empty_images
        Whether an image with no boxes is a `background` or `unlabelled`; `auto` decides by format.
    uses_boxes
        `Family.uses_boxes` of the family to train, if any. With True, an image that has only
        image-level labels is unlabelled, unless all are. With False, no box affects the splits.
    """
    source = find_source(path, empty_images, _IMAGE_LABEL_USES[uses_boxes])
    return Dataset(source, exif, cache_path, uses_boxes is not False)


class Dataset:
    """A dataset whose files are listed. Annotations are read on demand, one split at a time."""

    def __init__(
        self,
        source: Source,
        exif: ExifMode = "auto",
        cache_path: Path | None = None,
        uses_boxes: bool = True,
    ) -> None:
        self.uses_boxes = uses_boxes
        """Whether training, and the search for duplicates and clips, may read boxes."""
        self.source, self.root = source, source.root
        self.decoding, self._cache_path = Decoding(exif=exif), cache_path
        self._entries = list(_assign_ids(source.entries))
        self.image_ids = {
            id: entry.coco_id for id, entry in self._entries if entry.coco_id is not None
        }
        """The COCO id of each image; empty for other formats."""
        self.split_index = SplitIndex(source, self._entries, self._draw_holdout)
        self.splits = self.split_index.names
        self.skipped_shapes: dict[str, list[str]] = {}
        """Descriptions of the shapes that have no box, by image id, for the images read so far."""
        self.unsized_ids: set[str] = set()
        """The images read so far whose annotations state no size."""
        self.normalized_ids: set[str] = set()
        """The images read so far whose boxes are stored as fractions of the image size."""
        self.resized_ids: set[str] = set()
        """The images read so far whose boxes were rescaled."""
        self._annotations: dict[Entry, Annotation] = {}
        self._groups: dict[frozenset[str], ImageGroups] = {}

    @cached_property
    def year(self) -> int | None:
        """The VOC year in the directory's name or in the first annotation."""
        match = _VOC_YEAR.search(self.root.name)
        first_entry = next((entry for _, entry in self._entries if entry.file), None)
        if not match and first_entry:
            with suppress(InputError):  # Reading its split reports an invalid file.
                match = _VOC_YEAR.search(self.source.read(first_entry).collection)
        return int(match[1]) if match else None

    def get_category_ids(self, split: str) -> dict[str, int]:
        """Return the COCO or YOLO category id of each class in `split`; empty for other formats."""
        ids_by_split = self.source.category_ids
        ids = ids_by_split.get(self.split_index.resolve_name(split)) or ids_by_split.get("train")
        return ids or next(filter(None, ids_by_split.values()), {})

    def choose_splits(self, train: str | None, test: str | None) -> tuple[str, str | None]:
        """Return the training and test splits. A `test` of "none" gives a test split of None."""
        return self.split_index.choose_splits(train, test)

    def has_boxes(self, split: str | None = None) -> bool:
        """Return False if `split`, or else the dataset, has image-level labels and no boxes."""
        entries = self.split_index.get_members(split).values() if split else self.source.entries
        return {entry.image_level for entry in entries if entry.labelled} != {True}

    def has_training_boxes(self, train: str | None = None, test: str | None = None) -> bool:
        """Return `has_boxes` of the training split that `choose_splits(train, test)` selects."""
        if not self.has_boxes() or not any(entry.image_level for entry in self.source.entries):
            return self.has_boxes()
        return self.has_boxes(self.choose_splits(train, test)[0])

    def read(self, split: str, drafts: bool = False) -> list[Annotation]:
        """Return the labelled images of `split`, sorted by id, with canonical class names.

        Unedited drafts count as labels only if `drafts` is true.
        """
        members = self._select_labelled(split, drafts).items()
        annotations = [self.read_annotation(id, entry, drafts) for id, entry in members]
        return canonicalize_labels(self.rescale_boxes(annotations))

    def read_image_labels(self, split: str, drafts: bool = False) -> list[Annotation]:
        """Return the same images as `read`, with image-level labels and without their boxes."""
        members = self._select_labelled(split, drafts).items()
        return canonicalize_labels([self._read_labels(id, entry, drafts) for id, entry in members])

    def _select_labelled(self, split: str, drafts: bool) -> dict[str, Entry]:
        members = {
            id: entry
            for id, entry in sorted(self.split_index.get_members(split).items())
            if entry.labelled or (drafts and entry.draft)
        }
        self.require_decided(members.values())
        return members

    def _read_labels(self, id: str, entry: Entry, drafts: bool = False) -> Annotation:
        """Return an entry's stated image-level labels, or else the classes of its objects."""
        if (raw := self.source.image_labels.get(entry.image or "")) is None:
            raw = self.source.read(entry) if entry.file or entry.image_level else RawAnnotation()
        image = raw.to_image_level(id, self._get_image_path(entry), self._get_label_path(entry))
        if drafts or not entry.draft_classes:
            return image
        labels = [
            label
            for label in image.image_labels or ()
            if casefold_label(label) not in entry.draft_classes
        ]
        return create_image_level(id, image.image, labels, image.difficult_image_labels)

    def require_decided(self, entries: Iterable[Entry]) -> None:
        """Raise an error if any of `entries` may be either a background or not labelled yet."""
        if any(entry.undecided for entry in entries):
            raise AmbiguousLabelsError(describe_undecided(self.source))

    def rescale_boxes(self, annotations: list[Annotation]) -> list[Annotation]:
        """Return `annotations`, with the boxes of resized images scaled to the actual size."""
        rescaled = rescale_annotations(annotations, self.decoding)
        self.resized_ids.update(rescaled)
        return [
            _rescale_areas(rescaled[image.id], image.size) if image.id in rescaled else image
            for image in annotations
        ]

    def list_unlabelled(self, split: str) -> list[Annotation]:
        """Return the unlabelled images of `split`, sorted by id and with no objects."""
        members = sorted(self.split_index.get_members(split).items())
        return [self._create_empty(id, entry) for id, entry in members if not entry.labelled]

    def group_images(self, members: Mapping[str, Entry]) -> ImageGroups:
        """Return the duplicates and the video clips among `members`."""
        if (key := frozenset(members)) not in self._groups:
            self._groups[key] = self.compute_cached(group_images, self._read_leniently(members))
        return self._groups[key]

    def compute_cached[Result](
        self, function: Callable[[Sequence[Annotation]], Result], images: Sequence[Annotation]
    ) -> Result:
        """Return `function(images)`, cached as JSON until an image or an annotation changes."""
        path = self._cache_path
        if path is None or not path.parent.is_dir():
            return function(images)
        key = f"{function.__name__} {_compute_fingerprint(images)}"
        results: dict[str, Result] = load_or_compute(
            path, [key], lambda _: [function(images)], _MAX_OTHER_CACHE_ENTRIES
        )
        return results[key]

    def _draw_holdout(self, members: Mapping[str, Entry]) -> set[str]:
        return draw_holdout(self._read_leniently(members), self.group_images(members))

    def _read_leniently(self, members: Mapping[str, Entry]) -> list[Annotation]:
        """Return the annotations sorted by id, with no objects for those that are malformed."""
        annotations = []
        for id, entry in sorted(members.items()):
            try:
                read = self.read_annotation if self.uses_boxes else self._read_labels
                annotations.append(read(id, entry))
            except InputError:  # Reading its split reports it.
                annotations.append(self._create_empty(id, entry))
        return annotations

    def get_relative_path(self, path: Path) -> str:
        """Return `path` relative to the dataset's root, with forward slashes."""
        return make_relative_path(path, self.root)

    def read_raw_annotation(self, entry: Entry) -> RawAnnotation:
        """Return an entry's annotation as its file states it, but with coordinates in pixels."""
        if not (entry.file or entry.image_level):
            return RawAnnotation()
        return read_in_pixels(self.source, entry, self.decoding)

    def read_annotation(self, id: str, entry: Entry, drafts: bool = False) -> Annotation:
        """Return an entry's validated annotation, in the package's box convention.

        The objects of `entry.draft_classes` are included only if `drafts` is true.
        """
        if entry not in self._annotations:
            raw = self.read_raw_annotation(entry)
            file = self._get_label_path(entry)
            self._annotations[entry] = raw.to_annotation(id, self._get_image_path(entry), file)
            if raw.skipped_shapes:
                self.skipped_shapes[id] = [
                    f"{entry.file} (image {id}): {shape}" for shape in raw.skipped_shapes
                ]
            if raw.normalized:
                self.normalized_ids.add(id)
            if raw.normalized or not self._annotations[entry].size:
                self.unsized_ids.add(id)
        annotation = self._annotations[entry]
        if drafts or not entry.draft_classes:
            return annotation
        is_kept = [casefold_label(label) not in entry.draft_classes for label in annotation.labels]
        return annotation.select(np.array(is_kept, bool))

    def _create_empty(self, id: str, entry: Entry) -> Annotation:
        return Annotation.create_empty(id, self._get_image_path(entry))

    def _get_label_path(self, entry: Entry) -> str:
        return f"{self.root}/{entry.file or entry.image or ''}"

    def _get_image_path(self, entry: Entry) -> Path | None:
        return self.root / entry.image if entry.image else None


def _rescale_areas(annotation: Annotation, stated_size: Size | None) -> Annotation:
    """Convert `annotation.areas` from an image of `stated_size` to one of `annotation.size`."""
    if not (stated_size and annotation.size):
        return annotation
    factor = math.prod(annotation.size) / math.prod(stated_size)
    return replace(annotation, areas=annotation.areas * factor)


def _compute_fingerprint(images: Sequence[Annotation]) -> str:
    """Return a digest of the annotations and of their image files' metadata."""
    digest = hashlib.sha256()
    for image in images:
        signature = None
        with suppress(OSError):
            signature = image.image and get_stat_signature(image.image)
        digest.update(ascii((image.id, image.labels, image.size, signature)).encode())
        digest.update(image.boxes.tobytes())
        if image.image_labels is not None:
            digest.update(ascii(image.image_labels).encode())
    return digest.hexdigest()


def _assign_ids(entries: list[Entry]) -> Iterator[tuple[str, Entry]]:
    """Yield each entry with its id: its stem or, if different images share that, its path.

    A file that two splits list has one id, so that the overlap can be detected.
    """
    entries_by_stem = defaultdict(list)
    for entry in entries:
        entries_by_stem[_sanitize_id(get_basename(entry.path_stem))].append(entry)
    for stem, group in entries_by_stem.items():
        if len(group) == 1:
            yield stem, group[0]
            continue
        # Visualizations written into the dataset must not change the ids of annotated images.
        annotated_images = {(entry.path_stem, entry.image) for entry in group if entry.file}
        distinct_images = {(entry.path_stem, entry.image) for entry in group}
        image_counts = Counter(path_stem for path_stem, _ in distinct_images)
        for entry in group:
            if annotated_images == {(entry.path_stem, entry.image)} or len(distinct_images) == 1:
                yield stem, entry
            elif entry.image and image_counts[entry.path_stem] > 1:
                yield _sanitize_id(entry.image), entry
            else:
                prefix = "" if "/" in entry.path_stem else "./"
                yield _sanitize_id(prefix + entry.path_stem), entry


def _sanitize_id(text: str) -> str:
    """Return `text` in a form that can start a line of a results file."""
    return _INVALID_ID_CHARACTER.sub("_", text).strip() or "_"
