"""The rank helpers of Ascend mx_rec and `rec_sdk_common`. They need neither TensorFlow nor `init`."""

from mx_rec.distributed.launcher import get_node_group, get_rank_id, get_rank_size

__all__ = ["get_device_id", "get_local_rank_size", "get_min_device_id", "get_rank_id", "get_rank_size"]


def get_local_rank_size() -> int:
    """Returns the number of ranks on this node."""
    return get_node_group().size


def get_device_id() -> int:
    """Returns this rank's index among the ranks on its node."""
    return get_node_group().rank


def get_min_device_id() -> int:
    """Returns the lowest result of `get_device_id` on this node."""
    return 0
