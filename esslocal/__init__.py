"""Object localization by exact, efficient subwindow search.

The public names are imported lazily, so that importing the package does not import Numba.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from esslocal import search as search
    from esslocal.boxes import Annotation as Annotation
    from esslocal.boxes import Detection as Detection
    from esslocal.boxes import Detections as Detections
    from esslocal.boxes import Shape as Shape
    from esslocal.model import Model as Model
    from esslocal.model import load_model as load_model
    from esslocal.retrieval.collection import Collection as Collection
    from esslocal.retrieval.collection import find as find
    from esslocal.search import best_box as best_box
    from esslocal.search import best_box_of_points as best_box_of_points
    from esslocal.search import best_boxes as best_boxes
    from esslocal.utils.errors import InputError as InputError
    from esslocal.workflows.classifier import from_classifier as from_classifier
    from esslocal.workflows.compare import compare as compare
    from esslocal.workflows.loaded_dataset import Dataset as Dataset
    from esslocal.workflows.loaded_dataset import load_dataset as load_dataset
    from esslocal.workflows.loaded_results import load_results as load_results
    from esslocal.workflows.sweep import sweep as sweep
    from esslocal.workflows.train_evaluate import evaluate as evaluate
    from esslocal.workflows.train_evaluate import train as train

# ONNX Runtime sends telemetry unless this is set when it initializes. It is set for the whole
# package because PyTorch's exporter and other libraries import onnxruntime themselves.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

_MODULE_BY_NAME = {
    "Annotation": "boxes",
    "Collection": "retrieval.collection",
    "Dataset": "workflows.loaded_dataset",
    "Detection": "boxes",
    "Detections": "boxes",
    "InputError": "utils.errors",
    "Model": "model",
    "Shape": "boxes",
    "best_box": "search",
    "best_box_of_points": "search",
    "best_boxes": "search",
    "compare": "workflows.compare",
    "evaluate": "workflows.train_evaluate",
    "find": "retrieval.collection",
    "from_classifier": "workflows.classifier",
    "load_dataset": "workflows.loaded_dataset",
    "load_model": "model",
    "load_results": "workflows.loaded_results",
    "sweep": "workflows.sweep",
    "train": "workflows.train_evaluate",
}
__all__ = [*_MODULE_BY_NAME, "search"]


def __dir__() -> list[str]:
    return sorted(__all__)


def __getattr__(name: str) -> Any:
    if name == "search":
        return importlib.import_module("esslocal.search")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'esslocal' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"esslocal.{_MODULE_BY_NAME[name]}"), name)
    return globals()[name]
