"""DINOv2's vision transformer (Oquab et al., 2023), with timm's layer names.

It is implemented here so that a stored model does not depend on another library's layers, and so
that resizing and normalization can be folded into the patch embedding.
"""

from collections import OrderedDict
from typing import Annotated

import msgspec
import torch
from msgspec import Meta
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from esslocal.backbones.pretrained import IMAGENET_MEAN, IMAGENET_STD, PATCH_SIZE, PretrainedFiles

OUTPUT_LAYER_COUNT = 4
"""The number of evenly spaced blocks whose outputs are concatenated. Early blocks encode edges,
and late blocks encode objects."""

_INPUT_OFFSET = 128
_INPUT_SCALE = 64
"""The patch embedding takes (pixel − offset) / scale, which bfloat16 represents exactly."""

_EXPECTED_NETWORK = (
    "a complete DINOv2 transformer of size small, base or large; try facebook/dinov2-small"
)
_MAX_SIZE_FIELD = 128
_SizeField = Annotated[int, Meta(ge=1, le=_MAX_SIZE_FIELD)]
_HUGGINGFACE_LAYER_NAMES = {
    "norm1": "norm1",
    "attn.proj": "attention.output.dense",
    "norm2": "norm2",
    "mlp.fc1": "mlp.fc1",
    "mlp.fc2": "mlp.fc2",
}


class ViTConfig(msgspec.Struct, frozen=True):
    """The dimensions of a vision transformer, under the keys of its `config.json`."""

    hidden_size: Annotated[int, Meta(ge=1, le=2048)]
    num_hidden_layers: _SizeField
    num_attention_heads: _SizeField
    patch_size: _SizeField
    image_size: Annotated[int, Meta(ge=1, le=1024)]
    mlp_ratio: _SizeField = 4
    num_register_tokens: Annotated[int, Meta(ge=0, le=64)] = 0


class Attention(nn.Module):
    """Multi-head self-attention on (batch, token, dim) tensors."""

    def __init__(self, dim: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)

    def forward(self, tokens: Tensor) -> Tensor:
        qkv = self.qkv(tokens).unflatten(-1, (3, self.num_heads, -1))
        queries, keys, values = qkv.permute(2, 0, 3, 1, 4)
        if queries.is_cpu and queries.dtype == torch.bfloat16:
            # PyTorch's fused kernel is 2.4 times slower in this case.
            output = (queries * queries.shape[-1] ** -0.5 @ keys.mT).softmax(-1) @ values
        else:
            output = functional.scaled_dot_product_attention(queries, keys, values)
        return self.proj(output.transpose(1, 2).flatten(2))


class Block(nn.Module):
    """A pre-norm transformer block with LayerScale."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        dim, mlp_dim = config.hidden_size, config.mlp_ratio * config.hidden_size
        self.norm1 = nn.LayerNorm(dim, 1e-6)
        self.norm2 = nn.LayerNorm(dim, 1e-6)
        self.attn = Attention(dim, config.num_attention_heads)
        self.mlp = nn.Sequential(
            OrderedDict(fc1=nn.Linear(dim, mlp_dim), act=nn.GELU(), fc2=nn.Linear(mlp_dim, dim))
        )
        self.layer_scale = nn.Buffer(torch.ones(2, dim))
        """timm's `ls1.gamma` and `ls2.gamma`, stacked because models store them as one array."""

    def get_tunable_layers(self) -> nn.Module:
        """Return the layers that are fine-tuned. Freezing the MLP saves 20% of a step's time."""
        return nn.ModuleList([self.norm1, self.attn, self.norm2])

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.layer_scale[0] * self.attn(self.norm1(tokens))
        return tokens + self.layer_scale[1] * self.mlp(self.norm2(tokens))


class VisionTransformer(nn.Module):
    """A backbone that takes uint8 RGB and concatenates the outputs of the `out_indices` blocks."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        dim, depth = config.hidden_size, config.num_hidden_layers
        grid_size = config.image_size // config.patch_size
        self.config = config
        self.patch_embed = nn.Conv2d(3, dim, PATCH_SIZE, PATCH_SIZE).requires_grad_(False)
        self.pos_embed = nn.Buffer(torch.zeros(1, dim, grid_size, grid_size))
        self.prefix_tokens = nn.Buffer(torch.zeros(1, 1 + config.num_register_tokens, dim))
        """The class token, with its position embedding added, and the register tokens."""
        self.blocks = nn.ModuleList(Block(config) for _ in range(depth))
        self.out_indices = [
            (depth * (index + 1) - 1) // OUTPUT_LAYER_COUNT for index in range(OUTPUT_LAYER_COUNT)
        ]

    def forward(self, images: Tensor) -> Tensor:
        """Compute the features of `images`, which is (n, height, width, 3) uint8 RGB.

        Returns (n, `OUTPUT_LAYER_COUNT` × hidden_size, height / `PATCH_SIZE`, width /
        `PATCH_SIZE`), with the last block's channels last.
        """
        grid = self.embed_patches(images)
        features = self.encode_tokens(grid.flatten(1, 2))
        return features.unflatten(1, grid.shape[1:3]).permute(0, 3, 1, 2)

    def embed_patches(self, images: Tensor) -> Tensor:
        """Return the (n, rows, columns, hidden_size) tokens of `images`, with their positions."""
        if images.dtype != torch.uint8:
            raise TypeError(f"images must have dtype torch.uint8; got {images.dtype}")
        pixels = normalize_images(images)
        grid_shape = [side // PATCH_SIZE for side in pixels.shape[2:]]
        pos_embed = functional.interpolate(self.pos_embed, grid_shape, mode="bilinear")
        return (self.patch_embed(pixels) + pos_embed).permute(0, 2, 3, 1)

    def encode_tokens(self, tokens: Tensor) -> Tensor:
        """Map (n, token, hidden_size) `tokens`, in any order, to (n, token, channel) features."""
        prefix_tokens = self.prefix_tokens.expand(tokens.shape[0], -1, -1)
        tokens, outputs = torch.cat([prefix_tokens, tokens], 1), {}
        for index, block in enumerate(self.blocks):
            tokens = block(tokens)
            if index in self.out_indices:
                patch_tokens = tokens[:, prefix_tokens.shape[1] :]
                outputs[index] = functional.layer_norm(patch_tokens, [self.config.hidden_size])
        return torch.cat([outputs[index] for index in self.out_indices], -1)


def normalize_images(images: Tensor) -> Tensor:
    """Convert (n, height, width, 3) uint8 RGB to (n, 3, height, width) floats in [−2, 2)."""
    return ((images.float() - _INPUT_OFFSET) / _INPUT_SCALE).permute(0, 3, 1, 2)


def read_config(files: PretrainedFiles, max_layers: int) -> ViTConfig:
    """Read the dimensions of a pretrained DINOv2, truncated to at most `max_layers` blocks."""
    with files.expect_network(_EXPECTED_NETWORK):
        config = msgspec.json.decode(files.config.read_bytes(), type=ViTConfig)
    depth = min(max_layers, config.num_hidden_layers)
    return msgspec.structs.replace(config, num_hidden_layers=depth)


def load_pretrained(files: PretrainedFiles, max_layers: int = _MAX_SIZE_FIELD) -> VisionTransformer:
    """Load the first `max_layers` blocks (by default, all) of a DINOv2 in Hugging Face's format.

    The variants with register tokens are supported too.
    """
    transformer = VisionTransformer(read_config(files, max_layers))
    with files.expect_network(_EXPECTED_NETWORK):
        transformer.load_state_dict(_convert_state_dict(load_file(files.weights), transformer))
    return transformer


def _convert_state_dict(
    source: dict[str, Tensor], transformer: VisionTransformer
) -> dict[str, Tensor]:
    """Convert the Hugging Face state dict `source` to one for `transformer`."""
    pos_embed = source["embeddings.position_embeddings"]
    class_token = source["embeddings.cls_token"] + pos_embed[:, :1]
    register_tokens = source.get("embeddings.register_tokens", pos_embed[:, :0])
    state = {
        "prefix_tokens": torch.cat([class_token, register_tokens], 1),
        "pos_embed": pos_embed[:, 1:].transpose(1, 2).reshape(transformer.pos_embed.shape),
    }
    state["patch_embed.weight"], state["patch_embed.bias"] = _fold_preprocessing(
        source["embeddings.patch_embeddings.projection.weight"],
        source["embeddings.patch_embeddings.projection.bias"],
    )
    for index in range(len(transformer.blocks)):
        layer, block = f"encoder.layer.{index}", f"blocks.{index}"
        scales = [source[f"{layer}.layer_scale{number}.lambda1"] for number in (1, 2)]
        state[f"{block}.layer_scale"] = torch.stack(scales)
        for kind in ("weight", "bias"):
            keys = (f"{layer}.attention.attention.{name}" for name in ("query", "key", "value"))
            state[f"{block}.attn.qkv.{kind}"] = torch.cat([source[f"{key}.{kind}"] for key in keys])
            for name, source_name in _HUGGINGFACE_LAYER_NAMES.items():
                state[f"{block}.{name}.{kind}"] = source[f"{layer}.{source_name}.{kind}"]
    return state


def _fold_preprocessing(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Fold ImageNet normalization, and resizing from `PATCH_SIZE`, into the patch embedding."""
    weight = weight / torch.tensor(IMAGENET_STD)[:, None, None]
    bias = bias + weight.sum((2, 3)) @ (_INPUT_OFFSET - torch.tensor(IMAGENET_MEAN))
    resize = functional.interpolate(torch.eye(PATCH_SIZE)[None], weight.shape[-1], mode="linear")[0]
    return _INPUT_SCALE * resize @ weight @ resize.T, bias
