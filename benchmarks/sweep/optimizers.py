"""Optimizers: one step, and `fit`."""

from functools import partial

import keras
import tensorflow as tf

import keras_nndl as nndl
from benchmarks.harness import Table
from benchmarks.sweep import interfaces

CASES = {
    name: (name, {})
    for name in ("SGD", "Adagrad", "RMSprop", "Adadelta", "Adam", "AdamW", "Nadam", "Muon")
}
CASES["Momentum"] = "SGD", {"momentum": 0.9}
CASES["Nesterov"] = "SGD", {"momentum": 0.9, "nesterov": True}
# The widths of an MLP: 110, 320 thousand and 3.2 million weights.
VARIANTS = {
    "tiny": ("float32", [6, 7, 5, 3]),
    "usual": ("float32", [320, 400, 320, 160, 80]),
    "large": ("float32", [1000, 1250, 1000, 500, 400]),
    "bfloat16": ("mixed_bfloat16", [320, 400, 320, 160, 80]),
}
STEPS = 12


def runner(make, widths, interface):
    xs = [tf.random.normal((16, widths[0]))]
    model = interfaces.model_of(xs, *(keras.layers.Dense(width, "tanh") for width in widths[1:]))
    if interface == "fit":
        return interfaces.fitting(model, xs, STEPS, make())
    optimizer, weights = make(), model.trainable_weights
    optimizer.build(weights)
    gradients = [tf.random.normal(weight.shape) for weight in weights]

    def step(gradients):
        optimizer.apply(gradients, weights)

    return partial(interfaces.in_mode(step, interface), gradients)


def main():
    table = Table("Optimizers")
    for name, (twin, options) in CASES.items():
        makers = partial(getattr(keras.optimizers, twin), **options), getattr(nndl.optimizers, name)
        for variant, (policy, widths) in VARIANTS.items():
            keras.config.set_dtype_policy(policy)
            # Weights and gradients are float32 under either policy, so only `fit` differs.
            for way in ("eager", "graph", "XLA", "fit") if policy == "float32" else ["fit"]:
                sides = (partial(runner, make, widths, way) for make in makers)
                steps = STEPS if way == "fit" else 1
                table.compare(f"{name}, {variant}, {way}", *sides, rounds=3, steps=steps)
    keras.config.set_dtype_policy("float32")
