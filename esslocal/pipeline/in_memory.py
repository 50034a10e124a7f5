"""Training and inference on a list of annotated images, with no work directory."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from esslocal.box_ops import sort_corners
from esslocal.boxes import Annotation, Detections
from esslocal.detectors.registry import find_family
from esslocal.formats.annotations.class_names import (
    canonicalize_labels,
    choose_classes,
    create_image_level,
    to_image_level,
)
from esslocal.images.decoding import fit_decoding, read_image_size
from esslocal.images.sources import is_single_image, parse_image
from esslocal.images.value_range import Decoding
from esslocal.model import Model
from esslocal.pipeline.cache import Cache
from esslocal.pipeline.initial_model import InitialModelFile
from esslocal.pipeline.lineage import compute_image_digest, warn_of_training_images
from esslocal.pipeline.localize import ModelFile, load_cached_model
from esslocal.pipeline.run import PipelineRun
from esslocal.pipeline.workers import Workers
from esslocal.samples import Sample
from esslocal.settings import Config
from esslocal.utils.arguments import make_argument_error
from esslocal.utils.arrays import to_numpy
from esslocal.utils.errors import InputError, log
from esslocal.utils.types import Array

Labels = str | Sequence[str] | Sequence[Sequence[str]]
Source = Path | Array | Annotation
"""An image. An annotation stands for its file, in the orientation in which it was annotated."""


def train_model(
    sources: Sequence[Source],
    annotations: Sequence[Annotation],
    config: Config,
    requested_classes: Sequence[str] | None,
    category_ids: Mapping[str, int],
    workers: Workers,
    initial: InitialModelFile | None,
) -> Model:
    """Train on `sources` and their `annotations`, with the cache in a temporary directory.

    If `category_ids` is empty, the classes are numbered from 1. `initial` has the initial weights.
    """
    if not find_family(config.family).uses_boxes:
        annotations = [*map(to_image_level, annotations)]
    elif any(annotation.image_labels is not None for annotation in annotations):
        raise InputError(
            f"the {config.family} family needs boxes; for image-level labels, use config='weak'"
        )
    annotations, images = canonicalize_labels(annotations), [*map(_get_image, sources)]
    classes, rare_classes = choose_classes(annotations, requested_classes, config.data.min_examples)
    if rare_classes:
        log.warning("classes excluded for too few examples: %s", ", ".join(rare_classes))
    decoding = fit_decoding(images, config.data.exif)
    samples, group_ids = [], dict[str, int]()
    for image, annotation in zip(images, annotations, strict=True):
        sample = _load_sample(image, annotation, decoding)
        duplicate_group_id = group_ids.setdefault(sample.digest, len(group_ids))
        samples.append(sample.with_annotation(annotation, classes, duplicate_group_id))
    default_ids = {name: index for index, name in enumerate(sorted(classes + rare_classes), 1)}
    with tempfile.TemporaryDirectory(prefix="esslocal-", ignore_cleanup_errors=True) as directory:
        run = PipelineRun(config, classes, samples, [], Cache(Path(directory), workers))
        run.family.check(config, len(classes))
        run.validate_classes()
        metadata = {"split": "all", "category_ids": category_ids or default_ids}
        return run.train_model(metadata, initial)


def localize_images(
    model: Model, sources: Sequence[Source], annotations: Sequence[Annotation], workers: Workers
) -> Detections:
    """Return the unfiltered detections in `sources`, with the ids of their `annotations`."""
    image_ids = (annotation.id for annotation in annotations)
    images = (source.image if isinstance(source, Annotation) else source for source in sources)
    warn_of_training_images(model.lineage, zip(image_ids, images, strict=True))
    if model.detector.threaded:
        with workers.use_all_threads():
            per_image = list(_localize_sources(model, sources))
    else:
        with tempfile.TemporaryDirectory(prefix="esslocal-") as directory:
            model.save(path := Path(directory, "model.npz"))  # So that each worker loads it once.
            localize = partial(_localize_batch, ModelFile.from_path(path, model.detector.device))
            per_image = list(workers.map_batches("localize", localize, sources))
    return Detections.concatenate(
        detections.with_image_id(annotation.id)
        for detections, annotation in zip(per_image, annotations, strict=True)
    )


def _localize_batch(model_file: ModelFile, sources: Sequence[Source]) -> Iterator[Detections]:
    return _localize_sources(load_cached_model(model_file), sources)


def _localize_sources(model: Model, sources: Sequence[Source]) -> Iterator[Detections]:
    """Yield the detections without their origins, which would send arrays back from a worker."""
    return (replace(result, origin=None) for result in model.localize_each(sources, -math.inf))


def _get_image(source: Source) -> Path | Array:
    if not isinstance(source, Annotation):
        return source
    if source.image is None:
        raise InputError(f"{source.id}: has an annotation but no image file")
    return source.image


def _load_sample(image: Path | Array, annotation: Annotation, decoding: Decoding) -> Sample:
    """Return the sample of an image, with the digest of its file or array."""
    sample = Sample.from_image(image, decoding)
    if isinstance(image, Path):
        sample = replace(sample, size=read_image_size(image, annotation.size, decoding))
    return replace(sample, digest=compute_image_digest(image))


def parse_images(images: object) -> list[Path | Array]:
    """Convert each of the iterable `images` to an absolute path or an array."""
    if not isinstance(images, Iterable) or is_single_image(images):
        raise make_argument_error("images", "a dataset, its path or a list of images", images)
    sources = [parse_image(image, f"images[{index}]") for index, image in enumerate(images)]
    return [source.absolute() if isinstance(source, Path) else source for source in sources]


def build_annotations(
    image_count: int, boxes: Sequence[ArrayLike] | None, labels: Labels
) -> list[Annotation]:
    """Validate `boxes` and `labels`, and return an annotation per image.

    `labels` are image-level labels if there are no boxes at all.
    """
    if not image_count:
        raise InputError("images must not be empty")
    if boxes is None and isinstance(labels, str):
        raise InputError(
            "a list of images needs boxes or, for image-level training, a list of labels"
        )
    box_lists = [()] * image_count if boxes is None else _parse_list("boxes", boxes, image_count)
    box_arrays = [_parse_boxes(values, index) for index, values in enumerate(box_lists)]
    label_lists: Sequence[object] = [labels] * image_count
    if not isinstance(labels, str):
        label_lists = _parse_list("labels", labels, image_count)
    if not (isinstance(labels, str) or any(map(len, box_arrays))):
        image_labels = [_parse_labels(names, 1, index) for index, names in enumerate(label_lists)]
        if any(image_labels):
            return [
                create_image_level(f"{index:09}", None, names, ())
                for index, names in enumerate(image_labels)
            ]
    annotations = []
    for index, (gt_boxes, names) in enumerate(zip(box_arrays, label_lists, strict=True)):
        if len(gt_labels := _parse_labels(names, len(gt_boxes), index)) != len(gt_boxes):
            raise InputError(f"image {index} has {len(gt_boxes)} boxes but {len(gt_labels)} labels")
        difficult = np.zeros(len(gt_boxes), bool)
        annotations.append(Annotation(f"{index:09}", gt_labels, gt_boxes, difficult))
    return annotations


def _parse_list(parameter: str, values: object, image_count: int) -> list[object]:
    if not isinstance(values, Iterable) or isinstance(values, str | Mapping):
        raise make_argument_error(parameter, "a list with an item for each image", values)
    if len(items := list[object](values)) != image_count:
        raise InputError(
            f"{parameter} must have one list per image, even if it is empty; got {len(items)} for "
            f"{image_count} images"
        )
    return items


def _parse_labels(names: object, repeat_count: int, image_index: int) -> tuple[str, ...]:
    """Convert names or class ids to strings. A single one gives `repeat_count` copies."""
    names = names.tolist() if hasattr(names, "tolist") else names
    items = [names] * repeat_count
    if isinstance(names, Iterable) and not isinstance(names, str):
        items = [*names]
    if not all(isinstance(item, str | Real) and str(item).strip() for item in items):
        raise make_argument_error(f"labels[{image_index}]", "a list of class names", names)
    return tuple(map(str, items))


def _parse_boxes(boxes: object, image_index: int) -> Array:
    expected = "rows of left, top, right, bottom, all finite"
    try:
        array = np.asarray(to_numpy(boxes), np.float64)
    except TypeError, ValueError:
        raise make_argument_error(f"the boxes of image {image_index}", expected, boxes) from None
    if (array.size and array.shape[-1:] != (4,)) or not np.isfinite(array).all():
        raise InputError(
            f"the boxes of image {image_index} must be {expected}; got an array of shape "
            f"{array.shape}"
        )
    return sort_corners(array)
