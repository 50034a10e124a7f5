"""Convolutional layers that the backbones and the detection heads share."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class PointwiseConv(nn.Conv2d):
    """A 1 × 1 convolution that trains as one matrix product.

    For a batch of fewer than 16 images on one thread, PyTorch would compute one product per image.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not torch.is_grad_enabled() or torch.compiler.is_exporting():
            return super().forward(input)
        return functional.linear(input.movedim(1, 3), self.weight.flatten(1), self.bias).movedim(
            3, 1
        )


class _ChannelPaddedConv(nn.Conv2d):
    """Pads its input channels to a multiple of 8, for which ONNX Runtime is three times as fast."""

    def forward(self, input: Tensor) -> Tensor:
        padding = 0, 0, 0, 0, 0, -self.in_channels % 8
        weight = functional.pad(self.weight, padding)
        return self._conv_forward(functional.pad(input, padding), weight, self.bias)


def use_pointwise_convs(network: nn.Module) -> None:
    """Turn each plain 1 × 1 convolution of `network` into a `PointwiseConv`, in place."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d and {*layer.kernel_size, *layer.stride, layer.groups} == {1}:
            layer.__class__ = PointwiseConv


class Residual(nn.Sequential):
    """Adds the input to the output of its layers."""

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def build_conv_block(
    in_channels: int,
    out_channels: int,
    kernel_size: int = 3,
    *,
    relu: bool = True,
    stride: int = 1,
    groups: int = 1,
    dilation: int = 1,
) -> nn.Module:
    """Build a padded convolution with batch normalization and, optionally, a ReLU."""
    padding = kernel_size // 2 * dilation
    is_misaligned = groups == 1 and in_channels > 8 and in_channels % 8
    conv = (_ChannelPaddedConv if is_misaligned else nn.Conv2d)(
        in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias=False
    )
    use_pointwise_convs(conv)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), *[nn.ReLU(inplace=True)] * relu)
