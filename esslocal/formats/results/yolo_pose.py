"""The layout of YOLO pose results: a box, then keypoints, then an optional confidence.

A keypoint is (x, y) or (x, y, visibility), and a line's length often fits both. The last value is
then a confidence under one reading and part of a keypoint under the other.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from esslocal.formats.annotations.yolo_keypoints import are_inside_boxes
from esslocal.utils.types import Array

_MIN_FRACTION_DIFFERENCE = 0.02
"""Readings whose fractions of keypoints inside the box differ by less fit equally well."""
_MIN_DESCENDING_PAIRS = 5
"""The number of successive lines with a falling last value that is not attributed to chance."""


class PoseLayout(NamedTuple):
    """One reading of the values that follow the box."""

    keypoint_count: int
    trailing_count: int
    """The number of values after the keypoints: 0, 1 for a confidence, or 2 with a track id."""
    inside_fraction: float
    """The fraction of the located keypoints that lie inside their box."""


def infer_pose_layout(tables: Sequence[Array]) -> PoseLayout:
    """Choose the reading that puts the most keypoints inside their boxes.

    `tables` has an (n, m) array per file, of each line's values after its class id, with m >= 6.
    If the readings fit equally well, the last value is a confidence only if it sorts the lines.
    """
    rows = np.vstack(tables)
    layouts = [
        _fit_layout(rows, dimension) for dimension in (2, 3) if rows.shape[1] >= 4 + dimension
    ]
    best_fraction = max(layout.inside_fraction for layout in layouts)
    differences = np.concatenate([np.diff(table[:, -1]) for table in tables])
    is_sorted = (differences <= 0).all() and (differences < 0).sum() >= _MIN_DESCENDING_PAIRS
    return min(
        (
            layout
            for layout in layouts
            if layout.inside_fraction >= best_fraction - _MIN_FRACTION_DIFFERENCE
        ),
        key=lambda layout: (layout.trailing_count == 2, layout.trailing_count != int(is_sorted)),
    )


def _fit_layout(rows: Array, dimension: int) -> PoseLayout:
    keypoint_count, trailing_count = divmod(rows.shape[1] - 4, dimension)
    values = rows[:, 4 : rows.shape[1] - trailing_count]
    points = values.reshape(len(rows), keypoint_count, dimension)[..., :2]
    is_located = points.any(axis=2)  # Ultralytics writes an unseen keypoint as (0, 0).
    inside_fraction = are_inside_boxes(rows, points)[is_located].mean() if is_located.any() else 0
    return PoseLayout(keypoint_count, trailing_count, float(inside_fraction))
