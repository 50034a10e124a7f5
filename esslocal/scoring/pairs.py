"""Enumerating the pairs of boxes that can intersect, in time near linear in the number of boxes."""

from collections.abc import Iterator

import numpy as np

from esslocal.box_ops import elementwise_box_intersection
from esslocal.utils.types import Array

_MAX_LEAF_SIZE = 32
"""The most target boxes that a query is compared with at once, without a spatial test."""
_MAX_BATCH_QUERIES = 4096
"""The most queries in one batch, which bounds memory."""


def iter_candidate_pairs(
    query_boxes: Array, query_images: Array, target_boxes: Array, target_images: Array
) -> Iterator[tuple[Array, Array]]:
    """Yield batches of (query indices, target indices) of boxes in the same image.

    Each pair with a positive intersection occurs exactly once, and other pairs at most once.
    Boxes are (n, 4) and image indices (n,); `target_images` must be sorted.
    """
    starts = np.searchsorted(target_images, query_images, "left")
    ends = np.searchsorted(target_images, query_images, "right")
    is_crowded = ends - starts > _MAX_LEAF_SIZE

    counts = np.where(is_crowded, 0, ends - starts)
    for first in range(0, len(counts), _MAX_BATCH_QUERIES):
        batch_counts = counts[first : first + _MAX_BATCH_QUERIES]
        queries = first + np.repeat(np.arange(len(batch_counts)), batch_counts)
        offsets = np.arange(len(queries)) - (batch_counts.cumsum() - batch_counts)[queries - first]
        if len(queries):
            yield queries, starts[queries] + offsets

    if is_crowded.any():
        queries = np.flatnonzero(is_crowded)
        queries = queries[np.argsort(starts[queries], kind="stable")]
        for image_queries in np.split(queries, np.flatnonzero(np.diff(starts[queries])) + 1):
            targets = np.arange(starts[image_queries[0]], ends[image_queries[0]])
            yield from _iter_tree_pairs(query_boxes, image_queries, target_boxes, targets)


def _iter_tree_pairs(
    query_boxes: Array, queries: Array, target_boxes: Array, targets: Array
) -> Iterator[tuple[Array, Array]]:
    """Descend a k-d tree on the `targets`, with the `queries` that intersect each node's extent."""
    boxes = target_boxes[targets]
    extent = np.append(boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0))
    queries = queries[elementwise_box_intersection(query_boxes[queries], extent) > 0]
    if len(targets) <= _MAX_LEAF_SIZE:
        for start in range(0, len(queries), _MAX_BATCH_QUERIES):
            batch = queries[start : start + _MAX_BATCH_QUERIES]
            yield np.repeat(batch, len(targets)), np.tile(targets, len(batch))
    elif len(queries):
        widest_edge = np.ptp(boxes, axis=0).argmax()
        for half in np.array_split(targets[np.argsort(boxes[:, widest_edge])], 2):
            yield from _iter_tree_pairs(query_boxes, queries, target_boxes, half)
