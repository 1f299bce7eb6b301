"""Time to a validation accuracy on Fashion-MNIST: `tune`, keras-tuner's Hyperband, Optuna's TPE.

All search one space, with at most 9 epochs a trial. The rivals run for `--seconds`, and `tune` for
a third of that. With `--architectures`, the controller is set against random search.
"""

import argparse
import contextlib
import tempfile
import time
from functools import partial

import keras
import numpy as np
import optuna

import keras_nndl as nndl
from benchmarks.harness import without_autotuning
from examples import images

EPOCHS, BATCH = 9, 256


def network(family, choose, between):
    units, dropout = choose("units", [128, 256, 512]), between("dropout", 0.01, 0.6, False)
    stack = [keras.Input((28, 28, 1)), keras.layers.Flatten()]
    for _ in range(choose("depth", [1, 2])):
        stack += [keras.layers.Dense(units, "relu"), family.layers.Dropout(dropout)]
    model = keras.Sequential([*stack, keras.layers.Dense(10, "softmax")])
    rate, decay = between("rate", 1e-5, 1e-1, True), between("decay", 1e-4, 1, True)
    optimizer = family.optimizers.AdamW(rate, decay)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def from_trial(family, trial):
    def between(name, low, high, log):
        return trial.suggest_float(name, low, high, log=log)

    return network(family, trial.suggest_categorical, between)


class OutOfTime(KeyboardInterrupt):
    """Tuners would take any other exception for a failed trial."""


class Clock(keras.callbacks.Callback):
    """Notes the time of each score."""

    def __init__(self, seconds):
        super().__init__()
        self.start, self.seconds, self.scores = time.perf_counter(), seconds, []

    def __deepcopy__(self, _):
        return self

    def on_epoch_end(self, epoch, logs):
        if (elapsed := time.perf_counter() - self.start) > self.seconds:
            raise OutOfTime
        self.scores.append((logs["val_accuracy"], elapsed))

    def best(self):
        return max(self.scores, key=lambda pair: (pair[0], -pair[1]))


def fit_options(data, seed, clock):
    checks = nndl.data.batches(*data.validation, batch_size=4 * BATCH, shuffle=False)
    batches = without_autotuning(nndl.data.batches(*data.train, batch_size=BATCH, seed=seed))
    return dict(x=batches, validation_data=checks, shuffle=False, verbose=0, callbacks=[clock])


def hyperband(data, seed, clock):
    import keras_tuner

    def build(hp):
        def between(name, low, high, log):
            return hp.Float(name, low, high, sampling="log" if log else "linear")

        return network(keras, hp.Choice, between)

    with tempfile.TemporaryDirectory() as folder:
        options = dict(hyperband_iterations=9, seed=seed + 1, directory=folder)
        tuner = keras_tuner.Hyperband(build, "val_accuracy", EPOCHS, **options)
        tuner.search(**fit_options(data, seed, clock))


def tpe(data, seed, clock):
    def objective(trial):
        def report(epoch, logs):
            trial.report(logs["val_accuracy"], epoch)
            if trial.should_prune():
                raise optuna.TrialPruned

        options = fit_options(data, seed, clock)
        options["callbacks"].append(keras.callbacks.LambdaCallback(on_epoch_end=report))
        return max(from_trial(keras, trial).fit(epochs=EPOCHS, **options).history["val_accuracy"])

    sampler, pruner = (
        optuna.samplers.TPESampler(seed=seed),
        optuna.pruners.SuccessiveHalvingPruner(),
    )
    optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner).optimize(objective)


def ours(data, seed, clock, averaging):
    options = dict(validation_data=data.validation, monitor="val_accuracy", batch_size=BATCH)
    options |= dict(method="hyperband", max_epochs=EPOCHS, budget=1500, averaging=averaging)
    build = partial(from_trial, nndl)
    nndl.search.tune(build, *data.train, callbacks=[clock], seed=seed, verbose=False, **options)


TUNERS = {  # With their shares of the time.
    "Hyperband": (hyperband, 1),
    "TPE": (tpe, 1),
    "tune": (partial(ours, averaging=False), 1 / 3),
    "averaging": (partial(ours, averaging=True), 1 / 3),
}


def race(data, names, seeds, seconds):
    def run(name, seed):
        tuner, share = TUNERS[name]
        keras.utils.set_random_seed(seed)
        with contextlib.suppress(OutOfTime):
            tuner(data, seed, clock := Clock(share * seconds))
        return "{:.2%} at {:.0f} s".format(*clock.best())

    print(f"| Seed | {' | '.join(names)} |\n|---|{'--:|' * len(names)}")
    for seed in seeds:
        print(f"| {seed} | {' | '.join(run(name, seed) for name in names)} |", flush=True)


def architectures(data, seeds):
    """40 MLPs, each trained for an epoch on 10,000 images."""
    options = dict(validation_data=data.validation, monitor="val_accuracy", batch_size=128)
    options |= dict(method="equal", budget=40, verbose=False)
    space, train = nndl.search.mlp_space(data.shape, data.classes), [a[:10_000] for a in data.train]
    for sampler in ("controller", "random"):
        studies = [
            nndl.search.tune(space, *train, sampler=sampler, seed=s, **options).study for s in seeds
        ]
        values = np.array([[trial.value for trial in study.trials] for study in studies])
        print(f"{sampler}: best {values.max(1).mean():.2%}, last ten {values[:, -10:].mean():.2%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    images.add_arguments(parser, default="fashion_mnist")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tuners", nargs="+", choices=TUNERS, default=list(TUNERS))
    parser.add_argument("--seconds", type=float, default=150)
    parser.add_argument("--architectures", action="store_true")
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.CRITICAL)
    if arguments.architectures:
        architectures(images.load(arguments), arguments.seeds)
    else:
        race(images.load(arguments), arguments.tuners, arguments.seeds, arguments.seconds)


if __name__ == "__main__":
    main()
