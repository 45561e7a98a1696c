"""Ascend mx_rec's import path for starting the host pipeline in FeatureSpec mode."""

from mx_rec.tf.pipeline.modifier import start_asc_pipeline

__all__ = ["start_asc_pipeline"]
