"""Adagrad for tables with `use_dynamic_expansion`."""

from mx_rec.tf.optimizers.builtin import CustomizedAdagradByAddress

__all__ = ["CustomizedAdagradByAddress", "create_hash_optimizer_by_address"]

create_hash_optimizer_by_address = CustomizedAdagradByAddress
