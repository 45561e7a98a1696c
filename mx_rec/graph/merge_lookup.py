"""Ascend mx_rec's import path for `do_merge_lookup`."""

from mx_rec.tf.pipeline.modifier import do_merge_lookup

__all__ = ["do_merge_lookup"]
