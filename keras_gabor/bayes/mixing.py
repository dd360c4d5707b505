"""Have the chains mixed?"""

from typing import Any

import numpy as np
from arviz_stats.base import array_stats

MAX_R_HAT = 1.1
MIN_EFFECTIVE_PER_CHAIN = 10
NEVER_MOVED = 1e9  # The R-hat of chains that have no variance. A report is JSON, which lacks NaN.


def _worst(draws: np.ndarray) -> tuple[float, float]:
    """The worst R-hat and bulk effective sample size, of `(chains, draws, values)`.

    Both are split and rank-normalized, and R-hat is folded too (Vehtari et al., 2021).
    """
    if len(draws) == 1:  # ArviZ wants two chains, so a lone one's halves stand for them.
        half = draws.shape[1] // 2
        draws = np.concatenate([draws[:, :half], draws[:, -half:]])
    with np.errstate(invalid="ignore", divide="ignore"):
        r_hats = array_stats.rhat(draws, chain_axis=0, draw_axis=1, method="rank")
        sizes = array_stats.ess(draws, chain_axis=0, draw_axis=1, method="bulk")
    r_hat = np.nan_to_num(r_hats, nan=NEVER_MOVED, posinf=NEVER_MOVED).max()
    return float(r_hat), float(np.nan_to_num(sizes).min())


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
