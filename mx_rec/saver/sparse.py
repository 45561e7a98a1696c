"""Ascend mx_rec's import path for exporting the rows of the last checkpoint."""

from mx_rec.tf.saving.ascend_export import export

__all__ = ["export"]
