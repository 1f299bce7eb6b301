"""The seam to JAX: those names of `on_tensorflow` that the portable families use."""
