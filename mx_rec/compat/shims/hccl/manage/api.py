from mx_rec.compat.shims.npu_bridge.hccl.ranks import (
    get_local_rank_id,
    get_local_rank_size,
    get_rank_id,
    get_rank_size,
)

__all__ = ["get_local_rank_id", "get_local_rank_size", "get_rank_id", "get_rank_size"]
