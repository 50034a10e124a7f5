"""The base class of the detectors that search a classifier's activations."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

import numpy as np

from esslocal.boxes import Detections
from esslocal.detectors.classifier.activations import Activation
from esslocal.detectors.interface import Detector, Evidence
from esslocal.settings import Config, Table
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array, Arrays

DEFAULT_MAX_BOXES = 100


class ClassifierDetector(Detector):
    """Detects each class by the exact search over its activation, less `offset`."""

    config = Config(family="classifier")
    threaded = True  # The user's own objects cannot be sent to worker processes.
    offset: float | None = None
    """In multiples of `Activation.offset_unit`. None is each activation's default."""
    max_boxes = DEFAULT_MAX_BOXES
    """The limit on the boxes per image and class."""
    offset_candidates: ClassVar[Array] = np.append(np.arange(12) / 40, np.arange(6, 19) / 20)
    """The offsets that calibration compares."""

    @abstractmethod
    def compute_activations(self, rgb: Array, class_indices: Iterable[int]) -> Iterator[Activation]:
        """Run the classifier once on a uint8 RGB image, and yield each class's activation."""

    def predict(self, images: Sequence[Array]) -> list[Detections]:
        return [Detections.concatenate(self._detect_classes(rgb)) for rgb in images]

    def evidence(self, image: Array, labels: Sequence[int]) -> list[Evidence]:
        activations = self.compute_activations(image, labels)
        return [activation.compute_evidence(self.offset) for activation in activations]

    def state(self) -> tuple[Table, Arrays]:
        raise InputError(
            "this model runs the Python objects given to from_classifier, and a model file stores "
            "no code; call from_classifier again where it is needed, or give it a network's Hub "
            "name or directory"
        )

    def _detect_classes(self, rgb: Array) -> Iterator[Detections]:
        activations = self.compute_activations(rgb, range(len(self.classes)))
        for name, activation in zip(self.classes, activations, strict=True):
            yield Detections.of(name, *activation.find_boxes(self.offset, self.max_boxes))
