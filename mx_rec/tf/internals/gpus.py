"""Restricts TensorFlow to one GPU: its eager context, and sessions, whose configs do not inherit that choice."""

import contextlib
from typing import Callable, List, Optional

from mx_rec.common.log import logger
from mx_rec.common.patching import wrap_method
from mx_rec.tf.types import Graph, Session, tf

# isort: split
from tensorflow.core.framework.device_attributes_pb2 import DeviceAttributes
from tensorflow.python.eager import context
from tensorflow.python.framework import device as device_module

_config = tf.config.experimental


class _GpuRestriction:
    """The state that `restrict_to_gpu` leaves for later sessions."""

    original_index: Optional[int] = None  # the n of the rank's GPU, "/GPU:n", before the others were hidden
    unhidden_gpu: Optional[int] = None  # the rank's GPU, if TensorFlow had started and could not hide the others
    is_shared = False  # whether other ranks use the same GPU


restriction = _GpuRestriction()


def get_visible_gpus() -> List[int]:
    """Returns the GPUs that TensorFlow may use, as indices into its physical GPUs."""
    visible_gpus = _config.get_visible_devices("GPU")
    return [index for index, gpu in enumerate(_config.list_physical_devices("GPU")) if gpu in visible_gpus]


def _set_visible_gpus(gpus: List[int]) -> None:
    physical_gpus = _config.list_physical_devices("GPU")
    _config.set_visible_devices([physical_gpus[gpu] for gpu in gpus], "GPU")


def restrict_to_gpu(gpu: int, is_shared: bool) -> None:
    """Hides the other GPUs, or if TensorFlow has created its devices already, makes `gpu` the default of eager ops.

    Args:
        gpu: An index into the physical GPUs.
        is_shared: Whether other processes use it too, so that this one must not allocate all of its memory.
    """
    visible_gpus = get_visible_gpus()
    restriction.is_shared = is_shared
    if restriction.original_index is None:
        restriction.original_index = visible_gpus.index(gpu)
    try:
        _set_visible_gpus([gpu])
    except RuntimeError:
        _select_without_hiding(gpu)
        return
    if len(visible_gpus) > 1:
        _retry_startup_without_hiding(gpu, visible_gpus)
    if is_shared:
        with contextlib.suppress(RuntimeError, ValueError):  # TensorFlow has started, or has a memory limit
            _config.set_memory_growth(_config.list_physical_devices("GPU")[gpu], True)


def _select_without_hiding(gpu: int) -> None:
    restriction.unhidden_gpu = gpu
    logger.warning(
        "TensorFlow created its devices before mx_rec.init(), so this rank uses GPU %d but may hold memory on the "
        "others too; call mx_rec.init() at the start of the program",
        gpu,
    )
    eager_context = context.context()
    if not eager_context.device_name:  # inside a tf.device scope the program assigns devices itself
        name = f"/job:localhost/replica:0/task:0/device:GPU:{get_visible_gpus().index(gpu)}"
        eager_context._set_device(name, device_module.DeviceSpec.from_string(name))


def _is_numbering_conflict(error: tf.errors.OpError) -> bool:
    return "being mapped to multiple" in error.message


def _retry_startup_without_hiding(gpu: int, visible_gpus: List[int]) -> None:
    """Handles an earlier `list_local_devices`, which fixes the GPUs' indices without updating the eager context."""
    eager_context = context.context()

    def start_context(original: Callable[[], None]) -> None:
        vars(eager_context).pop("ensure_initialized", None)
        try:
            original()
        except tf.errors.OpError as error:
            if not _is_numbering_conflict(error):
                raise
            _set_visible_gpus(visible_gpus)
            if restriction.is_shared:
                for physical_gpu in _config.get_visible_devices("GPU"):
                    _config.set_memory_growth(physical_gpu, True)  # the setting must be equal on all visible GPUs
            original()
            _select_without_hiding(gpu)

    wrap_method(eager_context, "ensure_initialized", start_context)


def _build_session_config(config: Optional[tf.ConfigProto]) -> tf.ConfigProto:
    result = tf.ConfigProto()
    result.CopyFrom(context.context().config if config is None else config)
    options = result.gpu_options
    if config is None or not options.visible_device_list:
        gpus = get_visible_gpus() if restriction.unhidden_gpu is None else [restriction.unhidden_gpu]
        options.visible_device_list = ",".join(map(str, gpus))
        if not gpus:
            result.device_count["GPU"] = 0
    if restriction.is_shared and not (options.per_process_gpu_memory_fraction or options.experimental.virtual_devices):
        options.allow_growth = True
    return result


def _uses_original_index(graph: Graph) -> bool:
    index = restriction.original_index
    return bool(index) and any(op.device.upper().endswith(f"GPU:{index}") for op in graph.get_operations())


def create_session(
    original: Callable[..., None],
    session: Session,
    target: str = "",
    graph: Optional[Graph] = None,
    config: Optional[tf.ConfigProto] = None,
) -> None:
    """Wraps a session's constructor, so that it uses the eager context's GPUs unless `config` lists others."""
    if target or not (config is None or isinstance(config, tf.ConfigProto)):
        original(session, target, graph, config)
        return
    config = _build_session_config(config)
    if _uses_original_index(graph if isinstance(graph, tf.Graph) else tf.get_default_graph()):
        config.allow_soft_placement = True  # which moves those ops to the same GPU under its new name, "/GPU:0"
    gpu_list = config.gpu_options.visible_device_list
    try:
        original(session, target, graph, config)
    except tf.errors.OpError as error:
        if not _is_numbering_conflict(error):
            raise
        raise RuntimeError(
            f"this session cannot use GPU {gpu_list}, because TensorFlow has already bound /GPU:0 to another GPU. "
            "Call mx_rec.init() before anything that creates devices (a session, an eager op, list_local_devices). "
            "To choose the GPU, call tf.config.experimental.set_visible_devices before init() instead of setting "
            "visible_device_list"
        ) from error
    if gpu_list and config.device_count.get("GPU") != 0:
        # If the eager context starts later, it must number the GPUs as this session does.
        with contextlib.suppress(RuntimeError):
            _set_visible_gpus([int(gpu) for gpu in gpu_list.split(",")])


def list_local_devices(
    original: Callable[..., List[DeviceAttributes]], session_config: Optional[tf.ConfigProto] = None
) -> List[DeviceAttributes]:
    """Wraps `list_local_devices`, so that it creates only the devices that a new session would use."""
    is_restricted = restriction.unhidden_gpu is None
    return original(_build_session_config(session_config) if is_restricted else session_config)
