"""Generates a test split that never separates duplicates, or the frames of a video clip."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NotRequired, TypedDict

from esslocal.boxes import Annotation
from esslocal.datasets.clips import DOMINANT_FRACTION, find_clips
from esslocal.datasets.duplicates import find_duplicates
from esslocal.datasets.thumbnails import find_flat_thumbnails, load_thumbnails
from esslocal.formats.annotations.class_names import casefold_label, list_labels

HOLDOUT_FRACTION = 0.2
"""The fraction held out where there is no test split. More reduces AP's variance and its mean."""
_RUN_COUNT = round(1 / HOLDOUT_FRACTION)
_MIN_FRACTION = 0.1
_MAX_FRACTION = 0.35
"""With clips, the hash is overruled unless it holds out between these fractions of the images."""


class ImageGroups(TypedDict):
    """The images that are not independent of each other."""

    duplicates: dict[str, str]
    """The canonical id of each image that has duplicates."""
    clips: list[list[str]]
    """The canonical ids of each clip's frames, in order."""
    flat_ids: NotRequired[list[str]]
    """The images whose thumbnail has one grey level, if there are any. They may be blank."""


def group_images(images: Sequence[Annotation]) -> ImageGroups:
    """Find the duplicates and the clips among `images`, decoding each for one thumbnail."""
    thumbnails = load_thumbnails(images)
    duplicates = find_duplicates(images, thumbnails)
    indices = [
        index
        for index, image in enumerate(images)
        if duplicates.get(image.id, image.id) == image.id and thumbnails[index].any()
    ]
    clips = find_clips([images[index] for index in indices], thumbnails[indices])
    groups: ImageGroups = {"duplicates": duplicates, "clips": clips}
    if flat_ids := find_flat_thumbnails(images, thumbnails):
        groups["flat_ids"] = flat_ids
    return groups


def assign_units(
    ids: Sequence[str], groups: ImageGroups, max_clip_fraction: float = DOMINANT_FRACTION
) -> dict[str, str]:
    """Map each of `ids` to the id that names its unit, the images that a split keeps together.

    A unit is an image with its duplicates, a clip, or one of the contiguous runs of a clip that
    has more than `max_clip_fraction` of the images.
    """
    canonical_ids = {id: groups["duplicates"].get(id, id) for id in ids}
    distinct_ids, units = set(canonical_ids.values()), {}
    for clip in groups["clips"]:
        frames = [id for id in clip if id in distinct_ids]
        run_count = _RUN_COUNT if len(frames) > max_clip_fraction * len(distinct_ids) else 1
        first_frames: dict[int, str] = {}
        for index, id in enumerate(frames):
            units[id] = first_frames.setdefault(index * run_count // len(frames), id)
    return {id: units.get(canonical_id, canonical_id) for id, canonical_id in canonical_ids.items()}


def is_held_out(id: str) -> bool:
    """Return whether the hash of `id` selects it for testing."""
    return hash_id(id)[0] < 256 * HOLDOUT_FRACTION


def draw_holdout(images: Sequence[Annotation], groups: ImageGroups) -> set[str]:
    """Return the ids of about a fifth of the labelled `images`, in whole units."""
    ids = [image.id for image in images]
    if not groups["clips"]:
        units = assign_units(ids, groups)
        ranked = sorted(set(units.values()), key=hash_id)
        selected = set(filter(is_held_out, ranked))
        if len(ranked) > 1 and len(selected) in (0, len(ranked)):
            selected = set(ranked[: max(1, round(len(ranked) * HOLDOUT_FRACTION))])
        return {id for id in ids if units[id] in selected}
    # Clips are cut into runs only if no whole clip can be held out.
    return _draw_units(images, assign_units(ids, groups)) or _draw_units(
        images, assign_units(ids, groups, max_clip_fraction=0)
    )


def _draw_units(images: Sequence[Annotation], units: dict[str, str]) -> set[str]:
    """Select units in hash order, but no clip whose removal leaves a class too few images."""
    sizes, classes = Counter(units.values()), defaultdict[str, Counter[str]](Counter)
    for image in images:
        classes[units[image.id]].update(set(map(casefold_label, list_labels(image))))
    totals = Counter(label for counts in classes.values() for label in counts.elements())
    budgets = {label: DOMINANT_FRACTION * total for label, total in totals.items()}
    max_count = _MAX_FRACTION * len(images)

    def get_rank(unit: str) -> tuple[bool, bytes]:
        return sizes[unit] > max_count or (sizes[unit] > 1 and not classes[unit]), hash_id(unit)

    selected, held_count = set(), 0
    for unit in sorted(sizes, key=get_rank):
        is_required = held_count < _MIN_FRACTION * len(images)
        if not is_required and not (is_held_out(unit) and held_count + sizes[unit] <= max_count):
            continue
        if sizes[unit] > 1 and any(count > budgets[key] for key, count in classes[unit].items()):
            continue
        selected.add(unit)
        held_count += sizes[unit]
        for label, count in classes[unit].items():
            budgets[label] -= count
    return {id for id, unit in units.items() if unit in selected}


def hash_id(id: str) -> bytes:
    """Return the digest that orders images pseudorandomly, whichever other images there are."""
    return hashlib.sha256(id.encode()).digest()
