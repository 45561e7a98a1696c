"""The public import path of the class that `create_table` returns."""

from mx_rec.tf.table import Table

__all__ = ["Table"]
