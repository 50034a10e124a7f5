"""The index of images that every reader returns, and matching per-image annotations to images."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from esslocal.formats.annotations.records import RawAnnotation
from esslocal.formats.annotations.renamed_images import RenamedImages
from esslocal.formats.annotations.sibling_directories import SiblingDirectories
from esslocal.formats.annotations.split_names import get_image_group, infer_directory_splits
from esslocal.utils.errors import InputError
from esslocal.utils.paths import (
    IMAGE_SUFFIXES,
    filter_by_suffix,
    get_basename,
    get_directory,
    get_suffix,
    normalize_name,
    strip_suffix,
)


class AmbiguousLabelsError(InputError):
    """A dataset does not record whether it is fully labelled, so the user has to choose."""


class Entry(NamedTuple):
    """One image of a dataset. Paths are relative to the dataset's root."""

    path_stem: str
    """The path of the image or, if that is missing, of its annotation, without the suffix."""
    image: str | None
    file: str | None
    """The annotation file, if there is one."""
    split: str | None = None
    coco_id: int | str | None = None
    """The image's id in a COCO file."""
    background: bool = False
    """Whether it has no annotation file, and its format defines that as having no objects."""
    draft: bool = False
    """Whether its labels are a model's unedited pre-annotation."""
    listed_name: str = ""
    """The image's name in `file`, if that is a multi-image annotation file."""
    reviewed: bool = False
    """Whether a person is known to have accepted or edited its draft."""
    reviewed_classes: frozenset[str] = frozenset()
    """The case-folded classes that this reviewed draft was made for."""
    draft_classes: frozenset[str] = frozenset()
    """The case-folded classes for which a labelled image has only an unedited draft, even empty."""
    placeholder: str = ""
    """For an unlabelled image of a task export, its empty annotation's file, or `path_stem`."""
    undecided: bool = False
    """Whether it has no shapes, and may be either a background or not labelled yet."""
    image_level: bool = False
    """Whether it has image-level labels, and no box annotation."""

    @property
    def labelled(self) -> bool:
        """Whether the image has ground truth, as opposed to a draft or no annotation."""
        return self.background or self.image_level or bool(self.file and not self.draft)


@dataclass(frozen=True)
class Source:
    """A dataset as indexed by one format's reader."""

    format_description: str
    """The format's name in messages, such as `COCO JSON`."""
    root: Path
    files: list[str]
    """Every file that was considered, used or not."""
    entries: list[Entry]
    read: Callable[[Entry], RawAnnotation]
    """Reads one entry's annotation on demand."""
    split_lists: dict[str, list[str]] = field(default_factory=dict)
    """Each split's list files or directories. If there are any, they override `Entry.split`."""
    category_ids: dict[str | None, dict[str, int]] = field(default_factory=dict)
    """Each class's id by split, since COCO files may disagree. The key None matches any split."""
    skipped_files: dict[str, str] = field(default_factory=dict)
    """The reason for each annotation file that no entry uses."""
    warnings: list[str] = field(default_factory=list)
    """Messages for the user about how ambiguous input was interpreted."""
    implicit_backgrounds: bool = False
    """Whether an image in `split_lists` without an annotation file has no objects."""
    format: str = ""
    """The key of the format that labels most of the images, such as `coco`."""
    image_labels: dict[str, RawAnnotation] = field(default_factory=dict)
    """The image-level labels by image path, where a file states them beside the boxes."""


def match_annotations_to_images(
    root: Path,
    annotation_files: list[str],
    files: list[str],
    read_image_name: Callable[[str], str] = lambda _: "",
) -> list[Entry]:
    """Return an entry for each annotation file, then for each image in `files` that has none.

    An image with the annotation's stem takes precedence: first in the corresponding directory, then
    elsewhere in the same split, except in a sibling of that directory. The fallbacks are an image
    that Label Studio renamed, and the name that `read_image_name` reads from the annotation file,
    which also chooses between `a.jpg` and `a.png`.
    """

    def try_read_image_name(file: str) -> str:
        with suppress(InputError):  # The error is reported when the split is read.
            return get_basename(read_image_name(file))
        return ""

    images = filter_images(files)
    splits = infer_directory_splits({get_directory(file) for file in (*images, *annotation_files)})
    images_by_key = defaultdict(list)
    for image in images:
        images_by_key[_get_group_and_stem(image)].append(image)

    image_by_file: dict[str, str | None] = {}
    for file in annotation_files:
        candidates = images_by_key.get(_get_group_and_stem(file), [])
        if len(candidates) > 1:
            name, stem = try_read_image_name(file), strip_suffix(file)
            candidates = sorted(
                candidates,
                key=lambda image: (get_basename(image) != name, strip_suffix(image) != stem),
            )
        image_by_file[file] = candidates[0] if candidates else None

    unmatched_by_stem = defaultdict(list)
    for image in sorted(set(images).difference(image_by_file.values())):
        unmatched_by_stem[_get_stem(image)].append(image)

    if unmatched_by_stem and not all(image_by_file.values()):
        siblings = SiblingDirectories(
            root, images, annotation_files, set(map(_get_stem, annotation_files))
        )
        unmatched = {image for group in unmatched_by_stem.values() for image in group}
        renamed = RenamedImages(sorted(unmatched))

        def filter_candidates(file: str, candidates: list[str], directory: str = "") -> list[str]:
            split = splits[get_directory(file)]
            return [
                image
                for image in candidates
                if image in unmatched
                and (not split or splits[get_directory(image)] in (None, split))
                and not siblings.are_distinct(
                    directory or get_directory(file), get_directory(image)
                )
            ]

        def find_by_name(get_name: Callable[[str], str], file: str) -> list[str]:
            name = normalize_name(get_name(file))
            same_stem = filter_candidates(
                file, unmatched_by_stem.get(strip_suffix(name) or name, [])
            )
            same_name = [
                image for image in same_stem if normalize_name(get_basename(image)) == name
            ]
            return same_name or same_stem

        def find_renamed(file: str) -> list[str]:
            directory, originals = renamed.find_originals(_get_stem(file))
            return filter_candidates(file, originals, directory)

        for find_candidates in (
            partial(find_by_name, get_basename),
            partial(find_by_name, _get_stem),
            find_renamed,
            partial(find_by_name, try_read_image_name),
        ):
            # Files that match one image in the same pass all get it, and must then agree.
            matches = {
                file: candidates[0]
                for file, image in image_by_file.items()
                if not image and len(candidates := find_candidates(file)) == 1
            }
            image_by_file |= matches
            unmatched.difference_update(matches.values())

    matched_keys = {_get_group_and_stem(image) for image in image_by_file.values() if image}
    return [
        Entry(strip_suffix(image or file), image, file, splits[get_directory(image or file)])
        for file, image in image_by_file.items()
    ] + [
        Entry(strip_suffix(image), image, None, splits[get_directory(image)])
        for same_stem in unmatched_by_stem.values()
        for image in same_stem
        if _get_group_and_stem(image) not in matched_keys
    ]


def filter_images(files: list[str]) -> list[str]:
    """Return the images in `files`, ordered as `IMAGE_SUFFIXES`, without a VOC layout's masks."""
    images = filter_by_suffix(files, *IMAGE_SUFFIXES)
    if any(image.lower().startswith(("jpegimages/", "pngimages/")) for image in images):
        mask_prefixes = "segmentation", "pedmasks/"
        images = [image for image in images if not image.lower().startswith(mask_prefixes)]
    return sorted(images, key=lambda image: IMAGE_SUFFIXES.index(get_suffix(image)))


def collect_image_names(files: list[str]) -> set[str]:
    """Return the base names of the images in `files`, with and without their suffixes."""
    basenames = [*map(get_basename, filter_by_suffix(files, *IMAGE_SUFFIXES))]
    return {*basenames, *map(strip_suffix, basenames)}


def _get_group_and_stem(file: str) -> tuple[str, str]:
    directory, _, stem = strip_suffix(normalize_name(file)).rpartition("/")
    return get_image_group(directory), stem


def _get_stem(file: str) -> str:
    return _get_group_and_stem(file)[1]
