"""Branches and updates in a step that XLA compiles as a whole, and whose gradients are dense."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras
import numpy as np
from jax import numpy as jnp

from keras_nndl._core import private
from keras_nndl._core.on_jax.primitives import gather
from keras_nndl._core.scopes import Overlay
from keras_nndl._core.tensors import Tensor, Variable

STATELESS = True
beside = contextlib.nullcontext


def _as_it_is(function: Any) -> Any:
    return function


def _always(*_: Any) -> bool:
    return True


def _never(*_: Any) -> bool:
    return False


fuse = graph = as_python = raw = _as_it_is
under_xla = on_one_device = _always
tape_is_recording = has_kernel_library = in_dataset_function = is_sparse = _never


def _traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def eager() -> bool:
    return not _traced(jax.lax.neg(0))


def float64() -> Any:
    return jax.enable_x64(True)


def when(condition: Tensor, action: Callable[[], Any], otherwise: Any = lambda: None) -> Any:
    """What either branch assigns is a result of both, and is assigned after them."""
    if not _traced(condition):
        return action() if condition else otherwise()
    touched: dict[int, Variable] = {}

    def pure(branch: Callable[[], Any]) -> Callable[[], Any]:
        @jax.jit  # Its second call takes the trace of the first.
        def run() -> Any:
            with Overlay() as scope:
                result = branch()
            touched.update({key: variable for key, (variable, _) in scope.assigned.items()})
            return result, {key: value for key, (_, value) in scope.assigned.items()}

        def completed() -> Any:
            result, values = run()
            return result, [values.get(key, private.stored(v)) for key, v in touched.items()]

        run.trace()
        return completed

    result, values = jax.lax.cond(condition, pure(action), pure(otherwise))
    for variable, value in zip(touched.values(), values, strict=True):
        variable.assign(value)
    return result


class Traces:
    """Whether a trace has an object's present settings built in."""

    def __init__(self) -> None:
        self._any = False

    def record(self) -> None:
        self._any = self._any or not eager()

    def drop(self) -> bool:
        if self._any:
            jax.clear_caches()
        self._any = False
        return True


def read(variable: Variable) -> Tensor:
    return variable.value


class Peekable(keras.Variable):
    """Keras takes a model's values away while it traces a step. This variable keeps a copy."""

    known: Any = 0

    def assign(self, value: Any) -> Tensor:
        value = super().assign(value)
        if not _traced(value):
            self.known = np.array(value)
        return value


def peek(variable: Peekable) -> Any:
    return variable.known


def keeps_assignments(weight: Variable) -> bool:
    """A step returns new trainable weights only from its optimizer."""
    return not _traced(read(weight))


def require(valid: Tensor, message: str, values: Tensor) -> bool:
    if not _traced(valid) and not valid.all():
        raise ValueError(f"{message} {values}")
    return not _traced(valid)


def gradient_for(variable: Variable, gradient: Any) -> Tensor:
    return jnp.asarray(gradient)


def dense(gradient: Tensor, shape: Sequence[int], dtype: str) -> Tensor:
    return gradient.astype(dtype)


def touched_rows(variable: Variable, gradient: Tensor) -> Tensor | None:
    """The rows of an embedding that the batch didn't use have a gradient of 0."""
    if variable.name != "embeddings":
        return None
    return jnp.any(gradient != 0, tuple(range(1, gradient.ndim)))


def read_rows(variable: Variable, indices: Tensor) -> Tensor:
    return gather(read(variable), indices)


def write(variable: Variable, value: Tensor) -> None:
    variable.assign(value)


def add(variable: Variable, step: Tensor) -> None:
    variable.assign_add(jnp.asarray(step, variable.dtype))


def subtract(variable: Variable, step: Tensor) -> None:
    variable.assign_sub(jnp.asarray(step, variable.dtype))


def descend(variable: Variable, rate: Tensor, gradient: Tensor) -> None:
    subtract(variable, rate * gradient)
