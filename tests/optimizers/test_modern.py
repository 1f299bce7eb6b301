import keras
import numpy as np
import optax
import pytest
from helpers import MODES, close, descend, fit, mlp, normal, problem, same
from optax import contrib

from keras_nndl import optimizers as o


def by_optax(transform, weights, gradients):
    state = transform.init(weights)
    for gradient in gradients:
        updates, state = transform.update(gradient, state, weights)
        weights = optax.apply_updates(weights, updates)
    return weights


@pytest.mark.parametrize("mode", MODES)
def test_radam_and_lookahead_agree_with_optax(mode):
    weights, gradients = problem(12)
    ours, theirs = o.RAdam(0.1, beta_2=0.9), optax.radam(0.1, b2=0.9, eps=1e-7)
    close(descend(ours, weights, gradients, mode), by_optax(theirs, weights, gradients), 1e-4, 1e-5)
    ours, theirs = (
        o.Lookahead(o.AdamW(0.1, 0.2), 5, 0.3),
        optax.adamw(0.1, eps=1e-7, weight_decay=0.2),
    )
    both = by_optax(
        optax.lookahead(theirs, 5, 0.3), optax.LookaheadParams.init_synced(weights), gradients
    )
    close(descend(ours, weights, gradients, mode), both.fast, 1e-4, 1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_muon_agrees_with_optax_on_tall_wide_and_convolution_kernels(mode):
    shapes = [(7, 3), (4, 9), (2, 2, 3, 5), (6,)]
    weights, *gradients = ([normal(*s, seed=9 * t + len(s)) for s in shapes] for t in range(5))
    ours = descend(
        o.Muon(0.1, weight_decay=0.2, adam_weight_decay=None, adam_lr_ratio=0.5),
        weights,
        gradients,
        mode,
    )
    axes = [contrib.MuonDimensionNumbers(tuple(range(len(s) - 1)), len(s) - 1) for s in shapes[:3]]
    muon = contrib.muon(
        0.1, weight_decay=0.2, consistent_rms=0.2, muon_weight_dimension_numbers=axes
    )
    close(ours[:3], by_optax(muon, weights[:3], [g[:3] for g in gradients]), 1e-4, 1e-4)
    close(
        ours[3], by_optax(optax.adam(0.05, eps=1e-7), weights[3], [g[3] for g in gradients]), 1e-4
    )


def test_muon_leaves_embeddings_vectors_and_the_output_layer_to_adam():
    ids = keras.Input((3,), dtype="int32")
    x = keras.layers.Conv1D(6, 1, name="conv")(keras.layers.Embedding(9, 4, name="table")(ids))
    x = keras.layers.MultiHeadAttention(2, 5)(x, keras.layers.DepthwiseConv1D(2)(x))
    weights = keras.Model(ids, keras.layers.Dense(2)(x)).trainable_weights
    (optimizer := o.Muon()).build(weights)
    states = {
        w.path.split("/")[-2]: s["average"].shape
        for w in weights
        if "average" in (s := optimizer.state_of(w))
    }
    assert states == dict(
        conv=(4, 6), query=(6, 10), key=(6, 10), value=(6, 10), attention_output=(10, 6)
    )


def soap(w, gradients, rate, beta, frequency, largest):
    """The first moment stays in the weights' own basis here."""
    m, v, grams, bases = 0, 0, [0, 0], [np.eye(n) for n in w.shape]
    for t, g in enumerate(gradients, 1):
        left, right = bases
        m, v = beta * m + (1 - beta) * g, beta * v + (1 - beta) * (left.T @ g @ right) ** 2
        step = left.T @ m @ right / (1 - beta**t) / (np.sqrt(v / (1 - beta**t)) + 1e-8)
        w = w - rate * left @ step @ right.T
        grams = [beta * grams[0] + g @ g.T, beta * grams[1] + g.T @ g]
        for side in (0, 1) if t <= 2 or t % frequency == 0 else ():
            if w.shape[side] <= largest:
                old, shifted = (
                    bases[side],
                    grams[side] / np.trace(grams[side]) + 1e-6 * np.eye(w.shape[side]),
                )
                bases[side] = np.linalg.qr(
                    shifted @ old[:, np.argsort(-np.diag(old.T @ shifted @ old))]
                )[0]
                turn = (old.T @ bases[side]) ** 2
                v = v @ turn if side else turn.T @ v
    return w


@pytest.mark.parametrize("mode", MODES)
def test_soap_agrees_with_float64(mode):
    shapes = [(4, 4), (3, 12), (2, 2, 3, 5)]
    weights, *gradients = ([normal(*s, seed=9 * t + len(s)) for s in shapes] for t in range(9))
    ours = descend(
        o.SOAP(0.1, precondition_frequency=3, max_precondition_dim=9), weights, gradients, mode
    )
    for i, (w, actual) in enumerate(zip(weights, ours, strict=True)):
        start, *own = (
            x.astype("float64").reshape(-1, w.shape[-1]) for x in [w, *(g[i] for g in gradients)]
        )
        close(actual.reshape(start.shape), soap(start, own, 0.1, 0.95, 3, 9), 1e-3, 1e-3)


def test_soap_solves_a_rotated_valley_where_adam_crawls():
    turn = np.linalg.qr(normal(8, 8))[0]
    curvature = (turn * np.geomspace(1e-3, 1, 8) @ turn.T).astype("float32")

    def distance(optimizer):
        w = keras.Variable(normal(8, 8, seed=1))
        for _ in range(150):
            optimizer.apply([curvature @ w.numpy()], [w])
        return np.linalg.norm(w.numpy())

    assert distance(o.SOAP(0.05)) < distance(o.Adam(0.05, 0.95, 0.95)) / 3


@pytest.mark.parametrize("make", [o.Muon, o.SOAP, lambda **k: o.Lookahead(o.RAdam(), 2, **k)])
def test_skipped_steps_and_zero_gradients_move_no_state(make):
    weights, gradients = (
        [normal(3, 4), normal(2)],
        [[normal(3, 4, seed=t), normal(2)] for t in range(3)],
    )
    zero, bad = [0 * g for g in gradients[0]], [np.inf + g for g in gradients[0]]
    runs = [zero, *gradients], [bad, zero, gradients[0], bad, *gradients[1:]]
    clean, skipping = (descend(make(global_clipnorm=1), weights, run, "graph") for run in runs)
    same(skipping, clean)


def test_settings_of_the_inner_optimizer_take_effect():
    inner, plain = o.Momentum(0.1), mlp(o.Momentum(0.1))
    wrapped = mlp(o.Lookahead(inner, slow_step_size=1))
    for model, optimizer in ((wrapped, inner), (plain, plain.optimizer)):
        fit(model)
        optimizer.momentum, optimizer.learning_rate = 0.5, 0.02
        fit(model)
    close(wrapped.get_weights(), plain.get_weights())


def test_a_reloaded_lookahead_still_hears_its_inner_optimizer():
    outer = o.Lookahead.from_config(o.Lookahead(o.SGD(1.0, weight_decay=0.5)).get_config())
    outer.optimizer.exclude_from_weight_decay(var_names="w0")
    close(descend(outer, [1.0, 1.0], [[0.0, 0.0]]), [1.0, 0.5])
