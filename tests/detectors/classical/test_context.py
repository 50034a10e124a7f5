import numpy as np
import pytest

from esslocal import config
from esslocal.detectors.classical.box_prior import build_prior_quality
from esslocal.detectors.classical.encoded_samples import EncodedSample
from esslocal.detectors.classical.search_grid import SearchGrid
from esslocal.detectors.classical.words import kernels, structured
from esslocal.detectors.classical.words.context import fit_global_context
from esslocal.detectors.classical.words.problem import NO_OBJECT, LocalizationProblem
from esslocal.detectors.classical.words.qualities import build_word_quality, deduplicate_words
from esslocal.features.encoding import EncodedFeatures, ImageFeatures
from esslocal.search import maximise
from esslocal.search.qualities.linear import DEFAULT_THETA
from tests.detectors.classical.test_solver import FakeJournal
from tests.search.naive import all_boxes


def make_example(rng, object_count):
    """Make an image in which word 0 of the first feature type marks the object, if there is one."""
    top_left = rng.integers(0, 3, 2) * 10
    box, xy = np.array([[*top_left, *(top_left + 20)]], float), rng.random((2, 80, 2)) * 50
    is_on_object = object_count & ((box[0, :2] <= xy[0]) & (xy[0] < box[0, 2:])).all(axis=1)
    words, noise = np.where(is_on_object, 0, rng.integers(1, 4, 80)), rng.integers(0, 4, 80)
    encodings = (
        EncodedFeatures(xy[0], words, np.empty(0), 4),
        EncodedFeatures(xy[1, :6], noise[:6], np.empty(0), 4),
    )
    return EncodedSample(
        np.zeros(object_count, int),
        box[:object_count],
        np.zeros(object_count, bool),
        lambda: ImageFeatures((50, 50), encodings),
    )


@pytest.fixture(scope="module")
def examples():
    rng = np.random.default_rng(0)
    return [make_example(rng, index % 2) for index in range(40)]


def make_problem(examples, *overrides):
    """Return a problem and random weights for it."""
    overrides = ["structured.lattice=5", "structured.thinning=4", *overrides]
    settings = config.load_config("talk", overrides)
    feature_indices = (0, 1) if settings.structured.has_context else ()
    contexts = [fit_global_context(examples, examples, index) for index in feature_indices]
    problem = LocalizationProblem(examples, 0, settings, contexts)
    weights = np.random.default_rng(1).normal(size=problem.dimension) * problem.variances**0.5
    weights[-5:-1] = np.abs(weights[-5:-1])  # The prior's weights must not be negative.
    return problem, weights.astype(np.float32)


@pytest.mark.parametrize(
    "override", ["structured.levels=3", "structured.beta=absent", "structured.restriction=chi2"]
)
def test_training_finds_the_most_violated_constraint(examples, override):
    problem, weights = make_problem(examples, override)

    def compute_violation(index, label):
        score = problem.compute_features(index, {label: 1}) @ weights
        return problem.compute_loss(index, label) + score

    for index in range(4):
        expected = max(compute_violation(index, label) for label in [*all_boxes(5, 5), NO_OBJECT])
        actual = compute_violation(index, problem.find_most_violated(index, weights))
        assert actual == pytest.approx(expected, abs=1e-3)


def test_inference_scores_boxes_as_training_does(examples):
    problem, weights = make_problem(examples)
    arrays, grid = problem.unpack_weights(weights), SearchGrid.from_image_size((50, 50), 5)
    prior = build_prior_quality(arrays["prior"], (5, 5))
    for index, example in enumerate(examples[:8]):
        words = deduplicate_words(example.load_features(), grid, 4)
        result = maximise(build_word_quality(words, arrays, DEFAULT_THETA) + prior)
        constant = arrays["bias"] + arrays["scene"] @ problem.images[index].global_features
        _, score = problem.find_best_box(index, weights)
        assert score == pytest.approx(result.score + constant, abs=1e-4)


def test_features_are_linear_in_the_mixture(examples):
    problem, _ = make_problem(examples)
    mixture = {(0, 1, 3, 4): 0.7, (2, 2, 5, 3): -1.0, NO_OBJECT: 0.3}
    expected = sum(
        coefficient * problem.compute_features(1, {label: 1})
        for label, coefficient in mixture.items()
    )
    assert problem.compute_features(1, mixture) == pytest.approx(expected, abs=1e-4)


def test_kernel_kinds_have_equal_norms_on_ground_truth_boxes(examples):
    problem, _ = make_problem(examples, "structured.prior=false")
    features = [
        problem.compute_features(index, {problem.get_target(index): 1})
        for index in np.flatnonzero(problem.is_positive)
    ]
    scaled_squares = np.mean(np.square(features), axis=0) * problem.variances
    norms = np.bincount(problem.kernel_kinds[problem.kernel_indices[:-1]], scaled_squares[:-1])
    assert norms == pytest.approx([4, 4, 4], rel=0.01)  # Two feature types, two pyramid levels.


def test_deduplication_keeps_one_occurrence_of_a_word_per_cell(examples):
    def list_occurrences(deduplication_grid):
        grid = SearchGrid.from_image_size((50, 50))
        words = deduplicate_words(examples[1].load_features(), grid, deduplication_grid)
        return [*zip(words.words, words.x // 10, words.y // 10, strict=True)]

    original, deduplicated = list_occurrences(0), list_occurrences(5)
    assert len(deduplicated) < len(original)
    assert sorted(deduplicated) == sorted({*original})


def test_learning_raises_the_weight_of_a_discriminative_global_context():
    rng = np.random.default_rng(0)
    labels = np.arange(60) % 2  # The objects of both classes have the same words.
    examples = [make_example(rng, 1)._replace(labels=labels[[index]]) for index in range(60)]
    contexts = [{"embedded": np.eye(2)[labels], "projection": np.eye(2)}] * 2
    settings = config.load_config("talk", ["structured.lattice=5", "structured.weights=[1, 1, 1]"])
    beta = structured.fit_localizer(examples, 0, settings, contexts, FakeJournal())["beta"]
    assert beta[2] > beta[0] > beta[1]  # The local context is noise.


def test_feature_map_reproduces_the_kernel():
    counts = np.random.default_rng(0).poisson(2, (12, 30)).astype(np.float32)
    kernel, histograms = kernels.fit_feature_map(counts), counts / counts.sum(axis=1, keepdims=True)
    differences, sums = histograms[:, None] - histograms, histograms[:, None] + histograms
    chi2 = (differences**2 / (sums + 1e-12)).sum(axis=2)
    features = np.array([kernels.embed_histogram(kernel, row) for row in counts])
    assert features @ features.T == pytest.approx(np.exp(-chi2 / chi2.mean()), abs=1e-4)
