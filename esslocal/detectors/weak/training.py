"""Self-training of the head from image-level labels, in three rounds.

1. A linear segmenter learns from the seed maps, which removes most of their noise.
2. A first head learns from the boxes of the segmentation's connected components. Most components
   are single objects, so the head predicts single objects in the other components too.
3. The final head learns from the instances that the first one finds.

Features are read one image at a time, and only the sampled patches are held in memory.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from esslocal.backbones.devices import preserve_generators
from esslocal.detectors.interface import Journal, Run
from esslocal.detectors.weak.head import AFFINITY_COUNT, PatchHead
from esslocal.detectors.weak.instances import Instance, find_instances, split_components
from esslocal.detectors.weak.seeds import Discriminant, LabelledImage, fit_discriminant
from esslocal.detectors.weak.targets import (
    PatchTargets,
    build_instance_targets,
    build_seed_targets,
    sample_patches,
)
from esslocal.utils.types import Array, Arrays

_BATCH_SIZE = 512
_STEPS_PER_SQRT_IMAGE = 22
_STEP_RANGE = 200, 2000
_WARMUP_STEPS = 20
_LEARNING_RATE = 4e-3
_WEIGHT_DECAY = 0.05
_FEATURE_DROPOUT = 0.2
_BOX_LOSS_WEIGHT = 2
_SEGMENTER_FOREGROUND_FRACTION = 0.3
_HEAD_FOREGROUND_FRACTION = 0.6
_SMOOTHING_TEMPERATURE = 0.07
"""The softmax temperature on cosine similarities with which a segmentation is smoothed."""
_MIN_RELATIVE_SCORE = 0.3
"""A pseudo-box must score at least this fraction of the best of its class in the image."""
_PSEUDO_BOX_NMS_IOU = 0.3

LossFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Maps a batch's inputs, labels and box distances to the loss."""


def choose_step_count(image_count: int) -> int:
    """Return the number of optimizer steps per round for `image_count` training images."""
    return int(np.clip(_STEPS_PER_SQRT_IMAGE * math.sqrt(image_count), *_STEP_RANGE))


def train_head(
    images: Sequence[LabelledImage], step_count: int, run: Run, journal: Journal
) -> Arrays:
    """Return the state of a trained `PatchHead`. Each round takes `step_count` steps."""
    journal.say("finding the most discriminative patches")
    discriminant = fit_discriminant(images, len(run.classes))
    with preserve_generators(torch.device("cpu")):
        torch.default_generator.manual_seed(run.seed % 2**64)
        head = _Trainer(images, discriminant, step_count, run).run_rounds()
    return {name: tensor.numpy() for name, tensor in head.state_dict().items()}


class _Trainer:
    """The state that the three rounds share."""

    def __init__(
        self, images: Sequence[LabelledImage], discriminant: Discriminant, steps: int, run: Run
    ) -> None:
        self.images, self.discriminant, self.step_count, self.run = images, discriminant, steps, run
        self.class_count, self.rng = len(run.classes), np.random.default_rng(run.seed)
        self.feature_mean = torch.from_numpy(discriminant.feature_mean)
        self.segmenter = nn.Linear(len(self.feature_mean), self.class_count + 1)

    def run_rounds(self) -> PatchHead:
        self._fit_module(
            self.segmenter,
            self._label_images("seed maps", self._label_seeds),
            self._centre_features,
            self._compute_segmenter_loss,
            _SEGMENTER_FOREGROUND_FRACTION,
        )
        # Similarities would let the first head reproduce the components that merge several objects.
        first_head = self._fit_head("components", self._label_components, use_affinities=False)
        return self._fit_head("pseudo-boxes", partial(self._label_instances, first_head))

    def _label_images(
        self, title: str, label_image: Callable[[LabelledImage], PatchTargets]
    ) -> list[PatchTargets]:
        return [label_image(image) for image in self.run.progress(title, self.images)]

    def _label_seeds(self, image: LabelledImage) -> PatchTargets:
        maps = self.discriminant.compute_seed_maps(image.load_features(), image.labels)
        has_background = not len(image.difficult_labels)
        return build_seed_targets(maps, image.labels, self.class_count, has_background)

    def _label_components(self, image: LabelledImage) -> PatchTargets:
        segmentation = self._segment_image(image.load_features(), image)
        instances = [
            instance
            for label in image.labels.tolist()
            for instance in split_components(label, segmentation[..., label])
        ]
        return build_instance_targets(_select_confident(instances), segmentation)

    def _label_instances(self, head: PatchHead, image: LabelledImage) -> PatchTargets:
        features = image.load_features()
        segmentation = self._segment_image(features, image)
        instances: Iterable[Instance] = ()
        if len(image.labels):
            predictions = head.predict_patches(features)
            probabilities = _condition_on_labels(predictions.probabilities, image)
            predictions = predictions._replace(probabilities=np.sqrt(probabilities * segmentation))
            instances = find_instances(predictions, _PSEUDO_BOX_NMS_IOU)
        present = [instance for instance in instances if instance.label in image.labels]
        return build_instance_targets(_select_confident(present), segmentation)

    def _segment_image(self, features: Array, image: LabelledImage) -> Array:
        """Return (rows, columns, classes + 1) probabilities, averaged over similar patches."""
        patches = self._centre_features(torch.from_numpy(features))
        logits = self.segmenter(patches).detach()
        probabilities = _condition_on_labels(logits.softmax(1).numpy(), image)
        if len(image.labels):
            normalized = functional.normalize(patches, dim=1)
            attention = (normalized @ normalized.T / _SMOOTHING_TEMPERATURE).softmax(1)
            probabilities = attention.numpy() @ probabilities
        return probabilities.reshape(*features.shape[:2], -1)

    def _centre_features(self, features: Tensor, indices: Tensor | slice = slice(None)) -> Tensor:
        return features.flatten(0, 1)[indices] - self.feature_mean

    def _compute_segmenter_loss(self, inputs: Tensor, labels: Tensor, _: Tensor) -> Tensor:
        return functional.cross_entropy(self.segmenter(inputs), labels)

    def _fit_head(
        self,
        title: str,
        label_image: Callable[[LabelledImage], PatchTargets],
        use_affinities: bool = True,
    ) -> PatchHead:
        head = PatchHead(len(self.feature_mean), self.class_count)
        head.feature_mean.copy_(self.feature_mean)
        if not use_affinities:
            head.get_parameter("mlp.0.weight").data[:, -AFFINITY_COUNT:] = 0
        self._fit_module(
            head,
            self._label_images(title, label_image),
            head.build_inputs,
            partial(_compute_head_loss, head, use_affinities),
            _HEAD_FOREGROUND_FRACTION,
        )
        return head

    def _fit_module(
        self,
        module: nn.Module,
        targets_by_image: Sequence[PatchTargets],
        build_inputs: Callable[[Tensor, Tensor], Tensor],
        compute_loss: LossFunction,
        foreground_fraction: float,
    ) -> None:
        """Train `module` by AdamW on sampled patches, with warm-up and linear decay.

        `build_inputs` maps an image's features and patch indices to the rows of a batch.
        """
        targets = PatchTargets(*map(np.concatenate, zip(*targets_by_image, strict=True)))
        shape = self.step_count, _BATCH_SIZE
        indices = sample_patches(targets, self.class_count, foreground_fraction, shape, self.rng)
        sampled, batches = np.unique(indices, return_inverse=True)
        offsets = np.cumsum([0, *(len(image_targets.labels) for image_targets in targets_by_image)])
        inputs = self._gather_inputs(sampled, offsets, build_inputs)
        labels = torch.from_numpy(targets.labels[sampled]).long()
        distances = torch.from_numpy(targets.distances[sampled])

        optimizer = torch.optim.AdamW(module.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
        for step, batch in enumerate(self.run.progress("training", torch.from_numpy(batches))):
            schedule = min((step + 1) / _WARMUP_STEPS, 1 - step / self.step_count)
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * schedule
            optimizer.zero_grad()
            loss = compute_loss(inputs[batch].float(), labels[batch], distances[batch])
            torch.autograd.backward(loss)
            optimizer.step()

    def _gather_inputs(
        self, indices: Array, offsets: Array, build_inputs: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Return the float16 inputs of the patches at the sorted `indices` into all images.

        `offsets` is the index of each image's first patch, followed by the number of patches.
        """
        bounds = np.searchsorted(indices, offsets)
        inputs = torch.empty(0)
        for image, offset, start, end in zip(
            self.images, offsets, bounds, bounds[1:], strict=False
        ):
            if start < end:
                patch_indices = torch.from_numpy(indices[start:end] - offset)
                rows = build_inputs(torch.from_numpy(image.load_features()), patch_indices)
                if not start:
                    inputs = torch.empty(len(indices), rows.shape[1], dtype=torch.float16)
                inputs[start:end] = rows
        return inputs


def _compute_head_loss(
    head: PatchHead, use_affinities: bool, inputs: Tensor, labels: Tensor, distances: Tensor
) -> Tensor:
    """Sum the classification loss, and the IoU loss and quality loss of the foreground patches."""
    features, affinities = inputs[:, :-AFFINITY_COUNT], inputs[:, -AFFINITY_COUNT:]
    # One dropout mask serves the whole batch, since sampling one per patch doubles the step time.
    dropout_mask = functional.dropout(torch.ones(features.shape[1]), _FEATURE_DROPOUT)
    logits, predicted, quality_logits = head.run_mlp(
        torch.cat([features * dropout_mask, affinities * use_affinities], 1)
    )
    intersections = _compute_areas(torch.minimum(predicted, distances))
    ious = intersections / (_compute_areas(predicted) + _compute_areas(distances) - intersections)
    box_losses = _BOX_LOSS_WEIGHT * (1 - ious) + functional.binary_cross_entropy_with_logits(
        quality_logits, ious.detach(), reduction="none"
    )
    is_foreground = labels < logits.shape[1] - 1
    box_loss = (box_losses * is_foreground).sum() / is_foreground.sum().clamp(min=1)
    return functional.cross_entropy(logits, labels) + box_loss


def _compute_areas(distances: Tensor) -> Tensor:
    """Compute box areas from (n, 4) distances to the left, top, right and bottom edges."""
    return (distances[:, 0] + distances[:, 2]) * (distances[:, 1] + distances[:, 3])


def _condition_on_labels(probabilities: Array, image: LabelledImage) -> Array:
    """Renormalize (..., classes + 1) `probabilities` without the classes that `image` lacks."""
    is_possible = np.zeros(probabilities.shape[-1], bool)
    is_possible[image.labels] = is_possible[image.difficult_labels] = is_possible[-1] = True
    possible = probabilities.clip(1e-20) * is_possible
    return np.asarray(possible / possible.sum(-1, keepdims=True))


def _select_confident(instances: Sequence[Instance]) -> list[Instance]:
    """Return the instances that score high relative to their class, by ascending score."""
    ranked = sorted(instances, key=lambda instance: instance.score)
    best_scores = {instance.label: instance.score for instance in ranked}
    return [
        instance
        for instance in ranked
        if instance.score >= _MIN_RELATIVE_SCORE * best_scores[instance.label]
    ]
