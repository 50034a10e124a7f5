"""Exporting a model as one ONNX graph, from an image of any size to its final detections."""

import copy
from collections.abc import Iterator

import numpy as np
import onnx
import torch

from esslocal.backbones.onnx_export import serialize_variants, trace_module
from esslocal.detectors.neural.end_to_end import EndToEndNetwork
from esslocal.detectors.neural.preprocessing import Preprocessor
from esslocal.detectors.neural.stored_names import ONNX_INPUT_NAMES, ONNX_OUTPUT_NAMES

_INTERMEDIATE_NAMES = "pixels", "windows", "size"
"""The outputs of the preprocessing, and the network's inputs."""


def export_graphs(
    preprocessor: Preprocessor, network: EndToEndNetwork, min_score: float
) -> Iterator[tuple[str, bytes]]:
    """Implement `Detector.graphs`. `min_score` is the default of the graph's input of that name.

    The two modules are traced separately, because PyTorch cannot trace convolutions of a tensor
    whose shape depends on the value of an input. Tracing starts when the first graph is requested.
    """
    image_name, scale_name, min_score_name = ONNX_INPUT_NAMES
    image = torch.zeros(150, 200, 3, dtype=torch.uint8)
    preprocessing = trace_module(
        preprocessor,
        {image_name: image, scale_name: torch.zeros(())},
        {image_name: (0, 1)},
        _INTERMEDIATE_NAMES,
    )
    network = copy.deepcopy(network).to("cpu", memory_format=torch.contiguous_format)
    network.network.use_bfloat16 = False
    pixels = torch.zeros(192, 384, 3, dtype=torch.uint8)
    examples = pixels, pixels.clone().view(2, 96, 3, 128, 3), torch.ones(2)
    detection = trace_module(
        network,
        dict(zip(_INTERMEDIATE_NAMES, examples, strict=True)) | {min_score_name: torch.zeros(())},
        {"pixels": (0, 1), "windows": (0, 1, 2, 3)},
        ONNX_OUTPUT_NAMES,
    )
    preprocessing = onnx.compose.add_prefix(preprocessing, "resize_", rename_inputs=False)
    connections = [(f"resize_{name}", name) for name in _INTERMEDIATE_NAMES]
    model = onnx.compose.merge_models(preprocessing, detection, connections)
    for name, default in (scale_name, 0), (min_score_name, min_score):
        # An input that is also an initializer is optional.
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(default), name))
    yield from serialize_variants(model)
