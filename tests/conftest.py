import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("MPLBACKEND", "agg")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")

import keras
import pytest
import tensorflow as tf

tf.debugging.disable_traceback_filtering()  # It hides frames, and slows each operation.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


def pytest_runtest_setup(item):
    for marker in item.iter_markers("backend"):
        if keras.backend.backend() not in marker.args:
            pytest.skip(f"for {marker.args[0]}")


@pytest.fixture(autouse=True)
def fresh_state():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")
    gc.freeze()  # Or each collection would walk through the graphs of all earlier tests.


@pytest.fixture(scope="session")
def two_replicas():
    if keras.backend.backend() == "jax":
        return keras.distribution.DataParallel(auto_shard_dataset=False)
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
