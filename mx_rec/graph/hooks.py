"""Ascend mx_rec's import path for the slicer hooks."""

from mx_rec.tf.pipeline.modifier import LookupSubgraphSlicerHook, OrphanLookupKeySlicerHook

__all__ = ["LookupSubgraphSlicerHook", "OrphanLookupKeySlicerHook"]
