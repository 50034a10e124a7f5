"""The network of a format-2 model, whose calibration assumes its own proposals and scores."""

import torch
from torch import Tensor

from esslocal.detectors.neural.heads import FeatureMaps
from esslocal.detectors.neural.network import (
    DenseOutput,
    Network,
    RoIOutput,
    compute_mask_iou,
    compute_presence_factors,
)
from esslocal.detectors.neural.tensor_ops import (
    elementwise_box_iou,
    make_unit_grid,
    to_image_coordinates,
)

_PROPOSAL_IOU_EXPONENT = 0.3


class Format2Network(Network):
    """Refines and rescores with a box that is estimated from each mask's row and column sums."""

    proposal_score_threshold = 0.12
    proposal_iou_threshold = 0.7
    max_window_patches = 42

    def _find_distinct_boxes(self, scores: Tensor, boxes: Tensor) -> Tensor:
        return torch.ones_like(scores, dtype=torch.bool)

    def _get_next_proposals(self, output: RoIOutput) -> Tensor:
        return to_image_coordinates(_estimate_mask_boxes(output.mask_logits), output.rois)

    def _compute_score_factors(
        self, dense: DenseOutput, maps: FeatureMaps, proposals: Tensor, output: RoIOutput
    ) -> Tensor:
        """Multiply presence by each box's soft IoU with its mask, and its IoU with its proposal."""
        mask_boxes = _estimate_mask_boxes(output.mask_logits)
        mask_iou = compute_mask_iou(output.mask_logits, mask_boxes)
        boxes = to_image_coordinates(mask_boxes, output.rois)
        box_factors = mask_iou * elementwise_box_iou(boxes, proposals) ** _PROPOSAL_IOU_EXPONENT
        presence = compute_presence_factors(maps.presence_logits, boxes / dense.image_extent)
        return box_factors[:, None] * presence


def _estimate_mask_boxes(mask_logits: Tensor) -> Tensor:
    masks = (2 * mask_logits).sigmoid()
    profiles = torch.stack([masks.sum(1), masks.sum(2)], 1) + 1e-6
    profiles = profiles / profiles.amax(2, keepdim=True)
    coordinates = make_unit_grid(mask_logits.shape[-1], mask_logits.device)[0, :, 0]
    centres, half_sizes = (profiles * coordinates).sum(2) / profiles.sum(2), profiles.mean(2) / 2
    return torch.cat([centres - half_sizes, centres + half_sizes], 1)
