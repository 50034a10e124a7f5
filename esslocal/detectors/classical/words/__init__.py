"""The `words` family (`paper` and `talk`): bags of visual words, linear or structured learners."""

from typing import TYPE_CHECKING

from esslocal.detectors.classical.family import ClassicalFamily
from esslocal.detectors.classical.words.settings import WordsConfig
from esslocal.detectors.interface import Run

if TYPE_CHECKING:
    from esslocal.detectors.classical.detector import ClassicalDetector
    from esslocal.detectors.classical.encoded_samples import EncodedSample, ParameterGroups


class Words(ClassicalFamily[WordsConfig]):
    settings = WordsConfig

    def import_detector_type(self) -> type[ClassicalDetector[WordsConfig]]:
        from esslocal.detectors.classical.words.detector import WordsDetector

        return WordsDetector

    def train_localizer(
        self, detector: ClassicalDetector[WordsConfig], examples: list[EncodedSample], run: Run
    ) -> ParameterGroups:
        from esslocal.detectors.classical.words.training import train_localizer

        return train_localizer(detector, examples, run)
