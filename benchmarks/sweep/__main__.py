"""Prints the whole sweep, or the rows that match a pattern."""

import tensorflow as tf

from benchmarks.sweep import layers, optimizers, others

tf.get_logger().setLevel("ERROR")
for family in (layers, optimizers, others):
    family.main()
