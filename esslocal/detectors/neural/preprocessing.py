"""Resizing an image to the working scale. This is the first part of an exported graph."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from esslocal.detectors.neural.metadata import ResizeConfig


class Preprocessor(nn.Module):
    """Resizes an image of any size, and splits it into equal windows of up to `max_window_side`.

    The sides of a window are multiples of `stride`.
    """

    def __init__(self, config: ResizeConfig, stride: int, max_window_side: int) -> None:
        super().__init__()
        self.config, self.stride, self.max_window_side = config, stride, max_window_side

    def forward(self, image: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Resize the (height, width, 3) uint8 `image` by the scalar `scale`; by default if it is 0.

        Returns the (rows, columns, 3) uint8 working image; the same pixels as (window row, rows,
        window column, columns, 3); and the (2,) width and height of `image`.
        """
        shape = torch.stack([scale.new_full((), side) for side in image.shape[:2]])
        config = self.config
        default_scale = config.long_side / shape.max() if config.long_side else config.scale_factor
        # The offset keeps runtimes that divide differently from rounding a tie differently.
        cell_counts = (shape * torch.where(scale > 0, scale, default_scale) + 0.01) / self.stride
        window_counts = (cell_counts.round() / (self.max_window_side // self.stride)).ceil()
        window_counts = window_counts.clamp(min=1)
        window_cells = (cell_counts / window_counts).round().clamp(min=1)
        working_shape = self.stride * window_counts * window_cells

        # Antialiasing is slow, so it only shrinks a larger image to twice the working size.
        pixels = image.permute(2, 0, 1)[None].float()
        sides = _to_sizes(shape.minimum(2 * working_shape))
        pixels = functional.interpolate(pixels, sides, mode="bilinear", antialias=True)
        window_rows, window_columns = _to_sizes(window_counts)
        height, width = (self.stride * count for count in _to_sizes(window_cells))
        sides = [window_rows * height, window_columns * width]
        pixels = functional.interpolate(pixels, sides, mode="bilinear")
        pixels = (pixels[0] + 0.5).to(torch.uint8).permute(1, 2, 0).contiguous()
        windows = pixels.view(window_rows, height, window_columns, width, 3)
        return pixels, windows, torch.stack([shape[1], shape[0]])


def _to_sizes(counts: Tensor) -> list[int]:
    sizes: list[int] = counts.long().tolist()
    for size in sizes:
        torch._check(size > 0)
    return sizes
