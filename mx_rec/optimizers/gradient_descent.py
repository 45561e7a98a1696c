"""Gradient descent for tables."""

from mx_rec.tf.optimizers.builtin import CustomizedGradientDescent

__all__ = ["CustomizedGradientDescent", "create_hash_optimizer"]

create_hash_optimizer = CustomizedGradientDescent
