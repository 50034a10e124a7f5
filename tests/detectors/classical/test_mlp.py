import numpy as np
import pytest

from esslocal.detectors import calibration
from esslocal.detectors.classical import mlp


def test_gradients_equal_finite_differences():
    rng = np.random.default_rng(0)
    box_deltas = np.where(rng.random((9, 1)) < 0.3, np.nan, rng.normal(size=(9, 4)))
    batch = mlp.Batch(rng.normal(size=(9, 5)), rng.dirichlet([1, 1, 1], 9), box_deltas)
    shapes = {"weights0": (6, 5), "biases0": 6, "weights1": (7, 6), "biases1": 7}
    parameters = {name: rng.normal(size=shape) for name, shape in shapes.items()}

    def compute_loss(name, offset):
        outputs = mlp.forward(parameters | {name: parameters[name] + offset}, batch.inputs)
        errors = np.abs(np.nan_to_num(outputs[:, 3:] - box_deltas))
        huber = np.where(errors < 0.25, errors**2, errors / 2 - 1 / 16)
        cross_entropy = -np.sum(batch.class_targets * np.log(mlp.softmax(outputs[:, :3])))
        return (huber.sum() + cross_entropy) / 9

    for name, gradient in mlp.compute_gradients(parameters, batch, 0, rng).items():
        offset = rng.normal(size=gradient.shape) * 1e-6
        difference = compute_loss(name, offset) - compute_loss(name, -offset)
        assert np.sum(gradient * offset) == pytest.approx(difference / 2, rel=1e-5)


def test_calibrated_scores_equal_the_true_positive_probability():
    rng = np.random.default_rng(0)
    labels, logits = rng.integers(0, 2, 20_000), rng.normal(0, 1.5, 20_000)
    expected = 1 / (1 + np.exp(-(0.5 * logits - labels)))
    scores = 1 / (1 + np.exp(-logits))
    parameters = calibration.fit_parameters(labels, scores, rng.random(20_000) < expected, 2)
    calibrated = calibration.calibrate_scores(parameters, labels, scores)
    assert calibrated == pytest.approx(expected, abs=0.03)
    without_detections = calibration.fit_parameters(labels[:0], scores[:0], scores[:0], 2)
    assert without_detections == pytest.approx(calibration.make_identity_parameters(2))
