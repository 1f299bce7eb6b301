"""The ways in which users call things. Each gives a function that runs through some batches."""

import tempfile

import keras
import tensorflow as tf

from benchmarks.harness import epoch_runner, without_autotuning


def _spec(tensors):
    """Nothing is known of the batch size, or of a size that varies."""
    shapes = zip(*(x.shape[1:] for x in tensors), strict=True)
    return tf.TensorSpec([None, *(s[0] if len(set(s)) == 1 else None for s in shapes)])


def in_mode(function, mode, specs=None):
    """The function to be run "eager", in a "graph" or under "XLA"."""
    return function if mode == "eager" else tf.function(function, specs, jit_compile=mode == "XLA")


def calling(function, batches, mode):
    """`function(*batch)` for each batch."""
    function = in_mode(function, mode, [_spec(tensors) for tensors in zip(*batches, strict=True)])
    return lambda: [function(*batch) for batch in batches][-1]


def dataset(xs, repeats):
    """The batches stay in memory, so that drawing them costs little."""
    source = tf.data.Dataset.from_generator(lambda: iter(xs), output_signature=_spec(xs)).cache()
    list(source)
    source = source.apply(tf.data.experimental.assert_cardinality(len(xs)))
    return without_autotuning(source.repeat(repeats))


def model_of(xs, *stack):
    return keras.Sequential([keras.Input(_spec(xs).shape[1:]), *stack])


def fitting(model, xs, repeats, optimizer="sgd", **options):
    model.compile(optimizer, lambda _, y: keras.ops.mean(y * y))
    data = dataset(xs, repeats).map(lambda x: (x, tf.zeros(tf.shape(x)[:1])))
    return epoch_runner(model, data, **options)


def predicting(model, xs, repeats):
    if len({tuple(x.shape) for x in xs}) > 1:
        return lambda: [model.predict_on_batch(x) for x in xs * repeats]
    data = dataset(xs, repeats)
    return lambda: model.predict(data, verbose=0)


def mapping(function, xs, repeats):
    data = dataset(xs, repeats)
    mapped = []

    def run():
        mapped[:] = mapped or [data.map(function)]  # The first call traces.
        return mapped[0].reduce(0, lambda count, _: count + 1)

    return run


def serving(model, xs):
    with tempfile.TemporaryDirectory() as folder:
        model.export(folder, verbose=False)
        served = tf.saved_model.load(folder)
    return lambda: [served.serve(x) for x in xs][-1]
