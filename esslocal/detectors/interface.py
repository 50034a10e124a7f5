"""The interface between the pipeline and a detector family.

A family implements `Family` and `Detector`, and the pipeline implements `Run` and `Journal`.
Families in other packages depend on these classes' member names.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

import numpy as np

from esslocal.box_ops import scale_boxes
from esslocal.boxes import Detections
from esslocal.samples import Sample
from esslocal.samples import Stored as Stored
from esslocal.settings import Config, Table
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array, Arrays

if TYPE_CHECKING:
    from esslocal.formats.model_onnx import OnnxSession


class Evidence(NamedTuple):
    """Points in an image, with each one's signed contribution to a class's score. All are (n,)."""

    x: Array
    y: Array
    weights: Array


class Detector(ABC):
    """Detects objects in RGB arrays. `esslocal.Model` adds decoding, resizing and the threshold."""

    config: Config
    """The settings that the model file records."""
    classes: list[str]
    longest: int | None = None
    """The maximum image side in pixels: larger images are shrunk on decoding. None is no limit."""
    min_score: float | None = None
    """The default score threshold. None keeps every detection."""
    whole_pixels = True
    """Whether `Model` rounds the boxes to integers after scaling them to the original image."""
    threaded = False
    """True runs `predict` in the main process with all threads; False in one-thread workers."""
    device = "auto"
    """The device that the detector was loaded for. Workers load it for the same one."""
    batch = 1
    """The preferred batch size of `predict`."""

    @abstractmethod
    def predict(self, images: Sequence[Array]) -> list[Detections]:
        """Detect objects in (height, width, 3) uint8 RGB arrays.

        Returns each array's detections, in that array's pixels and with no threshold applied.
        """

    @abstractmethod
    def evidence(self, image: Array, labels: Sequence[int]) -> list[Evidence]:
        """Compute the evidence for each class index in `labels`, in the pixels of `image`."""

    @abstractmethod
    def state(self) -> tuple[Table, Arrays]:
        """Return the JSON header and finite arrays that `Family.load` takes to rebuild this."""

    def graphs(self) -> Iterator[tuple[str, bytes]]:
        """Yield (name, serialized ONNX graph) variants for `Family.load_graph`, fastest first."""
        raise InputError(
            f"a model of the {self.config.family} family cannot be exported, and needs no PyTorch "
            "unless it has a backbone; for ONNX, train with --config deep or fast"
        )

    def count_images_to_repay_export(self) -> int | None:
        """Estimate from how many images exporting first saves time. None means never."""
        return None

    def prepare(self, samples: Sequence[Sample], run: Run) -> Sequence[Sample]:
        """Return the test samples for `predict_samples`. A family may attach cached features."""
        return samples

    def predict_samples(self, samples: Sequence[Sample]) -> list[Detections]:
        """Decode the samples, run `predict`, and scale the boxes to the original images."""
        images = [sample.pixels(self.longest) for sample in samples]
        return [
            replace(detections, boxes=scale_boxes(detections.boxes, rgb.shape[1::-1], sample.size))
            for sample, rgb, detections in zip(samples, images, self.predict(images), strict=True)
        ]

    def compute_sample_evidence(self, sample: Sample, labels: Sequence[int]) -> list[Evidence]:
        """Decode the sample, run `evidence`, and scale the points to the original image."""
        rgb = sample.pixels(self.longest)
        scale_x, scale_y = np.divide(sample.size, rgb.shape[1::-1])
        return [
            Evidence(x * scale_x, y * scale_y, weights)
            for x, y, weights in self.evidence(rgb, labels)
        ]


class WarmStart(NamedTuple):
    """A trained detector whose weights initialize a training."""

    detector: Detector
    digest: str
    """Identifies the weights, for a cache key."""
    is_seen: Array
    """A mask of the training samples that the weights have seen. None may be used to calibrate."""


class Journal(Protocol):
    """The progress log and the checkpoint of one long-running fit."""

    def say(self, message: str) -> None:
        """Log a progress message."""

    def save(self, state: Arrays) -> None:
        """Replace the checkpoint with `state`, atomically. It is deleted when the fit finishes."""

    def restore(self) -> Arrays | None:
        """Load the checkpoint of an interrupted run. Returns None if there is none."""


class Run(Protocol):
    """The cache, workers and progress reporting that the pipeline provides to a family.

    A result is computed only if it is not cached. `title` names the work in progress messages and
    is part of the cache key. `key` is any value that JSON or msgspec can encode, and must include
    every setting that the result depends on.
    """

    classes: list[str]
    """The class names that `Sample.labels` index."""
    training: str
    """A digest of the training images and boxes, the classes and the seed."""
    seed: int
    jobs: int
    """The number of worker processes, or of threads for work in the main process."""
    device: str
    """The requested device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`."""
    testing: Sequence[Sample]
    """The test images without their boxes, for a family that extracts their features early."""

    def per_image(
        self,
        title: str,
        samples: Sequence[Sample],
        make: Callable[[Sequence[Sample]], Iterable[Arrays]],
        key: object,
        threaded: bool = False,
    ) -> list[Stored]:
        """Compute arrays for each sample, and return a loader per sample.

        The cache key is `title`, `key` and the sample's pixels, but not its boxes. `make` takes a
        batch of samples and yields the arrays of each in order. It runs in the workers, or with
        `threaded` in this process with `jobs` threads.
        """

    def fit(self, title: str, make: Callable[[Journal], Arrays], key: object) -> Stored:
        """Run `make` in this process with `jobs` threads, and return a loader of its arrays.

        The cache key is `title`, `key` and `training`.
        """

    def fit_each(
        self, title: str, makes: Mapping[str, Callable[[Journal], Arrays]], key: object
    ) -> list[Stored]:
        """Like `fit`, but run several named fits in the workers, with one thread each."""

    def progress[Item](
        self, title: str, items: Iterable[Item], total: int | None = None
    ) -> Iterator[Item]:
        """Yield `items`, while reporting the number completed and the estimated time remaining."""


class Family[Settings: Config](ABC):
    """A type of detector, which owns its settings, training and stored arrays.

    The module that defines a family must import quickly, so import Numba or torch inside methods.
    A stage repeats the calls of the earlier stages, and finds their results in the cache.
    """

    settings: type[Settings]
    version: ClassVar[int] = 1
    """Increment this when the same inputs give other output, to invalidate stages and caches."""
    stages: ClassVar[Mapping[str, Sequence[str]]] = {}
    """Maps `extract` and `codebook`, if the family uses them, to patterns of the settings that they
    read, such as `features.*.step`. Both also depend on the training images, and `codebook` on
    their boxes. To make `extract` depend on more data, list `the training annotations` or
    `the test images`.
    """

    uses_boxes: ClassVar[bool] = True
    """Whether training reads boxes. If False, the training samples have only image-level labels."""
    parallel_runs: ClassVar[bool] = False
    """Whether a sweep may run several trainings at once on one machine. That requires results that
    do not depend on the thread count. If False, the trainings use all cores in turn."""
    supports_warm_start: ClassVar[bool] = False
    """Whether the family implements `fine_tune`."""

    def unlearned(self, settings: Settings) -> Sequence[str]:
        """Return the inference settings: no weight depends on them, so `localize --set` applies."""
        return ()

    def idle(self, settings: Settings) -> Mapping[str, str]:
        """Map patterns of the settings that have no effect to the condition that activates each."""
        return {}

    def check(self, settings: Settings, classes: int) -> None:
        """Raise `InputError` before any work if `settings` exceed a limit; `classes` is a count."""

    def extract(self, samples: Sequence[Sample], settings: Settings, run: Run) -> None:
        """Compute and cache the images' features."""

    def codebook(self, samples: Sequence[Sample], settings: Settings, run: Run) -> None:
        """Fit and cache what the detector's training needs from the features, such as codebooks."""

    @abstractmethod
    def fit(self, samples: Sequence[Sample], settings: Settings, run: Run) -> Detector:
        """Train a detector. All samples are readable, and each class has at least one box."""

    def describe_incompatibility(self, settings: Settings, detector: Detector) -> str | None:
        """Return why this family's `detector` cannot be fine-tuned under `settings`, or None."""
        return None

    def fine_tune(
        self, samples: Sequence[Sample], settings: Settings, run: Run, warm_start: WarmStart
    ) -> Detector:
        """Like `fit`, but start from a compatible detector, whose classes may differ."""
        raise NotImplementedError

    @abstractmethod
    def load(
        self, settings: Settings, classes: list[str], header: Table, arrays: Arrays, device: str
    ) -> Detector:
        """Rebuild a detector from the `header` and `arrays` that `Detector.state` returned.

        A `KeyError`, `IndexError`, `TypeError` or `ValueError` is reported as a damaged file.
        """

    def load_graph(
        self, settings: Settings, classes: list[str], header: Table, graph: OnnxSession
    ) -> Detector:
        """Like `load`, but from one of the graphs of `Detector.graphs` instead of arrays."""
        raise ValueError(f"the {settings.family} family does not support ONNX graphs")
