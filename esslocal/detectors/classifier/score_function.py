"""Localization with any function from an image to a score map per class."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from esslocal.detectors.classifier.activations import MapActivation
from esslocal.detectors.classifier.class_selection import (
    ClassSelection,
    make_default_labels,
    select_classes,
)
from esslocal.detectors.classifier.detector import ClassifierDetector
from esslocal.utils.arrays import to_numpy
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array

_NON_NEGATIVE_OFFSET = 0.5
"""The default offset of maps with no negative score, whose best box would be the whole image."""
_PROBE_SHAPE = 224, 256, 3


class FunctionDetector(ClassifierDetector):
    """Searches the maps that `function` returns for a uint8 RGB array.

    `classes` is as for `from_classifier`. Unless it is a list of names, `function` is first called
    on a random image, to count its maps.
    """

    def __init__(self, function: Callable[[Array], Any], classes: ClassSelection) -> None:
        self.function = function
        self.selection = classes = [classes] if isinstance(classes, str) else classes
        if isinstance(classes, Iterable) and not isinstance(classes, Mapping):
            self.selection = names = list(classes)
            if all(isinstance(name, str) for name in names):
                self.classes = list(select_classes(names, list(map(str, names)), False))
                return
        probe = np.random.default_rng(0).integers(0, 256, _PROBE_SHAPE, np.uint8)
        self.classes = list(self._compute_maps(probe))

    def compute_activations(
        self, rgb: Array, class_indices: Iterable[int]
    ) -> Iterator[MapActivation]:
        maps = self._compute_maps(rgb)
        if set(maps) != set(self.classes):
            raise InputError(
                f"the classifier must return the same classes for every image; got {list(maps)} "
                f"after {self.classes}"
            )
        is_signed = any(score_map.min() < 0 for score_map in maps.values())
        is_probability = not is_signed and all(score_map.max() <= 1 for score_map in maps.values())
        for class_index in class_indices:
            score_map = maps[self.classes[class_index]]
            yield MapActivation(
                weights=score_map,
                offset_unit=1 if is_probability else max(score_map.max(), 0),
                default_offset=0 if is_signed else _NON_NEGATIVE_OFFSET,
                size=(rgb.shape[1], rgb.shape[0]),
            )

    def _compute_maps(self, rgb: Array) -> dict[str, Array]:
        """Return each class's float64 map: the sum of the maps of its outputs."""
        output = self.function(rgb.copy())  # The function may modify its argument.
        if has_own_labels := isinstance(output, Mapping):
            labels = list(map(str, output))
            maps = [_as_map_stack(score_map, rgb)[0] for score_map in output.values()]
        else:
            maps = list(_as_map_stack(output, rgb))
            labels = make_default_labels(len(maps))
        outputs = select_classes(self.selection, labels, has_own_labels)
        return {
            name: np.sum([maps[index] for index in group], axis=0, dtype=float)
            for name, group in outputs.items()
        }


def _as_map_stack(output: Any, rgb: Array) -> Array:
    """Validate a function's `output` for `rgb`, and return it as (classes, rows, columns)."""
    maps = to_numpy(output)
    is_valid = maps.ndim in (2, 3) or (maps.ndim == 4 and len(maps) == 1)
    is_channels_last = maps.shape[-3:-1] == rgb.shape[:2] != maps.shape[-2:]
    if not (is_valid and maps.size and maps.dtype.kind in "biuf") or is_channels_last:
        raise InputError(
            "the classifier must return real score maps of shape (classes, rows, columns) or "
            f"(rows, columns), or a dictionary of maps; got {maps.dtype} of shape {maps.shape}"
        )
    if maps.dtype.kind == "f" and not (maps < np.inf).all():
        raise InputError("the classifier's score maps must not contain NaN or +inf")
    return maps.reshape(-1, *maps.shape[-2:])
