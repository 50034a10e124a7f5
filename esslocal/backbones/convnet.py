"""Convolutional backbones: pretrained networks from timm, and a small one with random weights."""

from abc import ABC, abstractmethod
from typing import Annotated

import msgspec
import torch
from msgspec import Meta
from safetensors.torch import load_file
from torch import Tensor, nn

from esslocal.backbones.dinov2 import normalize_images
from esslocal.backbones.layers import Residual, build_conv_block, use_pointwise_convs
from esslocal.backbones.pretrained import PretrainedFiles

_STRIDES = [4, 8, 16, 32]
_FROZEN_STAGE_INDEX = 0
"""The index in `_STRIDES` of the last stage that is not fine-tuned."""
_EXPECTED_NETWORK = (
    "a complete convolutional timm network with strides of 4 to 32; "
    "try timm/mobilenetv4_conv_small.e2400_r224_in1k"
)


class ConvNet(nn.Module, ABC):
    """A backbone that takes uint8 RGB, normalizes it, and returns one feature map per stride."""

    strides: list[int]
    """Each map's stride. They start at 4, and double."""
    channels: list[int]

    @abstractmethod
    def forward(self, images: Tensor) -> list[Tensor]:
        """Map (n, height, width, 3) `images` to (n, channels, height / stride, width / stride)."""


class PixelStem(ConvNet):
    """Five convolutions that are trained with the heads."""

    def __init__(self) -> None:
        super().__init__()
        self.strides, self.channels = [4, 8], [32, 64]
        self.to_stride_4 = nn.Sequential(
            build_conv_block(3, 16, stride=2),
            build_conv_block(16, 32, stride=2),
            Residual(build_conv_block(32, 32)),
        )
        self.to_stride_8 = nn.Sequential(
            build_conv_block(32, 64, stride=2), Residual(build_conv_block(64, 64))
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        detail = self.to_stride_4(normalize_images(images))
        return [detail, self.to_stride_8(detail)]


class _Normalization(msgspec.Struct, frozen=True):
    mean: tuple[float, float, float]
    std: tuple[float, float, float]


class TimmConfig(msgspec.Struct, frozen=True):
    """The description of a timm network, under the keys of its `config.json`."""

    architecture: Annotated[str, Meta(pattern=r"^\w+$")]
    """The pattern excludes the prefixes with which timm would download or open files."""
    pretrained_cfg: _Normalization


class TimmConvNet(ConvNet):
    """The stages of a timm classifier. Those up to stride 4 are frozen.

    They take a quarter of the training time, and their edge filters suit any image.
    """

    def __init__(self, config: TimmConfig) -> None:
        import timm

        super().__init__()
        self.config = config
        self.stages = timm.create_model(
            config.architecture, features_only=True, out_indices=(-4, -3, -2, -1)
        )
        info = self.stages.feature_info
        self.strides, self.channels = info.reduction(), info.channels()
        if self.strides != _STRIDES:
            raise ValueError(f"expected the strides {_STRIDES}; got {self.strides}")
        use_pointwise_convs(self.stages)
        self._frozen_layers = _list_layers_through(
            self.stages, info.module_name()[_FROZEN_STAGE_INDEX]
        )
        for layer in self._frozen_layers:
            layer.requires_grad_(False)

    def train(self, mode: bool = True) -> TimmConvNet:
        """Keep the batch normalization statistics of the frozen layers."""
        super().train(mode)
        for layer in self._frozen_layers:
            layer.eval()
        return self

    def forward(self, images: Tensor) -> list[Tensor]:
        normalization = self.config.pretrained_cfg
        mean, std = (
            255 * torch.tensor(values, device=images.device)[:, None, None]
            for values in (normalization.mean, normalization.std)
        )
        return list(self.stages((images.permute(0, 3, 1, 2).float() - mean) / std))


def _list_layers_through(network: nn.Module, last_name: str) -> list[nn.Module]:
    """List the modules that have weights of their own, up to the end of the module `last_name`."""
    layers = [
        (f"{name}_".replace(".", "_"), layer)
        for name, layer in network.named_modules()
        if list(layer.parameters(recurse=False))
    ]
    prefix = f"{last_name}_".replace(".", "_")
    last_index = max(index for index, (name, _) in enumerate(layers) if name.startswith(prefix))
    return [layer for _, layer in layers[: last_index + 1]]


def build_convnet(config: TimmConfig | None) -> ConvNet:
    """Build a timm network with random weights, or a `PixelStem` if `config` is None."""
    return TimmConvNet(config) if config else PixelStem()


def read_config(files: PretrainedFiles) -> TimmConfig:
    """Read the description of a pretrained timm network."""
    with files.expect_network(_EXPECTED_NETWORK):
        return msgspec.json.decode(files.config.read_bytes(), type=TimmConfig)


def load_pretrained(files: PretrainedFiles) -> ConvNet:
    """Load a convolutional classifier in timm's format, without its classification layers."""
    with files.expect_network(_EXPECTED_NETWORK):
        network = TimmConvNet(read_config(files))
        # Some of timm's feature extractors replace the dots in a stage's name with underscores.
        source = {key.replace(".", "_"): value for key, value in load_file(files.weights).items()}
        network.stages.load_state_dict(
            {key: source[key.replace(".", "_")] for key in network.stages.state_dict()}
        )
    return network
