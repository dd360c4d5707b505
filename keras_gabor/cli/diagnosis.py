"""The diagnostics of one prior."""

from typing import Any

import numpy as np

from keras_gabor import diagnostics
from keras_gabor.cli.budget import NUM_DIAGNOSTIC_EXAMPLES
from keras_gabor.start.plan import Priors
from keras_gabor.start.sampling import places_in_group


def diagnose(
    model: Any, x: np.ndarray, labels: np.ndarray, priors: Priors, num_draws: int, seed: int
) -> dict[str, Any]:
    """Return each diagnostic, on a few examples that are taken from the classes in turn."""
    in_turn = np.argsort(places_in_group(labels), kind="stable")
    rows = in_turn[: max(NUM_DIAGNOSTIC_EXAMPLES, 2 * len(np.unique(labels)))]
    x, labels = x[rows], labels[rows]
    shared: dict[str, Any] = {"priors": priors, "seed": seed, "verbose": False}
    draws = {"num_draws": num_draws, **shared}
    return {
        "entropy": diagnostics.predictive_entropy(model, x, **draws),
        "cappa": diagnostics.cappa(model, x, labels, **draws),
        "correlation": diagnostics.activation_correlation(model, x, labels, **draws),
        "scales": diagnostics.activation_scales(model, x, num_draws=min(num_draws, 20), **shared),
    }
