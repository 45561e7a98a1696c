"""Sparse optimizers for TensorFlow."""
