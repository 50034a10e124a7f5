"""Distinguishing a renamed image directory from another one whose files have the same names."""

import re
from collections.abc import Iterable
from functools import cache
from itertools import accumulate, product
from pathlib import Path

from esslocal.formats.annotations.split_names import strip_generic_words
from esslocal.utils.paths import get_basename, get_directory, normalize_name, strip_suffix

_VARIANT_WORD_PATTERN = re.compile(
    r"\b(?:\d+|[a-z]|left|right|top|bottom|upper|lower|front|back|rear|side|cent(?:re|er)"
    r"|north|south|east|west|day|night|before|after|rgb|visible|depth|thermal|infrared|n?ir)\b"
)
"""The words that distinguish the views of one scene, whose images usually have the same names."""


class SiblingDirectories:
    """Decides whether labels for one directory may be matched to an image in another.

    Parameters
    ----------
    root, images, annotation_files
        The dataset's directory and files.
    labelled_stems
        The stems of the images that the annotations refer to, in Unicode NFC.
    listed_directories
        The image directories that multi-image annotation files name.
    """

    def __init__(
        self,
        root: Path,
        images: Iterable[str],
        annotation_files: Iterable[str],
        labelled_stems: set[str],
        listed_directories: Iterable[str] = (),
    ) -> None:
        file_directories = {
            normalize_name(path)
            for file in annotation_files
            for path in (get_directory(file), strip_suffix(file))
        }
        file_ancestors = _collect_ancestors(file_directories)
        # A plot or a preview beside the annotations does not make theirs an image directory.
        image_directories = {
            get_directory(image)
            for image in map(normalize_name, images)
            if get_directory(image) not in file_ancestors
            or strip_suffix(get_basename(image)) in labelled_stems
        }
        self.image_ancestors = _collect_ancestors(image_directories)
        """The directories that contain images, at any depth."""
        self._label_directories = (file_directories - image_directories) | {
            normalize_name(directory) for directory in listed_directories
        }
        self._root, self._file_ancestors = root, file_ancestors
        self.are_distinct = cache(self._are_distinct)

    def _are_distinct(self, label_directory: str, image_directory: str) -> bool:
        """Return whether the labels of `label_directory` are for a sibling of `image_directory`.

        That holds if the paths have a pair of different components such that the first exists
        beside the second as a directory for images, the second has labels, or they name two views,
        as `cam1` and `cam2` or `left` and `right` do.
        """
        label_parts = normalize_name(label_directory).split("/")
        image_parts = normalize_name(image_directory).split("/")
        for (label_index, label_name), (image_index, image_name) in product(
            _list_unshared_components(label_parts, image_parts),
            _list_unshared_components(image_parts, label_parts),
        ):
            image_sibling = [*image_parts[:image_index], label_parts[label_index]]
            label_sibling = [*label_parts]
            label_sibling[label_index] = image_parts[image_index]
            sibling_path = "/".join(image_sibling)
            if (
                sibling_path in self.image_ancestors
                or "/".join(label_sibling) in self._label_directories
                or (
                    sibling_path not in self._file_ancestors
                    and (self._root / sibling_path).is_dir()
                )
                or _are_views(label_name, image_name)
            ):
                return True
        return False


def are_named_differently(label_directory: str, image_directory: str) -> bool:
    """Return whether each path has a distinctive component that the other lacks."""
    label_parts = normalize_name(label_directory).split("/")
    image_parts = normalize_name(image_directory).split("/")
    return bool(
        _list_unshared_components(label_parts, image_parts)
        and _list_unshared_components(image_parts, label_parts)
    )


def _are_views(first_name: str, second_name: str) -> bool:
    """Return whether two names differ only in `_VARIANT_WORD_PATTERN`, and are not bare numbers."""
    first_words, second_words = map(_VARIANT_WORD_PATTERN.split, (first_name, second_name))
    has_words = all(any(map(str.isalpha, name)) for name in (first_name, second_name))
    return has_words and first_words == second_words


def _collect_ancestors(directories: set[str]) -> set[str]:
    """Return `directories` and every directory above them."""
    return {path for name in directories for path in accumulate(name.split("/"), "{}/{}".format)}


def _list_unshared_components(parts: list[str], other_parts: list[str]) -> list[tuple[int, str]]:
    """Return the index and the distinctive words of each of `parts` that `other_parts` lacks."""
    other_names = {"", *map(strip_generic_words, other_parts)}
    names = enumerate(map(strip_generic_words, parts))
    return [(index, name) for index, name in names if name not in other_names]
