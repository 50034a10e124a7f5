"""Platt scaling of detection scores, so that one score threshold suits every class.

With parameters p, a raw score s of class k becomes σ(p[0] · logit s + p[1] + p[2 + k]). An L2
penalty pulls p towards the identity mapping, which dominates if the validation split is small.
"""

from typing import Protocol

import numpy as np

from esslocal.box_ops import is_mostly_inside
from esslocal.boxes import Annotation, Detections
from esslocal.scoring.evaluate import match
from esslocal.utils.types import Array

_MIN_FIT_SCORE = 0.02
"""Detections with lower scores are so numerous that they would dominate the fit."""


class GroundTruth(Protocol):
    """The annotated objects and ignored regions of one image, as in a `Sample`."""

    @property
    def labels(self) -> Array: ...
    @property
    def boxes(self) -> Array: ...
    @property
    def difficult(self) -> Array: ...
    @property
    def ignored(self) -> Array: ...


def make_identity_parameters(class_count: int) -> Array:
    """Return the (class_count + 2,) parameters that leave every score unchanged."""
    return np.array([1.0] + [0.0] * (class_count + 1))


def match_detections(
    ground_truth: GroundTruth, labels: Array, scores: Array, boxes: Array
) -> Array:
    """Match one image's detections to its ground truth by the VOC2010 protocol.

    `labels` and `scores` are (n,) and `boxes` is (n, 4). Returns a row of (class index, score,
    true positive flag) per detection, except those on difficult objects or in ignored regions.
    """
    is_counted = ~is_mostly_inside(boxes, ground_truth.ignored)
    detections = Detections.of(labels.astype(str), scores, boxes, "image").select(is_counted)
    gt_labels = tuple(ground_truth.labels.astype(str))
    annotation = Annotation("image", gt_labels, ground_truth.boxes, ground_truth.difficult)
    tables = [np.empty((0, 3))]
    for label in np.unique(labels):
        matching = match(detections, [annotation], str(label), "voc2010")
        columns = np.full(len(matching.scores), label), matching.scores, matching.true
        tables.append(np.column_stack(columns)[~matching.ignored])
    return np.vstack(tables)


def fit_parameters(
    labels: Array, scores: Array, true_positive: Array, class_count: int, prior: Array | None = None
) -> Array:
    """Fit the (class_count + 2,) parameters to the columns of `match_detections`.

    This is logistic regression by Newton steps, with the Hessian's upper bound XᵀX / 4. The
    penalty is centred on the parameters `prior`, by default the identity.
    """
    keep = scores >= _MIN_FIT_SCORE
    design = _build_design_matrix(labels[keep], scores[keep], class_count)
    l2_penalty = np.array([10.0, 1.0] + [3.0] * class_count)
    hessian_bound = design.T @ design / 4 + np.diag(l2_penalty)
    parameters = prior = make_identity_parameters(class_count) if prior is None else prior
    for _ in range(100):
        residuals = _apply_sigmoid(design @ parameters) - true_positive[keep]
        gradient = design.T @ residuals + l2_penalty * (parameters - prior)
        parameters = parameters - np.linalg.solve(hessian_bound, gradient)
    return np.append(max(parameters[0], 0.1), parameters[1:])  # A positive slope keeps the ranking.


def calibrate_scores(parameters: Array, labels: Array, scores: Array) -> Array:
    """Return the (n,) calibrated probabilities for (n,) class indices and raw scores in [0, 1]."""
    return _apply_sigmoid(_build_design_matrix(labels, scores, len(parameters) - 2) @ parameters)


def _build_design_matrix(labels: Array, scores: Array, class_count: int) -> Array:
    """Return a row of (logit, 1, one-hot class) per detection."""
    clipped = np.clip(scores.astype(np.float64), 1e-9, 1 - 1e-9)
    logits = np.log(clipped / (1 - clipped))
    return np.column_stack([logits, np.ones(len(logits)), np.eye(class_count)[labels]])


def _apply_sigmoid(logits: Array) -> Array:
    return np.asarray((1 + np.tanh(logits / 2)) / 2)
