"""A new head on pretrained weights: `python -m benchmarks.fine_tuning`. It needs KerasHub."""

import time
from typing import Any

import keras
import keras_hub
import numpy as np
from sklearn.linear_model import LogisticRegressionCV

import keras_gabor as kg
from benchmarks.harness import Harness, Split, per_class, summary, table

SEEDS = range(3)
SIDE = 96
NUM_CLASSES = 5


def resnet() -> keras.Model:
    """A KerasHub task, which applies its own preprocessor in `fit`."""
    preset = "hf://timm/resnet18.a1_in1k"
    model = keras_hub.models.ImageClassifier.from_preset(preset, num_classes=NUM_CLASSES)
    model.preprocessor.image_size = (SIDE, SIDE)
    return model


def dino() -> keras.Model:
    """DINOv2-small, with a head on its class token."""
    side = 98  # Seven patches of 14 pixels.
    preset = "hf://facebook/dinov2-small"
    backbone = keras_hub.models.Backbone.from_preset(preset, image_shape=(side, side, 3))
    images = keras.Input((SIDE, SIDE, 3))
    x = keras.layers.Rescaling(1 / 255)(keras.layers.Resizing(side, side)(images))
    x = keras.layers.Normalization(mean=[0.485, 0.456, 0.406], variance=[0.0524, 0.05, 0.0506])(x)
    tokens = backbone({"images": x})
    model = keras.Model(images, keras.layers.Dense(NUM_CLASSES)(tokens[:, 0]))
    return model


NETWORKS = {"resnet": resnet, "dino": dino}


def accuracy(model: keras.Model, split: Split) -> float:
    return float(np.mean(model.predict(split[0], verbose=0).argmax(axis=1) == split[1]))


def compile_for(model: keras.Model, rate: Any) -> None:
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer=keras.optimizers.Adam(rate), loss=loss)


def timed(function: Any, *args: Any, **kwargs: Any) -> tuple[Any, float]:
    began = time.process_time()
    return function(*args, **kwargs), time.process_time() - began


def features_of(model: keras.Model, x: np.ndarray) -> np.ndarray:
    """What a user of scikit-learn must compute first: a `predict` up to the head."""
    extractor = keras.Model(model.input, model.layers[-1].input)
    preprocessor = getattr(model, "preprocessor", None)
    return extractor.predict(preprocessor(x) if preprocessor else x, verbose=0)


def frozen(network: str, train: Split, test: Split, count: int) -> dict[str, list[float]]:
    """Three ways to a head on a frozen backbone. Their times all include the features'."""
    model = NETWORKS[network]()
    for layer in model.layers[:-1]:
        layer.trainable = False
    head, test_features = model.layers[-1], features_of(model, test[0])
    model.predict(test[0][:57], verbose=0)  # Traces it for whole batches and for a last one.
    results: dict[str, list[float]] = {}
    for seed in SEEDS if count < 500 else [0]:  # 500 a class is nearly all that there are.
        x, y = per_class(train, count, seed)
        _, our_time = timed(kg.initialize, model, x, y, seed=seed)
        features, pass_time = timed(features_of, model, x)
        logistic = LogisticRegressionCV(max_iter=1000)
        _, logistic_time = timed(logistic.fit, features, y)
        # Adam on stored features ends where `fit` on the images would, but saves 19 passes here.
        keras.utils.set_random_seed(seed)
        top = keras.Sequential([keras.Input(features.shape[1:]), keras.layers.Dense(NUM_CLASSES)])
        compile_for(top, 1e-3)
        _, adam_time = timed(top.fit, features, y, epochs=20, verbose=0)
        _, warm_time = timed(model.predict, x[:128], verbose=0)
        epoch_time = warm_time * len(x) / len(x[:128])
        kernel, bias = head.get_weights()
        for name, value in {
            "ours": np.mean((test_features @ kernel + bias).argmax(axis=1) == test[1]),
            "logistic": logistic.score(test_features, test[1]),
            "adam": accuracy(top, (test_features, test[1])),
            "over_logistic": our_time / (pass_time + logistic_time),
            "over_adam": our_time / (pass_time + adam_time + 19 * epoch_time),
            "over_predict": our_time / pass_time,
        }.items():
            results.setdefault(name, []).append(float(value))
    return results


def tuned(train: Split, test: Split, frozen_norms: bool, seed: int) -> dict[str, float]:
    """Five epochs on 250 images, with every kernel trainable."""
    keras.utils.set_random_seed(seed)
    model, (x, y) = resnet(), per_class(train, 50, seed)
    for layer in model.backbone.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.trainable = not frozen_norms
    starts = {"keras": model.get_weights()}
    _, our_time = timed(kg.initialize, model, x, y, seed=seed)
    starts["ours"] = model.get_weights()
    results = {"over_predict": our_time / timed(features_of, model, x)[1]}
    results["start"] = accuracy(model, test)
    for rate in (1e-4, 1e-3):
        compile_for(model, keras.optimizers.schedules.CosineDecay(rate, 5 * 8))
        model.optimizer.build(model.trainable_variables)
        unused = [variable.numpy() for variable in model.optimizer.variables]
        for name, weights in starts.items():
            model.set_weights(weights)
            model.optimizer.set_weights(unused)
            keras.utils.set_random_seed(seed)
            model.fit(x, y, batch_size=32, epochs=5, verbose=0)
            results[f"{name} {rate}"] = accuracy(model, test)
    return results


def main() -> None:
    harness = Harness(__doc__)
    train, test = harness.raw("flowers")
    rows = []
    for network, counts in {"resnet": (5, 50, 500), "dino": (5, 50)}.items():
        for count in counts:
            if result := harness.job(
                f"frozen/{network}/{count}", frozen, network, train, test, count
            ):
                scores = [summary(result[key]) for key in ("ours", "logistic", "adam")]
                times = [f"{np.median(v):.2f}" for key, v in result.items() if "over" in key]
                rows.append([network, count, *scores, *times])
    header = ["Backbone", "Images a class", "`initialize`", "Logistic regression", "Adam"]
    table("Frozen", [*header, "Time / logistic", "Time / Adam", "Time / `predict`"], rows)

    keys = ["start", "ours 0.0001", "ours 0.001", "keras 0.0001", "keras 0.001"]
    rows = []
    for name, is_frozen in {"frozen": True, "training": False}.items():
        runs = [harness.job(f"tuned/{name}/{s}", tuned, train, test, is_frozen, s) for s in SEEDS]
        if runs := [run for run in runs if run]:
            scores = [summary([run[key] for run in runs]) for key in keys]
            rows.append([name, *scores, f"{np.median([run['over_predict'] for run in runs]):.2f}"])
    table("Fine-tuned", ["Batch norm", *keys, "Time / `predict`"], rows)


if __name__ == "__main__":
    main()
