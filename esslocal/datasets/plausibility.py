"""Detects readings that are valid in their format but implausible, whichever reader made them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from esslocal.boxes import Annotation
from esslocal.datasets.dataset import Dataset
from esslocal.datasets.holdout import ImageGroups
from esslocal.datasets.thumbnails import MAX_BLANK_RANGE
from esslocal.formats.annotations.class_names import list_labels
from esslocal.images.decoding import fit_decoding, read_image
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array

_MAX_VERIFIED_SIDE = 2048


class Implausibility(NamedTuple):
    """One kind of implausible reading, and where it occurs."""

    kind: str
    locations: list[str]
    advice: str
    is_error: bool = False
    """Whether training or scoring on this reading would be meaningless."""


def find_implausibilities(
    dataset: Dataset, images: Sequence[Annotation], groups: ImageGroups
) -> Iterator[Implausibility]:
    """Yield what is implausible in the labelled `images`: no objects, tiny boxes or blank pixels.

    `groups` is the result of `Dataset.group_images`, whose thumbnails show which may be blank.
    """
    if not any(map(list_labels, images)):
        yield Implausibility(
            "No objects",
            [f"{dataset.root}, read as {dataset.source.format_description}"],
            "label some objects, or check that the annotations hold boxes and name these images",
        )
    if tiny_boxes := _find_tiny_boxes(images):
        yield tiny_boxes
    if blank_ids := _find_blank_images(images, set(groups.get("flat_ids", ()))):
        yield Implausibility(
            "Images that have objects but decode to one colour",
            blank_ids,
            "inspect them with `esslocal check --draw`, and replace them or save them as 8-bit PNG",
        )


def require_plausible_boxes(dataset: Dataset, images: Sequence[Annotation]) -> None:
    """Raise an `InputError` if most of the boxes in `images` are smaller than a pixel."""
    if (finding := _find_tiny_boxes(images)) and finding.is_error:
        raise InputError(
            f"{dataset.root}: most boxes are under a pixel, such as {finding.locations[0]}; "
            f"{finding.advice}"
        )


def _get_box_sides(image: Annotation) -> Array:
    """Return the (n, 2) widths and heights, without the part left of or above the image."""
    boxes = image.boxes.clip(0)
    return np.asarray(boxes[:, 2:] - boxes[:, :2])


def _find_tiny_boxes(images: Sequence[Annotation]) -> Implausibility | None:
    locations, subpixel_count = [], 0
    for image in images:
        sides = _get_box_sides(image)
        for index in np.flatnonzero(sides.min(axis=1) < 1).tolist():
            width, height = sides[index].tolist()
            subpixel_count += max(width, height) <= 1
            locations.append(f"image {image.id}, object {index + 1} ({width:.2g}x{height:.2g})")
    if not locations:
        return None
    is_error = 2 * subpixel_count > sum(len(image.labels) for image in images)
    advice = (
        "check that the coordinates are in the format's own unit, such as pixels, not fractions"
        if is_error
        else "correct or remove them"
    )
    return Implausibility("Boxes under a pixel", locations, advice, is_error)


def _find_blank_images(images: Sequence[Annotation], flat_ids: set[str]) -> list[str]:
    """Decode the images of `flat_ids` that have objects, and return the ids of the blank ones."""
    if not (
        candidates := [image for image in images if list_labels(image) and image.id in flat_ids]
    ):
        return []
    decoding, blank_ids = fit_decoding([image.image for image in images if image.image]), []
    for image in candidates:
        with suppress(InputError):  # An unreadable image is reported as such.
            if image.image:
                pixels = read_image(image.image, image.size, _MAX_VERIFIED_SIDE, decoding)[0]
                if np.ptp(pixels, axis=(0, 1)).max() <= MAX_BLANK_RANGE:
                    blank_ids.append(image.id)
    return blank_ids
