"""Ascend mx_rec's import paths for initialization and helpers. This package only re-exports."""

from mx_rec.common.lazy_exports import define_lazy_exports

__all__, __getattr__, __dir__ = define_lazy_exports(
    __name__,
    {
        "ConfigInitializer": ".initialize",
        "communication": ".communication",
        "get_dense_and_sparse_variable": ".variable",
        "hccl_ops": ".tf_version_adapter",
        "import_host_pipeline_ops": ".ops",
        "init": ".initialize",
        "terminate_config_initializer": ".initialize",
    },
)
