"""Tracks the origin of a table's contents, for the variable initializer and for the checks around a restore."""

import weakref
from typing import Optional

from mx_rec.tf.internals.sessions import is_session_open
from mx_rec.tf.types import Session, tf


class TableHistory:
    """The record of the runs, assignments and restores that have determined a table's contents.

    Attributes:
        is_trained: Whether the variable initializer must reset the table.
        is_initialized: Whether the variable initializer, a restore or an assignment has run.
        has_initial_rows: Whether `assign` or `warm_start` has set rows before the first step.
        is_shared_read_only: Whether another graph is being built on the table. A restore would replace that graph's
            initial rows.
        checkpoint_prefix: The absolute prefix of the checkpoint that the contents equal, if any.
        skipped_checkpoint: The checkpoint whose restore has left the table without rows, if any.
    """

    def __init__(self, table_name: str) -> None:
        self._table_name = table_name
        self.is_trained = False
        self.is_initialized = False
        self.has_initial_rows = False
        self.is_shared_read_only = False
        self.checkpoint_prefix: Optional[str] = None
        self.skipped_checkpoint: Optional[str] = None
        self._failed_checkpoint: Optional[str] = None  # whose restore has failed after emptying the table
        self._training_sessions: weakref.WeakSet[Session] = weakref.WeakSet()
        self._last_training_session: Optional[weakref.ref[Session]] = None
        # Open sessions whose trained rows another session has replaced, with the checkpoint that equalled those rows.
        self._stale_sessions: weakref.WeakKeyDictionary[Session, Optional[str]] = weakref.WeakKeyDictionary()

    def _is_last_training_session(self, session: Session) -> bool:
        """Returns whether `session` has trained the table last, with no restore or reset since."""
        return self._last_training_session is not None and self._last_training_session() is session

    def record_training(self, session: Session) -> None:
        self.is_trained = True
        self.checkpoint_prefix = None
        self.skipped_checkpoint = None
        if not self._is_last_training_session(session):  # this runs for each table in each step
            self._last_training_session = weakref.ref(session)
            self._training_sessions.add(session)
            self._stale_sessions.pop(session, None)

    def record_assignment(self) -> None:
        self.is_initialized = True
        self.has_initial_rows |= not self.is_trained
        self.checkpoint_prefix = None
        self.skipped_checkpoint = None

    def record_warm_start(self) -> None:
        self.is_trained = False
        self._failed_checkpoint = None
        self.record_assignment()

    def record_failed_restore(self, checkpoint_prefix: str) -> None:
        self.is_trained = True  # so that the variable initializer resets the table
        self.checkpoint_prefix = None
        self._failed_checkpoint = checkpoint_prefix

    def record_replacement(self, session: Session, checkpoint_prefix: Optional[str]) -> None:
        """Records that `session` has restored the table from `checkpoint_prefix`, or with None has reset it."""
        for training_session in filter(is_session_open, self._training_sessions):
            self._stale_sessions[training_session] = self.checkpoint_prefix
        self._training_sessions.clear()
        self._last_training_session = None
        self._stale_sessions.pop(session, None)
        self.is_trained = checkpoint_prefix is not None
        self.is_initialized = True
        self.has_initial_rows = False
        self.checkpoint_prefix = checkpoint_prefix
        self.skipped_checkpoint = None
        self._failed_checkpoint = None

    @property
    def needs_initialization(self) -> bool:
        """Whether a restore has skipped the table, and nothing has initialized it."""
        return self.skipped_checkpoint is not None and not self.is_initialized

    def _is_session_stale(self, session: Session) -> bool:
        if self._is_last_training_session(session) or session not in self._stale_sessions:
            return False
        return self.checkpoint_prefix is None or self._stale_sessions[session] != self.checkpoint_prefix

    def check_eager_lookup(self, is_train: bool, has_rows: bool) -> None:
        """Raises for the evaluation of an empty eager table that a restore has skipped. Training it is allowed."""
        if is_train or has_rows:
            self.skipped_checkpoint = None
        elif self.skipped_checkpoint is not None:
            message = (
                f"table {self._table_name!r} has no rows, because the checkpoint {self.skipped_checkpoint} has no "
                "table at the same object path. Restore a checkpoint that has it, call mx_rec.warm_start, or train it "
                "first"
            )
            raise tf.errors.FailedPreconditionError(None, None, message)

    def check_access(self, session: Session, accepts_empty: bool) -> None:
        """Raises if the table's rows do not belong to the dense variables of `session`.

        With `accepts_empty`, as for training, a table that a restore has skipped may start from its initializer.
        """
        if self._failed_checkpoint is not None:
            message = (
                f"table {self._table_name!r} has no rows, because the restore of {self._failed_checkpoint} failed. "
                "Restore again, or run table.variable.initializer"
            )
            raise tf.errors.FailedPreconditionError(None, None, message)
        if self._is_session_stale(session):
            raise RuntimeError(
                f"another session of the same graph has restored or initialized table {self._table_name!r} since this "
                "session trained it. The sessions of a graph share its tables: restore a checkpoint in this session "
                "to continue, and evaluate other checkpoints in a separate graph"
            )
        if self.skipped_checkpoint is not None and not (accepts_empty and self.is_initialized):
            message = (
                f"table {self._table_name!r} has no rows, because the Saver that restored {self.skipped_checkpoint} "
                "does not cover it. Add table.variable to its var_list or call mx_rec.warm_start; to train the table "
                "from scratch, run table.variable.initializer first"
            )
            raise tf.errors.FailedPreconditionError(None, None, message)
