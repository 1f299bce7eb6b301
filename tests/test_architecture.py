"""Imports point down, and what depends on Keras's insides stays in one file."""

import ast
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import fit, mlp

import keras_nndl as nndl
from keras_nndl._core import on_tensorflow, private, seam

PACKAGE = Path(nndl.__file__).parent
TREES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for path in PACKAGE.rglob("*.py")
}
LEVELS = {
    "_core": 0,
    "optimizers": 1,
    "schedules": 1,
    "data": 1,
    "layers": 1,
    "initializers": 1,
    "regularizers": 1,
    "losses": 1,
    "callbacks": 2,
    "tools": 3,
    "search": 4,
    "diagnostics": 4,
    "__init__": 5,
}
PRIVATE = {"_core/private.py": "keras", "_core/on_tensorflow/private.py": "tensorflow"}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("path", TREES)
def test_imports(path):
    own = path.removesuffix(".py").split("/")[0]
    for top, *rest in imports(TREES[path]):
        if top == "keras_nndl":
            assert rest[0] == own or LEVELS[rest[0]] < LEVELS[own]
        if PRIVATE.get(path) != top:
            assert top != "tensorflow" or (path.startswith("_core/on_tensorflow/") and not rest)
            assert top != "keras" or "src" not in rest


def test_private_keras_names_stay_in_one_file():
    keras_source = Path(keras.__file__).parent / "src"
    bases = [
        "optimizers/base_optimizer.py",
        "backend/tensorflow/optimizer.py",
        "callbacks/callback.py",
    ]
    bases += ["trainers/trainer.py", "layers/layer.py", "backend/common/variables.py"]

    def private_names(tree):
        names = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
        names |= {f.name for c in classes for f in c.body if isinstance(f, ast.FunctionDef)}
        return {name for name in names if name.startswith("_") and not name.endswith("__")}

    theirs = set().union(*(private_names(ast.parse((keras_source / b).read_text())) for b in bases))
    for path, tree in TREES.items():
        # A class without a base can't collide with Keras.
        kept = [node for node in tree.body if not isinstance(node, ast.ClassDef) or node.bases]
        used = private_names(ast.Module(kept, []))
        assert path in PRIVATE or not used & theirs, path
        assert path in PRIVATE or "__internal__" not in ast.unparse(tree)


@pytest.mark.parametrize("module", ["seam", "kernel", "primitives", "replicas"])
def test_the_jax_seam_has_no_name_that_tensorflows_lacks(module):
    def names(backend):
        tree = TREES[f"_core/on_{backend}/{module}.py"]
        targets = [
            x for node in tree.body for t in getattr(node, "targets", ()) for x in ast.walk(t)
        ]
        found = {getattr(node, "name", getattr(node, "id", "_")) for node in tree.body + targets}
        return {name for name in found if not name.startswith("_")}

    assert names("jax") <= names("tensorflow")


def test_importing_loads_nothing_that_keras_does_not():
    script = (
        "import sys, keras; before = set(sys.modules); import keras_nndl;"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    )
    output = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert set(output.stdout.split()) - sys.stdlib_module_names == {"keras_nndl"}


def test_canary_variable_index_and_moving_averages():
    variables = mlp().trainable_variables
    optimizer = keras.optimizers.SGD(use_ema=True)
    optimizer.build(variables)
    assert private.variable_index(optimizer, variables[3].value) == 3
    assert [a.shape for a in private.moving_averages(optimizer)] == [v.shape for v in variables]


def test_canary_metric_direction_and_callback_list():
    class Curious(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.neighbours = private.running_callback_list(self).callbacks

    model, curious = mlp("sgd", metrics=["mae", "binary_accuracy"]), Curious()
    fit(model, callbacks=[curious])
    assert curious.neighbours == [curious, model.history]
    assert private.running_callback_list(curious) is None
    directions = [private.metric_direction(model, name) for name in ("mae", "binary_accuracy", "?")]
    assert directions == ["min", "max", None]


def test_canary_loss_scaler():
    keras.config.set_dtype_policy("mixed_float16")
    assert type(mlp(nndl.optimizers.SGD()).optimizer).__module__.startswith("keras_nndl")
    assert type(mlp("sgd").optimizer) is keras.optimizers.LossScaleOptimizer


def test_canary_contexts():
    seen = []

    def look(x):
        seen.append((seam.tape_is_recording(), seam.under_xla(), seam.in_dataset_function()))
        return x

    look(0)
    with tf.GradientTape():
        look(0)
    tf.function(look, jit_compile=True, autograph=False)(tf.ones(()))
    tf.data.Dataset.range(1).map(tf.autograph.experimental.do_not_convert(look))
    assert np.array_equal(seen, np.eye(4)[:, 1:])


def test_canary_layers(monkeypatch):
    class Reader(keras.layers.Dense):
        def call(self, x):
            with private.full_precision(self):
                stored = self.kernel.value
            return stored, self.kernel.value

    stored, cast = Reader(1, dtype="mixed_float16")(tf.ones((1, 1)))
    assert (stored.dtype, cast.dtype) == ("float32", "float16")
    layer = keras.layers.LSTM(1)
    assert private.sublayers(layer) == [layer, layer.cell]
    assert not private.uses_cudnn(layer)
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind: ["a GPU"])
    assert private.uses_cudnn(keras.layers.LSTM(1))
    assert not private.uses_cudnn(keras.layers.LSTM(1, "relu"))


def test_canary_building():
    seen = []

    def initializer(shape, dtype=None):
        seen.append((private.variable_being_initialized(), private.only_shapes_matter()))
        return tf.zeros(shape)

    x, layer = keras.Input((2,)), keras.layers.Dense(2, "softmax", kernel_initializer=initializer)
    model = keras.Model(x, layer(x))
    ((owner, variable), symbolic) = seen[0]
    assert owner is layer and variable is layer.kernel and not symbolic
    assert private.calls(model)[0][0] is layer and private.source_of(model.output) is layer
    assert private.graph_of(model) is model and private.graph_of(layer) is None
    assert private.children(model) == model.layers
    assert not private.own_weights(model) and len(private.own_weights(layer)) == 2
    assert private.logits_behind(layer(tf.ones((1, 2)))).numpy().tolist() == [[0, 0]]
    private.set_mask(y := tf.ones(1), mask := tf.constant([True]))
    assert private.get_mask(y) is mask
    attention = keras.layers.MultiHeadAttention(1, 2)
    private.set_argument(attention, "kernel_regularizer", keras.regularizers.L1())
    assert attention.get_config()["kernel_regularizer"]["class_name"] == "L1"


def test_canary_running_fit():
    class Curious(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.fit = private.RunningFit(self.model)
            self.fit.start_at(2)
            self.fit.skip(4, next)
            assert self.fit.alive and not self.fit.validates and self.fit.epochs.num_batches == 6

    model, curious = mlp("sgd"), Curious()
    assert len(fit(model, 3, callbacks=[curious])["loss"]) == 1
    assert model.optimizer.iterations.numpy() == 2 and not curious.fit.alive


def test_canary_data_sets():
    source, variable = tf.data.Dataset.range(2), tf.Variable(1)
    mapped = source.map(tf.autograph.experimental.do_not_convert(lambda _: variable + 1))
    assert private.stages(mapped) == [mapped, source]
    assert private.stage_variables(mapped)[0] is variable


def test_canary_stored_and_lent_values():
    class Reader(keras.layers.Dense):
        def call(self, x):
            assert not private.is_lent(self.kernel) and private.in_tensorflow_graph()
            return private.stored(self.kernel)

    assert tf.function(Reader(1, dtype="mixed_float16"))(tf.ones((1, 1))).dtype == "float32"
    seam.drop_kernels()


def test_canary_barrier():
    program = tf.function(on_tensorflow.private.stored_apart, jit_compile=True, autograph=False)
    assert "opt-barrier" in program.experimental_get_compiler_ir(tf.ones(2))(stage="hlo")


def test_canary_changing_a_model():
    model = mlp(keras.optimizers.SGD(0.5))
    model.optimizer.exclude_from_weight_decay([model.weights[0]], ["bias"])
    spared = map(private.decay_exclusions(model.optimizer), model.weights[:3])
    assert list(spared) == [True, True, False] and private.learning_rate(model.optimizer) == 0.5
    private.set_compile_argument(model, "steps_per_execution", 3)
    assert model.get_compile_config()["steps_per_execution"] == model.steps_per_execution == 3
    private.become(model.layers[0], keras.layers.Identity(), keep_state=False)
    assert len(model.weights) == 4 and model(np.ones((1, 4))).shape == (1, 1)
    assert hasattr(keras.layers.MultiHeadAttention, private.ATTENTION_CORE)
    assert isinstance(seam.has_kernel_library(), bool) and not private.being_exported()
