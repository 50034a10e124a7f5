"""A trained network with its postprocessing. This is the second part of an exported graph."""

import torch
from torch import Tensor, nn

from esslocal.detectors.neural.metadata import MIN_RAW_SCORE
from esslocal.detectors.neural.network import Network
from esslocal.detectors.neural.postprocessing import select_detections
from esslocal.detectors.neural.tensor_ops import get_box_sizes


class EndToEndNetwork(nn.Module):
    """Maps the outputs of `Preprocessor` to final detections.

    `calibration_parameters` are those of `calibration.calibrate_scores`.
    """

    def __init__(
        self, network: Network, calibration_parameters: list[float], nms_iou_threshold: float
    ) -> None:
        super().__init__()
        self.network, self.nms_iou_threshold = network, nms_iou_threshold
        self.slope, intercept, *class_offsets = calibration_parameters
        self.intercepts = nn.Buffer(intercept + torch.tensor(class_offsets))

    def forward(
        self, pixels: Tensor, windows: Tensor, size: Tensor, min_score: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the fields of `Prediction`, with the detections that reach `min_score`."""
        rois, roi_scores, mask_logits, boxes = self.network(pixels, windows)
        working_size = torch.stack([size.new_full((), pixels.shape[axis]) for axis in (1, 0)])
        factors = (size / working_size).repeat(2)
        # An empty box is no object, and a uniform image has none.
        is_varied = (pixels[::4, ::4] != pixels[0, 0]).any()
        roi_scores = roi_scores * (is_varied & (get_box_sizes(boxes).amin(1, keepdim=True) > 0))
        boxes, raw_scores, labels = select_detections(boxes, roi_scores, self.nms_iou_threshold)
        logits = raw_scores.clamp(1e-6, 1 - 1e-6).logit()
        scores = (self.slope * logits + self.intercepts[labels]).sigmoid()
        order = scores.topk(scores.shape[0]).indices
        keep = order[((scores >= min_score) & (roi_scores.max() >= MIN_RAW_SCORE))[order]]
        detections = boxes[keep] * factors, scores[keep], labels[keep]
        return *detections, rois * factors, roi_scores, mask_logits
