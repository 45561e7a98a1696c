"""Lazy Adam for tables with `use_dynamic_expansion`."""

from mx_rec.tf.optimizers.builtin import CustomizedLazyAdamByAddress

__all__ = ["CustomizedLazyAdamByAddress", "create_hash_optimizer_by_address"]

create_hash_optimizer_by_address = CustomizedLazyAdamByAddress
