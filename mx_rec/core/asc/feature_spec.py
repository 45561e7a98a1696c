"""Ascend mx_rec's import path for `FeatureSpec`."""

from mx_rec.tf.pipeline.feature_spec import FeatureSpec

__all__ = ["FeatureSpec"]
