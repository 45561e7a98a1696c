"""Ascend mx_rec's import path for the graph modifier."""

from mx_rec.tf.pipeline.modifier import GraphModifierHook, modify_graph_and_start_emb_cache

__all__ = ["GraphModifierHook", "modify_graph_and_start_emb_cache"]
