"""The seam to TensorFlow. Formulas elsewhere are plain `keras.ops`."""
