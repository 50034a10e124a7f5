"""The base detector: a quality function per class, the exact search, then scoring or refinement."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import numpy as np

from esslocal.backbones.devices import resolve_device
from esslocal.backbones.pretrained import require_deep_extra
from esslocal.box_ops import scale_boxes
from esslocal.boxes import Detections
from esslocal.detectors import calibration
from esslocal.detectors.classical import box_prior, descriptors, mlp, refiner
from esslocal.detectors.classical.codebooks import encode_sample
from esslocal.detectors.classical.encoded_samples import EncodedSample, ParameterGroups
from esslocal.detectors.classical.search_grid import SearchGrid
from esslocal.detectors.classical.settings import ClassicalConfig
from esslocal.detectors.interface import Detector, Evidence, Run
from esslocal.features.encoding import ImageFeatures
from esslocal.features.pooling import BoxPooler
from esslocal.features.settings import DESCRIPTOR_LENGTHS
from esslocal.samples import Sample
from esslocal.search import Found, Quality, several
from esslocal.settings import Table
from esslocal.utils.types import Array, Arrays

ArrayShapes = dict[str, tuple[int, ...]]


class ClassicalDetector[Settings: ClassicalConfig](Detector):
    """A detector on encoded local features.

    In the methods that take `ImageFeatures`, classes are indices and boxes are in working pixels.
    """

    config: Settings

    def __init__(
        self,
        config: Settings,
        classes: list[str],
        parameters: ParameterGroups,
        device: str = "auto",
    ) -> None:
        self.config, self.classes, self.parameters = config, classes, parameters
        self.device = device
        """The device of a backbone: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`."""
        self.longest, self.min_score = config.data.max_side, config.ranker.min_score

    @abstractmethod
    def build_qualities(self, features: ImageFeatures, labels: Sequence[int]) -> Iterable[Quality]:
        """Build each class's quality function on the search grid, without its prior."""

    @abstractmethod
    def compute_evidence(
        self, features: ImageFeatures, labels: Sequence[int]
    ) -> tuple[Array, list[Array]]:
        """Return (n, 2) point coordinates, and the (n,) weights of the points for each class."""

    @abstractmethod
    def get_localizer_shapes(self, mlp_input_sizes: dict[str, int]) -> ArrayShapes:
        """Return the expected shapes of the arrays that only this family has."""

    def score_boxes(
        self, features: ImageFeatures, results_by_class: list[list[Found]]
    ) -> Iterable[float]:
        """Yield the score of each search result in order, for a detector without a refiner."""
        return (result.score for results in results_by_class for result in results)

    @property
    def max_detections(self) -> int | None:
        """The number of refined boxes kept per image, or None for no limit."""
        return 100

    def create_grid(self, features: ImageFeatures) -> SearchGrid:
        """Create the grid on which boxes are searched."""
        return SearchGrid.from_image_size(features.size, self.config.search.grid_size)

    def search_boxes(self, features: ImageFeatures, labels: Sequence[int]) -> Iterator[list[Found]]:
        """Yield the best boxes of each class in `labels`, in grid cells."""
        size, search = self.create_grid(features).size, self.config.search
        for label, quality in zip(labels, self.build_qualities(features, labels), strict=True):
            if (prior := self.parameters.get(f"class-{label}", {}).get("prior")) is not None:
                quality += box_prior.build_prior_quality(prior, size)
            yield list(several(quality, search.box_count, method=search.method))

    def propose_grid_boxes(self, features: ImageFeatures) -> Array:
        """Return the refiner's (n, 4) proposals in grid cells."""
        results_by_class = self.search_boxes(features, range(len(self.classes)))
        return np.array([result.box for results in results_by_class for result in results])

    def propose_boxes(self, features: ImageFeatures) -> Array:
        """Return the (n, 4) proposals in pixels. An image without features has none."""
        grid_boxes = np.empty(0) if features.is_empty() else self.propose_grid_boxes(features)
        return self.create_grid(features).to_pixels(grid_boxes)

    def refine_boxes(self, features: ImageFeatures, proposals: Array) -> tuple[Array, Array]:
        """Return the (n, 4) refined boxes and their (n, classes) probabilities."""
        indices = range(self.config.ranker.ensemble_size)
        ensemble = [self.parameters[f"refiner-{index}"] for index in indices]
        keep_crowds = self.max_detections is None
        return refiner.refine_boxes(
            BoxPooler(features), proposals, ensemble, self.config, keep_crowds
        )

    def select_detections(self, boxes: Array, probabilities: Array) -> tuple[Array, Array, Array]:
        """Apply NMS to the output of `refine_boxes`. Returns labels, raw scores and boxes."""
        iou_threshold = self.config.ranker.nms_iou_threshold
        return refiner.select_detections(boxes, probabilities, iou_threshold, self.max_detections)

    def detect_objects(self, features: ImageFeatures) -> tuple[Array, Array, Array]:
        """Return the (n,) labels, (n,) scores and (n, 4) boxes of all detections."""
        if self.config.has_refiner:
            refined = self.refine_boxes(features, self.propose_boxes(features))
            labels, scores, boxes = self.select_detections(*refined)
            calibration_parameters = self.parameters["calibration"]["curve"]
            return (
                labels,
                calibration.calibrate_scores(calibration_parameters, labels, scores),
                boxes,
            )
        if features.is_empty():
            return np.empty(0, int), np.empty(0), np.empty((0, 4))
        results_by_class = list(self.search_boxes(features, range(len(self.classes))))
        rows = [
            (label, *result.box)
            for label, results in enumerate(results_by_class)
            for result in results
        ]
        table = np.reshape(rows, (-1, 5))
        scores = np.array(list(self.score_boxes(features, results_by_class)))
        return table[:, 0].astype(int), scores, self.create_grid(features).to_pixels(table[:, 1:])

    def predict(self, images: Sequence[Array]) -> list[Detections]:
        return self.predict_samples([Sample.from_image(image) for image in images])

    def prepare(self, samples: Sequence[Sample], run: Run) -> Sequence[Sample]:
        return descriptors.cache_test_descriptors(samples, self.config, run)

    def predict_samples(self, samples: Sequence[Sample]) -> list[Detections]:
        detections = []
        for sample in samples:
            features = encode_sample(sample, self.config, self.parameters, self.device)
            labels, scores, boxes = self.detect_objects(features)
            boxes = scale_boxes(boxes, features.size, sample.size)
            detections.append(Detections.of(np.array(self.classes, object)[labels], scores, boxes))
        return detections

    def evidence(self, image: Array, labels: Sequence[int]) -> list[Evidence]:
        features = encode_sample(
            Sample.from_image(image), self.config, self.parameters, self.device
        )
        if features.is_empty():
            return [Evidence(*np.empty((3, 0)))] * len(labels)
        xy, weights_by_class = self.compute_evidence(features, labels)
        x, y = (xy * np.divide(image.shape[1::-1], features.size)).T
        return [Evidence(x, y, weights) for weights in weights_by_class]

    def fit_prior(self, examples: Sequence[EncodedSample], label: int) -> Arrays:
        """Fit the prior of the class `label`, scaled to this detector's scores without a prior."""

        def compute_best_score(features: ImageFeatures) -> float:
            results = next(self.search_boxes(features, [label]))
            return results[0].score if results else 0.0

        weight = self.config.localizer.prior
        return {"prior": box_prior.fit_prior(examples, label, weight, compute_best_score)}

    def with_parameters(self, parameters: ParameterGroups) -> Self:
        """Return a copy with additional parameter groups."""
        return type(self)(self.config, self.classes, self.parameters | parameters, self.device)

    def to_device(self, device: str) -> Self:
        """Return a copy whose backbone, if it has one, runs on `device`."""
        features = self.config.features.values()
        has_backbone = any(feature.descriptor == "backbone" for feature in features)
        if has_backbone and device not in ("auto", "cpu"):
            require_deep_extra()
            resolve_device(device)  # The backbone loads lazily, so report an absent GPU here.
        return type(self)(self.config, self.classes, self.parameters, device)

    def state(self) -> tuple[Table, Arrays]:
        return {}, {
            f"{group}.{name}": array
            for group, arrays in self.parameters.items()
            for name, array in arrays.items()
        }

    @classmethod
    def from_arrays(cls, config: Settings, classes: list[str], arrays: Arrays) -> Self:
        """Rebuild a detector from the `arrays` of `state`.

        Their shapes are validated, because the compiled kernels do not check bounds.
        """
        parameters: ParameterGroups = {}
        for key, array in arrays.items():
            group, _, name = key.rpartition(".")
            parameters.setdefault(group, {})[name] = array
        detector = cls(config, classes, parameters)
        for key, shape in detector.get_expected_shapes().items():
            if arrays[key].shape != shape:
                raise ValueError(f"array {key} has shape {arrays[key].shape}; expected {shape}")
        return detector

    def get_expected_shapes(self) -> ArrayShapes:
        """Return the shape that each array of `state` must have."""
        config, class_count, pooled_lengths = self.config, len(self.classes), []
        shapes: ArrayShapes = {}
        for name, feature in config.features.items():
            codebook = self.parameters[group := f"codebook-{name}"]
            word_count = 1 if feature.encoding == "vectors" else max(len(codebook["centres"]), 1)
            length = DESCRIPTOR_LENGTHS.get(feature.descriptor) or len(
                codebook["mean"] if "mean" in codebook else codebook["centres"].T
            )
            projected_length = min(feature.dimensions or length, length)
            if feature.dimensions or feature.encoding != "words":
                shapes[f"{group}.mean"] = (length,)
                shapes[f"{group}.projection"] = length, projected_length
            if feature.encoding != "vectors":
                shapes[f"{group}.centres"] = word_count, projected_length
            pooled_lengths.append(feature.compute_pooled_length(word_count, length))
        if config.localizer.prior:
            for label in range(class_count):
                shapes[f"class-{label}.prior"] = box_prior.PRIOR_SHAPE
        input_sizes = config.count_mlp_inputs(pooled_lengths)
        if config.has_refiner:
            output_size = class_count + 1 + 4  # The classes, the background and the box deltas.
            layer_sizes = input_sizes["refiner"], *config.refiner.hidden_sizes, output_size
            for index in range(config.ranker.ensemble_size):
                shapes |= mlp.get_array_shapes(f"refiner-{index}", layer_sizes)
            shapes["calibration.curve"] = (class_count + 2,)
        return shapes | self.get_localizer_shapes(input_sizes)
