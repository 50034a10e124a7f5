"""Localization with a PyTorch classifier, by the exact search over its class activation maps."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

import cv2
import msgspec
import numpy as np
import torch
from scipy.special import expit, softmax

from esslocal.backbones.pretrained import locate_pretrained
from esslocal.detectors.classifier.activations import MapActivation
from esslocal.detectors.classifier.class_selection import ClassSelection, select_classes
from esslocal.detectors.classifier.detector import ClassifierDetector
from esslocal.detectors.classifier.head_tracing import HeadTrace, trace_head
from esslocal.detectors.classifier.network_metadata import (
    get_output_labels,
    load_network,
    read_metadata,
)
from esslocal.settings import Count, Table, as_table
from esslocal.utils.arguments import check_count
from esslocal.utils.errors import InputError
from esslocal.utils.native_errors import summarize_error
from esslocal.utils.types import Array, Arrays, Size

DEFAULT_OFFSET = 0.1
"""The fraction of its peak that is subtracted from a class activation map."""
DEFAULT_MIN_SCORE = 0.1
_MAX_STRIDE = 32
"""Input sides are multiples of this, so that the cells of the feature map tile the image."""
_PROBE_SIZE = 256, 192


class Preprocessing(msgspec.Struct, frozen=True):
    """The conversion of a uint8 RGB image to a network's input."""

    mean: tuple[float, ...]
    """One value per input channel, for pixels from 0 to 1. A single channel is grey."""
    std: tuple[float, ...]
    image_size: Count | None
    """The geometric mean of the input's width and height. None keeps the image's size."""
    is_square: bool = False
    """Whether the network takes only `image_size` × `image_size` pixels."""

    def compute_input_size(self, size: Size) -> Size:
        """Return the (width, height) to which an image of `size` is resized."""
        if not self.image_size:
            return size
        step = math.gcd(self.image_size, _MAX_STRIDE)
        ratio = 1 if self.is_square else math.sqrt(size[0] / size[1])
        width, height = (
            step * max(1, round(self.image_size * factor / step)) for factor in (ratio, 1 / ratio)
        )
        return width, height

    def prepare_pixels(self, rgb: Array) -> Array:
        """Return the resized and normalized image, as (height, width, channels) float32."""
        size = self.compute_input_size((rgb.shape[1], rgb.shape[0]))
        interpolation = cv2.INTER_AREA if size[0] < rgb.shape[1] else cv2.INTER_LINEAR
        pixels = cv2.resize(rgb, size, interpolation=interpolation)
        if len(self.mean) == 1:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
        return np.asarray((pixels / 255 - self.mean) / self.std, np.float32)


class _Header(msgspec.Struct):
    """What a model file stores: a reference to the network, but not its weights."""

    source: tuple[str, str, str]
    """The arguments of `locate_pretrained`: the name, the revision and the digest."""
    preprocessing: Preprocessing
    outputs: list[Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(min_length=1)]]
    multi_label: bool
    offset: float | None
    min_score: float | None
    max_boxes: Count


class NetworkDetector(ClassifierDetector):
    """Searches the class activation maps of a network (Zhou et al., 2016).

    A softmax ignores a shift of all its logits, so a class's map is that of its logit less the mean
    logit, unless the network is `multi_label`.

    `outputs` maps each class to the indices of its logits. A class with several has their total
    probability, and the mean of their maps weighted by their probabilities. `source` is as in
    `_Header`, or None for the user's own module.
    """

    min_score: float | None = DEFAULT_MIN_SCORE

    def __init__(
        self,
        network: torch.nn.Module,
        preprocessing: Preprocessing,
        outputs: dict[str, list[int]],
        multi_label: bool,
        source: tuple[str, str, str] | None,
    ) -> None:
        self.network, self.preprocessing, self.source = network, preprocessing, source
        self.classes, self.outputs = list(outputs), list(outputs.values())
        self.multi_label = multi_label
        self.longest = preprocessing.image_size and 4 * preprocessing.image_size

    def compute_activations(
        self, rgb: Array, class_indices: Iterable[int]
    ) -> Iterator[MapActivation]:
        trace = _run_network(self.network, self.preprocessing, rgb)
        logits, size = trace.logits.astype(float), (rgb.shape[1], rgb.shape[0])
        probabilities = expit(logits) if self.multi_label else softmax(logits)
        mean_weights = 0 if self.multi_label else trace.weights.mean(0)
        for class_index in class_indices:
            group = self.outputs[class_index]
            mixture = np.exp(logits[group] - logits[group].max())
            weights = (mixture / mixture.sum()) @ trace.weights[group] - mean_weights
            activation_map = trace.features @ weights.astype(trace.features.dtype)
            probability = (
                probabilities[group].max() if self.multi_label else probabilities[group].sum()
            )
            yield MapActivation(
                weights=activation_map.astype(float),
                offset_unit=max(float(activation_map.max()), 0),
                default_offset=DEFAULT_OFFSET,
                probability=probability,
                size=size,
            )

    def state(self) -> tuple[Table, Arrays]:
        if not self.source:
            return super().state()
        fields = self.outputs, self.multi_label, self.offset, self.min_score, self.max_boxes
        return as_table(_Header(self.source, self.preprocessing, *fields)), {}


def build_network_detector(
    classifier: Any,
    device: str,
    classes: ClassSelection,
    image_size: int | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    multi_label: bool | None = None,
) -> NetworkDetector:
    """Wrap a module, or load a network by name. The arguments are those of `from_classifier`."""
    if image_size is not None:
        check_count("image_size", image_size)
    network, source = classifier, None
    if isinstance(classifier, str):
        files = locate_pretrained(classifier)
        network, metadata = load_network(classifier, files, device)
        name = classifier if files.revision else str(files.config.parent)
        source = name, files.revision, files.digest
    else:
        metadata = read_metadata(network)
    convolutions = (module for module in network.modules() if isinstance(module, torch.nn.Conv2d))
    channel_count = 1 if getattr(next(convolutions, None), "in_channels", 3) == 1 else 3
    statistics = (
        _as_channel_values("mean", mean, metadata.mean, channel_count),
        _as_channel_values("std", std, metadata.std, channel_count),
    )
    side = int(image_size) if image_size else metadata.training_size
    preprocessing = Preprocessing(*statistics, side, metadata.has_fixed_size)
    probe = np.random.default_rng(0).integers(0, 256, (*_PROBE_SIZE[::-1], 3), np.uint8)
    try:
        trace = _run_network(network, preprocessing, probe)
    except InputError:  # For example, its pooling has the fixed kernel of a square image.
        if preprocessing.is_square or not side:
            raise
        preprocessing = Preprocessing(*statistics, side, is_square=True)
        trace = _run_network(network, preprocessing, probe)
    if multi_label is None:
        multi_label = metadata.is_multi_label or trace.ends_in_sigmoid or len(trace.logits) == 1
    outputs = select_classes(classes, *get_output_labels(metadata, len(trace.logits)))
    detector = NetworkDetector(network, preprocessing, outputs, multi_label, source)
    detector.device = device
    return detector


def load_network_detector(classes: list[str], header: Table, device: str) -> NetworkDetector:
    """Rebuild a detector from the header that `NetworkDetector.state` returned."""
    stored = msgspec.convert(header, _Header)
    network, _ = load_network(stored.source[0], locate_pretrained(*stored.source), device)
    outputs = dict(zip(classes, stored.outputs, strict=True))
    detector = NetworkDetector(
        network, stored.preprocessing, outputs, stored.multi_label, stored.source
    )
    detector.offset, detector.min_score = stored.offset, stored.min_score
    detector.max_boxes, detector.device = stored.max_boxes, device
    return detector


def _as_channel_values(
    name: str, value: float | Sequence[float] | None, default: Sequence[float], channel_count: int
) -> tuple[float, ...]:
    """Return the parameter `name` with a value per channel; one channel takes their mean."""
    values = np.ravel(default if value is None else value).astype(float)
    if not (
        len(values) in (1, 3) and np.isfinite(values).all() and (name != "std" or values.all())
    ):
        raise InputError(
            f"{name} must be one or three finite numbers for pixels from 0 to 1, and std must not "
            f"be 0; got {value!r}"
        )
    return tuple(np.resize(values if channel_count == 3 else values.mean(), channel_count).tolist())


def _run_network(network: torch.nn.Module, preprocessing: Preprocessing, rgb: Array) -> HeadTrace:
    pixels = preprocessing.prepare_pixels(rgb)
    try:
        return trace_head(network, pixels)
    except InputError:
        raise
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        shape = 1, pixels.shape[2], *pixels.shape[:2]
        raise InputError(
            f"the network fails on an input of shape {shape} ({summarize_error(error)}); set "
            "image_size to the side of its training images"
        ) from error
