"""`Sample`: an image and its ground truth, in the form that a detector family receives."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from esslocal.boxes import Annotation
from esslocal.formats.annotations.class_names import casefold_label, clip_annotation, to_image_level
from esslocal.images.decoding import decode_array, read_image, read_image_size
from esslocal.images.value_range import Decoding
from esslocal.utils.types import Array, Arrays, Size

ImageSource = str | os.PathLike[str] | ArrayLike
"""The path of an image file, or a grey, RGB or RGBA array."""
Stored = Callable[[], Arrays]
"""A loader of cached, read-only arrays. It is small, and can be sent to a worker process. Large
arrays are memory-mapped and keep their file open, so hold loaders rather than thousands of results.
"""
_DEFAULT_DECODING = Decoding()


@dataclass(frozen=True, eq=False)
class Sample:
    """An image, which is decoded on demand, and its ground-truth objects."""

    id: str
    source: Path | Array
    """An image file, or a grey, RGB or RGBA array."""
    digest: str
    """The hexadecimal digest of the file's or array's content. Only the cache uses it."""
    size: Size
    """The original image's (width, height)."""
    boxes: Array = field(default_factory=lambda: np.empty((0, 4)))
    """(n, 4) floats in the original image's pixels. Each is non-empty and inside the image."""
    labels: Array = field(default_factory=lambda: np.empty(0, int))
    """Each box's index in `Run.classes`."""
    difficult: Array = field(default_factory=lambda: np.empty(0, bool))
    """A mask of the boxes that a detector may miss."""
    ignored: Array = field(default_factory=lambda: np.empty((0, 4)))
    """(m, 4) regions, such as crowds, that are neither objects nor background."""
    duplicate_group_id: int = 0
    """Numbers the distinct images from 0. Duplicates share an id, and must stay in one split."""
    decoding: Decoding = _DEFAULT_DECODING
    mirrored: bool = False
    """Whether `pixels` flips the source horizontally."""
    cached: Stored | None = None
    """Arrays that a family has attached for its own later steps."""
    image_labels: Array = field(default_factory=lambda: np.empty(0, int))
    """The sorted indices in `Run.classes` of the classes that the image contains."""
    difficult_image_labels: Array = field(default_factory=lambda: np.empty(0, int))
    """Likewise, the classes for which the image is neither a positive nor a negative example,
    because all their instances are difficult. Every class in neither array is absent."""

    @classmethod
    def from_image(cls, image: ImageSource, decoding: Decoding = _DEFAULT_DECODING) -> Sample:
        """Create a sample with no objects and no digest from a path or an array."""
        if isinstance(image, str | os.PathLike):
            size = read_image_size(path := Path(image), None, decoding, warn_of_pages=True)
            return cls(str(path), path, "", size, decoding=decoding)
        height, width = np.atleast_2d(array := np.asarray(image)).shape[:2]
        return cls("", array, "", (width, height), decoding=decoding)

    def pixels(self, longest: int | None = None) -> Array:
        """Return the image as (height, width, 3) uint8 RGB.

        If `longest` is given, a larger image is shrunk to a long side of that many pixels.
        """
        if isinstance(rgb := self.source, Path):
            rgb = read_image(rgb, self.size, longest, self.decoding)[0]
        elif not _is_decoded(rgb, longest):
            rgb = decode_array(rgb, longest, self.decoding)[0]
        return np.ascontiguousarray(rgb[:, ::-1] if self.mirrored else rgb)

    def decode_image(self, max_side: int | None) -> Sample:
        """Return the sample with `pixels(max_side)` as its source, so it is not decoded again."""
        return replace(self, source=self.pixels(max_side), mirrored=False)

    def flip_horizontally(self) -> Sample:
        """Return the sample with its image and boxes flipped, and without `cached`."""
        width = self.size[0]
        boxes, ignored = (
            [width, 0, width, 0] + original[:, [2, 1, 0, 3]] * [-1, 1, -1, 1]
            for original in (self.boxes, self.ignored)
        )
        return replace(self, boxes=boxes, ignored=ignored, mirrored=not self.mirrored, cached=None)

    def with_annotation(
        self, annotation: Annotation, classes: Sequence[str], duplicate_group_id: int
    ) -> Sample:
        """Return the sample with the annotation's objects of `classes`; crowds become `ignored`."""
        ground_truth = clip_annotation(annotation, self.size)
        index_by_class = {casefold_label(name): index for index, name in enumerate(classes)}

        def get_class_indices(names: Sequence[str]) -> Array:
            return np.array([index_by_class.get(casefold_label(name), -1) for name in names], int)

        labels, image_level = get_class_indices(ground_truth.labels), to_image_level(ground_truth)
        is_object = (labels >= 0) & ~ground_truth.crowd
        present, difficult = (
            np.setdiff1d(get_class_indices(names or ()), [-1])
            for names in (image_level.image_labels, image_level.difficult_image_labels)
        )
        return replace(
            self,
            boxes=ground_truth.boxes[is_object],
            labels=labels[is_object],
            difficult=ground_truth.difficult[is_object],
            ignored=ground_truth.boxes[(labels >= 0) & ground_truth.crowd],
            duplicate_group_id=duplicate_group_id,
            image_labels=present,
            difficult_image_labels=difficult,
        )


def _is_decoded(array: Array, max_side: int | None) -> bool:
    """Return whether `array` is already non-empty uint8 RGB with no side above `max_side`."""
    is_rgb = array.ndim == 3 and array.shape[2] == 3 and array.dtype == np.uint8
    return is_rgb and array.size > 0 and max(array.shape[:2]) <= (max_side or np.inf)
