"""A structured SVM solver with multiple kernel learning, independent of the label space.

    minimize  ½ Σⱼ wⱼ² / (βₖ₍ⱼ₎ σⱼ²) + Σᵢ Cᵢ max over y of [Δᵢ(y) − ⟨w, ψᵢ(y)⟩]

where ψᵢ(y) = φ(xᵢ, yᵢ) − φ(xᵢ, y), σⱼ scales feature j, and k(j) is its kernel. In the dual, each
example has a distribution αᵢ over its labels, and w = βσ² Σ Cᵢ αᵢ(y) ψᵢ(y). A step takes one
example, and moves α towards its most violated label: the block-coordinate Frank-Wolfe method
(Lacoste-Julien, Jaggi, Schmidt and Pletscher, 2013).
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from esslocal.detectors.interface import Journal
from esslocal.utils.types import Array, Arrays

Label = tuple[int, ...]
_REVISIT_PERIOD_EPOCHS = 3
"""An example with a zero duality gap is visited once in this many epochs."""
_MIN_STEPS_PER_EPOCH = 128
"""An epoch repeats a smaller training set, which would otherwise stop far from the optimum."""
_SNAPSHOTS_PER_EPOCH = 32
"""The weights are averaged over this many iterates, because single iterates are noisy."""


class Problem(Protocol):
    """A structured prediction problem. An example is identified by its index."""

    costs: Array
    """The C of each example."""
    variances: Array
    """The σ² of each feature."""
    kernel_indices: Array
    """The kernel of each feature."""

    def get_target(self, example: int) -> Label:
        """Return the ground-truth label. All labels have the same length."""

    def find_most_violated(self, example: int, weights: Array) -> Label:
        """Return a label that maximizes loss plus score."""

    def compute_loss(self, example: int, label: Label) -> float:
        """Return Δ(`label`), which is zero for the target."""

    def compute_features(self, example: int, mixture: Mapping[Label, float]) -> Array:
        """Return Σ coefficient · φ(x, label) over the items of `mixture`."""


class Solution(NamedTuple):
    weights: Array
    beta: Array
    gap: float
    """The duality gap as a fraction of the objective, accumulated during the last epoch."""


def solve_structured_svm(
    problem: Problem,
    beta: Array,
    max_epochs: int,
    tolerance: float = 0.0,
    *,
    learn_beta: bool = False,
    journal: Journal | None = None,
) -> Solution:
    """Train until the relative duality gap is at most `tolerance`, or for `max_epochs`.

    Parameters
    ----------
    beta
        The weight of each kernel. With `learn_beta` it is the initial value, whose sum is kept.
    journal
        Receives a message and a checkpoint per epoch, from which an interrupted fit resumes.
    """
    dual, epoch, example_count = _DualState(problem, beta), 0, len(problem.costs)
    solution = Solution(dual.weights, beta, np.inf)
    if journal and (checkpoint := journal.restore()):
        dual.load_arrays(checkpoint)
        epoch = int(checkpoint["done"])
        solution = Solution(checkpoint["mean"], dual.beta, float(checkpoint["gap"]))
    while epoch < max_epochs and solution.gap > tolerance:
        if learn_beta and epoch:
            dual.update_beta()
        is_revisited = (np.arange(example_count) + epoch) % _REVISIT_PERIOD_EPOCHS == 0
        active = np.flatnonzero((dual.gaps > 0) | is_revisited)
        active = np.tile(active, max(_MIN_STEPS_PER_EPOCH // example_count, 1))
        order, weight_sum = (
            np.random.default_rng(epoch).permutation(active),
            np.zeros_like(dual.weights),
        )
        for chunk in np.array_split(order, _SNAPSHOTS_PER_EPOCH):
            for example in chunk.tolist():
                dual.step(example)
            weight_sum += dual.weights
        epoch, gap, objective = epoch + 1, float(dual.gaps.sum()), dual.compute_objective()
        relative_gap = gap and gap / (gap + max(objective, 0))
        solution = Solution(weight_sum / _SNAPSHOTS_PER_EPOCH, dual.beta, relative_gap)
        if journal:
            journal.say(f"pass {epoch}: dual {objective:.4g}, duality gap {relative_gap:.1%}")
            progress = {
                "done": np.array(epoch),
                "mean": solution.weights,
                "gap": np.array(relative_gap),
            }
            journal.save(dual.to_arrays() | progress)
    return solution


class _DualState:
    """The dual variables, and the primal weights that they imply."""

    def __init__(self, problem: Problem, beta: Array) -> None:
        self.problem, self.weights = problem, np.zeros_like(problem.variances)
        self.alphas: dict[int, dict[Label, float]] = defaultdict(dict)
        """Each example's α on its incorrect labels. The target has the remainder of 1."""
        self.losses = np.zeros(len(problem.costs))
        """Each example's Σ α · Δ."""
        self.gaps = np.full(len(problem.costs), np.inf)
        self._set_beta(beta)

    def compute_objective(self) -> float:
        """Return the dual objective at the current β."""
        return float(self.problem.costs @ self.losses - self._compute_scaled_squares().sum() / 2)

    def update_beta(self) -> None:
        """Set the optimal β for the current w, proportional to the norm of each kernel's block."""
        kernel_indices, previous = self.problem.kernel_indices, self.beta
        norms = np.sqrt(previous * np.bincount(kernel_indices, self._compute_scaled_squares()))
        if norms.any():
            self._set_beta(np.maximum(norms * previous.sum() / norms.sum(), 1e-6))
            self.weights *= (self.beta / previous)[kernel_indices]

    def step(self, example: int) -> None:
        """Move the example's α towards its most violated label, with an exact line search."""
        problem, alpha = self.problem, self.alphas[example]
        label, target = (
            problem.find_most_violated(example, self.weights),
            problem.get_target(example),
        )
        self.gaps[example] = 0
        if label == target and not alpha:
            return
        mixture = alpha | {target: 1 - sum(alpha.values())}
        mixture[label] = mixture.get(label, 0) - 1
        direction, cost = problem.compute_features(example, mixture), float(problem.costs[example])
        loss_change = problem.compute_loss(example, label) - self.losses[example]
        scaled_direction = self.metric * direction
        if (derivative := float(loss_change - self.weights @ direction)) <= 0:
            return
        step_size = derivative / max(cost * float(scaled_direction @ direction), derivative)
        self.weights += step_size * cost * scaled_direction
        self.losses[example] += step_size * loss_change
        self.gaps[example] = cost * derivative
        alpha = {key: value * (1 - step_size) for key, value in alpha.items() if step_size < 1}
        if label != target:
            alpha[label] = alpha.get(label, 0) + step_size
        self.alphas[example] = alpha

    def to_arrays(self) -> Arrays:
        """Copy the state for a checkpoint. `shares` has rows of example, label and α."""
        rows = [
            (example, *label, value)
            for example, alpha in self.alphas.items()
            for label, value in alpha.items()
        ]
        state = {name: getattr(self, name) for name in ("weights", "beta", "losses", "gaps")}
        return {name: np.array(values) for name, values in (state | {"shares": rows}).items()}

    def load_arrays(self, state: Arrays) -> None:
        """Restore the `state` that `to_arrays` returned."""
        self.weights, self.losses, self.gaps = state["weights"], state["losses"], state["gaps"]
        self._set_beta(state["beta"])
        for example, *label, value in state["shares"].tolist():
            self.alphas[int(example)][tuple(map(int, label))] = value

    def _set_beta(self, beta: Array) -> None:
        self.beta = beta
        variances = self.problem.variances
        self.metric = (variances * beta[self.problem.kernel_indices]).astype(variances.dtype)
        """The βσ² of each feature."""

    def _compute_scaled_squares(self) -> Array:
        return np.asarray(self.weights**2 / np.where(self.metric > 0, self.metric, 1), float)
