"""Patch features from a frozen DINOv2 or DINOv3, run by Hugging Face's `transformers`."""

import functools
import hashlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from esslocal.backbones.devices import has_bfloat16, resolve_device
from esslocal.backbones.pretrained import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    MISSING_EXTRA_MESSAGE,
    locate_pretrained,
    make_digest_error,
)
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array

_RENAMED_LAYERS = {
    "attention.query": "q_proj",
    "attention.key": "k_proj",
    "attention.value": "v_proj",
    "output.dense": "o_proj",
    "weights_out": "down_proj",
}
"""The names that later 5.x versions of `transformers` give to the layers of a weights file."""


class Backbone:
    """A pretrained network on `device`, for the arguments of `locate_pretrained`.

    `digest` may also be one that a format-1 model recorded.
    """

    def __init__(self, name: str, revision: str, digest: str, device: str = "auto") -> None:
        try:
            import torch
            import transformers
        except ImportError:
            raise InputError(MISSING_EXTRA_MESSAGE) from None
        self.device = resolve_device(device)
        transformers.logging.disable_progress_bar()
        files = locate_pretrained(name, revision)
        network = _load_network(name, files.config.parent)
        if digest not in chain(["", files.digest], _iter_format_1_digests(files.weights, network)):
            raise make_digest_error(name, files.digest, digest)
        self.patch_size: int = network.config.patch_size
        self.dtype = torch.bfloat16 if has_bfloat16(self.device) else torch.float32
        self.network = network.to(self.device, self.dtype).eval()

    def encode_image(self, rgb: Array) -> Array:
        """Return the (rows, columns, length) float32 features of a uint8 RGB image.

        The image is first resized to the nearest multiples of `patch_size`.
        """
        import torch

        rows, columns = (max(1, round(side / self.patch_size)) for side in rgb.shape[:2])
        size = columns * self.patch_size, rows * self.patch_size
        mean, std = np.array([IMAGENET_MEAN, IMAGENET_STD], np.float32)
        pixels = (cv2.resize(rgb, size, interpolation=cv2.INTER_CUBIC) - mean) / std
        batch = torch.from_numpy(pixels).permute(2, 0, 1)[None].to(self.device, self.dtype)
        with torch.inference_mode():
            tokens = self.network(batch).last_hidden_state[0, -rows * columns :]
        return np.asarray(tokens.float().cpu().numpy().reshape(rows, columns, -1))


load_backbone = functools.lru_cache(maxsize=2)(Backbone)
"""Load a `Backbone` once for each name, revision, digest and device."""


def _load_network(name: str, directory: Path) -> Any:
    """Load a float32 network from safetensors, without running any code from its repository."""
    import torch
    import transformers

    with suppress(OSError, ValueError):
        config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
        if config.model_type.startswith("dinov") and hasattr(config, "patch_size"):
            network, loading_info = transformers.AutoModel.from_pretrained(
                directory,
                config=config,
                dtype=torch.float32,
                output_loading_info=True,
                trust_remote_code=False,
                use_safetensors=True,
            )
            if not loading_info["missing_keys"]:  # Missing weights would be initialized randomly.
                return network
    raise InputError(
        f"{name!r} is not a complete DINOv2 or DINOv3 transformer; try facebook/dinov2-small"
    )


def _iter_format_1_digests(weights_path: Path, network: Any) -> Iterator[str]:
    """Yield each digest that a format-1 model may have recorded for these weights.

    It hashed the tensors in the order of their names, which depend on the `transformers` version.
    """
    from safetensors.torch import load_file

    original = {
        name.removeprefix(f"{network.base_model_prefix}."): tensor
        for name, tensor in load_file(weights_path).items()
        if not name.startswith("classifier.")
    }
    renamed = {}
    for name, tensor in original.items():
        for old_name, new_name in _RENAMED_LAYERS.items():
            name = name.replace(old_name, new_name)
        if "weights_in" in name:
            renamed[name.replace("weights_in", "gate_proj")], tensor = tensor.chunk(2)
        renamed[name.replace("weights_in", "up_proj")] = tensor
    for tensors in (renamed, original, network.state_dict()):
        digest = hashlib.sha256()
        for _, tensor in sorted(tensors.items()):
            digest.update(tensor.float().contiguous().numpy())
        yield digest.hexdigest()
