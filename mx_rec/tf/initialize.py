"""Starts and terminates mx_rec in a TensorFlow program."""

import os
from typing import Any, Dict, Optional

from mx_rec.common.log import logger
from mx_rec.common.validation import INT64_MAX, INT64_MIN, check_flag, check_integer, check_unknown_keywords
from mx_rec.distributed.collectives import Allocator
from mx_rec.distributed.kernels.interop import BufferFunctions
from mx_rec.distributed.launcher import ProcessGroup
from mx_rec.distributed.topology import NodeTopology
from mx_rec.runtime.context import FrontEnd, Runtime, start_runtime
from mx_rec.tf.context import ConfigInitializer
from mx_rec.tf.devices import claim_device, parse_device
from mx_rec.tf.ops import bridge
from mx_rec.tf.ops.reducers import Reducer, create_reducer, parse_collectives
from mx_rec.tf.patches import patch_tensorflow


class _TensorFlowFrontEnd(FrontEnd):
    """The steps of the runtime's start-up that involve TensorFlow."""

    def __init__(self, requested_device: Optional[str], collectives: str) -> None:
        self._requested_device = requested_device
        self._collectives = collectives
        self.reducer: Optional[Reducer] = None

    def get_shared_settings(self) -> Dict[str, object]:
        return {"collectives": self._collectives}

    def select_device(self, world: ProcessGroup, node: NodeTopology) -> Optional[str]:
        os.environ.setdefault("ASCEND_DEVICE_ID", str(node.local_rank))
        self.reducer = create_reducer(self._collectives, world.rank, world.size)
        return claim_device(world, self._requested_device)

    def limit_thread_count(self, thread_count: int) -> None:
        for variable in ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"):
            os.environ.setdefault(variable, str(thread_count))

    def get_allocator(self) -> Allocator:
        # Exit handlers run in reverse order, and the communicator's must first release the ops that the bridge awaits.
        bridge.load_library()
        return bridge.allocate_array

    def get_buffer_functions(self) -> BufferFunctions:
        return bridge.get_buffer_functions()


def _check_optional_integer(name: str, value: object, low: int) -> Optional[int]:
    return None if value is None else check_integer(name, value, low, INT64_MAX)


def init(
    *,
    max_steps: int = -1,
    train_steps: int = -1,
    eval_steps: int = -1,
    save_steps: int = -1,
    use_dynamic: bool = True,
    use_dynamic_expansion: bool = False,
    if_load: bool = False,
    bind_cpu: bool = True,
    use_lccl: bool = False,
    is_incremental_checkpoint: bool = False,
    save_checkpoint_due_time: Optional[int] = None,
    save_delta_checkpoints_secs: Optional[int] = None,
    restore_model_version: Optional[int] = None,
    recent_key_count_threshold: int = 0,
    device: Optional[str] = None,
    seed: Optional[int] = None,
    collectives: Optional[str] = None,
    **unknown: Any,
) -> None:
    """Starts mx_rec and patches TensorFlow. Every rank calls it before it creates a table or a session.

    Args:
        max_steps: After the modifier, a training iterator ends after this many batches. -1 is no limit.
        train_steps: Accepted for Ascend mx_rec's scripts; it has no effect.
        eval_steps: Like `max_steps`, for an evaluation iterator.
        save_steps: Accepted for Ascend mx_rec's scripts; it has no effect.
        use_dynamic: Accepted for Ascend mx_rec's scripts; shapes are always dynamic.
        use_dynamic_expansion: Removes the tables' row budgets, and fills the by-address collections.
        if_load: Accepted for Ascend mx_rec's scripts; it has no effect.
        bind_cpu: Whether to pin each rank to its share of the machine's cores.
        use_lccl: Accepted for Ascend mx_rec's scripts; it has no effect.
        is_incremental_checkpoint: Whether tables track their changes, and a `CheckpointSaverHook` writes deltas.
        save_checkpoint_due_time: The seconds after which the hook's next checkpoint is a full one. By default it is
            once the deltas are as large as their base, or number 100.
        save_delta_checkpoints_secs: The maximum number of seconds between the hook's checkpoints.
        restore_model_version: Until the first save, a restore reads this global step instead of the one in its path.
        recent_key_count_threshold: A delta omits the keys that fewer training lookups have used since the last save.
            A restore loses their changes.
        device: "host", or the TensorFlow device on which rows are trained. The default is `MXREC_DEVICE`, or else a
            GPU if each rank has one to itself.
        seed: Determines the initial rows of all tables. It must be equal on all ranks. None means 0.
        collectives: The library that all-reduces dense tensors: "mpi", "horovod" or "hccl". The default is
            `MXREC_COLLECTIVES`, or else "hccl" if Huawei's npu_bridge is installed, and otherwise "mpi".
        **unknown: Ignored with a warning, unless a name resembles a parameter.

    Raises:
        OSError: If mx_rec is already running.
        ValueError: If an argument is invalid, or differs between ranks where it must not.
    """
    if ConfigInitializer.is_running():
        raise OSError("mx_rec.init() may be called only once until terminate_config_initializer()")
    check_unknown_keywords(init, unknown, ignored_names=["device_id"])
    config = ConfigInitializer()
    config.max_steps = max_steps
    config.train_steps = train_steps
    config.eval_steps = eval_steps
    config.save_steps = save_steps
    config.if_load = if_load
    config.use_dynamic_expansion = use_dynamic_expansion
    config.use_static = not check_flag("use_dynamic", use_dynamic)
    check_flag("use_lccl", use_lccl)
    config.is_incremental_checkpoint = check_flag("is_incremental_checkpoint", is_incremental_checkpoint)
    config.save_checkpoint_due_time = _check_optional_integer("save_checkpoint_due_time", save_checkpoint_due_time, 1)
    config.save_delta_checkpoints_secs = _check_optional_integer(
        "save_delta_checkpoints_secs", save_delta_checkpoints_secs, 1
    )
    config.restore_model_version = _check_optional_integer("restore_model_version", restore_model_version, 0)
    config.recent_key_count_threshold = check_integer("recent_key_count_threshold", recent_key_count_threshold, 0)
    seed = 0 if seed is None else check_integer("seed", seed, INT64_MIN, INT64_MAX)
    bind_cpu = check_flag("bind_cpu", bind_cpu)
    front_end = _TensorFlowFrontEnd(parse_device(device), parse_collectives(collectives))
    config.runtime = start_runtime(seed, bind_cpu, front_end)
    config.reducer = front_end.reducer
    ConfigInitializer._instance = config
    patch_tensorflow(config.runtime)
    if os.environ.get("USE_COMBINE_FAAE", "0") != "0":
        logger.warning("USE_COMBINE_FAAE has no effect: each table keeps separate admission counts")


def get_or_start_runtime() -> Runtime:
    """Returns the runtime. If `init` has never been called, it first starts one with host placement."""
    if ConfigInitializer._instance is None:
        init(device="host")
    return ConfigInitializer.get_instance().runtime


def terminate_config_initializer() -> None:
    """Frees the tables, and notifies the other ranks that this one has finished. Exiting does the same."""
    config = ConfigInitializer._instance
    if config is None or config.is_terminated:
        logger.warning("terminate_config_initializer() has nothing to do: mx_rec is not running")
        return
    config.is_terminated = True
    config.runtime.close()
