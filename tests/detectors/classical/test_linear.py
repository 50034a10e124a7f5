import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.svm import SVC

from esslocal.detectors.classical.words import linear
from tests.detectors.classical.test_solver import FakeJournal

ERROR_COST = 1000


@pytest.fixture(scope="module")
def histograms():
    """L1-normalized rows over many words, which have a small L2 norm, and the positive mask."""
    rng = np.random.default_rng(0)
    is_positive = np.arange(400) < 100
    counts = rng.poisson(np.where(is_positive[:, None] & (np.arange(1000) < 100), 0.6, 0.5))
    return counts / counts.sum(axis=1, keepdims=True), is_positive


def fit_classifier(rows, is_positive, learner):
    """Return the weights, the bias and the logged messages."""
    journal = FakeJournal()
    weights, bias = linear.fit_classifier(
        csr_array(rows), is_positive, learner, ERROR_COST, journal
    )
    return weights, bias, journal.messages


def test_svm_reaches_the_optimum_of_a_reference_solver(histograms):
    rows, is_positive = histograms

    def compute_objective(weights, bias):
        margins = np.where(is_positive, 1, -1) * (rows @ weights + bias)
        return weights @ weights / 2 + ERROR_COST * np.maximum(1 - margins, 0).sum()

    reference = SVC(C=ERROR_COST, kernel="linear", tol=1e-6).fit(rows, is_positive)
    optimum = compute_objective(reference.coef_[0], reference.intercept_[0])
    weights, bias, messages = fit_classifier(rows, is_positive, "svm")
    assert compute_objective(weights, bias) < 1.01 * optimum
    assert not messages


def test_logistic_regression_reaches_a_zero_gradient(histograms):
    rows, is_positive = histograms
    weights, bias, _ = fit_classifier(rows, is_positive, "logistic")
    probabilities = 1 / (1 + np.exp(-rows @ weights - bias))
    gradient = weights + ERROR_COST * rows.T @ (probabilities - is_positive)
    assert np.linalg.norm(gradient) < 1e-3 * np.linalg.norm(weights)


def test_non_convergence_is_logged(histograms, monkeypatch):
    monkeypatch.setattr(linear, "_MAX_ITERATIONS", 1)
    *_, messages = fit_classifier(*histograms, "svm")
    assert "did not converge" in messages[0]
