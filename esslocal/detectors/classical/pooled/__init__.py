"""The `pooled` family (`classic` and `deep-pooled`): a dense classifier and a refiner, on NumPy."""

from typing import TYPE_CHECKING

from esslocal.detectors.classical.family import ClassicalFamily
from esslocal.detectors.classical.pooled.settings import PooledConfig
from esslocal.detectors.interface import Run

if TYPE_CHECKING:
    from esslocal.detectors.classical.detector import ClassicalDetector
    from esslocal.detectors.classical.encoded_samples import EncodedSample, ParameterGroups


class Pooled(ClassicalFamily[PooledConfig]):
    settings = PooledConfig

    def import_detector_type(self) -> type[ClassicalDetector[PooledConfig]]:
        from esslocal.detectors.classical.pooled.detector import PooledDetector

        return PooledDetector

    def train_localizer(
        self, detector: ClassicalDetector[PooledConfig], examples: list[EncodedSample], run: Run
    ) -> ParameterGroups:
        from esslocal.detectors.classical.pooled.training import train_localizer

        return train_localizer(detector, examples, run)
