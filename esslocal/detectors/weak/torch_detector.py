"""Running, caching and storing the backbone and the head with PyTorch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from esslocal.backbones.devices import resolve_device
from esslocal.backbones.dinov2 import VisionTransformer, ViTConfig
from esslocal.backbones.patch_encoder import encode_patches
from esslocal.backbones.pretrained import PATCH_SIZE
from esslocal.boxes import Detections
from esslocal.detectors.interface import Run
from esslocal.detectors.weak.detector import (
    ONNX_INPUT_NAME,
    WeakDetector,
    compute_max_side,
    resize_to_grid,
)
from esslocal.detectors.weak.head import PatchHead
from esslocal.detectors.weak.instances import PatchPredictions
from esslocal.detectors.weak.settings import Backbone, Settings
from esslocal.samples import Sample, Stored
from esslocal.settings import Table, as_table
from esslocal.utils.native_errors import describe_out_of_memory
from esslocal.utils.types import Array, Arrays


class Network(nn.Module):
    """The frozen backbone and the head. Its attribute names prefix the arrays of a model file."""

    def __init__(self, backbone_config: ViTConfig, class_count: int) -> None:
        super().__init__()
        self.backbone = VisionTransformer(backbone_config)
        self.head = PatchHead(backbone_config.hidden_size, class_count)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """Return the fields of `PatchPredictions` for a (1, height, width, 3) uint8 `image`."""
        features = self.backbone(image)[0, -self.backbone.config.hidden_size :]
        return tuple(self.head(features.permute(1, 2, 0)))


class TorchDetector(WeakDetector):
    """Runs the backbone on `device`, and the head, which is small, on the CPU."""

    def __init__(
        self, config: Settings, classes: list[str], header: Table, arrays: Arrays, device: str
    ) -> None:
        super().__init__(config, classes)
        self.device, self._stored_state = device, (header, arrays)
        self.network = self._load_network()
        self.network.backbone.to(resolve_device(device))

    def predict_patches(self, rgb: Array) -> PatchPredictions:
        features = _encode_image(self.network.backbone, rgb, self.patch_count)
        predictions: PatchPredictions = self.network.head.predict_patches(features)
        return predictions

    def prepare(self, samples: Sequence[Sample], run: Run) -> Sequence[Sample]:
        loaders = cache_features(self.network.backbone, self.config.features.dino, samples, run)
        return [replace(sample, cached=load) for sample, load in zip(samples, loaders, strict=True)]

    def predict_samples(self, samples: Sequence[Sample]) -> list[Detections]:
        return [self._predict_sample(sample) for sample in samples]

    def state(self) -> tuple[Table, Arrays]:
        return self._stored_state

    def graphs(self) -> Iterator[tuple[str, bytes]]:
        from esslocal.backbones.onnx_export import serialize_variants, trace_module

        example = torch.zeros(1, 6 * PATCH_SIZE, 8 * PATCH_SIZE, 3, dtype=torch.uint8)
        yield from serialize_variants(
            trace_module(
                self._load_network(),
                {ONNX_INPUT_NAME: example},
                {ONNX_INPUT_NAME: (1, 2)},
                PatchPredictions._fields,
            )
        )

    def _predict_sample(self, sample: Sample) -> Detections:
        if sample.cached:
            predictions = self.network.head.predict_patches(sample.cached()["features"])
        else:
            predictions = self.predict_patches(sample.pixels(self.longest))
        return self.decode_predictions(predictions, sample.size)

    def _load_network(self) -> Network:
        """Build a float32 network on the CPU. Raises a `ValueError` if the state does not fit."""
        header, arrays = self._stored_state
        try:
            backbone_config = msgspec.convert(header["transformer"], ViTConfig)
            with torch.device("meta"):  # A damaged config must not cause a huge allocation.
                network = Network(backbone_config, len(self.classes))
            state = {name: torch.tensor(array) for name, array in arrays.items()}
            network.load_state_dict(state, assign=True)
        except (RuntimeError, msgspec.ValidationError) as error:
            if describe_out_of_memory(error):
                raise
            raise ValueError(error) from None
        network.float().eval()
        return network


def build_state(backbone: VisionTransformer, head_arrays: Arrays) -> tuple[Table, Arrays]:
    """Return the header and arrays that `TorchDetector` takes."""
    arrays = {f"head.{name}": np.array(array) for name, array in head_arrays.items()}
    for name, tensor in backbone.state_dict().items():
        arrays[f"backbone.{name}"] = tensor.cpu().contiguous().numpy()
    return {"transformer": as_table(backbone.config)}, arrays


def cache_features(
    backbone: VisionTransformer, dino: Backbone, samples: Sequence[Sample], run: Run
) -> list[Stored]:
    """Return a loader of each sample's array `features`. `dino.digest` identifies `backbone`."""
    encode = partial(_encode_samples, backbone, dino.patch_count)
    return run.per_image("patch features", samples, encode, (dino.digest, dino.patch_count), True)


def _encode_samples(
    backbone: VisionTransformer, patch_count: int, samples: Sequence[Sample]
) -> Iterator[Arrays]:
    for sample in samples:
        rgb = sample.pixels(compute_max_side(patch_count))
        yield {"features": _encode_image(backbone, rgb, patch_count)}


def _encode_image(backbone: VisionTransformer, rgb: Array, patch_count: int) -> Array:
    """Return the (rows, columns, length) features of `rgb` in float16, the type of the cache."""
    return encode_patches(backbone, resize_to_grid(rgb, patch_count)).astype(np.float16)
