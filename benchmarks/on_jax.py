"""`KERAS_BACKEND=jax python -m benchmarks.on_jax`: the sweep's usual sizes, in a training step."""

from functools import partial

import keras
import numpy as np

import keras_nndl as nndl
from benchmarks.harness import Table
from benchmarks.sweep import layers, optimizers


def step(make_layers, make_optimizer, shape):
    x = np.random.default_rng(0).normal(size=shape).astype("float32")
    model = keras.Sequential([keras.Input(shape[1:]), *make_layers()])
    model.compile(make_optimizer(), lambda _, y: keras.ops.mean(y * y))
    return partial(model.train_on_batch, x, x[:, :1])


def main():
    table = Table("JAX")
    for name, (makers, families, _) in layers.CASES.items():
        for _, shape, _ in () if name in ("LRN", "Standardization") else families:
            below = partial(keras.layers.PReLU, shared_axes=list(range(1, len(shape))))
            order = -1 if name == "Augmentation" else 1
            stacks = (lambda make=make, b=below, o=order: [b(), make()][::o] for make in makers)
            sides = (partial(step, stack, keras.optimizers.SGD, shape) for stack in stacks)
            table.compare(f"{name}, {'×'.join(map(str, shape))}", *sides, rounds=5)
    _, (first, *widths) = optimizers.VARIANTS["usual"]

    def mlp():
        return [keras.layers.Dense(width, "tanh") for width in widths]

    for name in ("SGD", "RMSprop", "Adam", "Nadam"):
        kinds = (getattr(family.optimizers, name) for family in (keras, nndl))
        table.compare(name, *(partial(step, mlp, kind, (16, first)) for kind in kinds), rounds=5)


if __name__ == "__main__":
    main()
