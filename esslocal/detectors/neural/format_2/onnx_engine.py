"""Running a format-2 export, whose graph ends before the exact search and NMS."""

import numpy as np

from esslocal.box_ops import batched_nms_with_voting, clip_boxes_to_image, compute_nesting
from esslocal.detectors.calibration import calibrate_scores
from esslocal.detectors.neural.detector import Prediction
from esslocal.detectors.neural.metadata import MIN_RAW_SCORE, NESTING_PENALTY, VOTING_IOU
from esslocal.detectors.neural.onnx_engine import OnnxEngine
from esslocal.formats.model_onnx import OnnxSession
from esslocal.search import best_boxes
from esslocal.utils.types import Array

_OUTPUT_NAMES = "windows", "scores", "maps"


class Format2OnnxEngine(OnnxEngine):
    """Takes images that are already at the working scale, with sides that are multiples of 16."""

    def __init__(
        self, graph: OnnxSession, class_count: int, calibration: list[float], iou_threshold: float
    ) -> None:
        super().__init__(graph, _OUTPUT_NAMES, class_count)
        self.calibration, self.iou_threshold = np.array(calibration), iou_threshold

    def __call__(self, image: Array, scale: float) -> Prediction:
        rois, roi_scores, mask_logits = self.graph({"image": image[None]})
        roi_scores = roi_scores * (image != image[0, 0]).any()  # A uniform image has no objects.
        top_left, bottom_right = np.tile(rois[:, :2], 2), np.tile(rois[:, 2:], 2)
        fractions = best_boxes(mask_logits)[0] / mask_logits.shape[1]
        boxes = top_left + fractions * (bottom_right - top_left)
        boxes = clip_boxes_to_image(boxes, image.shape[1::-1])
        labels, scores, boxes = batched_nms_with_voting(
            boxes, roi_scores, self.iou_threshold, MIN_RAW_SCORE, VOTING_IOU
        )
        scores = scores * (1 - NESTING_PENALTY * compute_nesting(labels, scores, boxes))
        scores = calibrate_scores(self.calibration, labels, scores)
        return Prediction(boxes, scores, labels, rois, roi_scores, mask_logits)
