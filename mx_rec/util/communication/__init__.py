"""Ascend mx_rec's import paths for the rank helpers. This package only re-exports."""

from mx_rec.util.communication.hccl_ops import get_rank_id, get_rank_size

__all__ = ["get_rank_id", "get_rank_size"]
