"""Computes and caches the local descriptors of each image.

For a feature type with `store = false`, only a sample is cached, to fit the codebook.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from msgspec import structs

from esslocal.backbones.pretrained import locate_pretrained
from esslocal.detectors.classical.settings import ClassicalConfig
from esslocal.detectors.flip_sensitivity import find_flip_sensitive_classes
from esslocal.detectors.interface import Journal, Run
from esslocal.features.extraction import LocalFeatures, compute_descriptors, resize_to_working_size
from esslocal.samples import Sample
from esslocal.settings import Step, build_cache_key
from esslocal.utils.errors import log
from esslocal.utils.types import Array, Arrays, Size

_SAMPLED_DESCRIPTORS_PER_IMAGE = 100
"""The sample size for a feature type that is not stored. More use disk space for little gain."""


def resolve_settings[Settings: ClassicalConfig](
    samples: Sequence[Sample], config: Settings, run: Run, verbose: bool = False
) -> Settings:
    """Pin each backbone's weights, and choose the scale and flipping from the training `samples`.

    With `verbose`, the choices are logged.
    """
    requested_grid_size, config = config.search.grid_size, config.adapt_to_object_size(samples)
    if verbose and config.search.grid_size != requested_grid_size:
        log.info(
            "scale: %d pixels and %d cells along the long side, since the objects are small",
            config.data.max_side,
            config.search.grid_size,
        )
    features, data = dict(config.features), config.data
    for name, feature in features.items():
        if feature.descriptor == "backbone":
            files = locate_pretrained(feature.model, feature.revision)
            digest = feature.digest or files.digest
            features[name] = structs.replace(feature, revision=files.revision, digest=digest)
    if data.horizontal_flip == "auto":
        data = structs.replace(data, horizontal_flip=_should_flip(samples, run, verbose))
    return structs.replace(config, features=features, data=data)


def cache_training_descriptors(
    samples: Sequence[Sample], config: ClassicalConfig, run: Run
) -> list[Sample]:
    """Return the `samples` and then any flipped copies, each with its descriptors as `cached`."""
    if config.data.horizontal_flip:
        samples = [*samples, *(sample.flip_horizontally() for sample in samples)]
    sample_unstored = not all(feature.store for feature in config.features.values())
    return _cache_descriptors(samples, config, run, sample_unstored)


def cache_test_descriptors(
    samples: Sequence[Sample], config: ClassicalConfig, run: Run
) -> Sequence[Sample]:
    """Return the `samples`, with the descriptors of any stored feature types as `cached`."""
    if any(feature.store for feature in config.features.values()):
        return _cache_descriptors(samples, config, run, sample_unstored=False)
    return samples


def load_descriptors(
    sample: Sample, config: ClassicalConfig, device: str
) -> tuple[list[LocalFeatures], Size]:
    """Return each feature type's descriptors, computing those not cached, and the working size."""
    arrays = sample.cached() if sample.cached else {}
    cached_names = {name for name in config.features if f"{name}.xy" in arrays}
    is_complete = len(cached_names) == len(config.features)
    rgb = np.empty(0) if is_complete else _load_working_image(sample, config)
    local_features = [
        LocalFeatures(arrays[f"{name}.xy"], arrays[f"{name}.descriptors"])
        if name in cached_names
        else compute_descriptors(rgb, feature, device)
        for name, feature in config.features.items()
    ]
    width, height = arrays["size"].tolist() if arrays else rgb.shape[1::-1]
    return local_features, (width, height)


def _should_flip(samples: Sequence[Sample], run: Run, verbose: bool) -> bool:
    def find_labels(_: Journal) -> Arrays:
        return {"handed": np.array(find_flip_sensitive_classes(samples))}

    labels = run.fit("symmetry", find_labels, None)()["handed"]
    names = ", ".join(run.classes[label] for label in labels)
    if verbose and names:
        log.info("mirroring: off, since these classes are flip-sensitive: %s", names)
    elif verbose:
        log.info("mirroring: on, since no class is flip-sensitive")
    return not names


def _cache_descriptors(
    samples: Sequence[Sample], config: ClassicalConfig, run: Run, sample_unstored: bool
) -> list[Sample]:
    key = build_cache_key(config, Step.FEATURES), sample_unstored
    extract = partial(_extract_descriptors, config, sample_unstored, run.device)
    loaders = run.per_image("extract", samples, extract, key)
    return [replace(sample, cached=load) for sample, load in zip(samples, loaders, strict=True)]


def _extract_descriptors(
    config: ClassicalConfig, sample_unstored: bool, device: str, samples: Sequence[Sample]
) -> Iterator[Arrays]:
    for sample in samples:
        rgb = _load_working_image(sample, config)
        arrays = {"size": np.array(rgb.shape[1::-1])}
        for name, feature in config.features.items():
            if feature.store:
                xy, descriptors = compute_descriptors(rgb, feature, device)
                arrays[f"{name}.xy"], arrays[f"{name}.descriptors"] = xy, descriptors
            elif sample_unstored:
                descriptors = compute_descriptors(rgb, feature, device).flat_descriptors
                order = np.random.default_rng(int(sample.digest, 16)).permutation(len(descriptors))
                arrays[f"{name}.descriptors"] = descriptors[order[:_SAMPLED_DESCRIPTORS_PER_IMAGE]]
        yield arrays


def _load_working_image(sample: Sample, config: ClassicalConfig) -> Array:
    max_side = config.data.max_side
    return resize_to_working_size(sample.pixels(max_side), max_side, config.data.enlarge)
