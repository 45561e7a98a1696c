"""The TensorFlow methods that Ascend mx_rec replaces, and also exports as functions."""

from typing import Any, Optional

from mx_rec.tf.types import Session, Structure, tf


def save(saver: tf.train.Saver, *args: Any, **kwargs: Any) -> Optional[str]:
    """Calls `tf.compat.v1.train.Saver.save`, and returns the checkpoint's prefix.

    Args:
        saver: The saver.
        *args: The method's positional arguments.
        **kwargs: The method's keyword arguments.
    """
    return tf.train.Saver.save(saver, *args, **kwargs)


def restore(saver: tf.train.Saver, *args: Any, **kwargs: Any) -> None:
    """Calls `tf.compat.v1.train.Saver.restore`.

    Args:
        saver: The saver.
        *args: The method's positional arguments.
        **kwargs: The method's keyword arguments.
    """
    tf.train.Saver.restore(saver, *args, **kwargs)


def run(session: Session, *args: Any, **kwargs: Any) -> Structure:
    """Calls `tf.compat.v1.Session.run`, and returns the fetched values.

    Args:
        session: The session.
        *args: The method's positional arguments.
        **kwargs: The method's keyword arguments.
    """
    return tf.Session.run(session, *args, **kwargs)
