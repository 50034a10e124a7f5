"""Running an exported model with ONNX Runtime, without torch."""

from collections.abc import Iterator

import numpy as np

from esslocal.detectors.neural.detector import Prediction
from esslocal.detectors.neural.stored_names import ONNX_INPUT_NAMES
from esslocal.formats.model_onnx import OnnxSession
from esslocal.settings import Table
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array, Arrays


class OnnxEngine:
    """An `Engine` for an exported `graph` with the outputs `output_names`.

    The second output from the end must have `class_count` columns.
    """

    benefits_from_export = False

    def __init__(self, graph: OnnxSession, output_names: tuple[str, ...], class_count: int) -> None:
        outputs = graph.outputs
        if tuple(outputs) != output_names or outputs[output_names[-2]][1] != class_count:
            raise ValueError(
                f"expected the outputs {output_names} for {class_count} classes; got {outputs}"
            )
        self.graph = graph

    def __call__(self, image: Array, scale: float) -> Prediction:
        inputs = image, np.array(scale, np.float32), np.zeros((), np.float32)
        return Prediction(*self.graph(dict(zip(ONNX_INPUT_NAMES, inputs, strict=True))))

    def get_state(self) -> tuple[Table, Arrays]:
        raise InputError("an exported model cannot be saved again; use the .npz that it came from")

    def export_graphs(self, min_score: float) -> Iterator[tuple[str, bytes]]:
        raise InputError("this model is exported already; use the .npz that it came from")
