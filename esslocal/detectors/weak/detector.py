"""Detection from per-patch predictions, for a trained model and its ONNX export alike."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from esslocal.backbones.patch_grid import fit_grid_shape
from esslocal.backbones.pretrained import PATCH_SIZE
from esslocal.box_ops import scale_boxes
from esslocal.boxes import Detections
from esslocal.detectors.interface import Detector, Evidence
from esslocal.detectors.weak.instances import PatchPredictions, find_instances
from esslocal.detectors.weak.settings import Settings
from esslocal.formats.model_onnx import OnnxSession
from esslocal.settings import Table
from esslocal.utils.errors import InputError
from esslocal.utils.types import Array, Arrays, Size

ONNX_INPUT_NAME = "image"
_DECODING_OVERSAMPLING = 3
"""An image is decoded with up to this many times the side of a square grid of patches."""


def compute_max_side(patch_count: int) -> int:
    """Return the side, in pixels, to which a larger image is shrunk on decoding."""
    return round(_DECODING_OVERSAMPLING * PATCH_SIZE * math.sqrt(patch_count))


def resize_to_grid(rgb: Array, patch_count: int) -> Array:
    """Resize (height, width, 3) uint8 `rgb` to a grid of up to `patch_count` whole patches."""
    rows, columns = fit_grid_shape((rgb.shape[1], rgb.shape[0]), patch_count)
    return np.asarray(Image.fromarray(rgb).resize((columns * PATCH_SIZE, rows * PATCH_SIZE)))


class WeakDetector(Detector):
    """Groups patches into instances, and finds each instance's box by the exact search."""

    config: Settings
    threaded = True

    def __init__(self, config: Settings, classes: list[str]) -> None:
        self.config, self.classes, self.min_score = config, classes, config.ranker.min_score
        self.patch_count = config.features.dino.patch_count
        self.longest = compute_max_side(self.patch_count)

    @abstractmethod
    def predict_patches(self, rgb: Array) -> PatchPredictions:
        """Run the backbone and the head on a (height, width, 3) uint8 image of any size."""

    def predict(self, images: Sequence[Array]) -> list[Detections]:
        return [
            self.decode_predictions(self.predict_patches(rgb), (rgb.shape[1], rgb.shape[0]))
            for rgb in images
        ]

    def decode_predictions(self, predictions: PatchPredictions, size: Size) -> Detections:
        """Return the detections in an image of `size` (width, height)."""
        instances = list(find_instances(predictions, self.config.ranker.nms_iou_threshold))
        boxes = np.reshape([instance.box for instance in instances], (-1, 4))
        return Detections.of(
            [self.classes[instance.label] for instance in instances],
            [instance.score for instance in instances],
            scale_boxes(boxes, predictions.box_quality.shape[::-1], size),
        )

    def evidence(self, image: Array, labels: Sequence[int]) -> list[Evidence]:
        """Weight each patch's centre by its class probability, less one half."""
        probabilities = self.predict_patches(image).probabilities
        grid_shape = probabilities.shape[:2]
        centres = np.indices(grid_shape).reshape(2, -1).T + 0.5
        y, x = (centres * np.divide(image.shape[:2], grid_shape)).T
        return [Evidence(x, y, probabilities[..., label].ravel() - 0.5) for label in labels]


class OnnxDetector(WeakDetector):
    """Runs the graph that `TorchDetector.graphs` yields, without torch."""

    def __init__(self, config: Settings, classes: list[str], graph: OnnxSession) -> None:
        super().__init__(config, classes)
        outputs, names = graph.outputs, PatchPredictions._fields
        if tuple(outputs) != names or outputs["probabilities"][-1] != len(classes) + 1:
            raise ValueError(
                f"expected the outputs {names} for {len(classes)} classes; got {outputs}"
            )
        self.graph = graph

    def predict_patches(self, rgb: Array) -> PatchPredictions:
        image = resize_to_grid(rgb, self.patch_count)[None]
        return PatchPredictions(*self.graph({ONNX_INPUT_NAME: image}))

    def state(self) -> tuple[Table, Arrays]:
        raise InputError("an exported model cannot be saved again; use the .npz that it came from")

    def graphs(self) -> Iterator[tuple[str, bytes]]:
        raise InputError("this model is exported already; use the .npz that it came from")
