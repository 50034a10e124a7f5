"""DINOv2 inference on NumPy arrays. Importing this module does not import torch."""

from typing import TYPE_CHECKING

import numpy as np

from esslocal.backbones.devices import has_bfloat16, resolve_device
from esslocal.backbones.pretrained import locate_pretrained, require_deep_extra
from esslocal.utils.types import Array

if TYPE_CHECKING:
    from esslocal.backbones.dinov2 import VisionTransformer


class PatchEncoder:
    """A frozen DINOv2 on `device`. `name` is a directory or a Hugging Face Hub repository."""

    def __init__(self, name: str, device: str = "auto") -> None:
        require_deep_extra()
        from esslocal.backbones.dinov2 import load_pretrained

        files = locate_pretrained(name)
        self.digest = files.digest
        """The SHA-256 of the weights file."""
        self._transformer = load_pretrained(files).to(resolve_device(device)).eval()

    def encode_image(self, rgb: Array) -> Array:
        """Return the result of `encode_patches` for this transformer."""
        return encode_patches(self._transformer, rgb)


def encode_patches(transformer: VisionTransformer, rgb: Array) -> Array:
    """Return the last layer's (rows, columns, length) float32 features, one per patch.

    `rgb` is (height, width, 3) uint8, with sides that are multiples of `PATCH_SIZE`.
    """
    import torch

    device = transformer.pos_embed.device
    batch = torch.tensor(rgb[None], device=device)
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16, has_bfloat16(device)):
        features = transformer(batch)[0, -transformer.config.hidden_size :]
    return np.ascontiguousarray(features.permute(1, 2, 0).float().cpu().numpy())
