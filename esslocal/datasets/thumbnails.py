"""Grey thumbnails of a dataset's images, and a nearest-neighbour search among them."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from esslocal.boxes import Annotation
from esslocal.images.decoding import read_thumbnail
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array

THUMBNAIL_SIDE = 32
"""Larger thumbnails resolve finer changes, and JPEG noise with them."""
MAX_BLANK_RANGE = 2
"""The largest range of grey levels in an image that shows nothing."""
_GRID_SIDE = 4
_MAX_THREADS = 4
"""Each thread holds one decoded image."""
_SEARCH_EPSILON = 2.0
"""A returned neighbour is at most 1 + this times as far as the true one. An exact search is
quadratic where all descriptors differ by noise alone."""


def load_thumbnails(images: Sequence[Annotation]) -> Array:
    """Return (n, side, side) uint8 thumbnails, all zero for a missing or unreadable image."""
    thumbnails = np.zeros((len(images), THUMBNAIL_SIDE, THUMBNAIL_SIDE), np.uint8)

    def load_thumbnail(index: int) -> None:
        with suppress(InputError):  # The run reports an unreadable image.
            if path := images[index].image:
                thumbnails[index] = read_thumbnail(path, THUMBNAIL_SIDE)

    thread_count = min(_MAX_THREADS, os.process_cpu_count() or 1)
    with ThreadPoolExecutor(thread_count) as executor:
        list(executor.map(load_thumbnail, range(len(images)), buffersize=64))
    return thumbnails


def find_flat_thumbnails(images: Sequence[Annotation], thumbnails: Array) -> list[str]:
    """Return the ids of the `images` whose `thumbnails` have nearly one grey level."""
    is_flat = np.ptp(thumbnails, axis=(1, 2)) <= MAX_BLANK_RANGE
    return [images[index].id for index in np.flatnonzero(is_flat).tolist()]


def compute_block_means(thumbnails: Array) -> Array:
    """Return the (n, 16) mean grey levels of each thumbnail on a 4 x 4 grid."""
    block_side = THUMBNAIL_SIDE // _GRID_SIDE
    blocks = thumbnails.reshape(-1, _GRID_SIDE, block_side, _GRID_SIDE, block_side)
    return np.asarray(blocks.mean(axis=(2, 4))).reshape(-1, _GRID_SIDE**2)


def find_neighbours(descriptors: Array, count: int, radius: float = np.inf) -> list[list[int]]:
    """Pair each of the (n, d) `descriptors` with about its `count` nearest within `radius`.

    Returns the distinct pairs of row indices, each in increasing order.
    """
    from scipy.spatial import KDTree

    # An approximate search may prune all that lies beyond 1 / (1 + epsilon) of its bound.
    distances, neighbours = KDTree(descriptors).query(
        descriptors, count + 1, _SEARCH_EPSILON, distance_upper_bound=radius * (1 + _SEARCH_EPSILON)
    )
    rows, columns = np.nonzero(distances < radius)
    pairs = np.sort(np.column_stack([rows, neighbours[rows, columns]]), axis=1)
    result: list[list[int]] = np.unique(pairs[pairs[:, 0] != pairs[:, 1]], axis=0).tolist()
    return result
