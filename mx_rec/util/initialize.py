"""Ascend mx_rec's import path for initialization and the process-wide configuration."""

from mx_rec.tf.context import (
    ConfigInitializer,
    OptimizerConfig,
    SparseEmbedConfig,
    TrainParamsConfig,
    get_initializer,
    get_use_dynamic_expansion,
)
from mx_rec.tf.initialize import init, terminate_config_initializer

__all__ = [
    "ConfigInitializer",
    "OptimizerConfig",
    "SparseEmbedConfig",
    "TrainParamsConfig",
    "get_initializer",
    "get_use_dynamic_expansion",
    "init",
    "terminate_config_initializer",
]
