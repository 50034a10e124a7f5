"""The talk's structured learner, which applies `solver` to a class's `problem`."""

from collections.abc import Sequence

import numpy as np

from esslocal.detectors.classical.encoded_samples import EncodedSample
from esslocal.detectors.classical.words.context import to_landmark_weights
from esslocal.detectors.classical.words.problem import LocalizationProblem
from esslocal.detectors.classical.words.settings import WordsConfig
from esslocal.detectors.classical.words.solver import solve_structured_svm
from esslocal.detectors.interface import Journal
from esslocal.utils.types import Arrays


def fit_localizer(
    examples: Sequence[EncodedSample],
    label: int,
    config: WordsConfig,
    global_contexts: Sequence[Arrays],
    journal: Journal,
) -> Arrays:
    """Train the class `label`, and return the weights that `build_word_quality` takes.

    `global_contexts` has each feature type's `fit_global_context` for these `examples`, and is
    empty without context. The result also has the relative duality `gap`, and `beta`: the mean
    weight of the restriction kernels and of any local and global context kernels.
    """
    settings = config.structured
    problem = LocalizationProblem(examples, label, config, global_contexts)
    solution = solve_structured_svm(
        problem,
        np.array(settings.kernel_weights)[problem.kernel_kinds],
        settings.max_epochs,
        settings.tolerance,
        learn_beta=settings.beta != "fixed",
        journal=journal,
    )
    beta = np.bincount(problem.kernel_kinds, solution.beta) / np.bincount(problem.kernel_kinds)
    weights = problem.unpack_weights(solution.weights) | {
        "beta": beta,
        "gap": np.array(solution.gap),
    }
    if global_contexts:
        journal.say("β of restriction {:.3g}, local {:.3g}, global {:.3g}".format(*beta))
        weights["scene"] = to_landmark_weights(global_contexts, weights["scene"])
    return weights
