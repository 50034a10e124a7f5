"""Normalization of class names, and selection of the classes to train."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import compress
from pathlib import Path

from esslocal.box_ops import box_area, clip_boxes_to_image
from esslocal.boxes import Annotation
from esslocal.utils import limits
from esslocal.utils.errors import InputError
from esslocal.utils.types import Size

_BACKGROUND_NAMES = {"background", "backgrounds", "bg", "negative", "negatives", "neg", "none"}


@lru_cache(maxsize=4096)
def normalize_label(label: str) -> str:
    """Collapse the whitespace in a class name, and normalize it to Unicode NFC."""
    return unicodedata.normalize("NFC", " ".join(label.split()))


def casefold_label(label: str) -> str:
    """Return the key that all spellings of a class name share."""
    return normalize_label(label).casefold()


def is_background_name(label: str) -> bool:
    """Return whether an image-level label, such as `background`, means that no class is present."""
    return casefold_label(label).strip("_") in _BACKGROUND_NAMES


def list_labels(annotation: Annotation) -> tuple[str, ...]:
    """Return the class of each object or, for an image with no boxes, each image-level label."""
    return annotation.labels + (annotation.image_labels or ()) + annotation.difficult_image_labels


def create_image_level(
    id: str, image: Path | None, labels: Iterable[str], difficult_labels: Iterable[str]
) -> Annotation:
    """Create an annotation with no boxes, and with each class once. `labels` have precedence."""
    present = get_canonical_labels(labels)
    difficult = get_canonical_labels(difficult_labels)
    return replace(
        Annotation.create_empty(id, image),
        image_labels=tuple(present[key] for key in sorted(present)),
        difficult_image_labels=tuple(difficult[key] for key in sorted(difficult.keys() - present)),
    )


def to_image_level(annotation: Annotation) -> Annotation:
    """Return the image-level labels of `annotation`, without its boxes and its stated size."""
    if annotation.image_labels is not None:
        return annotation
    labels = compress(annotation.labels, ~annotation.difficult)
    return create_image_level(annotation.id, annotation.image, labels, annotation.labels)


def get_canonical_labels(labels: Iterable[str]) -> dict[str, str]:
    """Map each case-folded class to its most frequent spelling. Lower case wins a tie."""
    counts = Counter(labels)
    by_frequency = sorted(counts, key=lambda label: (counts[label], label))
    return {casefold_label(label): label for label in by_frequency}


def resolve_class_names(requested: Iterable[str], labels: Iterable[str]) -> list[str]:
    """Return the `requested` classes, sorted and spelled as in `labels`, which must have them."""
    canonical = get_canonical_labels(labels)
    keys = sorted(set(map(casefold_label, requested)) - {""})
    if unknown := [key for key in keys if key not in canonical]:
        raise InputError(
            f"no class {unknown[0]!r}; choose among {', '.join(sorted(canonical.values()))}"
        )
    return [canonical[key] for key in keys]


def canonicalize_labels(annotations: Sequence[Annotation]) -> list[Annotation]:
    """Return `annotations` with each class in its most frequent spelling."""
    labels = [label for annotation in annotations for label in list_labels(annotation)]
    canonical = get_canonical_labels(labels)
    if len(canonical) == len(set(labels)):
        return list(annotations)

    def respell_labels(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(canonical[casefold_label(name)] for name in names)

    return [
        replace(
            annotation,
            labels=respell_labels(annotation.labels),
            image_labels=annotation.image_labels and respell_labels(annotation.image_labels),
            difficult_image_labels=respell_labels(annotation.difficult_image_labels),
        )
        for annotation in annotations
    ]


def clip_annotation(annotation: Annotation, size: Size) -> Annotation:
    """Clip the boxes to an image of (width, height) `size`, and drop those left with no area."""
    boxes = clip_boxes_to_image(annotation.boxes, size)
    return replace(annotation, boxes=boxes).select(box_area(boxes) > 0)


def choose_classes(
    annotations: Sequence[Annotation], requested: Sequence[str] | None, min_examples: int
) -> tuple[list[str], list[str]]:
    """Return the classes to train and the classes with under `min_examples` objects, each sorted.

    An object counts if it is not difficult and has some area inside its image, and so does an
    image-level label. If `requested` is given, only those classes are trained, and an unknown or
    rare one raises `InputError`.
    """
    canonical = get_canonical_labels(
        label for annotation in annotations for label in list_labels(annotation)
    )
    example_counts: Counter[str] = Counter()
    max_size = limits.MAX_COORDINATE, limits.MAX_COORDINATE
    for annotation in annotations:
        clipped = clip_annotation(annotation, annotation.size or max_size)
        pairs = zip(clipped.labels, clipped.difficult, strict=True)
        example_counts.update(casefold_label(label) for label, difficult in pairs if not difficult)
        example_counts.update(map(casefold_label, annotation.image_labels or ()))

    for name in requested or ():
        if casefold_label(name) not in canonical:
            available = ", ".join(canonical[key] for key in sorted(canonical)) or "no objects"
            raise InputError(f"no class {name!r} in the training split, which has {available}")
        if (example_count := example_counts[casefold_label(name)]) < min_examples:
            raise InputError(
                f"class {name!r} has too few usable training examples "
                f"({example_count} of the {min_examples} needed); label more or exclude it"
            )
    keys = sorted(set(map(casefold_label, requested)) if requested else canonical)
    classes = [canonical[key] for key in keys if example_counts[key] >= min_examples]
    if not classes:
        raise InputError(
            f"no class has {min_examples} usable examples in the training split; label more objects"
        )
    return classes, [canonical[key] for key in keys if example_counts[key] < min_examples]
