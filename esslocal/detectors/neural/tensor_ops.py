"""Box and RoI operations on tensors. Boxes are (..., 4): left, top, right and bottom.

*Normalized* boxes are in fractions of the width and height of their image or feature map.
"""

import torch
from torch import Tensor
from torch.nn import functional


def get_box_sizes(boxes: Tensor) -> Tensor:
    """Return the (..., 2) widths and heights."""
    return boxes[..., 2:] - boxes[..., :2]


def get_box_centres(boxes: Tensor) -> Tensor:
    """Return the (..., 2) centres as (x, y)."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def expand_boxes(boxes: Tensor, factor: float) -> Tensor:
    """Scale each box by `factor` about its centre."""
    centres, half_sizes = get_box_centres(boxes), get_box_sizes(boxes) * (factor / 2)
    return torch.cat([centres - half_sizes, centres + half_sizes], -1)


def to_image_coordinates(boxes: Tensor, rois: Tensor) -> Tensor:
    """Convert (n, 4) `boxes` from fractions of their `rois` to the coordinates of the `rois`."""
    return rois[:, :2].repeat(1, 2) + boxes * get_box_sizes(rois).repeat(1, 2)


def enclose_boxes(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the smallest box around each pair of corresponding boxes."""
    lower, upper = torch.minimum(boxes1, boxes2), torch.maximum(boxes1, boxes2)
    return torch.cat([lower[..., :2], upper[..., 2:]], -1)


def compute_intersection(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Compute the intersection area of corresponding boxes, with broadcasting."""
    # Broadcasting one coordinate at a time keeps the innermost loops long.
    edges1, edges2 = boxes1.unbind(-1), boxes2.unbind(-1)
    width, height = (
        torch.minimum(edges1[axis + 2], edges2[axis + 2])
        - torch.maximum(edges1[axis], edges2[axis])
        for axis in (0, 1)
    )
    return width.clamp(min=0) * height.clamp(min=0)


def elementwise_box_iou(boxes1: Tensor, boxes2: Tensor, generalized: bool = False) -> Tensor:
    """Compute the IoU of corresponding boxes, with broadcasting.

    With `generalized`, compute GIoU (Rezatofighi et al., 2019), which keeps decreasing as disjoint
    boxes move apart. Unlike `box_ops`, this is differentiable and exports to ONNX.
    """
    intersection = compute_intersection(boxes1, boxes2)
    area_sum = _compute_area(get_box_sizes(boxes1)) + _compute_area(get_box_sizes(boxes2))
    union = area_sum - intersection + 1e-6
    if not generalized:
        return intersection / union
    enclosing_area = _compute_area(get_box_sizes(enclose_boxes(boxes1, boxes2)))
    return intersection / union - 1 + union / (enclosing_area + 1e-6)


def make_unit_grid(grid_size: int, device: torch.device) -> Tensor:
    """Return the (grid_size, grid_size, 2) cell centres (x, y) of a grid over the unit square."""
    centres = (torch.arange(grid_size, device=device) + 0.5) / grid_size
    return torch.stack(torch.meshgrid(centres, centres, indexing="xy"), -1)


def compute_cell_coverage(boxes: Tensor, row_count: int, column_count: int) -> Tensor:
    """Return (..., rows × columns): the fraction of each grid cell inside each normalized box."""

    def compute_axis_coverage(axis: int, cell_count: int) -> Tensor:
        cells = torch.arange(cell_count, device=boxes.device)
        start, end = (
            (boxes[..., edge, None] * cell_count - cells).clamp(0, 1) for edge in (axis, axis + 2)
        )
        return end - start

    row_coverage = compute_axis_coverage(1, row_count)[..., None]
    return (row_coverage * compute_axis_coverage(0, column_count)[..., None, :]).flatten(-2)


def roi_average_pool(boxes: Tensor, *feature_maps: Tensor) -> list[Tensor]:
    """Average each feature map over each box, weighting the cells by their coverage.

    `boxes` is (image, box, 4), normalized. The maps are (image, channel, rows, columns), with equal
    rows and columns. Returns an (image, box, channel) tensor per map.
    """
    weights = compute_cell_coverage(boxes, *feature_maps[0].shape[2:])
    weights = weights / (weights.sum(2, keepdim=True) + 1e-6)
    return [weights @ feature_map.flatten(2).transpose(1, 2) for feature_map in feature_maps]


def roi_align(feature_map: Tensor, boxes: Tensor, output_size: int) -> Tensor:
    """Sample a feature map bilinearly at the cell centres of a square grid in each box.

    `feature_map` is (image, channel, rows, columns) and `boxes` is (image, box, 4), normalized.
    Returns (image × box, channel, output_size, output_size).
    """
    top_left, sizes = boxes[:, :, None, None, :2], get_box_sizes(boxes)[:, :, None, None]
    grid = (top_left + make_unit_grid(output_size, boxes.device) * sizes) * 2 - 1
    sampled = functional.grid_sample(feature_map, grid.flatten(1, 2), align_corners=False)
    return sampled.unflatten(2, (boxes.shape[1], output_size)).transpose(1, 2).flatten(0, 1)


def _compute_area(sizes: Tensor) -> Tensor:
    return sizes[..., 0] * sizes[..., 1]
