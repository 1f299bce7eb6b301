"""Graphs, XLA, sparse gradients and in-place updates."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf

from keras_nndl._core.on_tensorflow import private
from keras_nndl._core.on_tensorflow.primitives import round_up
from keras_nndl._core.tensors import Rows, Tensor, Variable

STATELESS = False  # Does a traced step see only the variables that it is passed?
F = TypeVar("F", bound=Callable[..., Any])

eager = tf.executing_eagerly
as_python = tf.autograph.experimental.do_not_convert
under_xla, tape_is_recording = private.under_xla, private.tape_is_recording
has_kernel_library, in_dataset_function = private.has_kernel_library, private.in_dataset_function
drop_kernels = private.drop_kernels
float64 = contextlib.nullcontext  # Inside it, float64 is available.
Peekable = keras.Variable  # The kind of variable that `peek` can always read.


def fuse(function: Callable[..., Any]) -> Any:
    """`function` as one XLA program. It is compiled for each shape that it meets."""
    return tf.function(function, jit_compile=True, autograph=False)


def graph(function: F) -> F:
    """`function` as a graph, which saves eager callers the cost of dispatching each operation."""
    return tf.function(function, autograph=False, reduce_retracing=True)


def when(condition: Tensor, action: Callable[[], Any], otherwise: Any = lambda: None) -> Any:
    """A branch that may assign to variables. A Python `True` costs nothing."""
    return action() if condition is True else tf.cond(condition, action, otherwise)


class Traces:
    """The graphs that have an object's present settings built in."""

    def __init__(self) -> None:
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()

    def record(self) -> None:
        current = tf.compat.v1.get_default_graph()
        while not eager() and current.building_function:
            self._graphs.add(current)
            current = current.outer_graph

    def drop(self) -> bool:
        """Make way for other settings. False if a graph with the old ones is still in use."""
        if self._graphs:
            gc.collect()  # A dropped graph lingers in its own reference cycles.
        return not self._graphs


def raw(variable: Variable) -> Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable


def read(variable: Variable) -> Tensor:
    return tf.convert_to_tensor(raw(variable))


def peek(variable: Variable) -> Any:
    """A variable's present value as NumPy, even while a graph is being traced."""
    with contextlib.nullcontext() if eager() else tf.init_scope():
        return raw(variable).numpy()


def keeps_assignments(weight: Variable) -> bool:
    """Does it last if a layer assigns to this trainable weight now?"""
    return True


def require(valid: Tensor, message: str, values: Tensor) -> bool:
    """Fail at run time, showing `values`, unless all are `valid`. False if XLA prevents that."""
    if private.under_xla():
        return False
    tf.raw_ops.Assert(condition=tf.reduce_all(valid), data=[message, values], summarize=32)
    return True


def with_shape(x: Tensor, shape: Any) -> Tensor:
    """`x`, known to the graph to have this shape."""
    return x if x.shape.is_subtype_of(tf.TensorShape(shape)) else tf.ensure_shape(x, shape)


def cpu_only() -> bool:
    return all(device.device_type == "CPU" for device in tf.config.list_logical_devices())


def on_one_device(variables: Sequence[Variable]) -> bool:
    return len({raw(variable).device for variable in variables}) == 1


@contextlib.contextmanager
def beside(variable: Variable) -> Iterator[None]:
    """New variables live where `variable` does, mirrored if it is, even while tracing."""
    strategy = getattr(raw(variable), "distribute_strategy", None)
    with contextlib.ExitStack() as stack:
        stack.enter_context(tf.init_scope())
        if strategy is None:
            stack.enter_context(tf.device(raw(variable).device))
        elif not tf.distribute.has_strategy():
            stack.enter_context(strategy.scope())
        yield


def scratch(shape: Sequence[int], dtype: str) -> Variable:
    """A variable of zeros that Keras knows nothing of, so a stateless scope doesn't undo it."""
    return tf.Variable(tf.zeros(shape, dtype), trainable=False)


def is_sparse(gradient: Any) -> bool:
    return isinstance(gradient, tf.IndexedSlices)


def gradient_for(variable: Variable, gradient: Any) -> Any:
    """A list, array or tensor as a tensor. What it leaves open of its shape is the variable's."""
    if is_sparse(gradient):
        shape = tf.constant(list(variable.shape))
        return tf.IndexedSlices(gradient.values, gradient.indices, shape)
    gradient = tf.convert_to_tensor(gradient, dtype_hint=raw(variable).dtype)
    fits = gradient.shape.is_compatible_with(variable.shape)
    return with_shape(gradient, variable.shape) if fits else gradient


def _padded_length(indices: Tensor) -> Any:
    """A length that varies is rounded up to a power of two, to bound how often XLA compiles."""
    if indices.shape[0] is not None:
        return max(indices.shape[0], 1)
    return round_up(tf.size(indices), [2**n for n in range(6, 31)])


def padded_rows(gradient: Any) -> Rows:
    """A sparse gradient in a form that a fused function can take."""
    indices, values = gradient.indices, gradient.values
    if indices.shape[0]:
        return Rows(indices, values)
    padding = [[0, _padded_length(indices) - tf.size(indices)]]
    values = tf.pad(values, padding + [[0, 0]] * (values.shape.rank - 1))
    return Rows(tf.pad(indices, padding, constant_values=-1), values)


def distinct_rows(gradient: Any, rows: int, dtype: str) -> Rows:
    """The same, with repeated rows summed."""
    if private.under_xla():  # `unique` has a size that depends on the data, which a TPU refuses.
        order = tf.argsort(gradient.indices)
        ascending = tf.gather(gradient.indices, order)
        ranks = tf.cumsum(
            tf.cast(ascending > tf.concat([ascending[:1], ascending[:-1]], 0), "int32")
        )
        places = tf.gather(ranks, tf.argsort(order))
    else:
        _, places = tf.unique(gradient.indices)
    length = _padded_length(gradient.indices)
    length = min(length, rows) if isinstance(length, int) else tf.minimum(length, rows)
    indices = tf.maximum(tf.math.unsorted_segment_max(gradient.indices, places, length), -1)
    values = tf.math.unsorted_segment_sum(tf.cast(gradient.values, dtype), places, length)
    return Rows(indices, values)


def dense(gradient: Any, shape: Sequence[int], dtype: str) -> Tensor:
    if is_sparse(gradient):
        values = tf.cast(gradient.values, dtype)
        gradient = tf.math.unsorted_segment_sum(values, gradient.indices, shape[0])
    return tf.cast(gradient, dtype)


def touched_rows(variable: Variable, gradient: Any) -> Tensor | None:
    """One flag for each row of a table: did the batch use it? None if all rows count."""
    if not is_sparse(gradient):
        return None
    uses = tf.ones_like(gradient.indices)
    return tf.math.unsorted_segment_sum(uses, gradient.indices, variable.shape[0]) > 0


def read_rows(variable: Variable, indices: Tensor) -> Tensor:
    return tf.gather(read(variable), indices)


def write_rows(variable: Variable, indices: Tensor, values: Tensor) -> None:
    """In a fused function this is in place. Outside, every later read would copy the table."""
    variable = raw(variable)
    variable.scatter_update(tf.IndexedSlices(tf.cast(values, variable.dtype), indices))


def write(variable: Variable, value: Tensor) -> None:
    variable = raw(variable)
    variable.assign(tf.cast(value, variable.dtype))


def add(variable: Variable, step: Tensor) -> None:
    variable = raw(variable)
    variable.assign_add(tf.cast(step, variable.dtype))


def subtract(variable: Variable, step: Tensor) -> None:
    variable = raw(variable)
    variable.assign_sub(tf.cast(step, variable.dtype))


def descend(variable: Variable, rate: Tensor, gradient: Any) -> None:
    """`variable -= rate * gradient`, in one pass and with no temporary."""
    variable = raw(variable)
    rate = tf.cast(rate, variable.dtype)
    if isinstance(gradient, Rows):
        values = rate * tf.cast(gradient.values, variable.dtype)
        variable.scatter_sub(tf.IndexedSlices(values, tf.maximum(gradient.indices, 0)))
    else:
        delta = tf.cast(gradient, variable.dtype)
        tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=rate, delta=delta)
