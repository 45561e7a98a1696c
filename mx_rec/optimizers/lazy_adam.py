"""Lazy Adam for tables."""

from mx_rec.tf.optimizers.builtin import CustomizedLazyAdam

__all__ = ["CustomizedLazyAdam", "create_hash_optimizer"]

create_hash_optimizer = CustomizedLazyAdam
