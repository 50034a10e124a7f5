"""`from_classifier`: a `Model` that localizes with an existing image classifier."""

import inspect
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from esslocal.backbones.pretrained import require_deep_extra
from esslocal.detectors.classifier.calibration import calibrate_detector
from esslocal.detectors.classifier.class_selection import ClassSelection
from esslocal.detectors.classifier.detector import DEFAULT_MAX_BOXES, ClassifierDetector
from esslocal.detectors.classifier.score_function import FunctionDetector
from esslocal.formats.annotations.class_names import casefold_label
from esslocal.images.sources import parse_image
from esslocal.model import Model
from esslocal.pipeline.in_memory import Labels, build_annotations
from esslocal.samples import ImageSource, Sample
from esslocal.utils.arguments import check_count, check_device, make_argument_error, parse_path
from esslocal.utils.errors import InputError


def from_classifier(
    classifier: Any,
    classes: ClassSelection = None,
    *,
    images: Sequence[ImageSource] | None = None,
    boxes: Sequence[ArrayLike] | None = None,
    labels: Labels | None = None,
    offset: float | None = None,
    min_score: float | None = None,
    max_boxes: int = DEFAULT_MAX_BOXES,
    device: str = "auto",
    **options: Any,
) -> Model:
    """Make a detector that maximizes the score of `classifier` over subwindows, with no training.

    Parameters
    ----------
    classifier
        A PyTorch module that ends in global average pooling and a linear layer, or the Hugging Face
        Hub name or directory of one; a fitted linear or naive Bayes estimator of scikit-learn; or a
        function from a uint8 RGB array to (classes, rows, columns) score maps.
    classes
        The labels or indices of the outputs to localize; a name for every output; or a dictionary
        from a class name to its outputs. The default is all outputs, under their own labels.
    images, boxes, labels
        Labelled examples, as for `train`, on which to choose `offset` and `min_score` unless they
        are given. `labels` may be omitted if there is one class.
    offset
        What is subtracted from each weight before the search, so more gives smaller boxes. Its unit
        is a map's peak, 1 for probability maps, and the weights' standard deviation for points.
    min_score
        The model's score threshold.
    max_boxes
        The limit on the boxes per image and class.
    device
        Where to run a network that is given by name. A module stays on its own device.
    **options
        For a network: `image_size`, the geometric mean of the input's sides; `mean` and `std`, for
        pixels from 0 to 1; and `multi_label`, for sigmoid rather than softmax probabilities.

        For an estimator: `describe`, a function from an RGB array to (n, 2) keypoints and n
        descriptors or word indices; `codebook`, (words, length) centres or a fitted `KMeans`; and
        `normalized`, if the estimator was fitted on histograms that sum to one.
    """
    check_count("max_boxes", max_boxes)
    check_device(device)
    if not (offset is None or (isinstance(offset, Real) and math.isfinite(offset))):
        raise make_argument_error("offset", "a finite number", offset)
    if not (min_score is None or (isinstance(min_score, Real) and min_score < math.inf)):
        raise make_argument_error("min_score", "a number", min_score)
    if (images is None) != (boxes is None) or (images is None and labels is not None):
        raise InputError("calibration needs both images and boxes; to name outputs, use classes")
    build_detector = _select_builder(classifier, device)
    accepted = [name for name in inspect.signature(build_detector).parameters if name != "classes"]
    if unknown := sorted(set(options) - set(accepted)):
        raise InputError(
            f"{unknown[0]} is not an option for a classifier of type {type(classifier).__name__}; "
            f"its options are {', '.join([*accepted, 'offset', 'min_score', 'max_boxes'])}"
        )
    detector = build_detector(classes, **options)
    detector.offset, detector.max_boxes = None if offset is None else float(offset), int(max_boxes)
    if images is not None and boxes is not None:
        calibrate_detector(detector, _build_samples(images, boxes, labels, detector.classes))
    if min_score is not None:
        detector.min_score = None if min_score == -math.inf else float(min_score)
    return Model(detector)


@contextmanager
def open_classifier_file(name: str, classes: Sequence[str] | None, device: str) -> Iterator[Path]:
    """Yield a temporary model file for the network `name`, for workflows that take a model path."""
    with tempfile.TemporaryDirectory(prefix="esslocal-") as directory:
        from_classifier(name, classes, device=device).save(path := Path(directory, "model.npz"))
        yield path


def _select_builder(classifier: Any, device: str) -> Callable[..., ClassifierDetector]:
    """Return a function from `classes` and options to the detector for this kind of classifier."""
    if isinstance(classifier, str | os.PathLike):
        path = parse_path("classifier", classifier)
        if path.is_file():
            raise InputError(
                f"{path}: a classifier is a Hub name or a directory with config.json and "
                "model.safetensors, not a file; for an esslocal model, use --model or load_model"
            )
        classifier = str(path) if path.is_dir() else os.fspath(classifier)
        require_deep_extra()
    torch = sys.modules.get("torch")
    if isinstance(classifier, str) or (torch and isinstance(classifier, torch.nn.Module)):
        from esslocal.detectors.classifier.network import build_network_detector

        return partial(build_network_detector, classifier, device)
    if isinstance(classifier, type):
        raise make_argument_error("classifier", "an instance, not a class", classifier)
    if hasattr(classifier, "get_params"):
        from esslocal.detectors.classifier.estimator import EstimatorDetector

        return partial(EstimatorDetector, classifier)
    if callable(classifier):
        return partial(FunctionDetector, classifier)
    expected = "a PyTorch module or its name, a scikit-learn estimator, or a function"
    raise make_argument_error("classifier", expected, classifier)


def _build_samples(
    images: Sequence[ImageSource],
    boxes: Sequence[ArrayLike],
    labels: Labels | None,
    classes: list[str],
) -> list[Sample]:
    """Validate the calibration examples, and return them with labels that index `classes`."""
    if labels is None and len(classes) > 1:
        raise InputError(f"boxes need labels, since the model has {len(classes)} classes")
    if isinstance(images, str | os.PathLike):
        raise make_argument_error("images", "a list of images", images)
    annotations = build_annotations(len(images), boxes, classes[0] if labels is None else labels)
    gt_labels = {label for annotation in annotations for label in annotation.labels}
    known_labels = set(map(casefold_label, classes))
    if unknown := sorted(label for label in gt_labels if casefold_label(label) not in known_labels):
        raise InputError(
            f"labels has {unknown[0]!r}, which is not among the model's classes; remove its boxes, "
            f"or give classes={{{unknown[0]!r}: [the classifier's outputs for it]}}"
        )
    samples = [
        Sample.from_image(parse_image(image, f"images[{index}]")).with_annotation(
            annotation, classes, index
        )
        for index, (image, annotation) in enumerate(zip(images, annotations, strict=True))
    ]
    if not any(len(sample.boxes) for sample in samples):
        raise InputError("calibration needs at least one box inside its image")
    return samples
