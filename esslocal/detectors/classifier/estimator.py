"""Localization with a scikit-learn classifier of histograms of local features (the report's §6.1).

If the decision function is affine in the histogram, it is a sum of one weight per point.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from esslocal import search
from esslocal.detectors.classifier.activations import BinaryActivation, PointActivation
from esslocal.detectors.classifier.class_selection import (
    ClassSelection,
    make_default_labels,
    select_classes,
)
from esslocal.detectors.classifier.detector import ClassifierDetector
from esslocal.features.kmeans import assign_words
from esslocal.utils.arrays import to_numpy
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array

Describer = Callable[[Array], tuple[Any, ...]]
"""Maps a uint8 RGB image to its keypoints and their descriptors."""
_PROBE_BLOCK_ELEMENTS = 2**22
"""The size of each dense block of unit histograms that an estimator is evaluated on."""


class AffineModel(NamedTuple):
    """A decision function `weights` · histogram + `biases`, with one row per output."""

    weights: Array
    biases: Array
    is_binary: bool
    """Whether the counts are first clipped to 1, as by `BernoulliNB`."""


class EstimatorDetector(ClassifierDetector):
    """Searches the points of `describe`, weighted by `estimator`. See `from_classifier`."""

    min_score: float | None = 0.0
    offset_candidates = np.arange(-10, 21) / 20

    def __init__(
        self,
        estimator: Any,
        classes: ClassSelection,
        describe: Describer | None = None,
        codebook: Any = None,
        normalized: bool = False,
    ) -> None:
        if not callable(describe):
            raise InputError(
                "an estimator needs describe, a function from an RGB array to its keypoints and "
                f"their descriptors; got {describe!r}"
            )
        model = extract_affine_model(estimator)
        outputs = _select_outputs(estimator, classes, len(model.weights))
        self.classes, self.is_binary = list(outputs), model.is_binary
        self.weights = np.array([model.weights[group].mean(0) for group in outputs.values()])
        self.biases = np.array([model.biases[group].mean() for group in outputs.values()])
        self.describe, self.codebook, self.normalized = describe, codebook, normalized
        centres = getattr(codebook, "cluster_centers_", codebook)
        if not (centres is None or hasattr(centres, "predict")):
            shape, word_count = to_numpy(centres).shape, self.weights.shape[1]
            if len(shape) != 2 or shape[0] != word_count:
                raise InputError(
                    f"codebook must have a row for each of the estimator's {word_count} features; "
                    f"got the shape {shape}"
                )

    def compute_activations(
        self, rgb: Array, class_indices: Iterable[int]
    ) -> Iterator[PointActivation]:
        x, y, descriptors = _unpack_features(self.describe(rgb.copy()))
        if len(x) and self.codebook is not None:
            descriptors = self._assign_words(descriptors)
        has_words, feature_count = descriptors.ndim == 1, self.weights.shape[1]
        if not has_words and (self.is_binary or descriptors.shape[1:] != (feature_count,)):
            raise InputError(
                f"the estimator takes histograms of {feature_count} words, but describe returned "
                f"descriptors of shape {descriptors.shape}; give their codebook"
            )
        size = width, height = rgb.shape[1], rgb.shape[0]
        x, y = np.where(x == width, width - 1, x), np.where(y == height, height - 1, y)
        points = search.Words(x, y, descriptors if has_words else np.zeros(len(x), int), size)
        points.check_vocabulary(feature_count)
        for class_index in class_indices:
            class_weights, bias = self.weights[class_index], self.biases[class_index]
            weights = class_weights[points.words] if has_words else descriptors @ class_weights
            if self.normalized:  # w · h / n + b has the sign of Σ (w + b) over the n points.
                weights, bias = weights + bias, 0.0
            yield (BinaryActivation if self.is_binary else PointActivation)(
                weights=weights,
                offset_unit=weights.std() if len(weights) else 0.0,
                bias=bias,
                points=points,
            )

    def _assign_words(self, descriptors: Array) -> Array:
        centres = to_numpy(getattr(self.codebook, "cluster_centers_", self.codebook))
        try:
            if not hasattr(self.codebook, "predict"):
                return assign_words(descriptors, centres)
            # `KMeans.predict` accepts only the dtype that it was fitted on.
            dtype = centres.dtype if centres.dtype.kind == "f" else descriptors.dtype
            return to_numpy(self.codebook.predict(descriptors.astype(dtype)))
        except ValueError as error:
            raise InputError(
                f"codebook does not fit the descriptors of describe: {error}"
            ) from None


def extract_affine_model(estimator: Any) -> AffineModel:
    """Recover the weights of a fitted estimator, pipeline or search from its decision function.

    The function is evaluated on the unit histograms, and the result is verified on random ones. A
    binary classifier gives a row per class, the first being the negation of the second.
    """
    name = type(estimator).__name__
    if not (feature_count := getattr(estimator, "n_features_in_", 0)):
        raise InputError(f"the estimator {name} is not fitted; call its fit method first")
    decide = _get_decision_function(estimator)
    biases = decide(np.zeros((1, feature_count)))[0]
    units = scipy.sparse.eye_array(feature_count, format="csr")
    try:
        weights = decide(units) - biases
    except TypeError, ValueError:  # The estimator takes only dense input.
        step = max(1, _PROBE_BLOCK_ELEMENTS // feature_count)
        blocks = (units[start : start + step].toarray() for start in range(0, feature_count, step))
        weights = np.vstack([decide(block) for block in blocks]) - biases
    counts = np.random.default_rng(0).integers(0, 4, (16, feature_count)).astype(float)
    decisions = decide(counts)
    for is_binary, histograms in (False, counts), (True, counts.clip(max=1)):
        tolerance = 1e-6 * (histograms @ np.abs(weights) + np.abs(biases))
        if (np.abs(histograms @ weights + biases - decisions) <= tolerance).all():
            if len(biases) == 1 and len(getattr(estimator, "classes_", ())) == 2:
                weights, biases = np.hstack([-weights, weights]), np.hstack([-biases, biases])
            return AffineModel(weights.T, biases, is_binary)
    raise _make_estimator_error(name, "its decision function is not linear in the histogram")


def _get_decision_function(estimator: Any) -> Callable[[Any], Array]:
    """Return a function from (n, features) histograms to (n, outputs) decision values."""
    final_step, transformers = getattr(estimator, "best_estimator_", estimator), None
    if hasattr(final_step, "steps"):
        final_step, transformers = final_step[-1], final_step[:-1]

    def compute_decisions(histograms: Any) -> Array:
        inputs = transformers.transform(histograms) if transformers else histograms
        if hasattr(final_step, "decision_function"):
            return np.asarray(final_step.decision_function(inputs)).reshape(inputs.shape[0], -1)
        joint = np.asarray(final_step.predict_joint_log_proba(inputs))
        # Each class's log-odds against the geometric mean of the others, which stays linear.
        return np.asarray(joint - (joint.sum(1, keepdims=True) - joint) / (joint.shape[1] - 1))

    if not any(
        hasattr(final_step, name) for name in ("decision_function", "predict_joint_log_proba")
    ):
        raise _make_estimator_error(type(final_step).__name__, "it has no decision function")
    return compute_decisions


def _make_estimator_error(name: str, reason: str) -> InputError:
    return InputError(
        f"cannot localize with {name}: {reason}. Use a linear model such as LinearSVC or "
        "LogisticRegression, or MultinomialNB, ComplementNB or BernoulliNB"
    )


def _select_outputs(estimator: Any, classes: Any, output_count: int) -> dict[str, list[int]]:
    """Select classes like `select_classes`, but omit the negative class and `background`."""
    values = to_numpy(getattr(estimator, "classes_", make_default_labels(output_count)))
    labels, has_names = list(map(str, values)), values.dtype.kind in "OU"
    if len(labels) == 2 and not has_names:
        is_single = isinstance(classes, list | tuple) and len(classes) == 1
        name = classes[0] if is_single else "object" if classes is None else classes
        if isinstance(name, str) and name not in labels:
            return {name: [1]}
    if isinstance(classes, list | tuple):  # A number is a value of `classes_`, not its index.
        classes = list(map(str, classes))
    elif isinstance(classes, Mapping):
        classes = {name: list(map(str, np.ravel(group))) for name, group in classes.items()}
    elif classes is None:
        classes = [label for label in labels if label.casefold() != "background"]
        return select_classes(classes, labels)
    return select_classes(classes, labels, has_names)


def _unpack_features(features: Any) -> tuple[Array, Array, Array]:
    """Return x, y and descriptors from `(keypoints, descriptors)` or `(x, y, descriptors)`."""
    if not (isinstance(features, tuple | list) and len(features) in (2, 3)):
        raise InputError(
            f"describe must return (keypoints, descriptors); got a {type(features).__name__}"
        )
    if not len(features[0]):  # OpenCV then returns None for the descriptors.
        return np.empty(0), np.empty(0), np.empty(0, int)
    if len(features) == 3:
        coordinates = np.column_stack([to_numpy(values) for values in features[:2]])
    elif hasattr(features[0][0], "pt"):
        coordinates = np.array([keypoint.pt for keypoint in features[0]])
    else:
        coordinates = to_numpy(features[0])
    descriptors = to_numpy(features[-1])
    if descriptors.ndim not in (1, 2) or coordinates.shape != (len(descriptors), 2):
        raise InputError(
            "describe must return (n, 2) keypoints (x, y) and n descriptors; got the shapes "
            f"{coordinates.shape} and {descriptors.shape}"
        )
    return coordinates[:, 0], coordinates[:, 1], descriptors
