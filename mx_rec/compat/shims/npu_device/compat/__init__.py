from mx_rec.tf.types import tf


def enable_v1() -> None:
    """Disables eager execution."""
    tf.disable_eager_execution()
