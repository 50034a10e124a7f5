import numpy as np
import pytest
from scipy.optimize import LinearConstraint, minimize

from esslocal.detectors.classical.words.solver import solve_structured_svm


class FakeJournal:
    """An in-memory journal that can interrupt a fit after `max_messages` messages."""

    def __init__(self, checkpoint=None, max_messages=None):
        self.checkpoint, self.max_messages, self.messages = checkpoint, max_messages, []

    def say(self, message):
        self.messages.append(message)

    def save(self, state):
        self.checkpoint = state
        if len(self.messages) == self.max_messages:
            raise KeyboardInterrupt

    def restore(self):
        return self.checkpoint


class MulticlassProblem:
    """Five labels, of which 0 is the target. Only the first three features are informative."""

    kernel_indices, variances = np.repeat([0, 1], 3), np.ones(6)

    def __init__(self, example_count, seed, cost):
        rng, self.costs = np.random.default_rng(seed), np.full(example_count, cost)
        self.phi = rng.normal(size=(example_count, 5, 6))
        self.losses = rng.random((example_count, 5))
        self.phi[:, 0, :3] += 1
        self.losses[:, 0] = 0

    def get_target(self, example):
        return (0,)

    def find_most_violated(self, example, weights):
        return (int(np.argmax(self.losses[example] + self.phi[example] @ weights)),)

    def compute_loss(self, example, label):
        return self.losses[example, label[0]]

    def compute_features(self, example, mixture):
        return sum(weight * self.phi[example, label] for (label,), weight in mixture.items())


@pytest.mark.parametrize("seed", range(3))
def test_solver_reaches_the_objective_of_a_generic_solver(seed):
    problem, beta = MulticlassProblem(12, seed, 0.2), np.array([2.0, 0.5])
    problem.costs[::2], problem.variances = 0.4, np.linspace(0.5, 1.5, 6)
    psi, metric = problem.phi[:, :1] - problem.phi, beta[problem.kernel_indices] * problem.variances

    def compute_objective(weights, slacks):
        return weights @ (weights / metric) / 2 + problem.costs @ slacks

    constraint_matrix = np.hstack([psi.reshape(60, 6), np.eye(12).repeat(5, axis=0)])
    reference = minimize(
        lambda variables: compute_objective(variables[:6], variables[6:]),
        np.ones(18),
        constraints=LinearConstraint(constraint_matrix, problem.losses.ravel()),
        method="SLSQP",
        tol=1e-10,
    )
    weights = solve_structured_svm(problem, beta, 60).weights
    objective = compute_objective(weights, (problem.losses - psi @ weights).max(axis=1))
    assert objective == pytest.approx(reference.fun, rel=5e-3)
    assert weights == pytest.approx(reference.x[:6], abs=2e-2)


def test_training_stops_at_the_tolerance():
    problem, journal = MulticlassProblem(30, 0, 0.01), FakeJournal()
    solution = solve_structured_svm(problem, np.ones(2), 500, 0.01, journal=journal)
    assert solution.gap <= 0.01
    assert len(journal.messages) < 500


def test_kernel_learning_gives_a_noise_kernel_zero_weight():
    problem = MulticlassProblem(300, 0, 0.005)
    solution = solve_structured_svm(problem, np.ones(2), 30, learn_beta=True)
    assert solution.beta == pytest.approx([2, 0], abs=0.02)


def test_resumed_fit_equals_an_uninterrupted_fit():
    def fit_weights(journal):
        problem = MulticlassProblem(60, 1, 1.0)
        return solve_structured_svm(
            problem, np.ones(2), 8, learn_beta=True, journal=journal
        ).weights

    with pytest.raises(KeyboardInterrupt):
        fit_weights(interrupted := FakeJournal(max_messages=4))
    resumed = FakeJournal(interrupted.checkpoint)
    assert np.array_equal(fit_weights(resumed), fit_weights(FakeJournal()))
    assert resumed.messages[0].startswith("pass 5")
    assert "duality gap" in resumed.messages[0]
