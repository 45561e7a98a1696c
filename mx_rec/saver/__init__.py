"""Ascend mx_rec's import paths for saving and restoring. This package only re-exports."""

from mx_rec.common.lazy_exports import define_lazy_exports

__all__, __getattr__, __dir__ = define_lazy_exports(
    __name__,
    {
        "export": ".sparse",
        "restore": "mx_rec.compat.patched_methods",
        "save": "mx_rec.compat.patched_methods",
    },
)
