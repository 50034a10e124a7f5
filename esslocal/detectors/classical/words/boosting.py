"""Weighted itemset and graph boosting (§6.4).

A box's score is the sum of the weights of the patterns in it. It should be below a ground-truth
box's score by a margin of 1 − IoU, which is 1 in a negative image. The loss is the squared hinge.
Each stage has three steps:

1. The search adds each image's best box under the current weights as a hard negative.
2. Mining finds the patterns along which the loss decreases most steeply.
3. All the weights are refitted, which makes the boosting totally corrective.
"""

from collections.abc import Sequence

import numpy as np

from esslocal.box_ops import box_iou, round_boxes, sort_corners
from esslocal.detectors.classical.encoded_samples import EncodedSample, create_rng
from esslocal.detectors.classical.search_grid import (
    SearchGrid,
    count_vocabulary,
    mask_points_in_box,
)
from esslocal.detectors.classical.words.mining import MinedPattern, Transactions, mine_patterns
from esslocal.detectors.classical.words.patterns import build_pattern_quality, encode_patterns
from esslocal.detectors.classical.words.settings import WordsConfig
from esslocal.detectors.interface import Journal
from esslocal.search import Budget, Words, maximise
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array, Arrays

_MAX_IMAGES = 400
"""The limit on positive images, and separately on negative images. It bounds time and memory."""
_RANDOM_BOXES_PER_POSITIVE = 12
_RANDOM_BOXES_PER_NEGATIVE = 3
"""The initial random boxes per image. More stabilize the first weights, and slow the mining."""
_STAGE_COUNT = 4
"""The stages among which the rounds are divided. Each searches every image once."""
_LENGTH_WEIGHTS = 1.0, 0.35, 0.05
"""The feature value of a pattern of one, two or three words. Long patterns are far more numerous,
so at equal values they would be selected by chance. Lower values also let the mining prune more."""
_L2_PENALTY = 20_000.0
_MAX_SEARCH_STEPS = 300
"""The search budget for a hard negative, which need not be the exact maximum."""


class _TrainingImage:
    """An image's words and its training boxes, which start with the target boxes."""

    def __init__(
        self, example: EncodedSample, label: int, grid_size: int, rng: np.random.Generator
    ) -> None:
        grid = SearchGrid.from_image_size((features := example.load_features()).size, grid_size)
        self.words = grid.locate_words(features)
        self.gt_boxes = grid.to_cells(example.get_boxes(label))
        self.target_boxes = grid.to_cells(example.get_boxes(label, skip_difficult=True))
        count = _RANDOM_BOXES_PER_POSITIVE if len(self.target_boxes) else _RANDOM_BOXES_PER_NEGATIVE
        random_boxes = sort_corners(rng.beta(0.5, 0.5, (count, 2, 2)) * grid.size)
        self.boxes = np.vstack([self.target_boxes, round_boxes(random_boxes, grid.size)])

    def add_hard_negative(self, weights: Arrays) -> None:
        """Add the best box under `weights`, unless it is a training box already."""
        quality = build_pattern_quality(self.words, weights)
        box = maximise(quality, Budget(steps=_MAX_SEARCH_STEPS)).box
        if not (self.boxes == box).all(axis=1).any():
            self.boxes = np.vstack([self.boxes, box])

    def list_box_contents(self) -> list[Words]:
        """List the points inside each training box."""
        words, masks = self.words, (mask_points_in_box(self.words, box) for box in self.boxes)
        return [
            Words(words.x[mask], words.y[mask], words.words[mask], words.size) for mask in masks
        ]


class _RankingLoss:
    """The squared hinge loss over all training boxes.

    Each box is compared with the target box of highest IoU in its image. The boxes of a negative
    image are compared with the targets of the other images, cyclically.
    """

    def __init__(self, images: Sequence[_TrainingImage]) -> None:
        offsets = np.cumsum([0, *(len(image.boxes) for image in images)])
        pairs = [*zip(images, offsets, strict=False)]
        all_targets = np.concatenate(
            [offset + np.arange(len(image.target_boxes)) for image, offset in pairs]
        )
        self.target_indices = np.resize(all_targets, offsets[-1])
        self.margins = np.ones(offsets[-1])
        for image, offset in pairs:
            if len(image.target_boxes):
                rows = slice(offset, offset + len(image.boxes))
                ious = box_iou(image.boxes, image.target_boxes)
                self.target_indices[rows] = offset + ious.argmax(axis=1)
                self.margins[rows] -= box_iou(image.boxes, image.gt_boxes).max(axis=1)

    def evaluate_scores(self, scores: Array) -> tuple[float, Array]:
        """Return the loss for the boxes' `scores`, and its gradient with respect to them."""
        slacks = np.maximum(self.margins + scores - scores[self.target_indices], 0)
        gradient = slacks - np.bincount(self.target_indices, slacks, len(slacks))
        return float(slacks @ slacks) / 2, gradient

    def fit_coefficients(self, features: Array, initial: Array) -> Array:
        """Minimize the L2-regularized loss by L-BFGS, given (patterns, boxes) `features`."""
        from scipy.optimize import minimize

        def compute_objective(coefficients: Array) -> tuple[float, Array]:
            loss, score_gradient = self.evaluate_scores(coefficients.astype(np.float32) @ features)
            gradient = features @ score_gradient.astype(np.float32) + _L2_PENALTY * coefficients
            return loss + _L2_PENALTY * float(coefficients @ coefficients) / 2, gradient

        result = minimize(compute_objective, initial, jac=True, method="L-BFGS-B", tol=1e-5)
        return np.asarray(result.x)


def fit_localizer(
    examples: Sequence[EncodedSample], label: int, config: WordsConfig, journal: Journal
) -> Arrays:
    """Train the class `label`. Returns its encoded `patterns`, and their weights as `votes`."""
    rng = create_rng(config.seed, "boosting", label)
    vocabulary_size = count_vocabulary(examples[0].load_features())
    positives = [example for example in examples if example.is_positive(label)][:_MAX_IMAGES]
    negatives = [example for example in examples if example.is_negative(label)][:_MAX_IMAGES]
    images = [
        _TrainingImage(example, label, config.search.grid_size, rng)
        for example in positives + negatives
    ]
    patterns, coefficients, weights = list[MinedPattern](), np.empty(0), Arrays()
    round_count = config.localizer.rounds
    rounds_by_stage = np.array_split(range(round_count), min(_STAGE_COUNT, round_count))
    for stage, rounds in enumerate(rounds_by_stage):
        for image in images if stage else ():
            image.add_hard_negative(weights)
        contents = [words for image in images for words in image.list_box_contents()]
        transactions = Transactions(contents, vocabulary_size)
        loss, features = _RankingLoss(images), _compute_features(transactions, patterns)
        if patterns:
            coefficients = loss.fit_coefficients(features, coefficients)
        gradient = loss.evaluate_scores(coefficients @ features)[1]
        mined = mine_patterns(transactions, gradient, len(rounds), _LENGTH_WEIGHTS, {*patterns})
        new_patterns = [pattern for _, pattern in mined]
        if not (patterns := patterns + new_patterns):
            raise InputError(
                "no pattern distinguishes its boxes from other regions; exclude it with --classes"
            )
        features = np.vstack([features, _compute_features(transactions, new_patterns)])
        initial = np.append(coefficients, np.zeros(len(new_patterns)))
        coefficients = loss.fit_coefficients(features, initial)
        pattern_weights = coefficients * _get_length_weights(patterns)
        weights = {"patterns": encode_patterns(patterns), "votes": pattern_weights}
        journal.say(f"stage {stage + 1}: {len(patterns)} patterns, {transactions.box_count} boxes")
    if (is_single_word := _get_length_weights(patterns) == 1).any():
        offset = config.localizer.offset * weights["votes"][is_single_word].std()
        weights["votes"][is_single_word] += offset
    return weights


def _get_length_weights(patterns: Sequence[MinedPattern]) -> Array:
    return np.array([_LENGTH_WEIGHTS[len(pattern.words) - 1] for pattern in patterns], np.float32)


def _compute_features(transactions: Transactions, patterns: Sequence[MinedPattern]) -> Array:
    """Return (patterns, boxes): a pattern's length weight where the box contains it, else 0."""
    occurs = np.array([transactions.match_pattern(pattern) for pattern in patterns], bool)
    occurs = occurs.reshape(-1, transactions.box_count)
    return np.asarray(occurs * _get_length_weights(patterns)[:, None])
