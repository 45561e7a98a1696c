"""AdamW for tables."""

from mx_rec.tf.optimizers.builtin import CustomizedAdamW

__all__ = ["CustomizedAdamW", "create_hash_optimizer"]

create_hash_optimizer = CustomizedAdamW
