"""Ascend mx_rec's import path for the eviction hook."""

from mx_rec.tf.hooks import EvictHook

__all__ = ["EvictHook"]
