"""The central box baseline: a model's image scores without its localization."""

from collections.abc import Mapping

import numpy as np

from esslocal.boxes import Detections

MARGIN_FRACTION = 0.1
"""The fraction of the image's width or height between each border and the central box."""


def central_boxes(detections: Detections, sizes: Mapping[str, tuple[int, int]]) -> Detections:
    """Keep the top detection per image and class, and replace its box by the image's central 80%.

    `sizes` maps each image id to its (width, height) in pixels. The rows keep their order.
    """
    ascending_order = np.argsort(-detections.scores, kind="stable")[::-1]
    keys = zip(detections.images[ascending_order], detections.labels[ascending_order], strict=True)
    top_index_by_key = dict(zip(keys, ascending_order.tolist(), strict=True))  # The last one wins.
    top = detections.select(np.array(sorted(top_index_by_key.values()), np.intp))
    image_sizes = np.array([sizes[image_id] for image_id in top.images]).reshape(-1, 2)
    margins = np.rint(image_sizes * MARGIN_FRACTION)
    boxes = np.hstack([margins, image_sizes - margins])
    return Detections.of(top.labels, top.scores, boxes, top.images)
