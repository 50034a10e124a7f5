"""The grid of cells on which boxes are searched, and an image's visual words on that grid."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from esslocal.box_ops import contains_points, fit_size, round_boxes
from esslocal.features.encoding import ImageFeatures
from esslocal.search import Words
from esslocal.utils.types import Array, Size


class SearchGrid(NamedTuple):
    """A grid of `size` (columns, rows) over an image. `cell_size` is (width, height) in pixels."""

    size: Size
    cell_size: Array

    @classmethod
    def from_image_size(cls, image_size: Size, grid_size: int = 0) -> SearchGrid:
        """Create a grid with `grid_size` cells along the long side, or the pixel grid for 0."""
        size = fit_size(image_size, grid_size)
        return cls(size, np.divide(image_size, size))

    def to_pixels(self, boxes: Array) -> Array:
        """Convert boxes in cells to (n, 4) boxes in pixels."""
        return np.asarray(boxes.reshape(-1, 4) * np.tile(self.cell_size, 2))

    def to_cells(self, boxes: Array) -> Array:
        """Round (n, 4) boxes in pixels to the nearest boxes of whole cells."""
        return round_boxes(boxes / np.tile(self.cell_size, 2), self.size)

    def compute_cell_centres(self) -> Array:
        """Return the (x, y) centre of each cell in pixels, in row-major order."""
        cells = np.indices(self.size[::-1])[::-1].reshape(2, -1).T
        return np.asarray((cells + 0.5) * self.cell_size)

    def locate_words(self, features: ImageFeatures) -> Words:
        """Return the points of all feature types, with their cell coordinates and joint words."""
        xy = np.concatenate([encoding.xy for encoding in features.encodings])
        x, y = (
            np.minimum((xy[:, axis] / self.cell_size[axis]).astype(np.int64), self.size[axis] - 1)
            for axis in (0, 1)
        )
        return Words(x, y, concatenate_words(features), self.size)


def concatenate_words(features: ImageFeatures) -> Array:
    """Return each point's word in the joint vocabulary, which concatenates all codebooks."""
    pairs = zip(features.encodings, compute_word_offsets(features), strict=False)
    return np.concatenate([encoding.words + offset for encoding, offset in pairs])


def compute_word_offsets(features: ImageFeatures) -> list[int]:
    """Return each feature type's first index in the joint vocabulary, then that one's size."""
    return list(
        accumulate((encoding.vocabulary_size for encoding in features.encodings), initial=0)
    )


def count_vocabulary(features: ImageFeatures) -> int:
    """Return the size of the joint vocabulary."""
    return compute_word_offsets(features)[-1]


def mask_points_in_box(words: Words, box: Array) -> Array:
    """Return a mask of the points of `words` that are inside `box`."""
    return contains_points(box.tolist(), words.x, words.y)
