"""Ascend mx_rec's import path for creating tables and looking up rows."""

from mx_rec.tf.lookup import sparse_lookup
from mx_rec.tf.table_factory import create_table

__all__ = ["create_table", "sparse_lookup"]
