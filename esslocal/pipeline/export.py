"""ONNX export of a model, after verifying that the graph reproduces the model's detections."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from esslocal.box_ops import box_iou
from esslocal.boxes import Detections
from esslocal.formats.model_onnx import OnnxSession, add_metadata, require_runtime
from esslocal.formats.synthetic import paint
from esslocal.model import Model, load_exported_model
from esslocal.samples import ImageSource
from esslocal.utils.errors import InputError, log
from esslocal.utils.files import write_bytes
from esslocal.utils.paths import sample_evenly
from esslocal.utils.types import Array

MAX_VERIFICATION_IMAGES = 8
"""More images make the comparison more reliable, and the export slower."""
_MAX_MEAN_SCORE_DRIFT = 0.04
"""The tolerance on the mean absolute change of the scores. Less keeps more models in float32."""
_MIN_COMPARED_DETECTIONS = 3
"""This many of an image's top detections are compared, even if they are below the threshold."""
_MATCH_IOU_THRESHOLD = 0.5


def export_onnx(
    model: Model, path: Path, images: Sequence[ImageSource] = (), quantize: bool = True
) -> None:
    """Write the fastest ONNX graph whose detections agree with those of `model` to `path`.

    They are compared on evenly spaced `images`, or on synthetic images if there are none. Without
    `quantize`, only float32 weights are tried. Raises an `InputError` if no graph agrees.
    """
    graphs = model.detector.graphs()
    require_runtime()
    images = sample_evenly(images, MAX_VERIFICATION_IMAGES) or _make_synthetic_images()
    log.info("export: tracing the network, which takes about a minute")
    expected = list(model.localize_each(images, -math.inf))
    measure_drift = partial(_measure_score_drift, min_score=model.detector.min_score or 0)
    for weight_type, graph in graphs:
        if weight_type != "float32" and not quantize:
            continue
        header = replace(model, about=model.about | {"weights": weight_type}).get_header()
        content = add_metadata(graph, header)
        actual = load_exported_model(OnnxSession(path, "cpu", content)).localize_each(
            images, -math.inf
        )
        drifts = np.concatenate([*map(measure_drift, expected, actual, strict=True)])
        mean_drift = drifts.sum() / max(len(drifts), 1)
        log.info(
            "export: with %s weights, %d scores change by %.3f on average",
            weight_type,
            len(drifts),
            mean_drift,
        )
        if mean_drift <= _MAX_MEAN_SCORE_DRIFT:
            write_bytes(path, content)
            return
    raise InputError(
        f"{path}: not written, because the exported graph's detections differ from the model's; "
        "upgrade torch and onnxruntime"
    )


def _measure_score_drift(expected: Detections, actual: Detections, min_score: float) -> Array:
    """Return the absolute change of each top score. An unmatched box counts as scoring 0."""
    count = max((expected.scores >= min_score).sum(), _MIN_COMPARED_DETECTIONS)
    top = expected.select(slice(count))
    is_match = box_iou(top.boxes, actual.boxes) > _MATCH_IOU_THRESHOLD
    is_match &= top.labels[:, None] == actual.labels
    return np.asarray(abs((is_match * actual.scores).max(axis=1, initial=0) - top.scores))


def _make_synthetic_images() -> list[Array]:
    rng, boxes = np.random.default_rng(0), np.array([[30, 40, 130, 140], [180, 90, 240, 150]])
    return [paint(size, ["dice", "target"], boxes, rng) for size in ((320, 240), (260, 300))]
