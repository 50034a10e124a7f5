import itertools
from unittest.mock import Mock

import numpy as np
import pytest

from esslocal import config
from esslocal.detectors.classical.encoded_samples import EncodedSample
from esslocal.detectors.classical.words import boosting, mining
from esslocal.detectors.classical.words.mining import (
    BELOW_EDGE,
    RIGHT_EDGE,
    MinedPattern,
    Transactions,
    mine_patterns,
)
from esslocal.detectors.classical.words.patterns import (
    build_pattern_quality,
    decode_pattern,
    encode_patterns,
)
from esslocal.features.encoding import EncodedFeatures, ImageFeatures
from esslocal.search import Words, maximise
from esslocal.search.qualities.patterns import find_matches
from tests.detectors.classical.test_solver import FakeJournal

VOCABULARY_SIZE = 5


def enumerate_patterns(max_length):
    for length in range(1, max_length + 1):
        yield from map(MinedPattern, itertools.combinations(range(VOCABULARY_SIZE), length))
        for words in itertools.permutations(range(VOCABULARY_SIZE), length) if length > 1 else ():
            for edges in itertools.product((RIGHT_EDGE, BELOW_EDGE), repeat=length - 1):
                yield MinedPattern(words, edges)


def contains_pattern(box, pattern):
    """Test by brute force every choice of a point for each word."""
    points = np.column_stack([box.x, box.y]).tolist()
    points_by_node = [
        [points[index] for index in np.flatnonzero(box.words == word)] for word in pattern.words
    ]
    return any(
        all(path[node][axis] < path[node + 1][axis] for node, axis in enumerate(pattern.edges))
        for path in itertools.product(*points_by_node)
    )


def make_random_words(rng, count):
    x, y = rng.integers(4, size=(2, count))
    return Words(x, y, rng.integers(VOCABULARY_SIZE, size=count), (4, 4))


@pytest.mark.parametrize("seed", range(12))
def test_mining_equals_brute_force(seed):
    rng = np.random.default_rng(seed)
    boxes = [make_random_words(rng, count) for count in rng.integers(0, 11, 14)]
    weights, max_count = rng.integers(-9, 10, 14), [1, 7, 1000][seed % 3]
    length_weights = [(1, 1, 1), (1, 0.75, 0.5), (1, 0.5), (1,)][seed % 4]
    gains = {
        pattern: length_weights[len(pattern.words) - 1]
        * abs(weights @ [contains_pattern(box, pattern) for box in boxes])
        for pattern in enumerate_patterns(len(length_weights))
    }
    excluded = {pattern for pattern in gains if rng.random() < 0.3}
    eligible_gains = [gain for pattern, gain in gains.items() if gain and pattern not in excluded]
    expected = sorted(eligible_gains, reverse=True)[:max_count]
    transactions = Transactions(boxes, VOCABULARY_SIZE)
    mined = mine_patterns(transactions, weights, max_count, length_weights, excluded)
    assert [gain for gain, _ in mined] == [gains[pattern] for _, pattern in mined] == expected
    assert len({pattern for _, pattern in mined} - excluded) == len(mined)


def test_bound_prunes_most_branches(monkeypatch):
    rng, expected = np.random.default_rng(0), MinedPattern((1, 3), (BELOW_EDGE,))
    boxes = [make_random_words(rng, 5) for _ in range(200)]
    weights = np.array([1 if contains_pattern(box, expected) else -0.2 for box in boxes])
    spy = Mock(wraps=mining._compute_child_supports)
    monkeypatch.setattr(mining, "_compute_child_supports", spy)
    ((_, pattern),) = mine_patterns(Transactions(boxes, VOCABULARY_SIZE), weights, 1, (1, 1, 1))
    assert pattern == expected
    assert spy.call_count < len([*enumerate_patterns(2)]) / 2


def test_search_and_mining_match_the_same_patterns():
    rng, patterns = np.random.default_rng(0), [*enumerate_patterns(3)]
    boxes = [make_random_words(rng, 9) for _ in range(3)]
    decoded = [decode_pattern(row, 1.0) for row in encode_patterns(patterns).tolist()]
    transactions = Transactions(boxes, VOCABULARY_SIZE)
    masks = np.array([transactions.match_pattern(pattern) for pattern in patterns])
    for box, is_matched in zip(boxes, masks.T.tolist(), strict=True):
        assert is_matched == [contains_pattern(box, pattern) for pattern in patterns]
        assert is_matched == [bool(clauses) for clauses in find_matches(box, decoded)]


def test_boosting_finds_an_object_defined_only_by_its_arrangement():
    """The object has word 0 to the left of word 1. A distractor has the two swapped."""
    rng, examples = np.random.default_rng(0), []
    for left, is_on_top in zip(rng.integers(0, 5, 40), rng.integers(0, 2, 40), strict=True):
        top, distractor = (0, 5) if is_on_top else (5, 0)
        xy = [[left, top], [left + 2, top + 2], [left + 2, distractor], [left, distractor + 2]]
        encoding = EncodedFeatures(np.add(xy, 0.5), np.array([0, 1, 0, 1]), np.empty(0), 2)
        load_features = Mock(return_value=ImageFeatures((8, 8), (encoding,)))
        box = np.array([[left, top, left + 3, top + 3]], float)
        examples.append(EncodedSample(np.zeros(1, int), box, np.zeros(1, bool), load_features))
    settings = config.load_config("paper", ["localizer.learner=boosting", "localizer.rounds=8"])
    weights = boosting.fit_localizer(examples, 0, settings, FakeJournal())
    rows = map(tuple, weights["patterns"].tolist())
    weight_by_row = dict(zip(rows, weights["votes"], strict=True))
    assert weight_by_row[0, 1, -1, 1] > 0 > weight_by_row[1, 0, -1, 1]
    for example in examples[:5]:
        ((xy, words, *_),) = example.load_features().encodings
        result = maximise(build_pattern_quality(Words(*xy.T.astype(int), words, (8, 8)), weights))
        assert result.box == tuple(example.boxes[0])
