"""HCCL's rank queries. The only group is the one of all ranks."""

from mx_rec.common.validation import check_choice
from mx_rec.distributed import launcher

WORLD_GROUP = "hccl_world_group"


def check_group(group: str) -> None:
    check_choice("group", group, [WORLD_GROUP])


def get_rank_id(group: str = WORLD_GROUP) -> int:
    """Returns this process's rank.

    Args:
        group: The communication group, which must be "hccl_world_group".
    """
    check_group(group)
    return launcher.get_rank_id()


def get_rank_size(group: str = WORLD_GROUP) -> int:
    """Returns the number of ranks.

    Args:
        group: The communication group, which must be "hccl_world_group".
    """
    check_group(group)
    return launcher.get_rank_size()


def get_local_rank_id(group: str = WORLD_GROUP) -> int:
    """Returns this rank's index among the ranks on its node.

    Args:
        group: The communication group, which must be "hccl_world_group".
    """
    check_group(group)
    return launcher.get_node_group().rank


def get_local_rank_size(group: str = WORLD_GROUP) -> int:
    """Returns the number of ranks on this node.

    Args:
        group: The communication group, which must be "hccl_world_group".
    """
    check_group(group)
    return launcher.get_node_group().size
