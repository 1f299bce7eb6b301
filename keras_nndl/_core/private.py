"""All that relies on the insides of Keras. Each function has a canary test."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import keras
from keras.src.backend.common import AutocastScope, masking
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.models.functional import Functional
from keras.src.random import seed_generator
from keras.src.utils import backend_utils


def variable_index(optimizer: Any, variable: Any) -> int:
    """The variable's place in the list that the optimizer was built on, else `KeyError`.

    Unlike a look-up by identity, this also knows raw and per-replica variables.
    """
    return optimizer._get_variable_index(variable)


def moving_averages(optimizer: Any) -> list[Any]:
    """The averages that `use_ema` makes. `SwapEMAWeights` looks for them in the same place."""
    return optimizer._model_variables_moving_average


def learning_rate(stock: Any) -> Any:
    """A stock optimizer's schedule or callable, or else its rate as a number."""
    rate = stock._learning_rate
    return float(rate.numpy()) if isinstance(rate, keras.Variable) else rate


def decay_exclusions(stock: Any) -> Callable[[Any], bool]:
    """Tells whether a stock optimizer spares a variable from weight decay."""
    keys = getattr(stock, "_exclude_from_weight_decay", ())
    pattern = getattr(stock, "_exclude_from_weight_decay_pattern", None)
    return lambda v: stock._var_key(v) in keys or bool(pattern and pattern.search(v.name))


def metric_direction(model: Any, name: str) -> str | None:
    """Which way the model's metric of that name improves, "min" or "max", if Keras knows."""
    for group in model.metrics:
        for metric in [group, *getattr(group, "metrics", [])]:
            if metric.name == name:
                return {"up": "max", "down": "min"}.get(getattr(metric, "_direction", ""))
    return None


def running_callback_list(callback: Any) -> Any:
    """The `CallbackList` that is calling `callback` now, or None if it is called by hand.

    Keras tells a callback nothing of its neighbours, but callbacks that work in any order must
    know them.
    """
    for frame in _frames():
        caller = frame.f_locals.get("self")
        if isinstance(caller, keras.callbacks.CallbackList) and callback in caller.callbacks:
            return caller
    return None


def after_train_begin(running: Any, action: Callable[[], None]) -> None:
    """Run `action` once the `CallbackList` has called every callback's `on_train_begin`."""

    class Last(keras.callbacks.Callback):
        def on_train_begin(self, logs: Any = None) -> None:
            running.callbacks = [other for other in running.callbacks if other is not self]
            action()

    running.callbacks.append(Last())  # Keras is looping over this very list.


def _frames() -> Iterator[FrameType]:
    """The functions on the stack, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def being_exported() -> bool:
    return any(
        frame.f_code.co_name == "track" and "export" in frame.f_code.co_filename
        for frame in _frames()
    )


class RunningFit:
    """The call of `fit` that is calling a callback now. Callbacks are told nothing of it."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._frame: Any = next(
            (f for f in _frames() if f.f_code.co_name == "fit" and "epoch_iterator" in f.f_locals),
            None,
        )
        if self._frame is None:
            raise RuntimeError("This callback works only inside `model.fit`.")
        self.epochs = self._frame.f_locals["epoch_iterator"]
        self.validates = self._frame.f_locals["validation_data"] is not None

    @property
    def alive(self) -> bool:
        """False once `fit` has ended. No callback hears of an end by an exception."""
        try:
            self._frame.clear()  # Unlike a walk along the stack, this is safe from another thread.
        except RuntimeError:
            return True
        return False

    def start_at(self, epoch: int | None) -> None:
        """Overrule `initial_epoch`, until this is called with None."""
        self.model._initial_epoch = epoch

    def skip(self, steps: int, draw: Callable[[Any], None]) -> None:
        """Make the next epoch pass over its first steps, with `draw(iterator)` for each call."""
        epochs, model = self.epochs, self.model

        def remaining_steps() -> Iterator[Any]:
            del epochs._enumerate_iterator
            for step in epochs._enumerate_iterator():
                if step[0] < steps:
                    draw(step[2])
                else:
                    yield step

        def results(logs: Any) -> Any:
            """There are no logs if no step was left."""
            object.__delattr__(model, "_get_metrics_result_or_logs")
            return model._get_metrics_result_or_logs(logs or model.get_metrics_result())

        epochs._enumerate_iterator = remaining_steps
        object.__setattr__(model, "_get_metrics_result_or_logs", results)


def build_for(model: Any, epochs: Any) -> None:
    """Build a compiled model, its metrics and its optimizer for `fit`'s data, drawing none."""
    batch = keras.tree.map_structure(
        lambda spec: spec if hasattr(spec, "shape") else None,
        epochs.data_adapter.get_tf_dataset().element_spec,
    )
    with model.distribute_strategy.scope():
        model._symbolic_build(data_batch=batch)


def before_each_run(model: Any, prepare: Callable[[Any], None]) -> None:
    """Call `prepare(epochs)` as `fit` or `evaluate` starts, in place of Keras's own build."""
    object.__setattr__(model, "_maybe_symbolic_build", lambda iterator: prepare(iterator))


def replace_losses(model: Any, replace: Callable[[Any], Any]) -> None:
    """Put `replace(loss)` in the place of each output's compiled loss."""
    if model._compile_loss is not None:
        entries = model._compile_loss._flat_losses
        entries[:] = [entry._replace(loss=replace(entry.loss)) for entry in entries]


def stages(dataset: Any) -> list[Any]:
    """A data set and all that it is made from."""
    inputs: Any = getattr(dataset, "_inputs", list)()
    return [dataset, *(stage for source in inputs for stage in stages(source))]


def stage_variables(stage: Any) -> list[Any]:
    """The variables that a stage's functions use, such as a random layer's in `map`."""
    functions: Any = getattr(stage, "_functions", list)()
    return [variable for own in functions for variable in own.function.graph.variables]


def substitute_loss_scaler(subclass: type, serves: Callable[[Any], bool]) -> None:
    """Make `LossScaleOptimizer(inner)` a `subclass` wherever `serves(inner)`.

    Under `mixed_float16`, `compile` wraps every optimizer and has no hook for choosing the
    wrapper. Other optimizers get the stock wrapper as before.
    """
    stock = keras.optimizers.LossScaleOptimizer

    def new(cls: type, inner_optimizer: Any = None, *args: Any, **kwargs: Any) -> Any:
        return object.__new__(subclass if cls is stock and serves(inner_optimizer) else cls)

    stock.__new__ = staticmethod(new)


def is_lent(variable: Any) -> bool:
    """During an epoch on JAX, the training step holds the values, and the variables none."""
    return variable._value is None


def full_precision(layer: Any) -> AbstractContextManager[Any]:
    """Inside a mixed-precision layer, read variables as they are stored."""
    return AutocastScope(layer.variable_dtype)


def stored(variable: Any) -> Any:
    """The same for one variable, wherever it is read."""
    with AutocastScope(None):
        return variable.value


def uses_cudnn(layer: Any) -> bool:
    """Would this stock recurrent layer, just made, run on cuDNN? If so it turns XLA off."""
    return not layer.supports_jit


def sublayers(layer: Any) -> list[Any]:
    """The layer and all layers within it, each once."""
    return layer._flatten_layers()


def variable_being_initialized() -> tuple[Any, Any] | None:
    """The layer and the variable for which an initializer is being called now, if any.

    Keras passes an initializer only a shape, which can't tell a depthwise or transposed kernel
    from a plain one.
    """
    variable = None
    for frame in _frames():
        if frame.f_code.co_varnames[:1] != ("self",):  # Reading a frame's locals takes time.
            continue
        function, caller = frame.f_code.co_name, frame.f_locals.get("self")
        if variable is None and isinstance(caller, keras.Variable):
            variable = caller
        elif variable is not None and isinstance(caller, keras.Layer):
            if function == "add_weight":
                return caller, variable
            for layer in sublayers(caller):  # Initialization was put off until a scope ended.
                if any(own is variable for own in own_weights(layer)):
                    return layer, variable
    return None


def own_weights(layer: Any) -> list[Any]:
    """A layer's weights, less those of the layers within it."""
    return layer._trainable_variables + layer._non_trainable_variables


def children(layer: Any) -> list[Any]:
    return layer._flatten_layers(include_self=False, recursive=False)


def calls(model: Any) -> list[tuple[Any, Any, Any, list[Any]]]:
    """A functional model's (operation, args, kwargs, outputs), in the order in which they run."""
    by_depth = model._nodes_by_depth
    nodes = [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]
    return [
        (node.operation, node.arguments.args, node.arguments.kwargs, node.outputs)
        for node in nodes
        if not node.is_input
    ]


def source_of(tensor: Any) -> Any:
    """The operation that gave a symbolic tensor."""
    return tensor._keras_history.operation


def graph_of(layer: Any) -> Any:
    """The functional model that runs when this is called, or None."""
    graph = layer._functional if isinstance(layer, keras.Sequential) else layer
    plain = (keras.Sequential.call, Functional.call)
    return graph if getattr(type(layer), "call", None) in plain else None


def set_argument(layer: Any, name: str, value: Any) -> None:
    """Change what a layer's config says of a constructor argument, if it holds one of that name."""
    for attribute in (name, f"_{name}"):
        if attribute in vars(layer):
            setattr(layer, attribute, value)


def set_compile_argument(model: Any, name: str, value: Any) -> None:
    """Change one argument of the last `compile`, in the model and in what it saves."""
    model._compile_config.config[name] = value
    object.__setattr__(model, name, value)


def set_automatic_jit(model: Any, choice: bool) -> None:
    """Decide what `jit_compile="auto"` means in later calls of `compile`."""
    object.__setattr__(model, "_resolve_auto_jit_compile", lambda: choice)


def become(layer: Any, other: Any, keep_state: bool) -> None:
    """Turn a layer into the kind of the new layer `other`, wherever models hold it."""
    own = dict(vars(layer))
    if keep_state:
        kept = {
            k: v for k, v in own.items() if not k.startswith(("_call_", "call_", "supports_jit"))
        }
    else:
        kept = {k: own[k] for k in ("_inbound_nodes", "_outbound_nodes", "_path", "_called")}
        kept["built"] = True
    vars(layer).clear()
    vars(layer).update(vars(other) | kept)
    layer.__class__ = type(other)


ATTENTION_CORE = "_compute_attention"


def logits_behind(probabilities: Any) -> Any:
    """What went into the Keras softmax that gave this tensor, or None."""
    return getattr(probabilities, "_keras_logits", None)


def only_shapes_matter() -> bool:
    """Is Keras calling layers just to build them?"""
    return in_symbolic_scope()


get_mask, set_mask = masking.get_keras_mask, masking.set_keras_mask
global_seeds = seed_generator.global_seed_generator
in_tensorflow_graph = backend_utils.in_tf_graph
