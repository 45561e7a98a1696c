"""Ascend mx_rec's import path for listing dense and sparse variables."""

from mx_rec.tf.table_scope import get_dense_and_sparse_variable

__all__ = ["get_dense_and_sparse_variable"]
