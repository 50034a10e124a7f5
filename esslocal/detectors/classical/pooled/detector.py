"""The `pooled` detector, which searches the dense classifier's probability maps."""

from collections.abc import Iterable, Sequence

import numpy as np

from esslocal.detectors.classical import mlp
from esslocal.detectors.classical.detector import ArrayShapes, ClassicalDetector
from esslocal.detectors.classical.pooled import dense
from esslocal.detectors.classical.pooled.proposals import generate_proposals
from esslocal.detectors.classical.pooled.settings import PooledConfig
from esslocal.features.encoding import ImageFeatures
from esslocal.search import Likelihood
from esslocal.utils.types import Array


class PooledDetector(ClassicalDetector[PooledConfig]):
    @property
    def max_detections(self) -> int | None:
        return None if self.config.search.peaks else super().max_detections

    def predict_maps(self, features: ImageFeatures) -> Array:
        """Return the (classes, rows, columns) probability maps."""
        return dense.predict_probabilities(features, self.parameters["dense"], self.config)

    def build_qualities(
        self, features: ImageFeatures, labels: Sequence[int]
    ) -> Iterable[Likelihood]:
        maps = self.predict_maps(features)[list(labels)]
        return (Likelihood(probabilities, dense.BASE_RATE) for probabilities in maps)

    def propose_grid_boxes(self, features: ImageFeatures) -> Array:
        if not self.config.search.thresholds:
            return super().propose_grid_boxes(features)
        return generate_proposals(self.predict_maps(features), self.config.search)

    def compute_evidence(
        self, features: ImageFeatures, labels: Sequence[int]
    ) -> tuple[Array, list[Array]]:
        qualities = self.build_qualities(features, labels)
        weights = [np.asarray(quality.scores).ravel() for quality in qualities]
        return self.create_grid(features).compute_cell_centres(), weights

    def get_localizer_shapes(self, mlp_input_sizes: dict[str, int]) -> ArrayShapes:
        sizes = mlp_input_sizes["dense"], *self.config.dense.hidden_sizes, len(self.classes) + 1
        return mlp.get_array_shapes("dense", sizes)
