"""The one solver for a head: ridge regression, calibrated through the task's link."""

import dataclasses
from typing import Any

import numpy as np
import scipy

from keras_gabor.backend import gram
from keras_gabor.checks import check_count, check_number
from keras_gabor.likelihoods.families import BERNOULLI, CATEGORICAL, GAUSSIAN
from keras_gabor.start.solvers.rows import Design, NoSignal, Rows

NUM_HELD_OUT = 1000  # Enough to place one factor, and to rank a few penalties.
MIN_HELD_OUT, MAX_HELD_OUT_VALUES = 100, 50_000
MIN_TESTED_ROWS = 200
MAX_SEARCHED_SYSTEM = 1024  # On a larger one, each further penalty would cost as much as a pass.
ROWS_PER_FEATURE = 3  # From here on, the form of the loss matters more than the shrinkage.
MAX_REFINED_PRODUCTS = 2e9
LINK_PRODUCTS = 1000  # A logit's loss and gradient take as long as this many products.


@dataclasses.dataclass(frozen=True)
class Solution:
    """The logits are `(features - mean) @ kernel + intercept`.

    Attributes:
        constant: The best logits that ignore the features.
        beats_constant: Whether the fit did better than those on rows that it did not see.
    """

    kernel: np.ndarray
    mean: np.ndarray
    intercept: np.ndarray
    constant: np.ndarray
    beats_constant: bool = True

    @property
    def bias(self) -> np.ndarray:
        return self.intercept - self.mean.astype("float64") @ self.kernel


@dataclasses.dataclass(frozen=True)
class _Candidate:
    """The calibrated result of one penalty, with its Cholesky factor and its held-out losses."""

    penalty: float
    coefficients: np.ndarray
    intercept: np.ndarray
    factor: np.ndarray
    losses: np.ndarray


def _standard_error(values: np.ndarray) -> float:
    return values.std() / np.sqrt(len(values))


def _solve_lower(factor: np.ndarray, values: np.ndarray, trans: int = 0) -> np.ndarray:
    return scipy.linalg.solve_triangular(factor, values, trans, lower=True, check_finite=False)


class _Problem:
    """A ridge regression, posed in the smaller of the spaces of features and of rows."""

    def __init__(self, rows: Rows, design: Design) -> None:
        self.rows, self.design, self.family = rows, design, rows.family
        count, width = design.matrix.shape
        self.is_wide = width > count
        self.gram = gram(design.matrix.T if self.is_wide else design.matrix)
        self.roots = np.sqrt(design.weights)[:, None]
        self.means = rows.targets.T @ design.weights / count
        self.baseline = self.family.baseline(self.means, count)
        if self.is_wide:
            self.right_side = self.roots * (rows.dense_targets() - self.means)
        else:  # The features are centred, so the targets need not be.
            self.right_side = ((rows.targets * self.roots).T @ design.matrix).T

        # A class's only example cannot be held out. If all are so, score them as they were fitted.
        totals = np.asarray(rows.targets.sum(axis=0)).ravel()
        others = np.flatnonzero(rows.targets @ (totals > 1.5).astype("float32") > 0.5)
        self.can_hold_out = rows.family is not CATEGORICAL or len(others) > count / 2
        pool = others if rows.family is CATEGORICAL and self.can_hold_out else np.arange(count)
        # Each label or value is a test of its own, where classes are one test together.
        num_tests = 1 if self.family.is_coupled else rows.targets.shape[1]
        num_held = np.clip(MAX_HELD_OUT_VALUES // num_tests, MIN_HELD_OUT, NUM_HELD_OUT)
        self.held = np.random.default_rng(0).permutation(pool)[:num_held]

    def candidate(self, penalty: float) -> _Candidate:
        matrix, held = self.design.matrix, self.held
        system = self.gram.copy()
        system[np.diag_indices_from(system)] += penalty
        factor = scipy.linalg.cholesky(system.T, lower=True, overwrite_a=True, check_finite=False)
        solved = scipy.linalg.cho_solve((factor, True), self.right_side, check_finite=False)
        if self.is_wide:
            coefficients = matrix.T @ solved
            units = (np.arange(len(matrix))[:, None] == held).astype("float32")
            leverage = 1 - penalty * np.sum(_solve_lower(factor, units) ** 2, axis=0)
        else:
            coefficients = solved
            leverage = np.sum(_solve_lower(factor, matrix[held].T) ** 2, axis=0)
        share = self.can_hold_out * self.design.weights[held, None] / len(matrix)  # In the mean.
        leverage = self.can_hold_out * np.clip(leverage[:, None] + share, 0, 1 - 1e-4)

        # What each row would score in a fit that left it out.
        targets = self.rows.dense_targets(held)
        scores = matrix[held] @ coefficients / self.roots[held]
        scores = (scores - leverage * (targets - self.means)) / (1 - leverage)
        scores += share / (1 - share + 1e-6) * (targets - self.means)  # About that fit's own mean.
        if noise := self.rows.noise:
            jitter = noise.residuals @ self.design.kernel(coefficients)
            scores = noise.gain * scores + np.resize(jitter, scores.shape)
        gains, intercept, losses = self._calibrate(scores, targets)
        return _Candidate(penalty, coefficients * gains, intercept, factor, losses)

    def beats_constant(self, candidate: _Candidate) -> bool:
        """Whether the held-out loss is lower, if any row can be held out."""
        targets, weights = self.rows.dense_targets(self.held), self.design.weights[self.held]
        savings = weights * self.family.losses(self.baseline, targets) - candidate.losses
        # On few rows even a real gain is within chance, so there the better guess is taken.
        margin = 2 * _standard_error(savings) if len(self.design.matrix) >= MIN_TESTED_ROWS else 0
        return not self.can_hold_out or savings.mean() > margin

    def _calibrate(self, scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the gains and intercepts that turn scores into logits of the least loss."""
        family, weights = self.family, self.design.weights[self.held]
        real_targets, targets = targets, family.smoothed(targets, len(targets))
        gains = family.gains(self.means)

        def losses(log_factor: float, intercept: np.ndarray) -> np.ndarray:
            return weights * family.losses(np.exp(log_factor) * gains * scores + intercept, targets)

        def best_factor(intercept: np.ndarray) -> float:
            search = scipy.optimize.minimize_scalar(
                lambda log_factor: losses(log_factor, intercept).sum(),
                bounds=(-3, 8),
                options={"xatol": 0.01},
            )
            return float(search.x)

        intercept = self.baseline
        log_factor = best_factor(intercept)
        # A sigmoid's mean moves as its logits spread, so match each label's frequency again.
        for _ in range(3 if self.rows.family is BERNOULLI and self.rows.use_bias else 0):
            logits = np.exp(log_factor) * gains * scores + intercept
            probabilities = family.mean(logits)
            step = (
                weights
                @ (targets - probabilities)
                / (weights @ (probabilities * (1 - probabilities)) + 1)
            )
            intercept = intercept + np.clip(step, -2, 2)
            log_factor = best_factor(intercept)
        gains = (np.exp(log_factor) * gains).astype("float32")
        return gains, intercept, weights * family.losses(gains * scores + intercept, real_targets)

    def refine(self, start: _Candidate, num_steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Take L-BFGS steps on the penalized loss. In whitened coordinates a dozen are enough."""
        matrix, targets = self.design.matrix, self.rows.dense_targets()
        # The ridge penalty, without its part that grows with the number of rows.
        penalty = start.penalty / (1 + len(matrix) / matrix.shape[1])
        # This whitens the intercept, which is the last row of a step.
        intercept_scale = self.rows.use_bias / np.sqrt(len(matrix))

        def unpack(flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            step = flat.reshape(-1, targets.shape[1]).astype("float32")
            coefficients = start.coefficients + _solve_lower(start.factor, step[:-1], trans=1)
            return coefficients, start.intercept + intercept_scale * step[-1]

        def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
            coefficients, intercept = unpack(flat)
            logits = matrix @ coefficients / self.roots + intercept.astype("float32")
            errors = self.roots * (self.family.mean(logits) - targets)
            gradient = _solve_lower(start.factor, (errors.T @ matrix).T + penalty * coefficients)
            gradient = np.append(gradient, intercept_scale * np.sum(self.roots * errors, axis=0))
            value = np.sum(
                self.design.weights * self.family.losses(logits, targets), dtype="float64"
            )
            return value + penalty * np.sum(coefficients**2) / 2, gradient.astype("float64")

        origin = np.zeros(start.coefficients.size + targets.shape[1])
        options = {"maxfun": num_steps}
        result = scipy.optimize.minimize(loss, origin, jac=True, method="L-BFGS-B", options=options)
        return unpack(result.x)


@dataclasses.dataclass(frozen=True)
class Ridge:
    """Ridge regression on the targets, scaled to the least leave-one-out loss.

    Args:
        penalty: In units of the Gram matrix's mean eigenvalue, times `1 + rows / features`.
        alternatives: Multiples of `penalty`. One is used if its held-out loss is clearly lower.
        blur: The standard deviation, in cells, by which a flattened map is smoothed. It is a
            prior that nearby cells have like weights.
        num_refinements: L-BFGS steps on the task's own loss, where there are examples to spare.

    Raises:
        ValueError: If a setting is out of its range.

    Example:
        >>> plan = kg.Plan.from_preset().with_steps(kg.steps.FitHead(ridge=kg.steps.Ridge(1.0)))
    """

    penalty: float = 0.4
    alternatives: tuple[float, ...] = (5.0, 0.2, 0.02, 0.001)
    blur: float = 0.6
    num_refinements: int = 15

    def __post_init__(self) -> None:
        for value in (self.penalty, *self.alternatives):
            check_number("penalty", value, 0, above=True)
        check_number("blur", self.blur, 0)
        check_count("num_refinements", self.num_refinements, low=0)


def solve(ridge: Ridge, rows: Rows) -> Solution:
    origin, unit = _units(rows)
    if rows.family is GAUSSIAN:
        rows = dataclasses.replace(rows, targets=((rows.targets - origin) / unit).astype("f4"))
    design = Design(rows, ridge.blur, ridge.penalty)
    problem = _Problem(rows, design)
    best = _search(ridge, problem)
    coefficients, intercept = best.coefficients, best.intercept
    count, width = design.matrix.shape
    is_affordable = count * (width + LINK_PRODUCTS) * len(intercept) < MAX_REFINED_PRODUCTS
    has_spare_rows = count >= ROWS_PER_FEATURE * width
    is_exact = rows.family is GAUSSIAN
    if ridge.num_refinements and is_affordable and has_spare_rows and not (is_exact or rows.noise):
        coefficients, intercept = problem.refine(best, ridge.num_refinements)
    constant = problem.baseline
    if rows.frequencies is not None:  # Bayes's rule, for other shares of the classes.
        constant = problem.family.baseline(rows.frequencies, count)
        intercept = intercept + constant - problem.baseline
    kernel = (design.kernel(coefficients) * unit).astype("float32")
    intercept, constant = (origin + unit * logits for logits in (intercept, constant))
    return Solution(kernel, design.mean, intercept, constant, problem.beats_constant(best))


def _search(ridge: Ridge, problem: _Problem) -> _Candidate:
    penalty = ridge.penalty * problem.design.unit_penalty
    best = problem.candidate(penalty)
    if len(problem.gram) > MAX_SEARCHED_SYSTEM or problem.rows.noise or not problem.can_hold_out:
        return best
    for multiple in ridge.alternatives:
        try:
            other = problem.candidate(multiple * penalty)
        except np.linalg.LinAlgError:  # Too weak a penalty for float32.
            break
        savings = best.losses - other.losses
        if savings.mean() > max(2 * _standard_error(savings), problem.family.negligible):
            best = other
        elif multiple < 1:
            break
    return best


def _units(rows: Rows) -> tuple[Any, Any]:
    """The origin and the unit in which a regression is solved, so that its scale cannot matter."""
    if rows.family is not GAUSSIAN:
        if rows.family is CATEGORICAL and np.count_nonzero(rows.targets.sum(axis=0)) < 2:
            raise NoSignal(
                "Every example is of one class. If a long data set is sorted, shuffle it."
            )
        return 0.0, 1.0
    origin = np.average(rows.targets.astype("float64"), axis=0, weights=rows.weights)
    variance = np.average((rows.targets - origin) ** 2, axis=0, weights=rows.weights)
    return origin, np.where(variance > 0, np.sqrt(variance), 1.0)
