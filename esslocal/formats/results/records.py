"""Detection results as their files state them, before they are matched to a dataset."""

from collections.abc import Mapping
from typing import NamedTuple

from esslocal.boxes import Detections


class RawResults(NamedTuple):
    """The content of a results file, or of a directory with one file per image."""

    detections: Detections
    category_id_by_row: Mapping[int, int] = {}
    """The category id of each detection that has no class name, and so an empty label."""
    is_normalized: bool = False
    """Whether the boxes are in fractions of the image size."""
    has_coco_ids: bool = False
    """Whether the format defines `detections.images` as COCO image ids, rather than as names."""
