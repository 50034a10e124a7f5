"""Tracing a PyTorch module as an ONNX graph, and quantizing the transformers in it."""

import logging
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import onnx
import torch
from onnxscript import ir, optimizer
from torch import Tensor, nn

from esslocal.backbones.dinov2 import Block

_OPSET_VERSION = 20
_QUANTIZED_PREFIX = "quantized_"
"""Starts the name of each node of a transformer block that may be quantized."""
_OUTLIER_LAYER_PATTERN = re.compile(r"blocks\.[0-2]\.mlp\.fc2")
"""These layers stay float32. Their inputs have outliers, which cause half the int8 error."""


def trace_module(
    module: nn.Module,
    inputs: Mapping[str, Tensor],
    dynamic_axes: Mapping[str, Sequence[int]],
    output_names: Sequence[str],
) -> onnx.ModelProto:
    """Trace `module` on example `inputs`, which map the graph's input names to its arguments.

    `dynamic_axes` lists, by input name, the axes whose length may vary. In the examples, each must
    be longer than 1.
    """
    dynamic_shapes = [
        dict.fromkeys(dynamic_axes.get(name, ()), torch.export.Dim.DYNAMIC) for name in inputs
    ]
    # The exporter initializes any available GPU to save its random state, and has no option not to.
    hide_gpus = mock.patch.object(torch.cuda, "is_available", return_value=False)
    with hide_gpus, _suppress_warnings():
        graph = torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=output_names,
            dynamic_shapes=dynamic_shapes,
            opset_version=_OPSET_VERSION,
            dynamo=True,
            optimize=False,
            verbose=False,
        ).model
        # The exporter's default second iteration takes 10 s, and ONNX Runtime repeats its work.
        optimizer.optimize_ir(graph, num_iterations=1)
    model: onnx.ModelProto = ir.to_proto(graph)
    block_class_name = f"{Block.__module__}.{Block.__name__}"
    for node in model.graph.node:
        scopes = " ".join(entry.value for entry in node.metadata_props)
        if block_class_name in scopes and not _OUTLIER_LAYER_PATTERN.search(scopes):
            node.name = _QUANTIZED_PREFIX + node.name
        del node.metadata_props[:]  # They have stack traces with local file paths.
    del model.graph.value_info[:]
    return model


def serialize_variants(model: onnx.ModelProto) -> Iterator[tuple[str, bytes]]:
    """Yield (name, serialized graph) for `int8` if there is a transformer, then for `float32`."""
    float32_graph = model.SerializeToString()
    if node_names := [node.name for node in model.graph.node if _QUANTIZED_PREFIX in node.name]:
        yield "int8", _quantize_nodes(model, node_names)
    yield "float32", float32_graph


def _quantize_nodes(model: onnx.ModelProto, node_names: list[str]) -> bytes:
    from onnxruntime.quantization import quantize_dynamic

    with _suppress_warnings(), tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "int8.onnx")
        quantize_dynamic(
            model,
            path,
            op_types_to_quantize=["MatMul"],
            nodes_to_quantize=node_names,
            per_channel=True,
            reduce_range=True,  # 7-bit weights keep the 16-bit sums of AVX2 from overflowing.
        )
        return path.read_bytes()


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Hide the exporter's and the quantizer's warnings, on which a user cannot act."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
