"""The inputs of a learner: labelled images with encoded features, and seeded random generators."""

import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from esslocal.box_ops import is_mostly_inside
from esslocal.detectors.classical.settings import ClassicalConfig
from esslocal.features.encoding import ImageFeatures
from esslocal.utils.types import Array, Arrays

ParameterGroups = dict[str, Arrays]
"""A detector's learned arrays by component: `codebook-NAME`, `class-N`, `scene-N` (global context),
`dense`, `refiner-N` and `calibration`. Model files store these names."""


class EncodedSample(NamedTuple):
    """The ground truth of a `Sample` in working pixels, and a function that loads its features."""

    labels: Array
    boxes: Array
    difficult: Array
    load_features: Callable[[], ImageFeatures]
    duplicate_group_id: int = 0
    ignored: Array = np.empty((0, 4))

    def get_boxes(self, label: int, *, skip_difficult: bool = False) -> Array:
        """Return the (n, 4) ground-truth boxes of the class `label`."""
        return np.asarray(self.boxes[(self.labels == label) & ~(self.difficult & skip_difficult)])

    def is_positive(self, label: int) -> bool:
        """Return whether the image has an object of the class that is not marked difficult."""
        return len(self.get_boxes(label, skip_difficult=True)) > 0

    def is_negative(self, label: int) -> bool:
        """Return whether the image has no object of the class, not even a difficult one."""
        return len(self.get_boxes(label)) == 0

    def is_ignored(self, boxes: Array) -> Array:
        """Return a mask of the (n, 4) `boxes` that lie at least half in an ignored region."""
        return is_mostly_inside(boxes, self.ignored)


def create_rng(seed: int, *stream_id: object) -> np.random.Generator:
    """Create a random generator that depends only on `seed` and the `repr` of `stream_id`."""
    return np.random.default_rng([seed, zlib.crc32(repr(stream_id).encode())])


def subsample_examples(
    examples: Sequence[EncodedSample], label: int, config: ClassicalConfig
) -> list[EncodedSample]:
    """Sample at most `localizer.max_images` of the `examples`, and keep their order.

    Up to half of that number is reserved for images that contain the class `label`.
    """
    if len(examples) <= (max_count := config.localizer.max_images):
        return list(examples)
    order = create_rng(config.seed, "examples", label).permutation(len(examples))
    has_label = np.array([label in examples[index].labels.tolist() for index in order])
    is_reserved = has_label & (has_label.cumsum() <= (max_count + 1) // 2)
    selected = np.concatenate([order[is_reserved], order[~is_reserved]])[:max_count]
    return [examples[index] for index in np.sort(selected)]
