"""The time of `fit_laplace` against laplace-torch's, and its cost on a head of ImageNet's size.

The first needs KERAS_BACKEND=torch and laplace-torch. Run the second alone, with `--only large`,
since it reports the peak memory of the whole process.
"""

import resource
import time
from typing import Any

import keras
import numpy as np
from keras import layers

import keras_gabor as kg
from benchmarks import trained
from benchmarks.harness import Harness, table, time_in_turn

BATCH_SIZE = 256  # For laplace-torch and for `predict`. Both are slower at Keras's default of 32.


def native_copy(model: Any) -> Any:
    """The same network in PyTorch's own layers, which takes images with their channels first."""
    import torch
    from torch import nn

    modules: list[Any] = []
    maps = None  # The shape that was just flattened. PyTorch flattens it in another order.
    for layer in model.layers:
        weights = [torch.tensor(weight) for weight in layer.get_weights()]
        if isinstance(layer, layers.Conv2D):
            module = nn.Conv2d(*weights[0].shape[2:], layer.kernel_size, layer.strides)
            module.load_state_dict({"weight": weights[0].permute(3, 2, 0, 1), "bias": weights[1]})
        elif isinstance(layer, layers.Dense):
            kernel = weights[0].reshape(*maps, -1).permute(2, 0, 1, 3) if maps else weights[0]
            module, maps = nn.Linear(*weights[0].shape), None
            module.load_state_dict({"weight": kernel.flatten(0, -2).T, "bias": weights[1]})
        elif isinstance(layer, layers.BatchNormalization):
            kind = nn.BatchNorm2d if len(layer.output.shape) == 4 else nn.BatchNorm1d
            module, names = (
                kind(len(weights[0]), layer.epsilon),
                ["weight", "bias", "running_mean", "running_var"],
            )
            module.load_state_dict(dict(zip(names, weights, strict=True)), strict=False)
        elif isinstance(layer, layers.Flatten):
            module, maps = nn.Flatten(), layer.input.shape[1:]
        else:
            module = nn.ReLU()
        modules.append(module)
    return nn.Sequential(*modules).eval()


def against_laplace_torch(harness: Harness, name: str, label: str) -> dict[str, float]:
    """Both fit the last layer with Kronecker factors, and choose the prior by the evidence."""
    import torch
    from laplace import Laplace

    splits = trained.load(harness, name)
    model = trained.trained(harness, name, splits.train, label, 0)
    native, (x, y), (x_test, y_test) = native_copy(model), splits.train, splits.test
    images, test_images = (torch.tensor(part).permute(0, 3, 1, 2) for part in (x, x_test))
    data = torch.utils.data.TensorDataset(images, torch.tensor(y).long())
    loader = torch.utils.data.DataLoader(data, BATCH_SIZE)

    def fit_rival() -> Any:
        rival = Laplace(native, "classification", "last_layer", "kron")
        rival.fit(loader)
        rival.optimize_prior_precision("glm", "marglik", prior_structure="scalar")
        return rival

    def predict_rival() -> np.ndarray:
        return torch.cat([rival(part) for part in test_images.split(BATCH_SIZE)]).numpy()

    rival, ours = fit_rival(), kg.bayes.fit_laplace(model, x, y)
    results = time_in_turn(
        {
            "fit": lambda: kg.bayes.fit_laplace(model, x, y),
            "rival fit": fit_rival,
            "predict": lambda: ours.predict(x_test),
            "rival predict": predict_rival,
            "plain predict": lambda: model.predict(x_test, BATCH_SIZE, verbose=0),
        },
        3,
        time.process_time,
    )
    # For the comparison of values, both get a standard normal prior and no tempering.
    unit = {"head": kg.VarianceScalingPrior(1.0, "none")}
    alike = kg.bayes.fit_laplace(model, x, y, priors=unit, prior_scale=1, temperature=1)
    results["nll"] = -ours.evaluate(x_test, y_test)["log_likelihood"]
    results["rival nll"] = -np.log(predict_rival()[np.arange(len(y_test)), y_test]).mean()
    results["evidence"] = alike.log_evidence
    results["rival evidence"] = float(rival.log_marginal_likelihood(torch.ones(1)))
    exact = Laplace(native, "classification", "last_layer", "full")
    exact.fit(loader)
    results["exact evidence"] = float(exact.log_marginal_likelihood())
    return results


def against_predict(harness: Harness, name: str, label: str) -> dict[str, float]:
    splits = trained.load(harness, name)
    model, x = trained.trained(harness, name, splits.train, label, 0), splits.test[0]
    posterior = kg.bayes.fit_laplace(model, *splits.train)
    functions = {
        "predict": lambda: posterior.predict(x),
        "plain predict": lambda: model.predict(x, BATCH_SIZE, verbose=0),
    }
    return time_in_turn(functions, 7, time.process_time)


class RandomFeatures(keras.utils.PyDataset):
    """50,000 examples of 2,048 features, in 1,000 classes."""

    def __len__(self) -> int:
        return 200

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng(index)
        return random.random((250, 2048), "float32"), random.integers(1000, size=250)


def large_head() -> dict[str, float]:
    """The time includes the forward passes, and making the data."""
    model = keras.Sequential([keras.Input((2048,)), layers.Dense(1000)])
    start = time.process_time()
    kg.bayes.fit_laplace(model, RandomFeatures()).predict(RandomFeatures()[0][0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return {"seconds": time.process_time() - start, "peak GB": peak}


def main() -> None:
    harness, backend = Harness(__doc__), keras.backend.backend()
    results = {"large head": harness.job(f"large/{backend}", large_head)}
    compare = against_laplace_torch if backend == "torch" else against_predict
    for name in trained.UNFAMILIAR:
        for label in trained.RECIPES:
            job = f"speed/{backend}/{name}/{label}"
            results[f"{name}, {label}"] = harness.job(job, compare, harness, name, label)
    for title, result in results.items():
        if result:
            table(title, result, [[f"{value:.3f}" for value in result.values()]])


if __name__ == "__main__":
    main()
