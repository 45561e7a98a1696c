"""The ops that Ascend mx_rec's scripts reach through `import_host_pipeline_ops`."""

import sys
import weakref
from types import ModuleType
from typing import Optional

import numpy as np

from mx_rec.common.validation import check_integer, check_number, make_argument_error
from mx_rec.tf.constants import EVAL_CHANNEL_ID, TRAIN_CHANNEL_ID
from mx_rec.tf.context import ConfigInitializer
from mx_rec.tf.internals.graphs import is_eager_program
from mx_rec.tf.ops.bridge import OpBinding, OpCall, OpMode
from mx_rec.tf.ops.graph_state import get_graph_state
from mx_rec.tf.ops.op_builder import build_op
from mx_rec.tf.types import Operation, Tensor, TensorLike, tf


def import_host_pipeline_ops(so_pkg_name: str = "") -> ModuleType:
    """Returns a module with `return_timestamp`, `clear_channel` and `set_threshold`.

    Args:
        so_pkg_name: The name of Ascend mx_rec's op library. It has no effect.
    """
    return sys.modules[__name__]


def return_timestamp(_: Optional[TensorLike] = None) -> Tensor:
    """Returns the Unix time in seconds, as an int64 scalar. It ignores its argument."""
    return tf.cast(tf.timestamp(), tf.int64)


def clear_channel(channel_id: int) -> Operation:
    """Returns an op that does nothing, because each iterator has a separate batch count.

    Args:
        channel_id: 0 for training, or 1 for evaluation.
    """
    check_integer("channel_id", channel_id, TRAIN_CHANNEL_ID, EVAL_CHANNEL_ID)
    return tf.no_op("clear_channel")


def set_threshold(threshold: TensorLike, emb_name: str = "", ids_name: str = "") -> Operation:
    """Returns an op that sets the admission threshold of one table, or of all tables that have one.

    Args:
        threshold: A scalar. 0 freezes the access counts instead.
        emb_name: The name of the table. The default selects all tables.
        ids_name: Accepted for Ascend mx_rec's scripts; it has no effect.
    """
    runtime = ConfigInitializer.get_instance().runtime
    # Handlers are never freed, so this one must not keep the graph's tables alive.
    registry = weakref.proxy(runtime.eager_registry if is_eager_program() else get_graph_state().registry)

    def apply_threshold(call: OpCall) -> None:
        value = check_number("threshold", float(call.get_input(0, np.float64)[0]), -1)
        tables = [table for table in registry.get_tables().values() if table.has_admission]
        names = [table.table_name for table in tables]
        if emb_name and emb_name not in names:
            raise make_argument_error("emb_name", emb_name, f"a table with an admission threshold: {names}")
        for table in tables:
            if emb_name in ("", table.table_name):
                table.storage.key_metadata.set_threshold(value)
                table.history.checkpoint_prefix = None

    scalar = tf.reshape(tf.cast(threshold, tf.float64), [])
    return build_op("MxRecSetThreshold", OpMode.HANDLER, OpBinding(handler=apply_threshold), [scalar], [])
