"""A collection's images with their quantized patch features, stored in the feature cache."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from esslocal.boxes import Annotation
from esslocal.images.decoding import find_images
from esslocal.images.value_range import Decoding
from esslocal.pipeline import image_metadata, pruning
from esslocal.pipeline.cache import Cache
from esslocal.pipeline.shards import memory_map_records
from esslocal.retrieval.patch_features import PatchExtractor
from esslocal.retrieval.quantization import quantize_features
from esslocal.samples import Sample, Stored
from esslocal.utils.errors import InputError
from esslocal.utils.types import Arrays

_INDEX_VERSION = 2
"""Increment it when the same image would get different codes."""


class Index(NamedTuple):
    """The readable images of a collection, in the order of their paths."""

    samples: list[Sample]
    """The images. A sample's id is its path."""
    stored: list[Stored]
    """A loader for each image's arrays, as `quantize_features` returns them."""
    skipped: list[str]
    """An error message for each image that cannot be read."""


def open_index(paths: Sequence[Path], extractor: PatchExtractor, zoom: int, cache: Cache) -> Index:
    """Open the index of the files and directories `paths`, adding the images that `cache` lacks."""
    files = find_images(paths)
    metadata_directory = pruning.register_collection(cache.directory, paths)
    annotations = [Annotation.create_empty(str(file), file) for file in files]
    digests = image_metadata.compute_digests(files, metadata_directory)
    results = image_metadata.load_samples(annotations, digests, Decoding(), metadata_directory)
    samples = [result for result in results if isinstance(result, Sample)]
    skipped = [result for result in results if isinstance(result, str)]
    if not samples:
        raise InputError(f"the collection has no image that can be read. {''.join(skipped[:1])}")

    def encode_chunk(chunk: Sequence[Sample]) -> Iterator[Arrays]:
        return (quantize_features(extractor.extract_image(sample, zoom)) for sample in chunk)

    cache_key = _INDEX_VERSION, extractor.digest, zoom
    records = cache.load_or_compute_per_image("index", samples, encode_chunk, cache_key, True)
    pruning.retain_collection_shards(metadata_directory, cache.used_shards)
    return Index(samples, memory_map_records(records), skipped)
