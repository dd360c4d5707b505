"""Have the chains mixed?"""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_gabor.tfp import tf, tfp

MAX_R_HAT = 1.1
MIN_EFFECTIVE_PER_CHAIN = 10
BLOCK = 2048


@contextlib.contextmanager
def _without_cast_warnings() -> Iterator[None]:
    """TFP's autocorrelation logs one for each FFT, whose imaginary part is zero."""

    def keep(record: logging.LogRecord) -> bool:
        return "imaginary part" not in record.getMessage()

    tf.get_logger().addFilter(keep)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(keep)


@_without_cast_warnings()
def _worst(draws: np.ndarray) -> tuple[float, float]:
    """The worst split R-hat and effective sample size, of `(chains, draws, values)`."""
    half = draws.shape[1] // 2
    r_hats, sizes = [], []
    for start in range(0, draws.shape[2], BLOCK):
        block = draws[:, :, start : start + BLOCK].astype("float64")
        halves = np.concatenate([block[:, :half], block[:, -half:]]).swapaxes(0, 1)
        # TFP returns the square of the usual R-hat.
        r_hats.append(np.sqrt(tfp.mcmc.potential_scale_reduction(halves)))
        sizes.append(
            tfp.mcmc.effective_sample_size(
                halves, filter_beyond_positive_pairs=True, cross_chain_dims=1
            )
        )
    # A chain that never moved has no variance, and so gives NaN.
    r_hat = np.nan_to_num(np.concatenate(r_hats), nan=1e9, posinf=1e9).max()
    return float(r_hat), float(np.abs(np.nan_to_num(np.concatenate(sizes))).min())


def mixing_report(draws: np.ndarray, outputs: np.ndarray, divergences: int) -> dict[str, Any]:
    """Judge `(chains, draws, values)` arrays of the weights and of some of the model's outputs."""
    moving = np.ptp(outputs, axis=(0, 1)) > 0  # An output may not depend on the inferred weights.
    r_hat, size = _worst(draws)
    output_r_hat, output_size = _worst(outputs[..., moving] if moving.any() else outputs)
    least = MIN_EFFECTIVE_PER_CHAIN * len(draws)
    mixed = r_hat < MAX_R_HAT and size >= least and not divergences
    summary = (
        f"The chains have {'' if mixed else 'not '}mixed: R-hat is up to {r_hat:.2f}, the "
        f"effective sample size is at least {size:.0f}, and {divergences} paths diverged."
    )
    if not mixed:
        summary += (
            " Hidden units can swap places, so their weights rarely mix; on the model's outputs, "
            f"R-hat is up to {output_r_hat:.2f} and the effective sample size at least "
            f"{output_size:.0f}. Raise `num_warmup`, `num_draws` or `max_leapfrog_steps`, or infer "
            "fewer layers."
        )
    return {
        "mixed": bool(mixed),
        "r_hat": r_hat,
        "effective_sample_size": size,
        "divergences": divergences,
        "output_r_hat": output_r_hat,
        "output_effective_sample_size": output_size,
        "num_chains": len(draws),
        "summary": summary,
    }
