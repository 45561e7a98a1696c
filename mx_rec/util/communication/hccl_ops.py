"""Ascend mx_rec's import path for the rank helpers."""

from mx_rec.compat.rank_info import get_device_id, get_local_rank_size, get_min_device_id, get_rank_id, get_rank_size

__all__ = ["get_device_id", "get_local_rank_size", "get_min_device_id", "get_rank_id", "get_rank_size"]
