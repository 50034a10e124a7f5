"""`find` and `Collection`: the Python API of `esslocal find`."""

import os
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from numpy.typing import ArrayLike

from esslocal.box_ops import box_area, scale_boxes
from esslocal.boxes import Detection, Detections
from esslocal.pipeline.cache import Cache
from esslocal.pipeline.workers import Workers
from esslocal.retrieval.examples import Example, canonicalize_labels
from esslocal.retrieval.index import open_index
from esslocal.retrieval.lda import BackgroundModel, RegionEmbedding
from esslocal.retrieval.patch_features import PatchExtractor
from esslocal.retrieval.query import Query, run_query
from esslocal.samples import ImageSource
from esslocal.utils.arguments import check_count, check_device, parse_path
from esslocal.utils.errors import InputError, log
from esslocal.utils.process import limit_threads
from esslocal.utils.progress import show_progress
from esslocal.utils.types import Array

StrPath = str | os.PathLike[str]
ExampleInput = (
    Example | Detection | tuple[ImageSource, ArrayLike] | tuple[ImageSource, ArrayLike, str]
)
"""An image, as a path or an array; a box (left, top, right, bottom) in it; an optional label."""

MAX_ZOOM = 8
_CROP_MIN_BOX_FRACTION = 0.8
"""An example image counts as a crop only if its box covers more than this fraction of it."""
_CROP_MAX_AREA_RATIO = 0.5
"""A crop's area is also below this fraction of the collection's median image area."""
_EXAMPLE_FORMAT_MESSAGE = (
    "like and unlike must each be a list of (image, box) or (image, box, label)"
)


class Collection:
    """Images to search by example. The constructor indexes those that are not in the cache.

    Parameters
    ----------
    images
        A directory, or any number of directories and image files.
    cache
        The index directory. The default is `index` in the user's cache directory for esslocal.
    zoom
        Index each image as `zoom` × `zoom` tiles, for objects that are narrower than about a
        fortieth of it. Indexing time and index size grow with the square of `zoom`.
    backbone
        A DINOv2 model on the Hugging Face Hub, or a directory that holds one.
    jobs
        The number of cores for indexing; all by default.
    device
        `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.

    Attributes
    ----------
    skipped
        An error message for each image that cannot be read, and so is not searched.
    """

    def __init__(
        self,
        images: StrPath | Iterable[StrPath],
        cache: StrPath | None = None,
        zoom: int = 1,
        backbone: StrPath = "facebook/dinov2-small",
        jobs: int | None = None,
        device: str = "auto",
    ) -> None:
        if zoom not in range(1, MAX_ZOOM + 1):
            raise InputError(f"zoom must be an integer from 1 to {MAX_ZOOM}; got {zoom!r}")
        if jobs is not None:
            check_count("jobs", jobs)
        check_device(device)
        is_list = isinstance(images, Iterable) and not isinstance(images, str)
        sources: Any = images if is_list else [images]
        paths = [parse_path("images", source) for source in sources]
        cache_directory = Path(cache or platformdirs.user_cache_path("esslocal") / "index")
        self._workers, self._zoom = Workers(jobs), int(zoom)
        self._extractor = PatchExtractor(os.fspath(backbone), device)
        self.index = open_index(
            paths, self._extractor, self._zoom, Cache(cache_directory, self._workers)
        )
        self.skipped = self.index.skipped
        with limit_threads(1):
            self.background = BackgroundModel(self.index.stored)

    def find(
        self, like: Iterable[ExampleInput], unlike: Iterable[ExampleInput] = (), top: int = 20
    ) -> Detections:
        """Find the boxes that are most similar to each class's examples.

        Parameters
        ----------
        like
            Positive examples, each `(image, box)`, `(image, box, label)` or a `Detection` from an
            earlier search. An image is a path or an array, and a box is (left, top, right, bottom)
            in its pixels. The default label is `object`. Each class's examples are negatives for
            the other classes.
        unlike
            Negative examples, in the same form.
        top
            The maximum number of boxes per class.

        Returns
        -------
        Detections by descending score, whose `images` are paths. Scores are positive, and
        comparable only within one class.
        """
        if not isinstance(top, int | np.integer) or top < 1:
            raise InputError(f"top must be a positive integer; got {top!r}")
        queries = self.build_queries(like, unlike)
        with limit_threads(1):
            detections = Detections.concatenate(
                run_query(query, self.index, self.background, top) for query in queries
            )
        return detections.select(np.argsort(-detections.scores, kind="stable"))

    def build_queries(
        self, like: Iterable[ExampleInput], unlike: Iterable[ExampleInput] = ()
    ) -> list[Query]:
        """Build one query per class, with up to two backbone passes per example."""
        positives, negatives = _parse_examples(like, unlike)
        embeddings = self._embed_examples([*positives, *negatives])
        median_area = np.median([np.prod(sample.size) for sample in self.index.samples])
        queries = []
        for label in dict.fromkeys(example.label for example in positives):
            indices = [index for index, example in enumerate(positives) if example.label == label]
            sides = [_compute_relative_sides(positives[index], median_area) for index in indices]
            matching = [embeddings[index] for index in indices]
            others = [item for index, item in enumerate(embeddings) if index not in indices]
            queries.append(Query(label, matching, others, sides))
            self._suggest_zoom(label, np.median(np.prod(sides, 1)), median_area)
        return queries

    def _embed_examples(self, examples: Sequence[Example]) -> list[RegionEmbedding]:
        """Average each example's embeddings at the index's scale and in an enlarged crop."""
        extract_image, embeddings = lru_cache(maxsize=1)(self._extractor.extract_image), []
        with self._workers.use_all_threads():
            for sample, box, _ in show_progress("examples", examples):
                image_features = extract_image(sample, self._zoom)
                image_box = scale_boxes(box, sample.size, image_features.shape[1::-1])
                views = (image_features, image_box), self._extractor.extract_crop(sample, box)
                view_embeddings = [
                    self.background.embed_region(features.__getitem__, features.shape, patch_box)
                    for features, patch_box in views
                ]
                embeddings.append(RegionEmbedding.compute_mean(view_embeddings))
        return embeddings

    def _suggest_zoom(self, label: str, area_fraction: float, image_area: float) -> None:
        """Warn if objects are smaller than a patch, and the images have finer detail to index."""
        patch_count = np.prod(self.index.stored[0]()["codes"].shape[:2])
        object_side = np.sqrt(area_fraction * patch_count)
        max_factor = np.sqrt(image_area / patch_count) / 8
        zoom = min(round(self._zoom * min(1.5 / object_side, max_factor)), MAX_ZOOM)
        if object_side < 1 and zoom > self._zoom:
            log.warning("%s: smaller than a patch of the index; try a zoom of %d", label, zoom)


def find(
    images: StrPath | Iterable[StrPath],
    like: Iterable[ExampleInput],
    unlike: Iterable[ExampleInput] = (),
    top: int = 20,
    **collection_options: Any,
) -> Detections:
    """Return `Collection(images, **collection_options).find(like, unlike, top)`.

    Logs a warning for each image that cannot be read.
    """
    examples = _parse_examples(like, unlike)  # Validates them before the slow indexing.
    collection = Collection(images, **collection_options)
    for message in collection.skipped:
        log.warning("skipped %s", message)
    return collection.find(*examples, top)


def _parse_examples(
    like: Iterable[ExampleInput], unlike: Iterable[ExampleInput]
) -> tuple[list[Example], list[Example]]:
    def parse_example(example: ExampleInput) -> Example:
        if isinstance(example, Detection):
            return Example.from_image(example.image, example.box, example.label)
        if not isinstance(example, tuple | list) or len(example) not in (2, 3):
            raise InputError(_EXAMPLE_FORMAT_MESSAGE)
        return example if isinstance(example, Example) else Example.from_image(*example)

    if not isinstance(like, Iterable) or not isinstance(unlike, Iterable):
        raise InputError(_EXAMPLE_FORMAT_MESSAGE)
    if not (positives := [*map(parse_example, like)]):
        raise InputError("like is empty; give at least one example, as (image, box)")
    return canonicalize_labels(positives), [*map(parse_example, unlike)]


def _compute_relative_sides(example: Example, median_area: float) -> Array:
    """Return the box's (width, height) over the square root of its image's area.

    For an image that is a crop of the object, `median_area` replaces its area.
    """
    image_area = np.prod(example.sample.size)
    is_crop = (
        box_area(example.box) > _CROP_MIN_BOX_FRACTION * image_area
        and image_area < _CROP_MAX_AREA_RATIO * median_area
    )
    sides = example.box[2:] - example.box[:2]
    return np.asarray(sides / np.sqrt(median_area if is_crop else image_area))
