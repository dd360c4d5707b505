"""Devices, back ends and export."""

import json
import os
import socket
import subprocess

import keras
import numpy as np
import pytest
from helpers import assert_same, command, fixed_images, in_new_process, model_of_every_class

import keras_gabor as kg

MAP_STEP = """
import json, sys
import keras, numpy as np, keras_gabor as kg
(x, y), _ = kg.data.load_sample()
x, y = x[:128, ::2, ::2] / np.float32(255), y[:128]

def prepare(x, y, seed=0):
    model = kg.data.paper_cnn((14, 14, 1), depth=2)
    kg.regularize(model, kg.initialize(model, x, y, seed=seed), num_examples=128, temperature=1)
    model.compile(keras.optimizers.SGD(0.01), keras.losses.SparseCategoricalCrossentropy(True))
    return model

def stepped():
    model = prepare(x, y)
    model.fit(x, y, batch_size=128, shuffle=False, verbose=0)
    return np.concatenate(model.get_weights(), axis=None)
"""


@pytest.mark.tensorflow
def test_two_mirrored_replicas_give_the_weights_of_one():
    code = """
import tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    mirrored = stepped()
print(np.abs(mirrored - stepped()).max())
"""
    assert float(in_new_process(MAP_STEP + code)) < 1e-4


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="needs JAX")
def test_data_parallel_gives_the_weights_of_one_device():
    code = """
single = stepped()
devices = keras.distribution.list_devices()
assert len(devices) == 2
keras.distribution.set_distribution(keras.distribution.DataParallel(devices=devices))
print(np.abs(single - stepped()).max())
"""
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    assert float(in_new_process(MAP_STEP + code, **flags)) < 1e-4


@pytest.mark.tensorflow
def test_two_workers_agree_on_sharded_data(tmp_path):
    code = """
import tensorflow as tf
strategy = tf.distribute.MultiWorkerMirroredStrategy()
index = strategy.cluster_resolver.task_id
shard = (y < 5) == index  # Neither worker sees every class.
with strategy.scope():
    model = prepare(x[shard], y[shard], seed=None)
    model.optimizer.build(model.trainable_variables)
before = np.concatenate(model.get_weights(), axis=None)
hits = np.mean(np.argmax(model(x), axis=1) == y)

def step(x, y):
    with tf.GradientTape() as tape:
        losses = keras.losses.sparse_categorical_crossentropy(y, model(x, training=True), True)
        loss = tf.nn.compute_average_loss(losses)
        loss += tf.nn.scale_regularization_loss(sum(model.losses))
    model.optimizer.apply(tape.gradient(loss, model.trainable_variables))

tf.function(lambda: strategy.run(step, (x[shard][:32], y[shard][:32])))()
after = np.concatenate(model.get_weights(), axis=None)
np.savez(f"{sys.argv[1]}/{index}.npz", before=before, after=after, hits=hits)
"""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (a, b)]}
    configs = [
        json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}}) for i in (0, 1)
    ]
    workers = [
        subprocess.Popen(
            command(MAP_STEP + code, tmp_path), env={**os.environ, "TF_CONFIG": config}
        )
        for config in configs
    ]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    with np.load(tmp_path / "0.npz") as first, np.load(tmp_path / "1.npz") as second:
        assert_same(first.values(), second.values(), 1e-6)
        assert first["hits"] > 0.8
        assert np.abs(first["after"] - first["before"]).max() > 1e-4


@pytest.mark.tensorflow
def test_a_training_step_stays_on_the_gpu():
    import tensorflow as tf
    from tensorflow.python.framework import kernels

    model = model_of_every_class()
    many_channels = tf.Variable(tf.ones((3, 3, 16, 4)))

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x, training=True)) + sum(model.losses)
            loss += kg.GaborRegularizer()(many_channels)
        return tape.gradient(loss, [*model.trainable_variables, many_channels])

    operations = tf.function(step).get_concrete_function(fixed_images()).graph.get_operations()
    assert not [op.type for op in operations if "PyFunc" in op.type]
    if not tf.test.is_built_with_cuda():
        pytest.skip("this TensorFlow has no GPU kernels to look up")
    floating = {op.type for op in operations if any(t.dtype.is_floating for t in op.outputs)}
    assert "Exp" in floating
    for name in floating:
        devices = {
            kernel.device_type for kernel in kernels.get_registered_kernels_for_op(name).kernel
        }
        assert devices & {"GPU", "DEFAULT"}, name


@pytest.mark.tensorflow
def test_exports_run_without_the_package(tmp_path):
    import tensorflow as tf

    model = model_of_every_class()
    np.savez(tmp_path / "case.npz", x=fixed_images()[:1], y=model(fixed_images()[:1]))
    model.export(tmp_path / "saved", verbose=False)
    lite = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "saved")).convert()
    (tmp_path / "model.tflite").write_bytes(lite)
    output = in_new_process(
        """
        import sys
        sys.modules["keras_gabor"] = None
        import numpy as np, tensorflow as tf
        x, y = np.load(sys.argv[1] + "/case.npz").values()
        saved = tf.saved_model.load(sys.argv[1] + "/saved")
        lite = tf.lite.Interpreter(sys.argv[1] + "/model.tflite")
        lite.allocate_tensors()
        lite.set_tensor(lite.get_input_details()[0]["index"], x)
        lite.invoke()
        output = lite.get_tensor(lite.get_output_details()[0]["index"])
        print(np.abs([saved.serve(x) - y, output - y]).max())
        """,
        tmp_path,
    )
    assert float(output) < 1e-4


@pytest.mark.skipif(keras.backend.backend() == "tensorflow", reason="needs another back end")
def test_tfp_features_say_what_they_need():
    with pytest.raises(RuntimeError, match="KERAS_BACKEND=tensorflow"):
        kg.GaborPrior().distribution((3, 3, 1, 2))
    with pytest.raises(RuntimeError, match="KERAS_BACKEND=tensorflow"):
        kg.bayes.joint_distribution(None, None)
