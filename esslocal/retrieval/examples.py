"""Query examples: boxes from the user or a dataset, validated against their images."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from esslocal.box_ops import box_area, clip_boxes_to_image
from esslocal.datasets.dataset import open_dataset
from esslocal.formats.annotations.class_names import (
    casefold_label,
    clip_annotation,
    get_canonical_labels,
    normalize_label,
    resolve_class_names,
)
from esslocal.images.decoding import read_image_size
from esslocal.samples import ImageSource, Sample
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array

_MAX_OVERHANG_PIXELS = 1
"""How far a box may extend past its image, as one with 1-based coordinates does."""


class Example(NamedTuple):
    """One object, with its box in its image's pixels."""

    sample: Sample
    box: Array
    label: str

    @classmethod
    def from_image(cls, image: ImageSource, box: ArrayLike, label: str = "object") -> Example:
        """Validate `box`, as (left, top, right, bottom), against `image`, a path or an array."""
        if not isinstance(label, str) or not label.strip():
            raise InputError(f"an example's label must be a non-empty string; got {label!r}")
        sample = Sample.from_image(image)
        name, (width, height) = sample.id or "the example", sample.size
        try:
            edges = np.asarray(box, np.float64).reshape(4)
        except TypeError, ValueError:
            raise InputError(
                f"{name}: box must be four numbers (left, top, right, bottom); got {box!r}"
            ) from None
        clipped_box = clip_boxes_to_image(edges, sample.size)
        if not (edges[2:] > edges[:2]).all():
            cause = "is empty"
        elif abs(edges - clipped_box).max() > _MAX_OVERHANG_PIXELS or not box_area(clipped_box):
            cause = f"reaches outside the image, which is {width} × {height}"
        elif (edges[2:] - edges[:2]).max() < 1:
            cause = "is smaller than a pixel"
        else:
            return cls(sample, clipped_box, normalize_label(label))
        box_text = ",".join(f"{edge:g}" for edge in edges)
        raise InputError(
            f"{name}: the box {box_text} {cause}; give left, top, right, bottom in pixels"
        )


def canonicalize_labels(
    examples: Sequence[Example], preferred_labels: Sequence[str] = ()
) -> list[Example]:
    """Give each class one spelling: that in `preferred_labels`, or else its most frequent."""
    canonical_labels = get_canonical_labels(example.label for example in examples)
    canonical_labels |= get_canonical_labels(preferred_labels)
    return [
        example._replace(label=canonical_labels[casefold_label(example.label)])
        for example in examples
    ]


def load_dataset_examples(directory: Path, classes: Sequence[str] = ()) -> list[Example]:
    """Return a dataset's objects of `classes`, or of all classes, except the difficult ones."""
    examples = []
    for annotation in open_dataset(directory, empty_images="background").read("all"):
        if not annotation.labels:
            continue
        if not (image := annotation.image):
            raise InputError(f"{annotation.id}: has an annotation but no image file")
        sample = Sample(str(image), image, "", read_image_size(image, annotation.size))
        objects = clip_annotation(annotation.select(~annotation.difficult), sample.size)
        examples += [
            Example(sample, box, label)
            for box, label in zip(objects.boxes, objects.labels, strict=True)
        ]
    if not examples:
        raise InputError(f"{directory}: has no labelled object to serve as an example")
    labels = resolve_class_names(classes, [example.label for example in examples])
    return [example for example in examples if example.label in labels or not labels]
