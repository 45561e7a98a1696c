"""HCCL's collectives, over MPI. `fusion` and `fusion_id` affect only speed on Ascend hardware, and are ignored."""

from typing import List

from mx_rec.common.validation import check_integer, make_argument_error
from mx_rec.tf.ops import dense_collectives
from mx_rec.tf.ops.table_variable import is_table_variable
from mx_rec.tf.types import Structure, Tensor, TensorLike, tf

from .ranks import WORLD_GROUP, check_group, get_rank_id, get_rank_size


def _check_rank_size(rank_size: int, group: str) -> int:
    if rank_size != get_rank_size(group):
        raise make_argument_error("rank_size", rank_size, f"the number of ranks, {get_rank_size(group)}")
    return rank_size


def _check_root_rank(root_rank: int, group: str) -> int:
    return check_integer("root_rank", root_rank, 0, get_rank_size(group) - 1)


def _set_static_shape(result: Tensor, source: Tensor, first_axis_factor: int) -> Tensor:
    """Returns `result` with the static shape of `source`, whose first axis is multiplied by `first_axis_factor`."""
    if source.shape.rank:
        length = tf.dimension_value(source.shape[0])
        result.set_shape([None if length is None else length * first_axis_factor, *source.shape[1:]])
    return result


def allreduce(
    tensor: TensorLike, reduction: str, fusion: int = 1, fusion_id: int = -1, group: str = WORLD_GROUP
) -> Tensor:
    """Returns the element-wise reduction of `tensor` over all ranks.

    Args:
        tensor: This rank's operand.
        reduction: "sum", "max", "min" or "prod".
        fusion: Ignored.
        fusion_id: Ignored.
        group: The communication group, which must be "hccl_world_group".
    """
    check_group(group)
    return dense_collectives.allreduce(tensor, reduction)


def reduce(
    tensor: TensorLike, reduction: str, root_rank: int, fusion: int = 0, fusion_id: int = -1, group: str = WORLD_GROUP
) -> Tensor:
    """Returns the element-wise reduction of `tensor` over all ranks.

    Args:
        tensor: This rank's operand.
        reduction: "sum", "max", "min" or "prod".
        root_rank: The rank that needs the result. The other ranks get it too.
        fusion: Ignored.
        fusion_id: Ignored.
        group: The communication group, which must be "hccl_world_group".
    """
    _check_root_rank(root_rank, group)
    return dense_collectives.allreduce(tensor, reduction)


def reduce_scatter(
    tensor: TensorLike, reduction: str, rank_size: int, group: str = WORLD_GROUP, fusion: int = 0, fusion_id: int = -1
) -> Tensor:
    """Returns this rank's slice of the reduction, which is split evenly along its first axis.

    Args:
        tensor: This rank's operand.
        reduction: "sum", "max", "min" or "prod".
        rank_size: The number of ranks.
        group: The communication group, which must be "hccl_world_group".
        fusion: Ignored.
        fusion_id: Ignored.
    """
    slices = tf.split(dense_collectives.allreduce(tensor, reduction), _check_rank_size(rank_size, group))
    return slices[get_rank_id(group)]


def allgather(
    tensor: TensorLike, rank_size: int, group: str = WORLD_GROUP, fusion: int = 0, fusion_id: int = -1
) -> Tensor:
    """Returns all ranks' tensors, concatenated along the first axis.

    Args:
        tensor: This rank's tensor.
        rank_size: The number of ranks.
        group: The communication group, which must be "hccl_world_group".
        fusion: Ignored.
        fusion_id: Ignored.
    """
    tensor = tf.convert_to_tensor(tensor)
    rank_count = _check_rank_size(rank_size, group)
    sent = tf.tile(tf.reshape(tensor, [-1]), [rank_count])
    received, _ = dense_collectives.all_to_all(sent, tf.fill([rank_count], tf.size(tensor)))
    return _set_static_shape(tf.reshape(received, tf.concat([[-1], tf.shape(tensor)[1:]], 0)), tensor, rank_count)


def broadcast(
    tensor: Structure, root_rank: int, fusion: int = 2, fusion_id: int = 0, group: str = WORLD_GROUP
) -> List[Tensor]:
    """Returns a list of the root's tensors. A table's variable is returned unchanged: its rows are sharded.

    Args:
        tensor: A tensor, or a list of tensors.
        root_rank: The rank that sends.
        fusion: Ignored.
        fusion_id: Ignored.
        group: The communication group, which must be "hccl_world_group".
    """
    rank_count = get_rank_size(group)
    is_root = _check_root_rank(root_rank, group) == get_rank_id(group)
    results = []
    for entry in tensor if isinstance(tensor, (list, tuple)) else [tensor]:
        if is_table_variable(entry):
            results.append(entry)
            continue
        value = tf.convert_to_tensor(entry)
        sent = tf.tile(tf.reshape(value, [-1]), [rank_count if is_root else 0])
        received, _ = dense_collectives.all_to_all(sent, tf.fill([rank_count], tf.size(value) * int(is_root)))
        results.append(_set_static_shape(tf.reshape(received, tf.shape(value)), value, 1))
    return results


def all_to_all_v(
    send_data: TensorLike,
    send_counts: TensorLike,
    send_displacements: TensorLike,
    recv_counts: TensorLike,
    recv_displacements: TensorLike,
    group: str = WORLD_GROUP,
) -> Tensor:
    """Sends a range of `send_data` to each rank, and returns the received values as a vector. Gaps are zeros.

    Args:
        send_data: The values to send. Counts and displacements refer to the flattened tensor.
        send_counts: The number of values for each rank.
        send_displacements: The offset in `send_data` of each rank's values.
        recv_counts: The number of values that each rank sends to this one.
        recv_displacements: The offset in the result of each rank's values.
        group: The communication group, which must be "hccl_world_group".
    """
    check_group(group)
    counts = tf.cast(send_counts, tf.int64)
    send_offsets = tf.cast(send_displacements, tf.int64)
    expected_counts = tf.cast(recv_counts, tf.int64)
    receive_offsets = tf.cast(recv_displacements, tf.int64)
    sent = tf.gather(tf.reshape(send_data, [-1]), tf.ragged.range(send_offsets, send_offsets + counts).flat_values)
    received, received_counts = dense_collectives.all_to_all(sent, counts)
    count_check = tf.assert_equal(received_counts, expected_counts, message="recv_counts is not what the ranks sent")
    with tf.control_dependencies([count_check]):
        positions = tf.identity(tf.ragged.range(receive_offsets, receive_offsets + expected_counts).flat_values)
    return tf.scatter_nd(positions[:, None], received, [tf.reduce_max(receive_offsets + expected_counts)])
