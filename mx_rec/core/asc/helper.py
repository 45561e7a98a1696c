"""Ascend mx_rec's import path for binding feature specs to a dataset."""

from mx_rec.tf.pipeline.feature_binding import get_asc_insert_func
from mx_rec.tf.pipeline.feature_spec import FeatureSpec

__all__ = ["FeatureSpec", "get_asc_insert_func"]
