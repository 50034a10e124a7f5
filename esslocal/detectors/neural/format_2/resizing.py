"""Resizing with OpenCV, on whose output a format-2 model was calibrated."""

from collections.abc import Iterator

import numpy as np

from esslocal.box_ops import scale_boxes
from esslocal.detectors.neural.augmentation import WHOLE_IMAGE, resize_region
from esslocal.detectors.neural.detector import Engine, Prediction
from esslocal.detectors.neural.metadata import round_to_cells
from esslocal.settings import Table
from esslocal.utils.types import Array, Arrays


class ResizingEngine:
    """An `Engine` that resizes each image to whole cells before it calls `engine`."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.benefits_from_export = engine, engine.benefits_from_export

    def __call__(self, image: Array, scale: float) -> Prediction:
        size = image.shape[1::-1]
        width, height = round_to_cells(np.multiply(size, scale)).tolist()
        prediction = self.engine(resize_region(image, WHOLE_IMAGE, (width, height)), 1.0)
        boxes, rois = (
            scale_boxes(array, (width, height), size)
            for array in (prediction.boxes, prediction.rois)
        )
        return prediction._replace(boxes=boxes, rois=rois)

    def get_state(self) -> tuple[Table, Arrays]:
        return self.engine.get_state()

    def export_graphs(self, min_score: float) -> Iterator[tuple[str, bytes]]:
        return self.engine.export_graphs(min_score)
