"""Ascend mx_rec's import paths for tables and lookups. This package only re-exports."""

from mx_rec.common.lazy_exports import define_lazy_exports

__all__, __getattr__, __dir__ = define_lazy_exports(
    __name__,
    {
        "EvictHook": ".feature_process",
        "create_table": ".embedding",
        "sparse_lookup": ".embedding",
    },
)
