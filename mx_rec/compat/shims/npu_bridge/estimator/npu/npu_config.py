"""Run and session configurations. Their device options are accepted and have no effect."""

import inspect
import types
from typing import Any, Optional

from mx_rec.common.validation import check_unknown_keywords
from mx_rec.tf.internals.estimators import get_estimator_class
from mx_rec.tf.types import tf

RunConfig = Any  # tf.estimator.RunConfig, which TensorFlow 2.16 removed

_BaseRunConfig = get_estimator_class("RunConfig")
_DEVICE_OPTIONS = frozenset(
    """
    HCCL_algorithm aoe_mode auto_tune_mode buffer_optimize compress_weight_conf debug_dir deterministic device_type
    distribute distribute_config dump_config dynamic_graph_execute_mode dynamic_input dynamic_input_config
    dynamic_inputs_shape_range enable_compress_weight enable_data_pre_proc enable_exception_dump
    enable_reduce_precision enable_scope_fusion_passes enable_small_channel experimental_config fusion_switch_file
    graph_memory_max_size graph_run_mode hccl_timeout hcom_multi_mode hcom_parallel horovod_mode
    is_tailing_optimization jit_compile local_device_list local_rank_id memory_config mix_compile_mode modify_mixlist
    op_compiler_cache_dir op_compiler_cache_mode op_debug_level op_execute_timeout op_precision_mode
    op_select_implmode op_wait_timeout optypelist_for_implmode precision_mode precision_mode_v2 profiling_config
    session_device_id soc_config stream_max_parallel_num variable_format_optimize variable_memory_max_size work_path
    """.split()  # noqa: SIM905
)


class DumpConfig(types.SimpleNamespace):
    """The settings for operator dumps. They are stored as attributes, and nothing is dumped.

    Args:
        enable_dump: Whether to dump.
        dump_path: The output directory.
        **others: Further settings.
    """

    def __init__(self, enable_dump: bool = False, dump_path: Optional[str] = None, **others: Any) -> None:
        super().__init__(enable_dump=enable_dump, dump_path=dump_path, **others)


class ProfilingConfig(types.SimpleNamespace):
    """The settings for device profiling. They are stored as attributes, and nothing is profiled.

    Args:
        enable_profiling: Whether to profile.
        profiling_options: The profiler's options.
    """

    def __init__(self, enable_profiling: bool = False, profiling_options: Optional[str] = None) -> None:
        super().__init__(enable_profiling=enable_profiling, profiling_options=profiling_options)


class NPURunConfig(_BaseRunConfig):  # type: ignore[valid-type, misc]
    """A `tf.estimator.RunConfig` that also accepts the device's options.

    Args:
        iterations_per_loop: Stored as an attribute. Each run of an Estimator is one step.
        **keywords: The arguments of `RunConfig`, and device options, which are only stored as attributes.
    """

    def __init__(self, iterations_per_loop: int = 1, **keywords: Any) -> None:
        base_parameters = inspect.signature(_BaseRunConfig.__init__).parameters
        options = {name: value for name, value in keywords.items() if name not in base_parameters}
        unknown = {name: value for name, value in options.items() if name not in _DEVICE_OPTIONS}
        check_unknown_keywords(_BaseRunConfig, unknown, {"iterations_per_loop": "iterations_per_loop"})
        super().__init__(**{name: value for name, value in keywords.items() if name in base_parameters})
        self.__dict__.update(options)
        self.iterations_per_loop = iterations_per_loop


def npu_config_proto(config_proto: Optional[tf.ConfigProto] = None) -> tf.ConfigProto:
    """Returns the session config with soft placement and the graph optimizer "NpuOptimizer", which TensorFlow skips.

    Args:
        config_proto: The config to modify in place. None creates one.
    """
    config = tf.ConfigProto() if config_proto is None else config_proto
    optimizers = config.graph_options.rewrite_options.custom_optimizers
    if "NpuOptimizer" not in [optimizer.name for optimizer in optimizers]:
        optimizers.add(name="NpuOptimizer")
    config.allow_soft_placement = True
    return config


def npu_run_config_init(run_config: Optional[RunConfig] = None) -> RunConfig:
    """Returns a copy of `run_config` whose session config has passed through `npu_config_proto`.

    Args:
        run_config: An Estimator's config. None selects the defaults.
    """
    config = _BaseRunConfig() if run_config is None else run_config
    return config.replace(session_config=npu_config_proto(config.session_config))
