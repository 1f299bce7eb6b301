"""What the families share. The modules named here are those of Keras's backend."""

from typing import TYPE_CHECKING

import keras

if TYPE_CHECKING or keras.backend.backend() == "tensorflow":
    from keras_nndl._core.on_tensorflow import kernel, primitives, replicas, seam
elif keras.backend.backend() == "jax":
    from keras_nndl._core.on_jax import kernel, primitives, replicas, seam
else:
    raise ImportError(
        f"keras_nndl needs Keras's TensorFlow or JAX backend, not '{keras.backend.backend()}'. "
        "Set KERAS_BACKEND=tensorflow before importing Keras."
    )

__all__ = ["kernel", "primitives", "replicas", "seam"]
