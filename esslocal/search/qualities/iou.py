"""Quality functions of a box's intersection over union (IoU) with given boxes."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from esslocal.box_ops import box_area
from esslocal.search.core.box_sets import BoxSet
from esslocal.search.core.branch_and_bound import Term
from esslocal.search.core.quality import Quality
from esslocal.search.core.score_maps import as_float_array
from esslocal.utils.errors import InputError
from esslocal.utils.jit import helper, methods
from esslocal.utils.types import Array, Box, Size


class OverlapLoss(Quality):
    """`weight` · (1 − the maximum IoU with the ground-truth `boxes`), for loss-augmented search.

    `boxes` is (n, 4). If n is 0, every box scores `weight`.
    """

    def __init__(self, boxes: ArrayLike, weight: float = 1.0) -> None:
        if not 0 <= weight < math.inf:
            raise InputError(f"the IoU loss's weight must be finite and 0 or more, not {weight}")
        self.term = OverlapBound(_as_boxes(boxes), float(weight), math.inf)

    def build_terms(self, size: Size, angle: float) -> Iterator[Term]:
        yield self.term


class Apart(OverlapLoss):
    """A constraint that forbids every box whose IoU with any of `boxes`, (n, 4), is ≥ `limit`."""

    def __init__(self, boxes: ArrayLike, limit: float) -> None:
        self.term = OverlapBound(_as_boxes(boxes), 0.0, as_iou_limit(limit, "limit"))


def as_iou_limit(limit: float, name: str) -> float:
    """Validate an IoU limit in (0, 1]. `name` is the parameter to name in an error."""
    if not 0 < limit <= 1:
        raise InputError(f"{name} (the IoU limit) must be above 0 and at most 1, not {limit}")
    return float(limit)


def _as_boxes(boxes: ArrayLike) -> Array:
    array = as_float_array(boxes, "boxes")
    if array.size and array.shape[-1] != 4:
        raise InputError(
            f"boxes must be rows of left, top, right, bottom; got the shape {array.shape}"
        )
    array = array.reshape(-1, 4)
    if not (np.isfinite(array).all() and (box_area(array) > 0).all()):
        raise InputError("each box needs finite edges, with left < right and top < bottom")
    return array


@helper
def _compute_intersection(box: Box, other: Array) -> float:
    width = min(float(box[2]), other[2]) - max(float(box[0]), other[0])
    height = min(float(box[3]), other[3]) - max(float(box[1]), other[1])
    return float(max(width, 0.0) * max(height, 0.0))


@methods
class OverlapBound(NamedTuple):
    """Bounds the IoU from below: the intersection with Rmin over the union with Rmax."""

    reference_boxes: Array
    weight: float
    iou_limit: float

    def compute_bound(self, box_set: BoxSet) -> float:
        iou_lower_bound = 0.0
        for index in range(len(self.reference_boxes)):
            reference = self.reference_boxes[index]
            union = (reference[2] - reference[0]) * (
                reference[3] - reference[1]
            ) - _compute_intersection(box_set.largest(), reference)
            union += box_set.widths()[1] * box_set.heights()[1]
            iou_lower_bound = max(
                iou_lower_bound, _compute_intersection(box_set.smallest(), reference) / union
            )
        return (
            -math.inf if iou_lower_bound >= self.iou_limit else self.weight * (1 - iou_lower_bound)
        )
