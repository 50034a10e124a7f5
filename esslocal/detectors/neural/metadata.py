"""What defines a model besides its weights. Files store the fields under their encoded names.

*Working pixels* are the pixels of the network's input, after resizing.
"""

from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta, field

from esslocal.utils.types import Array, Size

COARSE_STRIDE = 16
"""The side, in working pixels, of a *cell* of the heads' coarse feature map."""
MIN_RAW_SCORE = 0.02
"""Lower values add many detections and almost no AP."""
VOTING_IOU = 0.7
"""The IoU threshold of box voting. Lower values give steadier boxes, but merge objects."""
NESTING_PENALTY = 0.35
"""The fraction of its score that a box loses inside a better one. More hides nested objects."""

_Channels = Annotated[int, Meta(ge=1, le=1024)]


def round_to_cells(lengths: Array) -> Array:
    """Round `lengths` in working pixels to positive multiples of `COARSE_STRIDE`."""
    return np.asarray(COARSE_STRIDE * np.rint(lengths / COARSE_STRIDE).clip(1), int)


class ResizeConfig(msgspec.Struct, frozen=True):
    """How images are resized and tiled."""

    long_side: Annotated[int, Meta(ge=0, le=2**20)] = field(name="longest")
    """The long side to which every image is resized, or 0 to use `scale_factor` instead."""
    scale_factor: Annotated[float, Meta(ge=1e-4, le=1e4)] = field(name="factor")
    """Working pixels per pixel of a training image of median size."""
    max_training_side: Annotated[int, Meta(ge=1)] = field(name="largest")
    """The longest side of any training image, before resizing."""
    median_object_size: Annotated[float, Meta(gt=0, le=1e9)] = field(name="typical")
    """The median of √(box area), in working pixels."""
    tile_size: Annotated[int, Meta(ge=64, le=2048)] = field(name="tile")
    """In working pixels, as are the next two fields."""
    tile_overlap: Annotated[int, Meta(ge=16, le=1024)] = field(name="margin")
    patch_fraction: Annotated[float, Meta(gt=0, le=1)] = 1.0
    """The minimum fraction of an image's patches that the transformer encodes."""

    def compute_scale(self, size: Size) -> float:
        """Return the working pixels per pixel of an image of (width, height) `size`."""
        return self.long_side / max(size) if self.long_side else self.scale_factor

    def get_max_working_side(self) -> float:
        """Return the longest side of any training image, in working pixels."""
        return self.long_side or self.scale_factor * self.max_training_side


class HeadConfig(msgspec.Struct, frozen=True):
    """The dimensions of the heads. The defaults are those of every format-2 model."""

    coarse_channels: _Channels = 128
    fine_channels: _Channels = 64
    depth: Literal[2, 3] = 3
    """The number of residual blocks at stride 16. Stride 8 has one convolution fewer."""
    regressor_kernel_size: Literal[1, 3] = 3
    roi_channels: _Channels = 48
    detail_channels: _Channels = 16
    """How many of the `roi_channels` are sampled at stride 4 instead of stride 8."""
    roi_size: Annotated[int, Meta(ge=6, le=28)] = 14
    """The number of samples along an RoI's side. The mask has twice as many cells."""
    embedding_size: _Channels = 192
    uses_affinity: bool = True
    """Whether the heads take affinity maps, which need several patches across an object."""
    roi_dropout: Annotated[float, Meta(ge=0, lt=1)] = 0.3
    """The probability that an RoI is trained without learned features, on affinity maps alone."""


class ModelMetadata(msgspec.Struct, frozen=True):
    """The results of training other than the weights."""

    resize_config: ResizeConfig = field(name="geometry")
    calibration_parameters: list[float] = field(name="curve")
    score_threshold: float = field(name="threshold")
    head_config: HeadConfig | None = field(default=None, name="head")
    """None in a format-2 model."""
