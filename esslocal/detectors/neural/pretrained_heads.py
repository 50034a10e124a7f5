"""Initial weights of the heads, which were pretrained without classes on synthetic composites.

Finding an object's edges and separating instances do not depend on the class, and thirty images
teach them poorly. `scripts/pretrain_heads.py` makes the files.
"""

import hashlib
from pathlib import Path

from safetensors.torch import load_file, save_file

from esslocal.detectors.neural.network import Network
from esslocal.detectors.neural.settings import Settings

_WEIGHTS_DIRECTORY = Path(__file__).with_name("weights")


def locate_weights(settings: Settings) -> Path | None:
    """Return the file for the backbones, whose digests `settings` must have, if there is one."""
    path = _get_path(settings)
    return path if settings.training.uses_pretrained_heads and path.exists() else None


def load_weights(network: Network, path: Path) -> None:
    """Initialize `network` from `path`, except for the backbones and the class-specific layers."""
    network.load_state_dict(network.state_dict() | load_file(path))


def save_weights(network: Network, settings: Settings) -> Path:
    """Store the weights that do not depend on the classes or the images, and return the path."""
    excluded = {network.dense_head.input_norm, *network.list_class_layers()}
    layers = {layer for head in network.list_heads() for layer in head.modules()} - excluded
    state = {
        f"{name}.{key}": tensor.half().contiguous()
        for name, layer in network.named_modules()
        if layer in layers and not list(layer.children())
        for key, tensor in layer.state_dict().items()
        if tensor.is_floating_point()
    }
    save_file(state, path := _get_path(settings))
    return path


def _get_path(settings: Settings) -> Path:
    """Name the file after everything that determines the heads' inputs."""
    dino, convnet = settings.features.dino, settings.features.convnet
    transformer_key = f"{dino.digest} {dino.max_layers}" if dino.model else ""
    convnet_key = convnet.digest if convnet.model else ""
    digest = hashlib.sha256(f"{transformer_key},{convnet_key}".encode()).hexdigest()
    return _WEIGHTS_DIRECTORY / f"{settings.ranker.head}-{digest[:8]}.safetensors"
