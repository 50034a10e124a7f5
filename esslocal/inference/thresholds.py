"""Selection of detections by class, with a score threshold for each class."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real

import numpy as np

from esslocal.boxes import Detections
from esslocal.formats.annotations.class_names import casefold_label
from esslocal.utils.arguments import make_argument_error, parse_names
from esslocal.utils.errors import InputError

MinScore = float | Mapping[str, float] | None
"""One threshold, or thresholds by class with `*` for all other classes. None is the model's."""
ClassNames = str | Iterable[str] | None
"""One class name or several. None selects all classes."""


def resolve_thresholds(
    model_classes: Sequence[str], default: float | None, min_score: MinScore, classes: ClassNames
) -> dict[str, float]:
    """Return the score threshold of each of `model_classes`; infinity for those not in `classes`.

    `default` is the model's threshold, or None if it keeps every detection.
    """
    requested: dict[str, float] = {}
    if min_score is not None:
        requested = dict(min_score) if isinstance(min_score, Mapping) else {"*": min_score}
    for name, value in requested.items():
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not (isinstance(name, str) and is_number) or math.isnan(value):
            expected = "a number, or a dictionary of numbers by class name"
            raise make_argument_error("min_score", expected, min_score)
    fallback = requested.pop("*", default)
    thresholds = dict.fromkeys(model_classes, -math.inf if fallback is None else float(fallback))
    labels = _match_class_names("min_score", [*requested], model_classes)
    if len(set(labels)) < len(labels):
        raise InputError(f"min_score names the class {max(labels, key=labels.count)!r} twice")
    thresholds |= zip(labels, map(float, requested.values()), strict=True)
    excluded_classes = thresholds.keys() - set(select_classes(model_classes, classes))
    return thresholds | dict.fromkeys(excluded_classes, math.inf)


def select_classes(model_classes: Sequence[str], classes: ClassNames) -> list[str]:
    """Return those of `model_classes` that `classes` names, in the model's order."""
    if classes is None:
        return list(model_classes)
    selected = set(_match_class_names("classes", parse_names("classes", classes), model_classes))
    return [label for label in model_classes if label in selected]


def _match_class_names(
    parameter: str, names: Sequence[str], model_classes: Sequence[str]
) -> list[str]:
    """Return each of `names` as `model_classes` spells it. An error names `parameter`."""
    if not set(names).difference(model_classes):
        return list(names)
    label_by_key = {casefold_label(label): label for label in model_classes}
    for name in names:
        if casefold_label(name) not in label_by_key:
            raise InputError(
                f"{parameter}: the model has no class {name!r}; choose among "
                + ", ".join(model_classes)
            )
    return [label_by_key[casefold_label(name)] for name in names]


def apply_thresholds(detections: Detections, thresholds: Mapping[str, float]) -> Detections:
    """Keep the detections whose score reaches their class's value in `thresholds`."""
    row_thresholds = np.array([thresholds.get(label, -math.inf) for label in detections.labels])
    return detections.select(detections.scores >= row_thresholds)
