"""The exact search for the box with the maximum sum of mask logits, as tensor operations.

`esslocal.search` solves the same problem on NumPy arrays. This version has no loop over the data,
so that it runs on a GPU and exports to ONNX. It takes O(m³ log m) operations for m × m cells.
"""

import torch
from torch import Tensor
from torch.nn import functional


def find_best_boxes(scores: Tensor) -> Tensor:
    """Return the (n, 4) integer box with the maximum sum in each of the (n, m, m) maps.

    For each interval of rows, the best interval of columns ends where the prefix sum of those rows
    most exceeds its running minimum (Bentley, 1984).
    """
    side = scores.shape[1]
    starts, ends = torch.triu_indices(side + 1, side + 1, 1, device=scores.device)
    integral = functional.pad(scores.cumsum(1).cumsum(2), (1, 0, 1, 0))
    # Its axes are column, row interval and map. The leading axis is the fastest one to slice.
    by_row = integral.permute(1, 2, 0)
    prefix_sums = (by_row.index_select(0, ends) - by_row.index_select(0, starts)).transpose(0, 1)
    prefix_sums = prefix_sums.contiguous()
    rows = (prefix_sums[1:] - _compute_running_minimum(prefix_sums[:-1])).amax(0).argmax(0)
    best_sums = prefix_sums.gather(1, rows.expand(side + 1, 1, -1))[:, 0]
    columns = (best_sums.index_select(0, ends) - best_sums.index_select(0, starts)).argmax(0)
    return torch.stack([starts[columns], starts[rows], ends[columns], ends[rows]], 1)


def _compute_running_minimum(values: Tensor) -> Tensor:
    """Compute `values.cummin(0)`, which ONNX lacks, by doubling the window's length."""
    for exponent in range((len(values) - 1).bit_length()):
        shift = 2**exponent
        values = torch.cat([values[:shift], torch.minimum(values[shift:], values[:-shift])])
    return values


def find_mask_boxes(mask_logits: Tensor) -> Tensor:
    """Return the best box of each of the (n, m, m) masks, in fractions of the mask's side.

    Each edge then moves, by at most half a cell, to where the interpolated sum of the logits along
    it is zero. There the box's sum is at a maximum in the bilinearly interpolated mask.
    """
    side, boxes = mask_logits.shape[1], find_best_boxes(mask_logits)
    cells = torch.arange(side, device=boxes.device)
    is_inside = ((cells >= boxes[:, :2, None]) & (cells < boxes[:, 2:, None])).float()
    column_sums = (mask_logits * is_inside[:, 1, :, None]).sum(1)
    row_sums = (mask_logits * is_inside[:, 0, None]).sum(2)
    line_sums = torch.stack([column_sums, row_sums, column_sums, row_sums], 1)
    indices = torch.stack([boxes - 1, boxes], 2).clamp(0, side - 1)
    before, after = line_sums.gather(2, indices).abs().unbind(2)
    return (boxes + (before - after) / (2 * (before + after) + 1e-9)) / side
