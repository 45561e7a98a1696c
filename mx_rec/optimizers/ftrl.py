"""FTRL for tables."""

from mx_rec.tf.optimizers.builtin import CustomizedFtrl

__all__ = ["CustomizedFtrl", "create_hash_optimizer"]

create_hash_optimizer = CustomizedFtrl
