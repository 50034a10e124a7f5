"""Running the network with PyTorch, and converting its weights to and from stored arrays."""

from collections.abc import Iterator

import msgspec
import numpy as np
import torch

from esslocal.backbones.convnet import TimmConfig, TimmConvNet, build_convnet
from esslocal.backbones.devices import has_bfloat16, resolve_device
from esslocal.backbones.dinov2 import VisionTransformer, ViTConfig
from esslocal.detectors.neural.detector import Prediction
from esslocal.detectors.neural.end_to_end import EndToEndNetwork
from esslocal.detectors.neural.format_2.network import Format2Network
from esslocal.detectors.neural.metadata import HeadConfig, ModelMetadata
from esslocal.detectors.neural.network import Network
from esslocal.detectors.neural.preprocessing import Preprocessor
from esslocal.detectors.neural.settings import Ranker
from esslocal.detectors.neural.stored_names import to_stored_name
from esslocal.settings import Table, as_table
from esslocal.utils.native_errors import describe_out_of_memory
from esslocal.utils.types import Array, Arrays


class TorchEngine:
    """An `Engine` that moves `network` to `device`, and uses bfloat16 if the hardware has it."""

    def __init__(
        self, network: Network, metadata: ModelMetadata, ranker: Ranker, device: str
    ) -> None:
        self.network, self.device = network, resolve_device(device)
        self.preprocessor = Preprocessor(
            metadata.resize_config, network.stride, network.max_window_side
        )
        self.end_to_end = EndToEndNetwork(
            network, metadata.calibration_parameters, ranker.nms_iou_threshold
        ).to(self.device, memory_format=torch.channels_last)
        self.benefits_from_export = self.device.type == "cpu"
        network.use_bfloat16 = has_bfloat16(self.device)

    def __call__(self, image: Array, scale: float) -> Prediction:
        with torch.inference_mode():
            image_tensor, scale_tensor, min_score = (
                torch.tensor(value, device=self.device)
                for value in (np.ascontiguousarray(image), scale, 0.0)
            )
            inputs = self.preprocessor(image_tensor, scale_tensor)
            outputs = self.end_to_end.eval()(*inputs, min_score)
            return Prediction(*(tensor.cpu().numpy() for tensor in outputs))

    def get_state(self) -> tuple[Table, Arrays]:
        """Store matrices as float16, which halves the file size at no cost in accuracy."""
        arrays = {}
        for key, tensor in self.network.state_dict().items():
            stored_tensor = tensor.half() if tensor.ndim > 1 else tensor
            arrays[to_stored_name(key)] = stored_tensor.cpu().contiguous().numpy()
        return self.get_backbone_configs(), arrays

    def get_backbone_configs(self) -> Table:
        """Return the part of a model's header from which `load_network` builds the backbones."""
        configs: dict[str, object] = {}
        if self.network.transformer:
            configs["transformer"] = self.network.transformer.config
        if isinstance(self.network.convnet, TimmConvNet):
            configs["convnet"] = self.network.convnet.config
        table: Table = as_table(configs)
        return table

    def export_graphs(self, min_score: float) -> Iterator[tuple[str, bytes]]:
        from esslocal.detectors.neural.export import export_graphs

        return export_graphs(self.preprocessor, self.end_to_end, min_score)


def load_network(
    backbone_configs: Table, arrays: Arrays, metadata: ModelMetadata, class_count: int, passes: int
) -> Network:
    """Rebuild a float32 `Network` from the result of `TorchEngine.get_state`.

    Raises a `ValueError` if `arrays` has missing or unexpected names or shapes.
    """
    try:
        transformer_config = msgspec.convert(backbone_configs.get("transformer"), ViTConfig | None)
        convnet_config = msgspec.convert(backbone_configs.get("convnet"), TimmConfig | None)
        with torch.device("meta"):  # A damaged config must not cause a huge allocation.
            network = (Network if metadata.head_config else Format2Network)(
                VisionTransformer(transformer_config) if transformer_config else None,
                build_convnet(convnet_config),
                metadata.head_config or HeadConfig(),
                metadata.resize_config,
                class_count,
                passes,
            )
        keys = {to_stored_name(key): key for key in network.state_dict()}
        state = {keys.get(name, name): torch.tensor(array) for name, array in arrays.items()}
        network.load_state_dict(state, assign=True)
    except (AssertionError, RuntimeError, msgspec.ValidationError) as error:
        if describe_out_of_memory(error):
            raise
        raise ValueError(error) from None
    network.float().eval()
    return network
