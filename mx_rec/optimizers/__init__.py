"""Ascend mx_rec's import paths for the sparse optimizers. This package only re-exports."""

from mx_rec.common.lazy_exports import define_lazy_exports

__all__, __getattr__, __dir__ = define_lazy_exports(
    __name__,
    {
        "create_hash_optimizer": ".lazy_adam",
        "create_hash_optimizer_by_addr": ".gradient_descent_by_addr",
        "create_hash_optimizer_by_address": ".lazy_adam_by_addr",
    },
)
