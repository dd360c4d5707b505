"""Does a structured prior give a better posterior? And the borch tutorial's CIFAR-10 exercise."""

import warnings
from typing import Any

import keras
import numpy as np
from keras import layers
from scipy import special

import keras_gabor as kg
from benchmarks.harness import Harness, Split, per_class, summary, table
from benchmarks.networks import CIFAR
from benchmarks.trainer import HeldThenLinear, train

METRICS = {"log_likelihood": (1, 3), "accuracy": (100, 1), "calibration_error": (100, 1)}
NUM_STEPS = 10_000


def sampled(harness: Harness, name: str, count: int, priors: str, seed: int) -> dict[str, Any]:
    """HMC on the paper's CNN. Neither plan sees the data, so only the stem's prior differs."""
    data, (x, y) = harness.data(name)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The table reports the mixing.
        posterior = kg.bayes.sample_posterior(
            kg.data.paper_cnn(x.shape[1:]),
            *per_class(data, count // 10, seed),
            priors=priors,
            method="hmc",
            num_chains=2,
            num_warmup=400 if harness.options.full else 50,
            num_draws=400 if harness.options.full else 30,
            max_leapfrog_steps=32,
            seed=seed,
            verbose=False,
        )
    return {**posterior.evaluate(x[:2000], y[:2000]), **posterior.diagnostics}


def network() -> keras.Model:
    """No batch norm, which would hide a prior's scale."""
    body = [layers.Conv2D(32, 5, 2, "same", activation="relu", name="stem")]
    body += [layers.Conv2D(48, 3, padding="same", activation="relu"), layers.MaxPooling2D()]
    body += [layers.Conv2D(96, 3, padding="same", activation="relu"), layers.MaxPooling2D()]
    body += [layers.Conv2D(128, 3, padding="same", activation="relu"), layers.MaxPooling2D()]
    return keras.Sequential(
        [keras.Input(CIFAR), *body, layers.Flatten(), layers.Dense(10, name="head")]
    )


def augmented(harness: Harness) -> tuple[Split, Split]:
    """Centred images: for training, with their mirrors and a shifted copy."""
    (x, y), (x_test, y_test) = harness.data("cifar10")
    x = np.concatenate([x, x[:, :, ::-1], np.roll(x, (2, 2), (1, 2))])
    x -= 0.5
    return (x, np.tile(y, 3)), (x_test - np.float32(0.5), y_test)


def mode(harness: Harness, label: str) -> dict[str, Any]:
    """Exact MAP. It needs no TFP, so it can run on JAX."""
    (x, y), test = augmented(harness)
    model = network()
    plan = kg.Plan(kg.VarianceScalingPrior(family="student_t")) if label == "student_t" else label
    priors = kg.initialize(model, x, y, priors=plan, seed=0)
    kg.regularize(model, priors, num_examples=len(x), temperature=1)
    optimizer = keras.optimizers.Adam(HeldThenLinear(2e-3, NUM_STEPS))
    accuracy = train(model, lambda *_: None, (x, y), test, [NUM_STEPS], optimizer, seeds=[0])
    logs = special.log_softmax(model.predict(test[0], 200, verbose=0), axis=1)
    return {
        "accuracy": accuracy[0, 0],
        "log_likelihood": logs[range(len(logs)), test[1]].mean(),
        "weights": model.get_weights(),
        "priors": keras.saving.serialize_keras_object(list(priors.values())),
    }


def variational(harness: Harness, found: dict[str, Any], family: str) -> dict[str, float]:
    """VI, from the mode."""
    (x, y), test = augmented(harness)
    model = network()
    model.set_weights([np.array(weight) for weight in found["weights"]])
    names = [layer.name for layer in model.layers if layer.weights]
    priors = dict(zip(names, keras.saving.deserialize_keras_object(found["priors"]), strict=True))
    options: Any = {"num_steps": 600, "learning_rate": 0.01, "num_draws": 8, "verbose": False}
    posterior = kg.bayes.fit_variational(
        model, x, y, priors=priors, family=family, seed=0, **options
    )
    return posterior.evaluate(*test)


def main() -> None:
    harness, rows = Harness(__doc__), []
    for name in ("fashion_mnist", "cifar10"):
        for count in (200, 1000):
            runs = {
                priors: [
                    harness.job(
                        f"hmc{'-full' * harness.options.full}/{name}/{count}/{priors}/{seed}",
                        sampled,
                        harness,
                        name,
                        count,
                        priors,
                        seed,
                    )
                    for seed in range(3)
                ]
                for priors in ("he", "gabor")
            }
            if not all(runs["he"] + runs["gabor"]):
                continue
            gains = [
                b["log_likelihood"] - a["log_likelihood"]
                for a, b in zip(*runs.values(), strict=True)
            ]
            for priors, results in runs.items():
                cells = [summary([r[key] for r in results], *form) for key, form in METRICS.items()]
                r_hat = f"{max(r['output_r_hat'] for r in results):.1f}"
                rows.append(
                    [
                        f"{name}, {count}",
                        priors,
                        *cells,
                        r_hat,
                        summary(gains, 1, 3) * (priors != "he"),
                    ]
                )
    table(
        "HMC posteriors",
        ["Data, images", "Prior", *METRICS, "Worst output R-hat", "Paired gain"],
        rows,
    )
    rows = []
    for label in ("glorot", "he", "student_t", "gabor"):
        if found := harness.job(f"exercise/map/{label}", mode, harness, label):
            results = [found] + [
                harness.job(f"exercise/{family}/{label}", variational, harness, found, family)
                for family in ("mean_field", "low_rank")
            ]
            cells = (r and f"{r['accuracy']:.1%}, {r['log_likelihood']:.3f}" for r in results)
            rows.append([label, *cells])
    table("CIFAR-10: accuracy, log likelihood", ["Prior", "MAP", "Mean field", "Low rank"], rows)


if __name__ == "__main__":
    main()
