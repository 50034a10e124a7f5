"""Trains the `words` family's localizer: any global context kernels, then each class's weights."""

from functools import partial

import numpy as np

from esslocal.box_ops import contains_points
from esslocal.detectors.classical.detector import ClassicalDetector
from esslocal.detectors.classical.encoded_samples import (
    EncodedSample,
    ParameterGroups,
    subsample_examples,
)
from esslocal.detectors.classical.words import boosting, context, kernels, linear, structured
from esslocal.detectors.classical.words.settings import WordsConfig
from esslocal.detectors.interface import Journal, Run, Stored
from esslocal.features.encoding import EncodedFeatures, ImageFeatures
from esslocal.settings import Step, build_cache_key
from esslocal.utils.errors import InputError
from esslocal.utils.types import Arrays


def train_localizer(
    detector: ClassicalDetector[WordsConfig], examples: list[EncodedSample], run: Run
) -> ParameterGroups:
    """Return the `class-N` groups and, with context, the global context kernels as `scene-N`."""
    config, context_loaders = detector.config, []
    examples = [
        example._replace(load_features=partial(_drop_ignored_points, example))
        if len(example.ignored)
        else example
        for example in examples
    ]
    if config.structured.has_context:
        max_images = config.localizer.max_images
        key = build_cache_key(config, Step.CODEBOOK) | {"localizer.max_images": max_images}
        tasks = {
            name: partial(_fit_global_context, examples, config, index)
            for index, name in enumerate(config.features)
        }
        context_loaders = run.fit_each("scene kernels", tasks, key)
    parameters = {
        f"scene-{index}": kernels.select_inference_arrays(load())
        for index, load in enumerate(context_loaders)
    }
    fit_class = partial(_fit_class, detector.with_parameters(parameters), context_loaders, examples)
    tasks = {name: partial(fit_class, label) for label, name in enumerate(run.classes)}
    # The same task fits the prior and the ranker, so it also depends on the search settings.
    loaders = run.fit_each("train", tasks, config.build_training_key(Step.SEARCH))
    return parameters | {f"class-{label}": load() for label, load in enumerate(loaders)}


def _drop_ignored_points(example: EncodedSample) -> ImageFeatures:
    """Load the features, less the points in an ignored region and in no ground-truth box."""
    features, encodings = example.load_features(), []
    for xy, words, vectors, vocabulary_size in features.encodings:
        is_ignored, is_on_object = (
            np.any([contains_points(box, *xy.T) for box in boxes], axis=0)
            for boxes in (example.ignored, example.boxes)
        )
        keep = is_on_object | ~is_ignored
        encodings.append(EncodedFeatures(xy[keep], words[keep], vectors[keep], vocabulary_size))
    return ImageFeatures(features.size, tuple(encodings))


def _fit_global_context(
    examples: list[EncodedSample], config: WordsConfig, feature_index: int, _: Journal
) -> Arrays:
    landmarks = subsample_examples(examples, -1, config)  # No class has this label.
    return context.fit_global_context(examples, landmarks, feature_index)


def _fit_class(
    detector: ClassicalDetector[WordsConfig],
    context_loaders: list[Stored],
    all_examples: list[EncodedSample],
    label: int,
    journal: Journal,
) -> Arrays:
    """Train the class `label` on its subsample of `all_examples`."""
    examples = subsample_examples(all_examples, label, config := detector.config)
    index_by_id = {id(example): index for index, example in enumerate(all_examples)}
    indices = [index_by_id[id(example)] for example in examples]
    global_contexts = [
        (kernel := load()) | {"embedded": kernel["embedded"][indices]} for load in context_loaders
    ]
    try:
        match config.localizer.learner:
            case "structured":
                weights = structured.fit_localizer(
                    examples, label, config, global_contexts, journal
                )
            case "boosting":
                weights = boosting.fit_localizer(examples, label, config, journal)
            case "svm" | "logistic" | "naive-bayes":
                weights = linear.fit_localizer(examples, label, config, journal)
        if config.ranker.by == "image":
            weights |= linear.fit_ranker(examples, label, config, journal)
    except InputError as error:
        raise InputError(f"cannot train class {detector.classes[label]!r}: {error}") from None
    if config.localizer.prior:
        weights |= detector.with_parameters({f"class-{label}": weights}).fit_prior(examples, label)
    return weights
