"""Image-level labels as one directory per class, as torchvision's `ImageFolder` reads them."""

import filecmp
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from esslocal.formats.annotations.class_names import casefold_label, is_background_name
from esslocal.formats.annotations.image_matching import Entry, Source, filter_images
from esslocal.formats.annotations.records import RawAnnotation
from esslocal.formats.annotations.split_names import get_image_group, infer_directory_splits
from esslocal.utils.paths import get_basename, get_directory, strip_suffix

_NON_CLASS_NAMES = {"unlabelled", "unlabeled", "unsorted", "masks"}
_COPY_REASON = "as copies of an image in another class directory, which gets both labels"


class _DirectoryRole(NamedTuple):
    """The split and the class of a directory's images."""

    split: str | None
    label: str | None = None
    has_siblings: bool = True
    """False for the only subdirectory of its parent, which need not be a class: `test/unknown`."""


def find_dataset(root: Path, files: list[str]) -> Source | None:
    """Return the dataset in the class directories of `files`, or None with fewer than two."""
    images = filter_images(files)
    directories = sorted(set(map(get_directory, images)))
    roles = dict(_assign_roles({path: path.split("/") if path else [] for path in directories}))
    class_keys = {
        casefold_label(name) for _, name, is_sibling in roles.values() if name and is_sibling
    }
    if len(class_keys) < 2:
        return None

    entries, labels_by_image, background_names = [], {}, set()
    for image in sorted(images):
        split, label, _ = roles[get_directory(image)]
        if label and casefold_label(label) in class_keys:
            labels_by_image[image] = [] if is_background_name(label) else [label]
            background_names.update([] if labels_by_image[image] else [label])
        is_labelled = image in labels_by_image
        entries.append(Entry(strip_suffix(image), image, None, split, image_level=is_labelled))
    source = Source(
        "class directories",
        root,
        files,
        entries,
        lambda entry: RawAnnotation(image_labels=labels_by_image[str(entry.image)]),
        warnings=[
            f"the images in {name}/ are read as containing no class; rename it if it is a class"
            for name in sorted(background_names)
        ],
    )
    return _merge_copies(source, labels_by_image)


def _assign_roles(
    components: Mapping[str, Sequence[str]], split: str | None = None
) -> Iterator[tuple[str, _DirectoryRole]]:
    """Yield the role of each directory, whose `components` below the current level are given.

    Levels of splits and levels with a single directory are descended. The next has the classes.
    """
    children = defaultdict[str, dict[str, Sequence[str]]](dict)
    for directory, parts in components.items():
        if parts and parts[0].lower() not in _NON_CLASS_NAMES:
            children[parts[0]][directory] = parts[1:]
        else:
            yield directory, _DirectoryRole(split)
    splits = dict.fromkeys(children) if split else infer_directory_splits(children)
    parent_names = {name for name in children if any(children[name].values())}
    containers = [name for name in children if splits[name] or not get_image_group(name)]
    # Beside other directories of images, a lone `train` is a class.
    if len(containers) == 1 and containers[0].lower() == "train" and len(children) > 1:
        subdirectories = {parts[0] for parts in children[containers[0]].values() if parts}
        if not any(get_image_group(name) for name in subdirectories):
            containers = []
    is_class_level = parent_names.isdisjoint(containers)
    for name, descendants in children.items():
        if name in containers or (len(children) == 1 and name in parent_names):
            yield from _assign_roles(descendants, split or splits[name])
        elif not is_class_level:
            yield from ((directory, _DirectoryRole(split)) for directory in descendants)
        else:
            paths = {directory: "/".join(parts) for directory, parts in descendants.items()}
            inner_splits, has_siblings = infer_directory_splits(paths.values()), len(children) > 1
            for directory, path in paths.items():
                yield directory, _DirectoryRole(split or inner_splits[path], name, has_siblings)


def _merge_copies(source: Source, labels_by_image: dict[str, list[str]]) -> Source:
    """Merge the identical files of one name and split into one image with all their labels."""
    same_name_images = defaultdict(list)
    for entry in source.entries:
        if entry.image_level and entry.image:
            with suppress(OSError):  # The run reports an unreadable image.
                file_size = (source.root / entry.image).stat().st_size
                key = entry.split, get_basename(entry.image), file_size
                same_name_images[key].append(entry.image)
    copies = {}
    for images in same_name_images.values():
        for index, image in enumerate(images):
            for original in (other for other in images[:index] if other not in copies):
                with suppress(OSError):
                    if filecmp.cmp(source.root / original, source.root / image, shallow=False):
                        labels_by_image[original] += labels_by_image[image]
                        copies[image] = _COPY_REASON
                        break
    entries = [entry for entry in source.entries if entry.image not in copies]
    return replace(source, entries=entries, skipped_files=copies)
