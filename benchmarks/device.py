"""Check our tensor code on the default device against NumPy and SciPy, and time its overhead."""

import sys

import keras
import numpy as np
from keras import ops
from scipy import special

import keras_gabor as kg
from benchmarks import speed
from benchmarks.harness import table


def errors() -> dict[str, float]:
    """Relative errors. A GPU may multiply matrices with 10 bits, so 1e-3 is normal there."""
    prior, found = kg.GaborPrior.from_preset("paper"), {}
    for shape in ((7, 7, 3, 64), (3, 3, 64, 64)):
        kernel, sampler = prior.sample(shape, seed=0), prior.sampler(shape)
        powers = sampler.mixture.powers(np, sampler.standardize(np, kernel.astype("float64")))
        by_plane, by_kind = sampler.mixture.log_terms(np, *powers)
        expected = -special.logsumexp(by_plane + by_kind[..., None], axis=(0, 2)).sum()
        found[f"penalty {shape}"] = abs(float(kg.GaborRegularizer(prior, 1)(kernel)) / expected - 1)
    layer = kg.GaborConv2D(64, 7, prior=prior, seed=0)
    layer.build((None, 32, 32, 3))
    kernel = prior.sample((7, 7, 3, 64), seed=0)
    found["GaborConv2D"] = np.abs(ops.convert_to_numpy(layer.kernel) - kernel).max() / kernel.max()
    return found


def main() -> None:
    tensor = ops.ones(1)
    print(f"Keras {keras.__version__} on {keras.backend.backend()}, device {tensor.device}")
    found = errors()
    table("Error", ["Result", "Relative error"], [[name, f"{e:.1e}"] for name, e in found.items()])
    ratios = {
        "penalty over L2, the paper's CNN": speed.penalty(16, 5),
        "penalty over L2, 7×7×3×64 at 224×224": speed.penalty(64, 7, 224),
        "GaborConv2D over Conv2D": speed.gabor_layer(),
    }
    rows = [[name, f"{20 * seconds:.2f}", f"{r:.2f}"] for name, (seconds, r) in ratios.items()]
    table("A training step", ["Work", "Baseline (ms)", "Ratio"], rows)
    if max(found.values()) > 0.02:
        sys.exit("The results on this device are wrong.")


if __name__ == "__main__":
    main()
