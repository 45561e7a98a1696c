"""The names of `from npu_bridge.npu_init import *`. There is no `__all__`, because scripts also use `os` and `tf`."""

import os

from mx_rec.compat.tf1_api import tf1_module as tf
from mx_rec.tf.internals.classes import RewriterConfig

from .estimator import npu_ops
from .estimator.npu import npu_plugin, util
from .estimator.npu.npu_config import DumpConfig, NPURunConfig, ProfilingConfig, npu_config_proto, npu_run_config_init
from .estimator.npu.npu_estimator import NPUEstimator, NPUEstimatorSpec
from .estimator.npu.npu_hook import NPUBroadcastGlobalVariablesHook, NPUCheckpointSaverHook, npu_hooks_append
from .estimator.npu.npu_loss_scale_manager import ExponentialUpdateLossScaleManager, FixedLossScaleManager
from .estimator.npu.npu_loss_scale_optimizer import NPULossScaleOptimizer
from .estimator.npu.npu_optimizer import (
    NPUDistributedOptimizer,
    npu_allreduce,
    npu_distributed_optimizer_wrapper,
    npu_tf_optimizer,
)
from .estimator.npu_unary_ops import npu_unary_ops
from .hccl import hccl_ops
from .hccl.ranks import get_local_rank_id, get_local_rank_size, get_rank_id, get_rank_size
