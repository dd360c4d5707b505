"""How well the Gabor density describes its sampler, and trained filters."""

import time
from typing import Any

import numpy as np
from scipy import special, stats

import keras_gabor as kg
from benchmarks.harness import Harness, table
from keras_gabor.priors.gabor.function import gabor_filters

FILTERS = ((3, 3, 1), (5, 5, 3), (11, 11, 1), (11, 11, 3), (80, 1), (251, 1), (5, 5, 5, 1))
NUM_DRAWS = 300


def scores(prior: kg.GaborPrior, kernel: np.ndarray) -> np.ndarray:
    """Each filter's own log density."""
    return np.array(
        [float(prior.log_prob(kernel[..., i : i + 1])) for i in range(kernel.shape[-1])]
    )


def at_one_norm(kernel: np.ndarray) -> np.ndarray:
    """Any density ranks a small enough filter above a large one, so give them all He's size."""
    return kernel / np.sqrt(np.sum(kernel**2, axis=tuple(range(kernel.ndim - 1))) / 2)


def auc(preset: str, filter_shape: tuple[int, ...]) -> float:
    """The chance that one of the prior's Gabors scores above a filter of white noise."""
    prior, shape = kg.GaborPrior.from_preset(preset), (*filter_shape, NUM_DRAWS)
    kernels = prior.sample(shape, seed=0), kg.VarianceScalingPrior().sample(shape, seed=1)
    draws, noise = (scores(prior, at_one_norm(kernel)) for kernel in kernels)
    return float(stats.mannwhitneyu(draws, noise).statistic / NUM_DRAWS**2)


def monte_carlo_error(size: int, channels: int) -> dict[str, float]:
    """Nats a weight between the mixture and an average over a million of the sampler's Gabors."""
    prior, random = kg.GaborPrior.from_preset("paper", noise=0.3), np.random.default_rng(0)
    sampler = prior.sampler((size, size, channels, 50_000))

    def clean() -> np.ndarray:
        return gabor_filters(np, sampler.size, sampler.latents(random)).reshape(-1, sampler.count)

    first = clean()
    gain = np.sqrt(2 / len(first) / (np.mean(first**2) + 0.3**2))  # A wide layer's rescaling.
    filters = first[:, :200] + 0.3 * random.standard_normal((len(first), 200), "float32")
    parts = []
    for gabors in (clean() for _ in range(20)):
        distances = np.sum(filters**2, 0)[:, None] - 2 * filters.T @ gabors + np.sum(gabors**2, 0)
        parts.append(special.logsumexp(-distances / (2 * 0.3**2), axis=1))
    exact = special.logsumexp(parts, axis=0) - np.log(20 * sampler.count)
    exact -= len(first) * np.log(np.sqrt(2 * np.pi) * 0.3 * gain)
    errors = (scores(prior, (gain * filters).reshape(size, size, channels, -1)) - exact) / len(
        first
    )
    white = stats.norm(0, np.sqrt(2 / len(first))).logpdf(gain * filters).mean()
    return {
        "bias": errors.mean(),
        "rms": np.sqrt(np.mean(errors**2)),
        "range": exact.mean() / len(first) - white,
    }


def trained_stem(name: str) -> np.ndarray:
    """A timm model's living stem filters, at equal norms."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    weights = load_file(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors"))
    kernel = weights["conv1.weight"].transpose(2, 3, 1, 0)
    norms = np.sqrt(np.sum(kernel**2, axis=(0, 1, 2)) / 2)
    alive = norms > 0.1 * np.median(norms)
    return kernel[..., alive] / norms[alive]


def fit_resnet() -> dict[str, Any]:
    source, held_out = trained_stem("resnet18"), trained_stem("resnet50")
    start = time.perf_counter()
    prior = kg.GaborPrior.fit(source)
    seconds = time.perf_counter() - start
    white = stats.norm(0, np.sqrt(np.mean(held_out**2))).logpdf(held_out).mean()
    priors = {
        "paper": kg.GaborPrior.from_preset("paper"),
        "default": kg.GaborPrior(),
        "fitted": prior,
    }
    gains = {k: float(p.log_prob(held_out)) / held_out.size - white for k, p in priors.items()}
    return {"seconds": seconds, "gains": gains}


def main() -> None:
    harness = Harness(__doc__)
    names, rows = ["×".join(map(str, shape)) for shape in FILTERS], []
    for preset in ("default", "paper"):
        jobs = zip(names, FILTERS, strict=True)
        areas = [harness.job(f"auc/{preset}/{name}", auc, preset, shape) for name, shape in jobs]
        rows.append([preset, *(area and f"{area:.3f}" for area in areas)])
    table("AUC against He draws of equal norm", ["Preset", *names], rows)
    rows = [
        [f"{size}×{size}×{channels}", *(f"{value:.3f}" for value in result.values())]
        for size, channels in ((3, 1), (5, 1), (7, 1), (5, 3))
        if (result := harness.job(f"marginal/{size}/{channels}", monte_carlo_error, size, channels))
    ]
    table("Error in nats a weight", ["Filter", "Mean", "RMS", "Exact, above white noise"], rows)
    if result := harness.job("fitted", fit_resnet):
        title = f"Nats a weight above white noise; the fit took {result['seconds']:.0f} s"
        table(title, result["gains"], [[f"{gain:.2f}" for gain in result["gains"].values()]])


if __name__ == "__main__":
    main()
