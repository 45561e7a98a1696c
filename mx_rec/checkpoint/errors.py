"""The errors of checkpoints and exports, and their translation from the file system's errors."""

import contextlib
from typing import Iterator

from mx_rec.common.log import logger


class CheckpointError(OSError, ValueError):
    """A checkpoint or an export could not be written, is damaged, or does not match the tables."""


class MissingBaseError(CheckpointError):
    """The checkpoint that a delta is based on does not exist."""


class DirectoryInUseError(CheckpointError):
    """Another live process holds the lock."""


def make_corruption_error(path: str, reason: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {reason}")


@contextlib.contextmanager
def translate_errors(path: str, action: str) -> Iterator[None]:
    """Converts an OSError to a CheckpointError with the message "could not <action> <path>: <reason>"."""
    try:
        yield
    except CheckpointError:
        raise
    except FileNotFoundError as error:
        raise CheckpointError(f"could not {action} {path}: it or its directory is missing") from error
    except OSError as error:
        raise CheckpointError(f"could not {action} {path}: {error}") from error


@contextlib.contextmanager
def log_cleanup_errors(directory: str) -> Iterator[None]:
    """Logs a file system error instead of raising it, so that a failed cleanup of `directory` fails no save."""
    try:
        with translate_errors(directory or ".", "delete old files in"):
            yield
    except CheckpointError as error:
        logger.warning("old checkpoint files were not deleted: %s", error)
