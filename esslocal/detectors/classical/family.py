"""The `Family` methods that `words` and `pooled` share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from esslocal.detectors.classical.settings import ClassicalConfig
from esslocal.detectors.interface import Detector, Family, Run
from esslocal.features.settings import DESCRIPTOR_LENGTHS
from esslocal.samples import Sample
from esslocal.settings import Step, Table, list_setting_patterns
from esslocal.utils.errors import InputError
from esslocal.utils.types import Arrays

if TYPE_CHECKING:
    from esslocal.detectors.classical.detector import ClassicalDetector
    from esslocal.detectors.classical.encoded_samples import EncodedSample, ParameterGroups

_MAX_MLP_INPUTS = 2**20
"""The limit on the length of a box's feature vector, which bounds memory."""
_MAX_BACKBONE_WIDTH = 1536
"""The descriptor length of the largest DINOv2, assumed until the backbone is loaded."""


class ClassicalFamily[Settings: ClassicalConfig](Family[Settings]):
    """A family on encoded local features. Its `stages` are derived from its `settings` type."""

    parallel_runs = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.stages = {
            "extract": (*list_setting_patterns(cls.settings, Step.EXTRACT), "the test images"),
            "codebook": list_setting_patterns(cls.settings, Step.CODEBOOK),
        }

    @abstractmethod
    def import_detector_type(self) -> type[ClassicalDetector[Settings]]:
        """Import the detector class, which loads Numba."""

    @abstractmethod
    def train_localizer(
        self, detector: ClassicalDetector[Settings], examples: list[EncodedSample], run: Run
    ) -> ParameterGroups:
        """Train the parameters from which `detector`, which has only codebooks, proposes boxes."""

    def unlearned(self, settings: Settings) -> Sequence[str]:
        return settings.list_inference_settings()

    def idle(self, settings: Settings) -> dict[str, str]:
        patterns = list_setting_patterns(self.settings, Step.REFINE, first_step=Step.REFINE)
        return {} if settings.has_refiner else dict.fromkeys(patterns, "ranker.by = network")

    def check(self, settings: Settings, classes: int) -> None:
        pooled_lengths = [
            feature.compute_pooled_length(
                feature.words * (classes if feature.per_class else 1),
                DESCRIPTOR_LENGTHS.get(feature.descriptor, _MAX_BACKBONE_WIDTH),
            )
            for feature in settings.features.values()
        ]
        input_size = max(settings.count_mlp_inputs(pooled_lengths).values(), default=0)
        if input_size > _MAX_MLP_INPUTS:
            raise InputError(
                f"a box would have {input_size:,} features, over the limit of {_MAX_MLP_INPUTS:,}; "
                "lower features.NAME.words or features.NAME.cells"
            )

    def extract(self, samples: Sequence[Sample], settings: Settings, run: Run) -> None:
        from esslocal.detectors.classical import descriptors

        settings = descriptors.resolve_settings(samples, settings, run)
        descriptors.cache_training_descriptors(samples, settings, run)
        descriptors.cache_test_descriptors(run.testing, settings, run)

    def codebook(self, samples: Sequence[Sample], settings: Settings, run: Run) -> None:
        from esslocal.detectors.classical import codebooks, descriptors

        settings = descriptors.resolve_settings(samples, settings, run, verbose=True)
        codebooks.fit_codebooks_and_encode(samples, settings, run)

    def fit(self, samples: Sequence[Sample], settings: Settings, run: Run) -> Detector:
        from esslocal.detectors.classical import codebooks, descriptors, refiner_training

        settings = descriptors.resolve_settings(samples, settings, run)
        parameters, examples = codebooks.fit_codebooks_and_encode(samples, settings, run)
        detector = self.import_detector_type()(settings, run.classes, parameters)
        detector = detector.with_parameters(self.train_localizer(detector, examples, run))
        if settings.has_refiner:
            detector = detector.with_parameters(
                refiner_training.train_refiner(detector, examples, run)
            )
        return detector.to_device(run.device)

    def load(
        self, settings: Settings, classes: list[str], header: Table, arrays: Arrays, device: str
    ) -> Detector:
        return self.import_detector_type().from_arrays(settings, classes, arrays).to_device(device)
