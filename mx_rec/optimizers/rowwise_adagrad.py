"""Row-wise Adagrad for tables."""

from mx_rec.tf.optimizers.builtin import CustomizedRowwiseAdagrad

__all__ = ["CustomizedRowwiseAdagrad", "create_hash_optimizer"]

create_hash_optimizer = CustomizedRowwiseAdagrad
