"""Session hooks."""

from typing import List

from mx_rec.tf.ops.table_variable import is_table_variable
from mx_rec.tf.types import Session, tf

from ...hccl import hccl_ops, ranks


class NPUBroadcastGlobalVariablesHook(tf.train.SessionRunHook):
    """A hook that copies the root's dense variables to every rank, after a session has been created.

    Args:
        root_rank: The rank that sends.
        index: Ignored.
    """

    def __init__(self, root_rank: int = 0, index: object = None) -> None:
        self._root_rank = root_rank

    def begin(self) -> None:
        candidates = tf.global_variables() if ranks.get_rank_size() > 1 else []
        variables = [
            variable
            for variable in candidates
            if variable.dtype.base_dtype != tf.string and not is_table_variable(variable)
        ]
        values = hccl_ops.broadcast(variables, self._root_rank)
        self._broadcast_op = tf.group([variable.assign(value) for variable, value in zip(variables, values)])

    def after_create_session(self, session: Session, coord: tf.train.Coordinator) -> None:
        session.run(self._broadcast_op)


class NPUCheckpointSaverHook(tf.train.CheckpointSaverHook):
    """TensorFlow's hook, with the same arguments. Its saver includes the tables."""


def npu_hooks_append(hooks_list: object = ()) -> List[tf.train.SessionRunHook]:
    """Appends an `NPUBroadcastGlobalVariablesHook` to `hooks_list`, and returns the list.

    Args:
        hooks_list: The list to modify in place. Any other value is replaced by an empty list.
    """
    hooks = hooks_list if isinstance(hooks_list, list) else []
    hooks.append(NPUBroadcastGlobalVariablesHook())
    return hooks
