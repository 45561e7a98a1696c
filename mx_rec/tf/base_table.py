"""The state that TensorFlow adds to a table. It imports no op builder, so that the op builders can import it."""

import abc
from typing import Callable, ClassVar, Dict, Hashable, List, Optional

from mx_rec.common.log import logger
from mx_rec.config import Sharding, TableConfig, TableNeeds
from mx_rec.runtime.context import Runtime
from mx_rec.runtime.registry import TableRegistry
from mx_rec.runtime.table import Table
from mx_rec.tf.internals.classes import PythonState
from mx_rec.tf.internals.eager import TrackableSaver
from mx_rec.tf.table_history import TableHistory
from mx_rec.tf.types import DType, Graph, Session, Structure, Variable, tf


class ObjectCheckpointer(abc.ABC):
    """The interface through which `tf.train.Checkpoint` saves and restores tables."""

    @abc.abstractmethod
    def serialize_table(self, table: "BaseTable") -> str:
        """Returns the marker that represents `table` in TensorFlow's checkpoint file."""

    @abc.abstractmethod
    def deserialize_table(self, table: "BaseTable", marker: bytes) -> None:
        """Restores `table` from the checkpoint that contains `marker`."""

    @abc.abstractmethod
    def save_objects(self, saver: TrackableSaver, prefix: object, write: Callable[[object], object]) -> object:
        """Saves the tables that are reachable from `saver`, and returns the result of `write`.

        Args:
            saver: The saver of the `tf.train.Checkpoint`.
            prefix: The program's `file_prefix`.
            write: Writes TensorFlow's part of the checkpoint at the prefix that it is passed.
        """

    @abc.abstractmethod
    def restore_objects(self, saver: TrackableSaver, prefix: Optional[str], read: Callable[[], object]) -> object:
        """Prepares the restore of the tables in a checkpoint, and returns the result of `read`.

        Args:
            saver: The saver of the `tf.train.Checkpoint`.
            prefix: The program's `save_path`.
            read: Restores TensorFlow's part of the checkpoint, and calls `deserialize_table` for each matched table.
        """

    @abc.abstractmethod
    def prune_checkpoints(self, prefixes: List[str]) -> None:
        """Deletes the table files of the checkpoints that a `CheckpointManager` has stopped tracking."""


class BaseTable(Table, PythonState):
    """A table that belongs to a TensorFlow graph or to an eager program.

    Attributes:
        graph: The graph that owns the table, or None in an eager program.
        history: The origin of its contents.
        eager_functions: The tf.functions that eager calls on the table have traced.
        assign_initial_rows: Called after each reset, if it is set.
        is_grad: Whether any lookup trains the rows.
        send_count: The value that was last passed to `sparse_lookup`.
    """

    object_checkpointer: ClassVar[ObjectCheckpointer]  # set by `init`

    def __init__(
        self,
        config: TableConfig,
        needs: TableNeeds,
        emb_initializer: object,
        runtime: Runtime,
        registry: TableRegistry,
        graph: Optional[Graph],
        use_dynamic_expansion: bool,
    ) -> None:
        self.graph = graph
        self.history = TableHistory(config.name)
        self.eager_functions: Dict[Hashable, Callable[..., Structure]] = {}
        self.assign_initial_rows: Optional[Callable[[], None]] = None
        self.row_dtype: DType = tf.as_dtype(config.row_dtype)
        self.value_dtype: DType = tf.as_dtype(config.value_dtype)

        # The attributes of a table in Ascend mx_rec.
        self.key_dtype: DType = tf.as_dtype(config.key_dtype)
        self.emb_initializer = emb_initializer
        self.init_param = config.init_param
        self.emb_size = config.dim
        self.embedding_size = tf.TensorShape([config.dim])
        self.is_save = config.is_save
        self.is_dp = config.sharding is Sharding.REPLICATED
        self.is_hbm = not config.capacities.host
        self.is_grad = False
        self.padding_keys = list(config.padding_keys)
        self.padding_keys_mask = bool(config.padding_keys)
        self.padding_keys_len: Optional[int] = None
        self.enable_merge = False  # it only selects the table's directory in a checkpoint of Ascend mx_rec
        self.send_count: Optional[int] = None

        # Last, because it registers the table. An eager program has no session that could hold a device cache.
        device = None if graph is None else runtime.device
        super().__init__(config, needs, runtime, registry, device, use_dynamic_expansion)

    @property
    @abc.abstractmethod
    def variable(self) -> Variable:
        """The table's handle, for gradients, optimizers, savers and initializers."""

    @property
    def slice_device_vocabulary_size(self) -> int:
        """This rank's share of `device_vocabulary_size`."""
        return self.local_capacities.device

    @property
    def slice_host_vocabulary_size(self) -> int:
        """This rank's share of `host_vocabulary_size`."""
        return self.local_capacities.host

    @property
    def slice_ssd_vocabulary_size(self) -> int:
        """This rank's share of `ssd_vocabulary_size`."""
        return self.local_capacities.ssd

    def serialize(self) -> str:
        """Returns the table's entry in a `tf.train.Checkpoint`: a marker that identifies the files with its rows."""
        return self.object_checkpointer.serialize_table(self)

    def deserialize(self, string_value: bytes) -> None:
        """Restores the table for a `tf.train.Checkpoint`.

        Args:
            string_value: The marker that `serialize` returned.
        """
        self.object_checkpointer.deserialize_table(self, string_value)

    def close(self) -> None:
        """Frees the rows now, without waiting for the garbage collector."""
        super().close()
        self.eager_functions.clear()

    def run_initializer(self, session: Session) -> None:
        """Resets a trained or restored table. Rows that were assigned before the first step are its initial value.

        Args:
            session: The session that runs the initializer of the table's variable.
        """
        self.history.is_initialized = True
        if not self.history.is_trained:
            return
        if self.history.has_initial_rows and self.assign_initial_rows is None:
            message = "the initializer empties the trained table %r; repeat assign() or warm_start() for its first rows"
            logger.warning(message, self.table_name)
        self.reset()
        self.history.record_replacement(session, None)
        if self.assign_initial_rows is not None:
            self.assign_initial_rows()

    def _accepts_assignment(self) -> bool:
        return not self.history.is_shared_read_only

    def _record_assignment(self) -> None:
        self.history.record_assignment()

    def _record_eviction(self) -> None:
        self.history.checkpoint_prefix = None
