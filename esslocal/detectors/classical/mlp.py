"""A multilayer perceptron (MLP) on NumPy: ReLU layers, then class logits and optional box deltas.

Class 0 is the background. scikit-learn's MLPs cannot share layers between the two tasks.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from esslocal.detectors.classical.settings import MlpConfig
from esslocal.detectors.interface import Journal
from esslocal.utils.jit import fast_kernel
from esslocal.utils.types import Array, Arrays

_IMAGES_PER_STEP = 8
"""More reduce the gradient's variance, and make each step slower."""
_WARMUP_STEPS = 50
"""The length of the linear learning rate warm-up. Fewer risk dead units; more waste a short fit."""
_BIAS_FAN_IN = 256
"""The nominal fan-in that scales the learning rate of the biases."""
_LOG_INTERVAL_STEPS = 500


class Batch(NamedTuple):
    """The inputs and targets of n training rows."""

    inputs: Array
    class_targets: Array
    """(n, 1 + classes): a distribution over the background and the classes."""
    box_deltas: Array
    """(n, 4) or (n, 0): the regression targets, which are NaN in a row that has none."""


def get_array_shapes(group: str, layer_sizes: Sequence[int]) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the arrays in `group`, given the `layer_sizes` from input to output."""
    shapes: dict[str, tuple[int, ...]] = {}
    for layer, (fan_in, fan_out) in enumerate(itertools.pairwise(layer_sizes)):
        shapes[f"{group}.weights{layer}"] = fan_out, fan_in
        shapes[f"{group}.biases{layer}"] = (fan_out,)
    return shapes


def forward(parameters: Arrays, inputs: Array) -> Array:
    """Return the (n, outputs) logits and box deltas for the (n, features) `inputs`."""
    return _compute_activations(parameters, inputs)[-1]


def softmax(logits: Array) -> Array:
    """Convert each row of `logits` to probabilities."""
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(axis=1, keepdims=True))


def fit(
    image_count: int,
    sample_batch: Callable[[int], Batch],
    settings: MlpConfig,
    rng: np.random.Generator,
    journal: Journal,
    initial_parameters: Arrays | None = None,
) -> Arrays:
    """Train an MLP with AdamW, a linear warm-up and cosine decay, and return its parameters.

    `sample_batch(index)` draws new rows from the image `index`, which is below `image_count`.
    Without `initial_parameters`, the weights are initialized randomly.
    """
    step_count = min(settings.steps, settings.epochs * math.ceil(image_count / _IMAGES_PER_STEP))
    order = itertools.chain.from_iterable(rng.permutation(image_count) for _ in itertools.count())
    parameters = {name: np.array(array) for name, array in (initial_parameters or {}).items()}
    moments: Arrays = {}
    for step in range(step_count):
        batches = [sample_batch(index) for index in itertools.islice(order, _IMAGES_PER_STEP)]
        batch = Batch(*map(np.concatenate, zip(*batches, strict=True)))
        if not len(batch.inputs):  # Every row was in an ignored region.
            continue
        parameters = parameters or _initialize_parameters(batch, settings.hidden_sizes, rng)
        warmup_factor = min((step + 1) / _WARMUP_STEPS, 1)
        cosine_factor = (1 + math.cos(math.pi * step / step_count)) / 2
        learning_rate = settings.learning_rate * warmup_factor * cosine_factor
        for name, gradient in compute_gradients(parameters, batch, settings.dropout, rng).items():
            values = parameters[name]
            if name not in moments:
                moments[name] = np.zeros((2, values.size), np.float32)
            is_matrix = values.ndim == 2
            fan_in = values.shape[1] if is_matrix else _BIAS_FAN_IN
            decay_factor = 1 - learning_rate * settings.weight_decay if is_matrix else 1.0
            layer_rate = learning_rate / fan_in**0.5
            _apply_adamw(
                values.ravel(), gradient.ravel(), moments[name], step + 1, layer_rate, decay_factor
            )
        if (step + 1) % _LOG_INTERVAL_STEPS == 0:
            journal.say(f"step {step + 1} of {step_count}")
    return parameters


def compute_gradients(
    parameters: Arrays, batch: Batch, dropout: float, rng: np.random.Generator
) -> Arrays:
    """Return the gradients of the mean of cross-entropy plus the Huber loss of the box deltas."""

    def apply_dropout(values: Array) -> Array:
        is_kept = rng.random(values.shape, np.float32) >= dropout
        return np.asarray(values * is_kept / (1 - dropout))

    *layer_inputs, outputs = _compute_activations(parameters, batch.inputs, apply_dropout)
    logits, box_deltas = np.hsplit(outputs, [batch.class_targets.shape[1]])
    box_gradients = np.nan_to_num(np.clip(4 * (box_deltas - batch.box_deltas), -1, 1)) / 2
    errors = np.hstack([softmax(logits) - batch.class_targets, box_gradients]) / len(outputs)
    errors = errors.astype(outputs.dtype)
    gradients = {}
    for layer, inputs in reversed(list(enumerate(layer_inputs))):
        gradients[f"weights{layer}"] = errors.T @ inputs
        gradients[f"biases{layer}"] = errors.sum(axis=0)
        if layer:
            errors = (errors @ parameters[f"weights{layer}"]) * (inputs > 0) / (1 - dropout)
    return gradients


def _initialize_parameters(
    batch: Batch, hidden_sizes: Sequence[int], rng: np.random.Generator
) -> Arrays:
    output_size = batch.class_targets.shape[1] + batch.box_deltas.shape[1]
    layer_sizes, parameters = [batch.inputs.shape[1], *hidden_sizes, output_size], {}
    for layer, (fan_in, fan_out) in enumerate(itertools.pairwise(layer_sizes)):
        std = fan_in**-0.5 * (0.5 if layer < len(hidden_sizes) else 0.01)
        parameters[f"weights{layer}"] = rng.standard_normal((fan_out, fan_in), np.float32) * std
        parameters[f"biases{layer}"] = np.zeros(fan_out, np.float32)
    return parameters


def _compute_activations(
    parameters: Arrays,
    inputs: Array,
    apply_dropout: Callable[[Array], Array] = lambda values: values,
) -> list[Array]:
    """Return `inputs`, followed by the output of each layer."""
    layer_count, activations = len(parameters) // 2, [inputs]
    for layer in range(layer_count):
        outputs = activations[-1] @ parameters[f"weights{layer}"].T + parameters[f"biases{layer}"]
        is_hidden = layer + 1 < layer_count
        activations.append(apply_dropout(np.maximum(outputs, 0)) if is_hidden else outputs)
    return activations


@fast_kernel
def _apply_adamw(
    values: Array,
    gradients: Array,
    moments: Array,
    step: int,
    learning_rate: float,
    decay_factor: float,
) -> None:
    """Update `values` and their (2, n) `moments` in place, with β₁ = 0.9 and β₂ = 0.99."""
    f32 = np.float32
    step_size = f32(learning_rate * math.sqrt(1 - 0.99**step) / (1 - 0.9**step))
    decay = f32(decay_factor)
    for index in range(len(values)):
        gradient = gradients[index] + f32(1e-15)  # Keeps the moments above slow subnormal values.
        moments[0, index] = mean = f32(0.9) * moments[0, index] + f32(0.1) * gradient
        moments[1, index] = square = f32(0.99) * moments[1, index] + f32(0.01) * gradient * gradient
        values[index] = decay * values[index] - step_size * mean / (np.sqrt(square) + f32(1e-8))
