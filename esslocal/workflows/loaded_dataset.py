"""`load_dataset`: a split of a dataset in any format, as a sequence of labelled images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import overload

import numpy as np

from esslocal.boxes import Annotation
from esslocal.datasets import dataset as datasets
from esslocal.datasets.diagnostics import list_scoring_warnings
from esslocal.datasets.plausibility import require_plausible_boxes
from esslocal.formats.annotations.class_names import casefold_label, list_labels
from esslocal.settings import EmptyImages
from esslocal.utils.arguments import StrPath, make_argument_error, parse_path, parse_split
from esslocal.utils.errors import InputError, format_count, log
from esslocal.utils.indexing import parse_index
from esslocal.utils.json_cache import get_user_cache_path
from esslocal.utils.types import Array


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Labelled images, sorted by id. No pixels are held.

    An integer index gives an `Annotation`. A slice, a mask or a list of indices gives a subset.
    """

    path: Path
    split: str | None
    """None for a whole dataset, from which `train` and `evaluate` each take their own split."""
    annotations: list[Annotation]
    source: datasets.Dataset
    empty_images: EmptyImages
    warnings: list[str]
    """The messages about excluded files and shapes that were logged on loading."""
    is_subset: bool = False
    """Whether `annotations` were selected from the split by indexing."""

    @cached_property
    def ids(self) -> list[str]:
        """Each image's id, by which results name it."""
        return [annotation.id for annotation in self]

    @cached_property
    def images(self) -> list[Path | None]:
        """Each image's path, or None if its file is missing."""
        return [annotation.image for annotation in self]

    @cached_property
    def boxes(self) -> list[Array]:
        """Each image's (n, 4) boxes, in pixels."""
        return [annotation.boxes for annotation in self]

    @cached_property
    def labels(self) -> list[tuple[str, ...]]:
        """Each image's n class names or, if it has no box annotation, its image-level labels."""
        return [annotation.image_labels or annotation.labels for annotation in self]

    @cached_property
    def classes(self) -> list[str]:
        """The sorted names of the classes that occur."""
        return sorted({label for item in self for label in list_labels(item)}, key=casefold_label)

    @overload
    def __getitem__(self, index: int | np.integer) -> Annotation: ...
    @overload
    def __getitem__(self, index: slice | Array | Sequence[int]) -> Dataset: ...
    def __getitem__(self, index: object) -> Annotation | Dataset:
        rows = parse_index(index, len(self))
        if isinstance(rows, int):
            return self.annotations[rows]
        return replace(self, annotations=[self.annotations[row] for row in rows], is_subset=True)

    def __iter__(self) -> Iterator[Annotation]:
        return iter(self.annotations)

    def __len__(self) -> int:
        return len(self.annotations)

    def __repr__(self) -> str:
        object_count = sum(map(len, self.boxes))
        return (
            f"Dataset({str(self.path)!r}, split={self.split!r}): "
            f"{format_count(len(self), 'image')}, "
            f"{format_count(object_count, 'object')}; classes: {', '.join(self.classes)}"
        )


def load_dataset(
    path: StrPath, split: StrPath | None = None, empty_images: EmptyImages = "auto"
) -> Dataset:
    """Read the labels of a dataset in any supported format. Its warnings are logged.

    Parameters
    ----------
    path
        The dataset, as for `esslocal run`.
    split
        The name of a split, such as `train`, `val` or `all`, or a list file. With None, the result
        has every labelled image, but `train` and `evaluate` use their default splits of it.
    empty_images
        Whether an image with no boxes is a `background` or `unlabelled`; `auto` decides by format.
    """
    path, split_name = parse_path("path", path).absolute(), parse_split(split)
    if empty_images not in ("auto", "background", "unlabelled"):
        raise make_argument_error("empty_images", "auto, background or unlabelled", empty_images)
    return _read_split(path, _open_source(path, empty_images), split_name, empty_images)


def load_test_split(dataset: Dataset | StrPath, split: StrPath | None) -> Dataset:
    """Return `dataset` if it is a split or a subset, and otherwise its `split` or test split."""
    if isinstance(dataset, Dataset):
        check_split(dataset, split)
        if dataset.split or dataset.is_subset:
            return dataset
        path, source, empty_images = dataset.path, dataset.source, dataset.empty_images
    else:
        path, empty_images = parse_path("dataset", dataset).absolute(), "auto"
        source = _open_source(path, empty_images)
    split_name = parse_split(split) or source.choose_splits(None, None)[1] or "all"
    test_set = _read_split(path, source, split_name, empty_images)
    log.info("%s: using split %s, with %s", path, split_name, format_count(len(test_set), "image"))
    return test_set


def check_split(dataset: Dataset, split: StrPath | None) -> None:
    """Raise an `InputError` if `split` conflicts with the images that `dataset` has selected."""
    if parse_split(split) not in (None, dataset.split) and (dataset.split or dataset.is_subset):
        selection = "a subset" if dataset.is_subset else f"the split {dataset.split!r}"
        raise InputError(f"split={split!r}, but the dataset is already {selection}; omit split")


def _open_source(path: Path, empty_images: EmptyImages) -> datasets.Dataset:
    return datasets.open_dataset(path, "auto", get_user_cache_path(path), empty_images)


def _read_split(
    path: Path, source: datasets.Dataset, split: str | None, empty_images: EmptyImages
) -> Dataset:
    if not (annotations := source.read(split or "all")):
        raise InputError(f"{path}: split {split or 'all'!r} has no labelled image")
    require_plausible_boxes(source, annotations)
    warnings = list_scoring_warnings(source, split or "all", annotations)
    for warning in warnings:
        log.warning("%s", warning)
    return Dataset(path, split, annotations, source, empty_images, warnings)
