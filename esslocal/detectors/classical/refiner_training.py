"""Trains the refiner in two rounds: on the search's proposals, then with hard examples added."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from esslocal.detectors import calibration
from esslocal.detectors.classical import refiner
from esslocal.detectors.classical.detector import ClassicalDetector
from esslocal.detectors.classical.encoded_samples import EncodedSample, ParameterGroups, create_rng
from esslocal.detectors.interface import Journal, Run, Stored
from esslocal.settings import Step
from esslocal.utils.types import Array, Arrays

_VALIDATION_PERIOD = 8
"""One duplicate group in this many is held out of the first round, to calibrate the scores."""
_IMAGES_PER_TASK = 64
"""Fewer lose less work to an interruption, and create more cache files."""
_MATCHES_KEY = "verdicts"
"""The name of the matched validation detections in the cache."""


def train_refiner(
    detector: ClassicalDetector[Any], examples: list[EncodedSample], run: Run
) -> ParameterGroups:
    """Train on the proposals of `detector`. Returns the `refiner-N` and `calibration` groups."""
    config = detector.config
    key, is_validation = (
        config.build_training_key(Step.REFINE),
        _split_validation(examples, config.seed),
    )
    chunks = {
        f"group {start}": slice(start, start + _IMAGES_PER_TASK)
        for start in range(0, len(examples), _IMAGES_PER_TASK)
    }

    def fit_round(
        round_number: int,
        proposal_loaders: list[Stored],
        is_training: Array,
        initial_ensemble: Sequence[Stored | None],
    ) -> list[Stored]:
        fit = partial(_fit_member, detector, examples, proposal_loaders, is_training)
        tasks = {
            f"refiner {index + 1}, round {round_number}": partial(fit, load, (index, round_number))
            for index, load in enumerate(initial_ensemble)
        }
        return run.fit_each("refine", tasks, key)

    tasks = {
        name: partial(_propose_boxes, detector, examples[chunk]) for name, chunk in chunks.items()
    }
    proposal_loaders = run.fit_each("propose", tasks, config.build_training_key(Step.SEARCH))
    ensemble = fit_round(1, proposal_loaders, ~is_validation, [None] * config.ranker.ensemble_size)
    tasks = {
        name: partial(
            _mine_hard_examples, detector, ensemble, examples[chunk], load, is_validation[chunk]
        )
        for (name, chunk), load in zip(chunks.items(), proposal_loaders, strict=True)
    }
    mined_loaders = run.fit_each("hard examples", tasks, key)
    ensemble = fit_round(2, mined_loaders, np.ones_like(is_validation), ensemble)
    matches = np.concatenate([np.array(load()[_MATCHES_KEY]) for load in mined_loaders])
    labels, scores, true_positive = matches.T
    calibration_parameters = calibration.fit_parameters(
        labels.astype(int), scores, true_positive, len(detector.classes)
    )
    return _load_ensemble(ensemble) | {"calibration": {"curve": calibration_parameters}}


def _split_validation(examples: list[EncodedSample], seed: int) -> Array:
    """Return a mask of the validation examples, which keeps each duplicate group together."""
    group_ids = [example.duplicate_group_id for example in examples]
    ranks = create_rng(seed, "held back").permutation(max(group_ids) + 1)
    return np.asarray(ranks[group_ids] % _VALIDATION_PERIOD == _VALIDATION_PERIOD - 1)


def _load_ensemble(loaders: list[Stored]) -> ParameterGroups:
    return {f"refiner-{index}": load() for index, load in enumerate(loaders)}


def _propose_boxes(
    detector: ClassicalDetector[Any], examples: list[EncodedSample], _: Journal
) -> Arrays:
    """Map the index of each example to its (n, 5) proposals: a box and a sampling weight of 1."""
    proposals = (detector.propose_boxes(example.load_features()) for example in examples)
    return {
        str(index): np.column_stack([boxes, np.ones(len(boxes))]).astype(np.float32)
        for index, boxes in enumerate(proposals)
    }


def _fit_member(
    detector: ClassicalDetector[Any],
    examples: list[EncodedSample],
    proposal_loaders: list[Stored],
    is_training: Array,
    load_initial: Stored | None,
    stream_id: object,
    journal: Journal,
) -> Arrays:
    proposals = [
        np.array(rows)
        for load in proposal_loaders
        for name, rows in load().items()
        if name != _MATCHES_KEY
    ]
    pairs = [(examples[index], proposals[index]) for index in np.flatnonzero(is_training)]
    rng = create_rng(detector.config.seed, "refiner", stream_id)
    initial = load_initial() if load_initial else None
    return refiner.fit(pairs, len(detector.classes), detector.config, rng, journal, initial)


def _mine_hard_examples(
    detector: ClassicalDetector[Any],
    ensemble: list[Stored],
    examples: list[EncodedSample],
    load_proposals: Stored,
    is_validation: Array,
    _: Journal,
) -> Arrays:
    """Add the refined boxes to the proposals, with sampling weights that grow with their scores.

    The result also has the detections of the validation images, matched to the ground truth.
    """
    detector = detector.with_parameters(_load_ensemble(ensemble))
    mined, matches = {}, [np.empty((0, 3))]
    for index, (name, proposals) in enumerate(load_proposals().items()):
        example = examples[index]
        boxes, probabilities = detector.refine_boxes(example.load_features(), proposals[:, :4])
        weights = probabilities.sum(axis=1, dtype=np.float64) ** 0.5 + 0.01
        weights *= len(proposals) / max(weights.sum(), 1e-9)
        mined[name] = np.vstack([proposals, np.column_stack([boxes, weights])], dtype=np.float32)
        if is_validation[index]:
            detections = detector.select_detections(boxes, probabilities)
            matches.append(calibration.match_detections(example, *detections))
    return mined | {_MATCHES_KEY: np.vstack(matches)}
