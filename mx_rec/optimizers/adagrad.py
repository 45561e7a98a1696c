"""Adagrad for tables."""

from mx_rec.tf.optimizers.builtin import CustomizedAdagrad

__all__ = ["CustomizedAdagrad", "create_hash_optimizer"]

create_hash_optimizer = CustomizedAdagrad
