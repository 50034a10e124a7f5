"""Distinguishing YOLO pose rows from polygons, where no `kpt_shape` declares keypoints.

After its class, a pose row has a box and then (x, y) or (x, y, visibility) for each keypoint. A
polygon has only (x, y) vertices. One row may fit both, so the rows of a dataset decide together.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from esslocal.utils import limits
from esslocal.utils.errors import InputError
from esslocal.utils.text_io import read_lines
from esslocal.utils.types import Array

_MAX_SAMPLED_ROWS = 500
_BOX_MARGIN_FRACTION = 0.1
"""How far a keypoint may lie outside its box, as a fraction of the box's side."""
_IMAGE_MARGIN_FRACTION = 0.02
_MIN_POSE_FRACTION = 0.8
"""The fraction of rows that must be valid as a box with keypoints inside it."""
_CONVEXITY_TOLERANCE_RADIANS = 0.1
_MIN_AMBIGUOUS_FRACTION = 0.5
_MIN_OUTLIER_FRACTION = 0.3
"""The fraction of rows in which (width, height), read as a vertex, is far from the others."""


def has_visibility_flags(values: Sequence[float]) -> bool:
    """Return whether a row's `values` have the visibility 2, which no polygon coordinate has."""
    flags = set(values[6::3])
    return len(values) % 3 == 1 and 2 in flags and flags <= {0, 1, 2}


def infer_keypoints(label_paths: Iterable[Path], has_data_yaml: bool) -> bool | None:
    """Return whether the rows in `label_paths` that are longer than a box have keypoints.

    If they fit both readings they are polygons with a `data.yaml`, as in Ultralytics, and without
    one the result is None.
    """
    samples = list(islice(_iter_long_rows(label_paths), _MAX_SAMPLED_ROWS))
    if len({len(values) for values in samples}) != 1:
        return False
    rows = np.array(samples)
    if not (np.abs(rows) <= 2).all():  # Reading the row reports it.
        return False
    is_polygon_length = rows.shape[1] % 2 == 0
    if is_polygon_length and rows.shape[1] > 6 and _are_convex(rows).mean() >= _MIN_POSE_FRACTION:
        return False
    pose_fraction = max(
        (
            _are_valid_poses(rows, dimension).mean()
            for dimension in (2, 3)
            if (rows.shape[1] - 4) % dimension == 0
        ),
        default=0,
    )
    if pose_fraction < _MIN_AMBIGUOUS_FRACTION:
        return False
    outlier_fraction = 1 - are_inside_boxes(rows, rows[:, None, 2:4]).mean()
    evidence = pose_fraction >= _MIN_POSE_FRACTION, outlier_fraction >= _MIN_OUTLIER_FRACTION
    if all(evidence) or not is_polygon_length:
        return True
    return None if any(evidence) and not has_data_yaml else False


def _iter_long_rows(paths: Iterable[Path]) -> Iterator[list[float]]:
    for path in paths:
        with suppress(InputError, ValueError):  # Reading its split reports an invalid file.
            for line in read_lines(path, limits.MAX_ANNOTATION_BYTES).values():
                if len(cells := line.split()[1:]) > 5:
                    yield [*map(float, cells)]


def _are_convex(rows: Array) -> Array:
    """Return whether each of the (n, 2 k) `rows` is a convex polygon."""
    vertices = rows.reshape(len(rows), -1, 2)
    edges = (np.roll(vertices, -1, axis=1) - vertices) @ [1, 1j]
    turn_angles = np.angle(np.roll(edges, -1, axis=1) * edges.conj())
    return np.asarray(np.abs(turn_angles).sum(axis=1) < 2 * np.pi + _CONVEXITY_TOLERANCE_RADIANS)


def are_inside_boxes(rows: Array, points: Array) -> Array:
    """Return an (n, k) mask of the (n, k, 2) `points` that are in the box that starts their row."""
    max_offsets = rows[:, None, 2:4] * (0.5 + _BOX_MARGIN_FRACTION)
    return np.asarray((np.abs(points - rows[:, None, :2]) <= max_offsets).all(axis=2))


def _are_valid_poses(rows: Array, dimension: int) -> Array:
    """Return whether each row is a box in the image with most of its labelled keypoints in it."""
    points = rows[:, 4:].reshape(len(rows), -1, dimension)[..., :2]
    is_labelled = (points > 0).any(axis=2)
    outside_counts = (is_labelled & ~are_inside_boxes(rows, points)).sum(axis=1)
    extents = np.abs(rows[:, :2] - 0.5) + rows[:, 2:4] / 2
    is_in_image = (extents <= 0.5 + _IMAGE_MARGIN_FRACTION).all(axis=1)
    return np.asarray(is_in_image & (4 * outside_counts <= is_labelled.sum(axis=1)))
