"""Inferring a split from the name of a directory or an annotation file."""

import re
from collections import Counter
from collections.abc import Collection
from functools import cache

from esslocal.utils.paths import filter_by_suffix, get_basename, get_directory, strip_suffix

_SPLIT_PATTERN = re.compile(
    r"(?<![a-z])(trainval|train|val|test|eval)(?:ing|id|idation|uation)?(?:set)?(?![a-z])"
)
_FILE_TYPE_DIRECTORIES = {
    *("annotations", "annotation", "labels"),
    *("images", "jpegimages", "pngimages", "pos"),
}
"""Directory names that give the type of their files, but do not identify a set of images."""
_GENERIC_WORDS = _FILE_TYPE_DIRECTORIES | {
    *("image", "img", "imgs", "label", "data", "dataset", "set", "split", "obj", "files"),
    *("photos", "pictures", "frames", "xml", "xmls", "coco", "voc", "yolo", "dev", "v"),
}
"""Words that may accompany a split in a directory name without changing its meaning."""


@cache
def get_image_group(directory: str) -> str:
    """Return `directory` without the components that only name a file type, such as `images`."""
    parts = filter(None, directory.split("/"))
    return "/".join(part for part in parts if part.lower() not in _FILE_TYPE_DIRECTORIES)


def strip_generic_words(name: str) -> str:
    """Return the words and numbers that identify a directory: `Cam1_images` gives `cam 1`."""
    words = re.findall(r"[^\W\d_]+|\d+", name.lower())
    return " ".join(word for word in words if word not in _GENERIC_WORDS)


def parse_split_name(text: str) -> str | None:
    """Return the canonical name of the last split in `text`: `valid` and `val2017` give `val`."""
    matches = _SPLIT_PATTERN.findall(text.lower())
    return matches[-1].replace("eval", "val") if matches else None


def find_voc_split_lists(files: list[str]) -> dict[str, list[str]]:
    """Return the list file of each split of a VOC dataset, from its `files`."""
    text_files = filter_by_suffix(files, "txt")
    for directory in ("imagesets/main", "imagesets"):
        if list_files := [file for file in text_files if get_directory(file).lower() == directory]:
            return {strip_suffix(get_basename(file)).lower(): [file] for file in list_files}
    return {}


def infer_directory_splits(directories: Collection[str]) -> dict[str, str | None]:
    """Map each of `directories` to the split that its path denotes, or to None.

    A path component denotes a split if its other words are generic (`train2017`, `val_images`), or
    if another differs from it only in the split (`pets-train`, `pets-val`). So `train_station` does
    not. The outermost such component decides, because `val/train` holds images of trains, unless
    it is common to all the directories.
    """
    names = {name for path in directories for name in path.split("/") if parse_split_name(name)}
    other_words = {
        name: tuple(re.findall(r"[^\W\d_]+", _SPLIT_PATTERN.sub(" ", name.lower())))
        for name in names
    }
    variants = {(other_words[name], parse_split_name(name)) for name in names}
    split_counts = Counter(words for words, _ in variants)
    split_names = {
        name
        for name, words in other_words.items()
        if _GENERIC_WORDS.issuperset(words) or split_counts[words] > 1
    }
    splits_by_directory = {
        path: [parse_split_name(name) for name in path.split("/") if name in split_names]
        for path in directories
    }
    chains = [splits for splits in splits_by_directory.values() if splits]
    is_nested = len({splits[0] for splits in chains}) == 1 and min(map(len, chains)) > 1
    depth = 1 if is_nested else 0
    return {path: splits[depth] if splits else None for path, splits in splits_by_directory.items()}
