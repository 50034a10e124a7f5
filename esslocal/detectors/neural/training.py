"""The training loop, which resumes from checkpoints and restarts if the loss diverges."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import torch

from esslocal.backbones import convnet, devices, dinov2
from esslocal.backbones.pretrained import PretrainedFiles
from esslocal.detectors import calibration
from esslocal.detectors.interface import Journal, Run
from esslocal.detectors.neural import losses, pretrained_heads, validation
from esslocal.detectors.neural.detector import NeuralDetector
from esslocal.detectors.neural.metadata import ModelMetadata
from esslocal.detectors.neural.network import Network
from esslocal.detectors.neural.optimizer import NetworkOptimizer
from esslocal.detectors.neural.recipe import Recipe
from esslocal.detectors.neural.replay import ReplayBuffer
from esslocal.detectors.neural.sampling import BatchSampler, CropSampler
from esslocal.detectors.neural.settings import Settings
from esslocal.detectors.neural.torch_engine import TorchEngine
from esslocal.detectors.neural.warm_start import InitialModel
from esslocal.samples import Sample, Stored
from esslocal.utils.errors import InputError, format_count
from esslocal.utils.files import compute_file_digest
from esslocal.utils.types import Array, Arrays

MATCHES_ARRAY_NAME = "matches"
"""The name of the matched validation detections among the arrays that `Trainer.fit` returns."""

_CALIBRATION_PROGRESS = 0.7
"""The fraction of training after which the validation split is evaluated and joins the training
set. Higher values calibrate a network closer to the final one, which sees those images less."""
_REPORT_COUNT = 10
"""How many times the mean loss is logged."""
_MONITORED_IMAGE_COUNT = 5
"""The validation images whose AP is logged with every second loss, until they are trained on."""
_CHECKPOINT_INTERVAL_SECONDS = 60
_MAX_ATTEMPTS = 3
_SANITY_IMAGE_COUNT = 16
_SANITY_MIN_SCORE = 0.1
"""The trained network must have a true positive above this score in its first training images."""


class PretrainedWeights(NamedTuple):
    """The pretrained weights. None means no transformer, a `PixelStem`, or random heads."""

    transformer: PretrainedFiles | None
    convnet: PretrainedFiles | None
    heads: Path | None

    @property
    def cache_key(self) -> tuple[str, ...]:
        """The digest of the heads. Those of the backbones are in the settings."""
        return (compute_file_digest(self.heads),) if self.heads else ()

    def build_network(self, recipe: Recipe, settings: Settings, class_count: int) -> Network:
        """Build a network with these weights."""
        max_layers = settings.features.dino.max_layers
        network = Network(
            dinov2.load_pretrained(self.transformer, max_layers) if self.transformer else None,
            convnet.load_pretrained(self.convnet) if self.convnet else convnet.PixelStem(),
            recipe.head_config,
            recipe.resize_config,
            class_count,
            settings.ranker.passes,
        )
        if self.heads:
            pretrained_heads.load_weights(network, self.heads)
        return network


class Trainer:
    """Trains a network on `samples`, whose cached images `image_loaders` return.

    It starts from `initial_weights`: pretrained parts, or a whole trained model.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        image_loaders: Sequence[Stored],
        recipe: Recipe,
        settings: Settings,
        initial_weights: PretrainedWeights | InitialModel,
        run: Run,
    ) -> None:
        self.samples, self.image_loaders, self.recipe = samples, image_loaders, recipe
        self.settings, self.initial_weights, self.run = settings, initial_weights, run
        self.is_seen, self.learning_rate_scale = None, settings.training.learning_rate_scale
        if isinstance(initial_weights, InitialModel):
            self.is_seen = initial_weights.is_seen
            self.learning_rate_scale *= initial_weights.learning_rate_scale
        self.device = devices.resolve_device(run.device)
        self.is_validation = validation.split_validation(
            samples, np.random.default_rng(run.seed), self.is_seen
        )
        self.validation_indices = np.flatnonzero(self.is_validation)
        # Validation uses uncalibrated scores, and images that are already at the working scale.
        config = recipe.resize_config
        self.validation_metadata = ModelMetadata(
            msgspec.structs.replace(config, long_side=0, scale_factor=1.0),
            calibration.make_identity_parameters(len(run.classes)).tolist(),
            0,
            recipe.head_config,
        )

    def fit(self, journal: Journal) -> Arrays:
        """Train, and return the network's arrays and the array `MATCHES_ARRAY_NAME`."""
        with devices.preserve_generators(self.device):
            for restart_count in range(_MAX_ATTEMPTS):
                if arrays := self._run_attempt(journal, restart_count):
                    return arrays
                journal.say("the loss is not finite; restarting with half the learning rate")
        raise InputError("training diverged; lower training.rate, or check the backbone's weights")

    def load_tiles(self, sample_indices: Array) -> list[Sample]:
        """Return the parts of some samples on which the network is validated."""
        return [
            validation.cut_working_tile(
                self.samples[index],
                self.image_loaders[index]()["pixels"],
                self.recipe.resize_config,
            )
            for index in sample_indices
        ]

    def _run_attempt(self, journal: Journal, restart_count: int) -> Arrays | None:
        """Train from the last checkpoint to the end. Returns None if the loss diverges."""
        engine = self._create_engine()
        network, step_count = engine.network, self.recipe.steps
        optimizer = NetworkOptimizer(network, self.recipe.tuned_layers)
        calibration_step = int(_CALIBRATION_PROGRESS * step_count)
        sampler = self._create_sampler(network, calibration_step)
        first_step, matches = 0, np.empty((0, 3))
        if checkpoint := journal.restore():
            _load_tensors(checkpoint, network, optimizer, sampler)
            first_step, matches = int(checkpoint["step"]), checkpoint[MATCHES_ARRAY_NAME]
            restart_count = max(restart_count, int(checkpoint["restart_count"]))
            journal.say(f"resuming at step {first_step}")
        del checkpoint  # It holds a copy of every tensor.
        network.use_bfloat16 &= not restart_count
        learning_rate_scale = self.learning_rate_scale / 2**restart_count
        report_interval, recent_losses = -(-step_count // _REPORT_COUNT), []

        checkpoint_time, steps = time.monotonic(), range(first_step, step_count)
        for step in self.run.progress("train", steps, len(steps)):
            if step == calibration_step:
                matches, summary = self._validate(engine, self.validation_indices)
                journal.say(f"step {step}: calibrating{summary}")
            rng, progress = self._seed_generators(step + 1), (step + 0.5) / step_count
            loss = losses.compute_loss(network.train(), *sampler.sample_batch(step, rng))
            if not optimizer.step(loss, progress, learning_rate_scale):
                return None
            recent_losses.append(loss.item())
            if (step + 1) % report_interval == 0:
                is_monitored = (step + 1) % (2 * report_interval) == 0 and step < calibration_step
                indices = self.validation_indices[: _MONITORED_IMAGE_COUNT * is_monitored]
                _, summary = self._validate(engine, indices)
                journal.say(f"step {step + 1}: loss {np.mean(recent_losses):.3f}{summary}")
                recent_losses.clear()
            if time.monotonic() - checkpoint_time > _CHECKPOINT_INTERVAL_SECONDS:
                loop_state = {
                    "step": np.array(step + 1),
                    "restart_count": np.array(restart_count),
                    MATCHES_ARRAY_NAME: matches,
                }
                journal.save(_dump_tensors(network, optimizer, sampler) | loop_state)
                checkpoint_time = time.monotonic()
        return self._get_verified_arrays(engine) | {MATCHES_ARRAY_NAME: matches}

    def _create_engine(self) -> TorchEngine:
        self._seed_generators(0)
        settings = self.settings
        network = self.initial_weights.build_network(self.recipe, settings, len(self.run.classes))
        return TorchEngine(network, self.validation_metadata, settings.ranker, str(self.device))

    def _create_sampler(self, network: Network, calibration_step: int) -> BatchSampler:
        schedule = self.is_validation, calibration_step, self.is_seen
        crop_sampler = CropSampler(self.samples, self.image_loaders, self.recipe, *schedule)
        if network.transformer:
            return ReplayBuffer(crop_sampler, network, self.run.seed)
        return BatchSampler(crop_sampler, self.device)

    def _seed_generators(self, step: int) -> np.random.Generator:
        """Seed torch and a NumPy generator from `step`, so that resuming changes no result."""
        rng = np.random.default_rng([self.run.seed, step])
        devices.seed_generators(self.device, int(rng.integers(2**62)))
        return rng

    def _validate(self, engine: TorchEngine, sample_indices: Array) -> tuple[Array, str]:
        """Return `validation.detect_and_match`'s rows for some samples, and a clause on AP."""
        classes, tiles = self.run.classes, self.load_tiles(sample_indices)
        detector = NeuralDetector(self.settings, classes, self.validation_metadata, engine)
        matches = validation.detect_and_match(detector, tiles)
        if not (gt_counts := validation.count_objects(tiles, len(classes))).any():
            return matches, ""
        mean_ap = validation.compute_mean_ap(matches, gt_counts)
        return matches, f", holdout AP {mean_ap:.3f} on {format_count(len(tiles), 'image')}"

    def _get_verified_arrays(self, engine: TorchEngine) -> Arrays:
        """Return the weights, or raise an `InputError` if they are not finite or detect nothing."""
        _, arrays = engine.get_state()
        is_finite = all(np.isfinite(array).all() for array in arrays.values())
        if not (is_finite and self._can_detect_objects(engine)):
            raise InputError(
                "the trained network detects none of its training objects, so it was not saved; "
                "inspect the labels with `esslocal check`, or raise training.steps"
            )
        return arrays

    def _can_detect_objects(self, engine: TorchEngine) -> bool:
        indices = np.flatnonzero([(~sample.difficult).any() for sample in self.samples])
        for index in indices[:_SANITY_IMAGE_COUNT]:
            _, scores, true_positive = self._validate(engine, np.array([index]))[0].T
            if (true_positive * scores > _SANITY_MIN_SCORE).any():
                return True
        return False


def _dump_tensors(network: Network, optimizer: NetworkOptimizer, sampler: BatchSampler) -> Arrays:
    """Return a checkpoint's tensors, as `network/KEY`, `optimizer/KEY` and `sampler/KEY`."""
    state_dicts = {
        "network": network.state_dict(),
        "optimizer": optimizer.state_dict(),
        "sampler": sampler.state_dict(),
    }
    return {
        f"{component}/{key}": tensor.cpu().numpy()
        for component, state in state_dicts.items()
        for key, tensor in state.items()
    }


def _load_tensors(
    checkpoint: Arrays,
    network: Network,
    optimizer: NetworkOptimizer,
    sampler: BatchSampler,
) -> None:
    """Restore the result of `_dump_tensors` in place."""

    def get_state_dict(prefix: str) -> dict[str, torch.Tensor]:
        return {
            name.removeprefix(prefix): torch.from_numpy(array)
            for name, array in checkpoint.items()
            if name.startswith(prefix)
        }

    network.load_state_dict(get_state_dict("network/"))
    optimizer.load_state_dict(get_state_dict("optimizer/"))
    for key, tensor in sampler.state_dict().items():
        tensor.copy_(get_state_dict("sampler/")[key])
