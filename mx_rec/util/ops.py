"""Ascend mx_rec's import path for the ops of the host pipeline."""

from mx_rec.tf.host_pipeline_ops import clear_channel, import_host_pipeline_ops, return_timestamp, set_threshold

__all__ = ["clear_channel", "import_host_pipeline_ops", "return_timestamp", "set_threshold"]
