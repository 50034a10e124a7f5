"""Finds image files that are duplicates of one source image.

There are three criteria: equal bytes; Roboflow's `NAME.rf.HASH`, which it gives to each augmented
version of NAME; and matching pixels, as after resizing or re-encoding, whatever the labels are.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from esslocal.box_ops import box_area, clip_boxes_to_image
from esslocal.boxes import Annotation
from esslocal.datasets.thumbnails import compute_block_means, find_neighbours
from esslocal.images.decoding import read_image, try_read_image_size
from esslocal.utils.errors import InputError
from esslocal.utils.files import compute_file_digest
from esslocal.utils.paths import get_basename
from esslocal.utils.types import Array, Size

ROBOFLOW_NAME = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]{16,}(?:\.\w+)?$")

_MAX_MEAN_DIFFERENCE = 0.05
"""Between the thumbnails of duplicates, as a fraction of their standard deviation. Higher values
find more degraded duplicates, and also match adjacent video frames."""
_MAX_PIXEL_DIFFERENCE = 16
"""Between the thumbnails of duplicates, in grey levels."""
_SEARCH_RADIUS = 12.0
"""The largest Euclidean distance between the block means of duplicates, in grey levels."""
_NEIGHBOUR_COUNT = 8
"""The candidates per image and index. This bound keeps the search near linear."""
_BOX_POSITION_WEIGHT = 100.0
"""Grey levels per image side, for the mean box in the second index."""
_MAX_VERIFIED_CANDIDATES = 2
_MAX_VERIFIED_BOXES = 32
_SMALL_BOX_FRACTION = 0.25
"""A box with a side below this fraction of the image's is not resolved by the thumbnail."""
_VERIFICATION_MAX_SIDE = 2048
_PATCH_SIDE = 4
_MAX_PATCH_DIFFERENCE = 12
"""Between the patches of one box in two duplicates, in grey levels."""
_MIN_THUMBNAIL_DEVIATION = 1.0
"""Flatter thumbnails match whatever the images show, so their boxes must match too."""
_DETAIL_SIDE = 128
"""Images with no box annotation are compared at up to this resolution, to resolve small objects."""
_MIN_DETAIL_CELL_SIDE = 4
"""In pixels. Smaller cells would resolve JPEG noise."""
_MAX_DETAIL_DIFFERENCE = 20
"""Between those cells in two duplicates, in grey levels."""


def find_duplicates(images: Sequence[Annotation], thumbnails: Array) -> dict[str, str]:
    """Map the id of each image that has duplicates to the canonical id, its group's shortest.

    `thumbnails` is `load_thumbnails(images)`.
    """
    exact_groups = [[image for image in images if image.image]]
    for key in (_get_file_size, _read_middle_bytes, compute_file_digest):  # In order of cost.
        exact_groups = [part for group in exact_groups for part in _group_by_file(group, key)]
    repeated_ids = {image.id for group in exact_groups for image in group[1:]}
    is_repeated = np.array([image.id in repeated_ids for image in images], bool)
    is_compared = thumbnails.any(axis=(1, 2)) & ~is_repeated
    distinct = [images[index] for index in np.flatnonzero(is_compared).tolist()]
    near_groups = _find_near_duplicates(distinct, thumbnails[is_compared])
    return _merge_groups([*_group_by(images, _get_roboflow_source), *exact_groups, *near_groups])


def _merge_groups(groups: Sequence[Sequence[Annotation]]) -> dict[str, str]:
    """Merge the `groups` that share an image, and map each id to its merged group's shortest."""
    if not groups:
        return {}
    from scipy.cluster.hierarchy import DisjointSet

    disjoint_set = DisjointSet([image.id for group in groups for image in group])
    for first, *others in groups:
        for image in others:
            disjoint_set.merge(first.id, image.id)
    canonical_ids: dict[str, str] = {}
    for ids in disjoint_set.subsets():
        canonical_ids |= dict.fromkeys(sorted(ids), min(ids, key=lambda id: (len(id), id)))
    return canonical_ids


def _get_roboflow_source(image: Annotation) -> str | None:
    return match[1] if (match := ROBOFLOW_NAME.match(get_basename(image.id))) else None


def _group_by(
    images: Iterable[Annotation], key: Callable[[Annotation], Hashable]
) -> list[list[Annotation]]:
    """Return the groups of two or more images that share a truthy `key`."""
    groups = defaultdict(list)
    for image in images:
        groups[key(image)].append(image)
    return [group for shared_key, group in groups.items() if shared_key and len(group) > 1]


def _group_by_file(
    images: Iterable[Annotation], key: Callable[[Path], Hashable]
) -> list[list[Annotation]]:
    def get_key(image: Annotation) -> Hashable:
        with suppress(OSError):
            return image.image and key(image.image)
        return None

    return _group_by(images, get_key)


def _get_file_size(path: Path) -> int:
    return path.stat().st_size


def _read_middle_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(_get_file_size(path) // 2)
        return file.read(256)


def _find_near_duplicates(
    images: Sequence[Annotation], thumbnails: Array
) -> Iterator[list[Annotation]]:
    """Yield the groups of images whose pixels match, by leader clustering.

    An image is compared with group leaders only, so the frames of a slow video do not chain.
    """
    if len(images) < 2:
        return
    boxes = [
        clip_boxes_to_image(image.boxes / np.tile(_get_size(image), 2), (1, 1)) for image in images
    ]
    block_means = compute_block_means(thumbnails)
    # Frames of a fixed camera have equal block means, and differ only in their boxes.
    mean_boxes = np.array([rows.sum(axis=0) / max(len(rows), 1) for rows in boxes])
    earlier_neighbours = defaultdict(set)
    for descriptors in (block_means, np.hstack([block_means, _BOX_POSITION_WEIGHT * mean_boxes])):
        for first, second in find_neighbours(descriptors, _NEIGHBOUR_COUNT, _SEARCH_RADIUS):
            earlier_neighbours[second].add(first)

    @lru_cache(maxsize=16)
    def load_grey(index: int) -> Image.Image:
        image = images[index]
        rgb = read_image(Path(str(image.image)), image.size, _VERIFICATION_MAX_SIDE)[0]
        return Image.fromarray(rgb).convert("L")

    def is_duplicate(first: int, second: int) -> bool:
        if any(images[index].image_labels is not None for index in (first, second)):
            with suppress(InputError):
                return _match_details(load_grey(first), load_grey(second))
            return False
        tolerance = 1.01 / min(*_get_size(images[first]), *_get_size(images[second]))
        if _compute_box_distance(boxes[first], boxes[second]) <= tolerance:
            return True
        if thumbnails[first].std() < _MIN_THUMBNAIL_DEVIATION:
            return False
        small_boxes = _select_small_boxes(np.vstack([boxes[first], boxes[second]]))
        with suppress(InputError):
            return all(
                _match_patches(load_grey(first), load_grey(second), box) for box in small_boxes
            )
        return False

    leaders, groups = list(range(len(images))), defaultdict(list)
    for index, neighbours in sorted(earlier_neighbours.items()):
        candidates = np.unique([leaders[neighbour] for neighbour in neighbours])
        candidates = candidates[_match_thumbnails(thumbnails[candidates], thumbnails[index])]
        distances = abs(mean_boxes[candidates] - mean_boxes[index]).sum(axis=1)
        for leader in candidates[distances.argsort()[:_MAX_VERIFIED_CANDIDATES]].tolist():
            if is_duplicate(leader, index):
                leaders[index] = leader
                groups[leader].append(images[index])
                break
    yield from ([images[leader], *group] for leader, group in groups.items())


def _get_size(image: Annotation) -> Size:
    return image.size or try_read_image_size(Path(str(image.image))) or (1, 1)


def _match_thumbnails(leaders: Array, thumbnail: Array) -> Array:
    """Return a mask of the (n, side, side) `leaders` that match `thumbnail`."""
    differences = abs(leaders.astype(np.int16) - thumbnail)
    is_close = differences.mean(axis=(1, 2)) <= _MAX_MEAN_DIFFERENCE * leaders.std(axis=(1, 2))
    return np.asarray(is_close & (differences.max(axis=(1, 2)) <= _MAX_PIXEL_DIFFERENCE))


def _compute_box_distance(first: Array, second: Array) -> float:
    """Return the largest difference between the sorted edges of two (n, 4) sets of boxes."""
    if first.shape != second.shape:
        return np.inf
    return float(abs(np.sort(first, axis=0) - np.sort(second, axis=0)).max(initial=0))


def _select_small_boxes(boxes: Array) -> Array:
    """Return the smallest of the normalized `boxes` that a thumbnail does not resolve."""
    short_sides = (boxes[:, 2:] - boxes[:, :2]).min(axis=1)
    boxes = boxes[(short_sides > 0) & (short_sides < _SMALL_BOX_FRACTION)]
    return boxes[box_area(boxes).argsort()[:_MAX_VERIFIED_BOXES]]


def _match_details(first: Image.Image, second: Image.Image) -> bool:
    """Return whether two grey images match everywhere, at a finer resolution than a thumbnail's."""
    sides = np.minimum(first.size, second.size) // _MIN_DETAIL_CELL_SIDE
    width, height = sides.clip(1, _DETAIL_SIDE).tolist()
    first_cells, second_cells = (
        np.asarray(image.resize((width, height), Image.Resampling.BILINEAR), np.int16)
        for image in (first, second)
    )
    return bool(abs(first_cells - second_cells).max() <= _MAX_DETAIL_DIFFERENCE)


def _match_patches(first: Image.Image, second: Image.Image, box: Array) -> bool:
    """Return whether two grey images have the same content in a normalized `box`."""
    patches = []
    for image in (first, second):
        left, top, right, bottom = (box * np.tile(image.size, 2)).tolist()
        size, region = (_PATCH_SIDE, _PATCH_SIDE), (left, top, right, bottom)
        patches.append(np.asarray(image.resize(size, Image.Resampling.BILINEAR, region), np.int16))
    return bool(abs(patches[0] - patches[1]).max() <= _MAX_PATCH_DIFFERENCE)
