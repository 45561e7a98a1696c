"""Gradient descent for tables with `use_dynamic_expansion`."""

from mx_rec.tf.optimizers.builtin import CustomizedGradientDescentByAddr

__all__ = ["CustomizedGradientDescentByAddr", "create_hash_optimizer_by_addr"]

create_hash_optimizer_by_addr = CustomizedGradientDescentByAddr
