"""Schedules, initializers, penalties, losses, data and callbacks, and the time to import."""

import statistics
import subprocess
import sys
import tempfile
from functools import partial

import keras
import numpy as np
import tensorflow as tf

import keras_nndl as nndl
from benchmarks.harness import Table, epoch_runner
from benchmarks.sweep import interfaces

S, I, C = keras.optimizers.schedules, keras.initializers, keras.callbacks  # noqa: E741
s, i, c = nndl.schedules, nndl.initializers, nndl.callbacks
MODES = "eager", "graph", "XLA"
SCHEDULES = {
    "Piecewise": (
        S.PiecewiseConstantDecay([9, 99], [1.0, 0.5, 0.1]),
        s.Piecewise(1, [9, 99], [0.5, 0.1]),
    ),
    "InverseTime": (S.InverseTimeDecay(1.0, 1, 0.1), s.InverseTime(1, 0.1)),
    "Exponential": (S.ExponentialDecay(1.0, 1, 0.99), s.Exponential(1, 0.99)),
    "Cosine": (S.CosineDecay(1.0, 99), s.Cosine(1, 99)),
    "Linear": (S.PolynomialDecay(1.0, 99, 0.0), s.Linear(1, 99)),
    "WarmRestarts": (S.CosineDecayRestarts(1.0, 9), s.WarmRestarts(1, 9, 2)),
    "Warmup": (
        S.CosineDecay(0.0, 99, warmup_target=1.0, warmup_steps=9),
        s.Warmup(s.Cosine(1, 99), 9),
    ),
}
INITIALIZERS = {
    "Gaussian": (I.RandomNormal, i.Gaussian),
    "Uniform": (I.RandomUniform, i.Uniform),
    "Xavier": (I.GlorotNormal, i.Xavier),
    "He": (I.HeNormal, i.He),
    "Orthogonal": (I.Orthogonal, i.Orthogonal),
}
MATRICES = {"tiny": (6, 5), "usual": (320, 200), "large": (1000, 640)}
PENALTIES = {
    "ElasticNet": (keras.regularizers.L1L2(0.1, 0.1), nndl.regularizers.ElasticNet(0.1, 0.1)),
    "NormBall": (keras.constraints.MaxNorm(2), nndl.regularizers.NormBall(2, axis=0)),
}
LOGITS = {"tiny": (4, 5), "usual": (96, 1200), "large": (384, 3000)}


def schedule(function, mode):
    return partial(interfaces.in_mode(function.__call__, mode), tf.constant(50, "int64"))


def initializer(kind, shape):
    return lambda: keras.layers.Dense(shape[1], kernel_initializer=kind()).build((None, shape[0]))


def penalty(function, shape, mode):
    return partial(interfaces.in_mode(function.__call__, mode), tf.random.normal(shape))


def smoothing(ours, shape, mode):
    """Keras smooths only one-hot labels."""
    stock = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)
    loss = nndl.losses.SmoothedCrossentropy(0.1, from_logits=True) if ours else stock

    def step(labels, logits):
        labels = labels if ours else tf.one_hot(tf.cast(labels, "int32"), shape[1])
        with tf.GradientTape() as tape:
            tape.watch(logits)
            value = loss(labels, logits)
        return value, tape.gradient(value, logits)

    return interfaces.calling(step, [(tf.ones(shape[:1]), tf.random.normal(shape))], mode)


def mlp(xs, classes):
    return interfaces.model_of(xs, keras.layers.Dense(64, "relu"), keras.layers.Dense(classes))


def distillation(ours, shape):
    xs = [tf.random.normal((shape[0], 32))]
    kind = nndl.losses.Distiller if ours else keras.distillation.Distiller
    loss = keras.distillation.LogitsDistillation(3, keras.losses.KLDivergence())
    return interfaces.fitting(kind(mlp(xs, shape[1]), mlp(xs, shape[1]), loss), xs, 16)


def callback(make, shape):
    xs = [tf.random.normal((shape[0], 32))]
    run = partial(interfaces.fitting, mlp(xs, shape[1]), xs, 32, "adam", epochs=2)
    run = run(callbacks=(callbacks := []))

    def afresh():
        with tempfile.TemporaryDirectory() as folder:
            callbacks[:] = [make(folder)]
            run()

    return afresh


def feeding(ours, shape):
    x = np.random.default_rng(0).normal(size=(32 * shape[0], shape[1])).astype("float32")
    model = mlp([x], 1)
    model.compile("sgd", "mse")
    if ours:
        return epoch_runner(model, nndl.data.batches(x, x[:, 0], batch_size=shape[0]))
    return partial(model.fit, x, x[:, 0], shape[0], verbose=0)


CALLBACKS = {
    "EarlyStopping": [
        lambda _, f=f: f.EarlyStopping("loss", patience=9, restore_best_weights=True)
        for f in (C, c)
    ],
    "ReduceLROnPlateau": [lambda _, f=f: f.ReduceLROnPlateau("loss") for f in (C, c)],
    "Checkpoint": [partial(C.BackupAndRestore, delete_checkpoint=False), c.Checkpoint],
}


def import_seconds():
    script = "import time, keras; t = time.time(); import keras_nndl; print(time.time() - t)"
    runs = [subprocess.check_output([sys.executable, "-c", script]) for _ in range(3)]
    return statistics.median(map(float, runs))


def main():
    table = Table("Others")

    def compare(label, function, sides, *arguments, steps=1):
        makers = (partial(function, side, *arguments) for side in sides)
        table.compare(label, *makers, rounds=3, steps=steps)

    for name, sides in SCHEDULES.items():
        for mode in MODES:
            compare(f"{name}, {mode}", schedule, sides, mode)
    for size, shape in MATRICES.items():
        for name, sides in INITIALIZERS.items():
            compare(f"{name}, {size}, build", initializer, sides, shape)
        for name, sides in PENALTIES.items():
            for mode in MODES:
                compare(f"{name}, {size}, {mode}", penalty, sides, shape, mode)
    for size, shape in LOGITS.items():
        for mode in MODES:
            compare(f"SmoothedCrossentropy, {size}, {mode}", smoothing, (False, True), shape, mode)
        compare(f"Distiller, {size}, fit", distillation, (False, True), shape, steps=16)
        compare(f"data.batches, {size}, fit", feeding, (False, True), shape, steps=32)
        for name, sides in CALLBACKS.items():
            compare(f"{name}, {size}, fit", callback, sides, shape, steps=64)
    if not sys.argv[1:]:
        print(f"\nImporting keras_nndl after Keras takes {import_seconds():.2f} s.")
