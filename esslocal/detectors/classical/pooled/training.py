"""Trains the `pooled` family's localizer: the dense classifier, then any box priors."""

from functools import partial

from esslocal.detectors.classical.detector import ClassicalDetector
from esslocal.detectors.classical.encoded_samples import (
    EncodedSample,
    ParameterGroups,
    subsample_examples,
)
from esslocal.detectors.classical.pooled import dense
from esslocal.detectors.classical.pooled.settings import PooledConfig
from esslocal.detectors.interface import Journal, Run
from esslocal.settings import Step
from esslocal.utils.types import Arrays


def train_localizer(
    detector: ClassicalDetector[PooledConfig], examples: list[EncodedSample], run: Run
) -> ParameterGroups:
    """Return the `dense` group and, with `localizer.prior`, the `class-N` groups."""
    config = detector.config
    tasks = {"dense model": partial(dense.fit, examples, len(run.classes), config)}
    (load_dense,) = run.fit_each("dense model", tasks, config.build_training_key(Step.TRAIN))
    parameters = {"dense": load_dense()}
    if config.localizer.prior:
        fit = partial(_fit_prior, detector.with_parameters(parameters))
        tasks = {
            name: partial(fit, subsample_examples(examples, label, config), label)
            for label, name in enumerate(run.classes)
        }
        loaders = run.fit_each("priors", tasks, config.build_training_key(Step.SEARCH))
        parameters |= {f"class-{label}": load() for label, load in enumerate(loaders)}
    return parameters


def _fit_prior(
    detector: ClassicalDetector[PooledConfig], examples: list[EncodedSample], label: int, _: Journal
) -> Arrays:
    return detector.fit_prior(examples, label)
