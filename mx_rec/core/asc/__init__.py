"""Ascend mx_rec's import paths for FeatureSpec mode. This package only re-exports."""

from mx_rec.common.lazy_exports import define_lazy_exports

__all__, __getattr__, __dir__ = define_lazy_exports(
    __name__,
    {
        "FeatureSpec": ".feature_spec",
        "get_asc_insert_func": ".helper",
        "get_restore_vector_second": "mx_rec.tf.optimizers.custom",
        "get_unique_keys": "mx_rec.tf.optimizers.custom",
        "start_asc_pipeline": ".manager",
    },
)
