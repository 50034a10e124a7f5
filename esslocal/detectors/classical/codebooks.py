"""Fits each feature type's codebook (PCA projection and k-means centres), and encodes images."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NoReturn

import numpy as np

from esslocal.detectors.classical import descriptors
from esslocal.detectors.classical.encoded_samples import EncodedSample, ParameterGroups, create_rng
from esslocal.detectors.classical.settings import ClassicalConfig
from esslocal.detectors.interface import Journal, Run, Stored
from esslocal.features.encoding import (
    ImageFeatures,
    encode_descriptors,
    fit_centres,
    fit_projection,
)
from esslocal.samples import Sample
from esslocal.settings import Step, build_cache_key
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array, Arrays

_MAX_CODEBOOK_IMAGES = 3000
"""The images from which a codebook's descriptors are sampled. More add I/O, but no diversity."""


def fit_codebooks_and_encode(
    samples: Sequence[Sample], config: ClassicalConfig, run: Run
) -> tuple[ParameterGroups, list[EncodedSample]]:
    """Return the `codebook-NAME` groups, and the encoded `samples` with any flipped copies."""
    samples = descriptors.cache_training_descriptors(samples, config, run)
    sources = [(sample.cached, sample.labels.tolist()) for sample in samples if sample.cached]
    key = build_cache_key(config, Step.CODEBOOK)
    fit_codebook = partial(_fit_codebook, [load for load, _ in sources], config)
    tasks = {name: partial(fit_codebook, name) for name in config.features}
    codebook_loaders, codebooks = run.fit_each("codebook", tasks, key), {}
    for name, load_codebook in zip(config.features, codebook_loaders, strict=True):
        codebooks[f"codebook-{name}"] = codebook = load_codebook()
        if config.features[name].per_class:
            fit_class = partial(_fit_class_centres, config, name, load_codebook)
            tasks = {
                f"{name}, {class_name}": partial(
                    fit_class, [load for load, labels in sources if label in labels], label
                )
                for label, class_name in enumerate(run.classes)
            }
            loaders = run.fit_each("class codebooks", tasks, key)
            class_centres = [centres for load in loaders if (centres := load()["centres"]).size]
            if not class_centres:
                _raise_no_descriptors(name)
            codebook["centres"] = np.concatenate(class_centres)
    encode = partial(_encode_samples, config, codebooks, run.device)
    loaders = run.per_image("encode", samples, encode, (key, run.training))
    return codebooks, [_build_example(*pair) for pair in zip(samples, loaders, strict=True)]


def cache_test_encodings(
    samples: Sequence[Sample], config: ClassicalConfig, parameters: ParameterGroups, run: Run
) -> list[Sample]:
    """Return the `samples` with their encoded features as `cached`.

    The cache is keyed by the codebooks' content, so all models with these codebooks share it.
    """
    codebooks = {f"codebook-{name}": parameters[f"codebook-{name}"] for name in config.features}
    content = b"".join(
        array.tobytes() for codebook in codebooks.values() for array in codebook.values()
    )
    key = build_cache_key(config, Step.CODEBOOK), hashlib.sha256(content).hexdigest()
    encode = partial(_encode_samples, config, codebooks, run.device)
    loaders = run.per_image("encode", samples, encode, key)
    return [replace(sample, cached=load) for sample, load in zip(samples, loaders, strict=True)]


def encode_sample(
    sample: Sample, config: ClassicalConfig, parameters: ParameterGroups, device: str = "auto"
) -> ImageFeatures:
    """Encode `sample` with the codebooks in `parameters`, running any backbone on `device`."""
    if sample.cached and ImageFeatures.is_stored_in(arrays := sample.cached()):
        return ImageFeatures.from_arrays(arrays)
    local_features, size = descriptors.load_descriptors(sample, config, device)
    encodings = tuple(
        encode_descriptors(points, parameters[f"codebook-{name}"], feature)
        for points, (name, feature) in zip(local_features, config.features.items(), strict=True)
    )
    return ImageFeatures(size, encodings)


def _encode_samples(
    config: ClassicalConfig, codebooks: ParameterGroups, device: str, samples: Sequence[Sample]
) -> Iterator[Arrays]:
    return (encode_sample(sample, config, codebooks, device).to_arrays() for sample in samples)


def _build_example(sample: Sample, load_arrays: Stored) -> EncodedSample:
    scale = np.tile(load_arrays()["size"] / sample.size, 2)
    return EncodedSample(
        sample.labels,
        sample.boxes * scale,
        sample.difficult,
        partial(_load_features, load_arrays),
        sample.duplicate_group_id,
        sample.ignored * scale,
    )


def _load_features(load_arrays: Stored) -> ImageFeatures:
    return ImageFeatures.from_arrays(load_arrays())


def _raise_no_descriptors(name: str) -> NoReturn:
    raise InputError(
        f"features.{name} yields no descriptors in the training images; "
        "inspect them with `esslocal check`"
    )


def _fit_codebook(loaders: list[Stored], config: ClassicalConfig, name: str, _: Journal) -> Arrays:
    """Fit the projection of the feature type `name`, and its centres unless they are per class."""
    feature, rng = config.features[name], create_rng(config.seed, "codebook", name)
    if feature.per_class and not feature.dimensions:
        return {}
    sampled = _sample_descriptors(loaders, name, feature.sample, rng)
    if not len(sampled):
        _raise_no_descriptors(name)
    codebook = fit_projection(sampled, feature)
    if feature.encoding != "vectors" and not feature.per_class:
        codebook["centres"] = fit_centres(sampled, codebook, feature, rng)
    return codebook


def _fit_class_centres(
    config: ClassicalConfig,
    name: str,
    load_projection: Stored,
    loaders: list[Stored],
    label: int,
    _: Journal,
) -> Arrays:
    feature, rng = config.features[name], create_rng(config.seed, "codebook", name, label)
    sampled = _sample_descriptors(loaders, name, feature.sample, rng)
    if not len(sampled):
        return {"centres": sampled}
    return {"centres": fit_centres(sampled, load_projection(), feature, rng)}


def _sample_descriptors(
    loaders: list[Stored], name: str, max_count: int, rng: np.random.Generator
) -> Array:
    """Sample at most `max_count` descriptors, evenly from at most `_MAX_CODEBOOK_IMAGES` images."""
    image_indices = np.sort(rng.permutation(len(loaders))[:_MAX_CODEBOOK_IMAGES])
    count_per_image, chunks = math.ceil(2 * max_count / max(len(image_indices), 1)), []
    for index in image_indices:
        if len(rows := loaders[index]()[f"{name}.descriptors"]):
            rows = rows.reshape(-1, rows.shape[-1])
            chunks.append(rows[rng.permutation(len(rows))[:count_per_image]])
    if not chunks:
        return np.empty((0, 0))
    return rng.permutation(np.concatenate(chunks))[:max_count].astype(np.float32)
