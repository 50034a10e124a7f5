"""Starting from a trained model: which models qualify, and how their class rows are mapped."""

import copy
import math
from collections.abc import Sequence

import numpy as np
import torch

from esslocal.detectors import calibration
from esslocal.detectors.interface import Detector, WarmStart
from esslocal.detectors.neural.detector import NeuralDetector
from esslocal.detectors.neural.network import Network
from esslocal.detectors.neural.recipe import HEAD_CONFIGS, Recipe, choose_step_fraction
from esslocal.detectors.neural.settings import Settings
from esslocal.detectors.neural.torch_engine import TorchEngine
from esslocal.formats.annotations.class_names import casefold_label
from esslocal.settings import select_settings
from esslocal.utils.types import Array

_ARCHITECTURE_PATTERNS = "features.*", "scale.*", "ranker.head", "data.longest"
"""The settings that determine the layers or the working geometry."""
_OPTIONAL_SUFFIXES = ".revision", ".digest", ".longest"
"""These settings match any value while they are empty or 0."""


def describe_incompatibility(settings: Settings, detector: Detector) -> str | None:
    """Implement `Family.describe_incompatibility`."""
    assert isinstance(detector, NeuralDetector)
    if detector.metadata.head_config != HEAD_CONFIGS[detector.config.ranker.head]:
        return "it has the heads of another release"
    initial_values = select_settings(detector.config, _ARCHITECTURE_PATTERNS)
    initial_values["data.longest"] = detector.metadata.resize_config.long_side
    for key, value in select_settings(settings, _ARCHITECTURE_PATTERNS).items():
        if value != initial_values[key] and (value or not key.endswith(_OPTIONAL_SUFFIXES)):
            return f"it has {key}={initial_values[key]!r}, and this run has {value!r}"
    return None


class InitialModel:
    """The model of a `WarmStart`, adapted to a run that trains `classes`."""

    def __init__(self, warm_start: WarmStart, classes: Sequence[str]) -> None:
        detector = warm_start.detector
        assert isinstance(detector, NeuralDetector)
        assert isinstance(detector.engine, TorchEngine)
        self.features, self.metadata = detector.config.features, detector.metadata
        self.backbone_configs = detector.engine.get_backbone_configs()
        self.network, self.is_seen = detector.engine.network, warm_start.is_seen
        self.cache_key = warm_start.digest, self.is_seen.tolist()
        index_by_class = {
            casefold_label(name): index for index, name in enumerate(detector.classes)
        }
        self.class_indices = np.array(
            [index_by_class.get(casefold_label(name), -1) for name in classes]
        )
        """Each class's index in the initial model, or -1 for an added class."""
        self.seen_fraction = float(self.is_seen.mean())
        self.step_fraction = choose_step_fraction(self.seen_fraction, -1 in self.class_indices)
        self.learning_rate_scale = math.sqrt(self.step_fraction)
        """A short schedule cannot recover from the full learning rates."""

    def build_network(self, recipe: Recipe, settings: Settings, class_count: int) -> Network:
        """Build a network with the initial weights. An added class gets newly initialized rows."""
        source = self.network
        network = Network(
            copy.deepcopy(source.transformer),
            copy.deepcopy(source.convnet),
            recipe.head_config,
            recipe.resize_config,
            class_count,
            settings.ranker.passes,
        )
        state, is_kept = source.state_dict(), torch.from_numpy(self.class_indices >= 0)
        source_indices = torch.from_numpy(self.class_indices)[is_kept]
        source_class_count = len(self.metadata.calibration_parameters) - 2
        class_layers = network.list_class_layers()
        for name, layer in network.named_modules():
            for field, parameter in layer.named_parameters() if layer in class_layers else ():
                # The linear classifier has one block of class rows for each head.
                rows = parameter.detach().clone().unflatten(0, (-1, class_count))
                source_rows = state[f"{name}.{field}"].unflatten(0, (-1, source_class_count))
                rows[:, is_kept] = source_rows.cpu()[:, source_indices]
                state[f"{name}.{field}"] = rows.flatten(0, 1)
        network.load_state_dict(state)
        return network

    def get_calibration_prior(self) -> Array:
        """Interpolate from the identity to the initial calibration, by `seen_fraction`."""
        parameters = np.array(self.metadata.calibration_parameters)
        class_offsets = np.where(self.class_indices >= 0, parameters[2:][self.class_indices], 0)
        identity = calibration.make_identity_parameters(len(self.class_indices))
        initial = np.append(parameters[:2], class_offsets)
        return np.asarray(identity + self.seen_fraction * (initial - identity))

    def blend_threshold(self, threshold: float | None) -> float:
        """Interpolate likewise from `threshold`, if validation gave one, to the initial one."""
        if threshold is None:
            return self.metadata.score_threshold
        difference = self.metadata.score_threshold - threshold
        return round(threshold + self.seen_fraction * difference, 2)
