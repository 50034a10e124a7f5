import cv2
import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import BernoulliNB, GaussianNB, MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler
from sklearn.svm import SVC, LinearSVC

import esslocal
from esslocal.box_ops import contains_points
from esslocal.utils.errors import InputError
from tests.search.naive import all_boxes

GREY_CODEBOOK = np.arange(6.0)[:, None] * 40
SEEDED_RNG = np.random.default_rng(0)
TRAINING_TARGETS = np.arange(60) % 2
TRAINING_HISTOGRAMS = SEEDED_RNG.poisson(
    np.where(TRAINING_TARGETS[:, None], [2, 2, 1, 0.3, 0.3, 1], [0.3, 0.3, 1, 2, 2, 1])
)
WORD_MAP = SEEDED_RNG.integers(3, 5, (5, 6))
WORD_MAP[1:4, 2:4] = SEEDED_RNG.integers(0, 2, (3, 2))
TEST_IMAGE = (40 * WORD_MAP).astype(np.uint8)
Y, X = np.indices(WORD_MAP.shape).reshape(2, -1)


def describe_pixels(rgb):
    return np.column_stack([X, Y]) + 0.5, rgb[Y, X, :1]


def compute_decisions(estimator, boxes):
    histograms = [np.bincount(WORD_MAP.ravel(), contains_points(box, X, Y), 6) for box in boxes]
    if hasattr(estimator, "decision_function"):
        return estimator.decision_function(histograms)
    return np.diff(estimator.predict_log_proba(histograms))[:, 0]


@pytest.mark.parametrize(
    "estimator",
    [
        LinearSVC(random_state=0),
        SVC(kernel="linear"),
        make_pipeline(StandardScaler(), LogisticRegression()),
        MultinomialNB(),
        BernoulliNB(),
    ],
)
def test_the_box_maximizes_the_decision_function(estimator):
    estimator.fit(TRAINING_HISTOGRAMS, TRAINING_TARGETS)
    model = esslocal.from_classifier(estimator, describe=describe_pixels, codebook=GREY_CODEBOOK)
    best = next(iter(model.localize(TEST_IMAGE)))
    expected = compute_decisions(estimator, all_boxes(6, 5)).max()
    assert (best.score, *compute_decisions(estimator, [best.box])) == pytest.approx([expected] * 2)
    assert best.label == "object"


def test_keypoints_codebooks_and_word_indices_are_equivalent():
    estimator = MultinomialNB().fit(
        TRAINING_HISTOGRAMS, np.array(["background", "cat"])[TRAINING_TARGETS]
    )
    keypoints = [cv2.KeyPoint(float(x), float(y), 1) for x, y in zip(X, Y, strict=True)]
    kmeans = KMeans(6, init=GREY_CODEBOOK, n_init=1).fit(GREY_CODEBOOK)
    models = [
        esslocal.from_classifier(estimator, describe=describe, codebook=codebook)
        for describe, codebook in (
            (describe_pixels, GREY_CODEBOOK),
            (lambda rgb: (keypoints, rgb[Y, X, :1]), kmeans),
            (lambda _: (X, Y, WORD_MAP.ravel()), None),
            (lambda _: (X, Y, np.eye(6)[WORD_MAP.ravel()]), None),
        )
    ]
    first, *others = (list(model.localize(TEST_IMAGE)) for model in models)
    assert (models[0].classes, first[0].box) == (["cat"], (2, 1, 4, 4))
    assert others == [first] * 3
    assert not len(
        esslocal.from_classifier(estimator, describe=lambda _: ((), None)).localize(TEST_IMAGE)
    )


def test_normalized_histograms_add_the_intercept_to_each_point():
    histograms = TRAINING_HISTOGRAMS / TRAINING_HISTOGRAMS.sum(1, keepdims=True)
    estimator = LinearSVC(random_state=0).fit(histograms, TRAINING_TARGETS)
    options = {"describe": describe_pixels, "codebook": GREY_CODEBOOK, "normalized": True}
    best = next(iter(esslocal.from_classifier(estimator, "cat", **options).localize(TEST_IMAGE)))
    counts = np.bincount(WORD_MAP.ravel(), contains_points(best.box, X, Y), 6)
    [decision] = estimator.decision_function([counts / counts.sum()])
    assert (best.label, best.score) == ("cat", pytest.approx(counts.sum() * decision))


def test_numbers_select_the_values_of_classes():
    estimator = LogisticRegression().fit(TRAINING_HISTOGRAMS, np.arange(60) % 3 + 1)
    model = esslocal.from_classifier(estimator, {"cat": 1}, describe=describe_pixels)
    assert model.detector.weights[0] == pytest.approx(estimator.coef_[0])


@pytest.mark.parametrize(
    ("estimator", "codebook", "message"),
    [
        (SVC(), GREY_CODEBOOK, "SVC: its decision function is not linear"),
        (GaussianNB(), GREY_CODEBOOK, "not linear"),
        (make_pipeline(Normalizer(), LinearSVC()), GREY_CODEBOOK, "not linear"),
        (RandomForestClassifier(2), GREY_CODEBOOK, "no decision function"),
        (LinearSVC(), GREY_CODEBOOK[:4], "a row for each of the estimator's 6 features"),
        (LinearSVC(), np.ones((6, 2)), "does not fit the descriptors"),
        (LinearSVC(), None, "give their codebook"),
    ],
)
def test_an_unsuitable_estimator_or_codebook_is_refused(estimator, codebook, message):
    options = {"describe": describe_pixels, "codebook": codebook}
    with pytest.raises(InputError, match=message):
        esslocal.from_classifier(
            estimator.fit(TRAINING_HISTOGRAMS, TRAINING_TARGETS), **options
        ).localize(TEST_IMAGE)
