"""The public names of `mx_rec`. Importing this module loads TensorFlow."""

from mx_rec._version import __version__
from mx_rec.checkpoint.errors import CheckpointError
from mx_rec.config import BloomFilter, KeyLimit, ShowClick, TableNeeds
from mx_rec.distributed.launcher import get_rank_id, get_rank_size
from mx_rec.distributed.planner import plan_sharding
from mx_rec.optimizers import adagrad, adamw, ftrl, gradient_descent, lazy_adam, rowwise_adagrad
from mx_rec.tf.constants import ASCEND_GLOBAL_HASHTABLE_COLLECTION
from mx_rec.tf.context import ConfigInitializer
from mx_rec.tf.conversion.shard_embeddings import shard_embeddings
from mx_rec.tf.hooks import EvictHook, TensorBoardHook
from mx_rec.tf.host_pipeline_ops import set_threshold
from mx_rec.tf.initialize import init, terminate_config_initializer
from mx_rec.tf.lookup import sparse_lookup
from mx_rec.tf.monitor import Monitor
from mx_rec.tf.ops.dense_collectives import allreduce
from mx_rec.tf.ops.table_variable import is_table_variable
from mx_rec.tf.optimizers.distributed import DistributedOptimizer
from mx_rec.tf.pipeline.eager_prefetch import prefetch
from mx_rec.tf.pipeline.feature_binding import get_asc_insert_func
from mx_rec.tf.pipeline.feature_spec import FeatureSpec
from mx_rec.tf.pipeline.modifier import GraphModifierHook, modify_graph_and_start_emb_cache, start_asc_pipeline
from mx_rec.tf.saving.export import export_saved_model
from mx_rec.tf.saving.warm_start import warm_start
from mx_rec.tf.table_factory import create_table
from mx_rec.tf.table_scope import get_dense_and_sparse_variable

__all__ = [
    "ASCEND_GLOBAL_HASHTABLE_COLLECTION",
    "BloomFilter",
    "CheckpointError",
    "ConfigInitializer",
    "DistributedOptimizer",
    "EvictHook",
    "FeatureSpec",
    "GraphModifierHook",
    "KeyLimit",
    "Monitor",
    "ShowClick",
    "TableNeeds",
    "TensorBoardHook",
    "__version__",
    "adagrad",
    "adamw",
    "allreduce",
    "create_table",
    "export_saved_model",
    "ftrl",
    "get_asc_insert_func",
    "get_dense_and_sparse_variable",
    "get_rank_id",
    "get_rank_size",
    "gradient_descent",
    "init",
    "is_table_variable",
    "lazy_adam",
    "modify_graph_and_start_emb_cache",
    "plan_sharding",
    "prefetch",
    "rowwise_adagrad",
    "set_threshold",
    "shard_embeddings",
    "sparse_lookup",
    "start_asc_pipeline",
    "terminate_config_initializer",
    "version",
    "warm_start",
]


def version() -> str:
    """Returns the version of mx_rec."""
    return __version__
