"""The `classifier` family: the exact search over the scores of someone else's image classifier.

`network`, `estimator` and `score_function` each turn one kind of classifier into `activations`,
which `detector` searches. `calibration` chooses the offset and the threshold from labelled boxes.
"""

from collections.abc import Sequence

from esslocal.backbones.pretrained import require_deep_extra
from esslocal.detectors.interface import Detector, Family, Run
from esslocal.samples import Sample
from esslocal.settings import Config, Table
from esslocal.utils.errors import InputError
from esslocal.utils.types import Arrays


class Classifier(Family[Config]):
    """Loads the saved models of `esslocal.from_classifier`. This family has no training."""

    settings = Config

    def fit(self, samples: Sequence[Sample], settings: Config, run: Run) -> Detector:
        raise InputError(
            "the classifier family is not trained; use `esslocal localize --classifier NAME` or "
            "esslocal.from_classifier"
        )

    def load(
        self, settings: Config, classes: list[str], header: Table, arrays: Arrays, device: str
    ) -> Detector:
        require_deep_extra()
        from esslocal.detectors.classifier.network import load_network_detector

        return load_network_detector(classes, header, device)
