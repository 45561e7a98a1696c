"""`ConfigInitializer`, which holds the settings of `init`, and the configuration objects of Ascend mx_rec within it."""

from typing import Any, ClassVar, Optional, Set

from mx_rec.common.validation import check_flag, check_integer, check_string
from mx_rec.runtime.context import Runtime
from mx_rec.tf.base_table import BaseTable
from mx_rec.tf.constants import ASCEND_GLOBAL_HASHTABLE_COLLECTION, EVAL_CHANNEL_ID, TRAIN_CHANNEL_ID
from mx_rec.tf.internals.graphs import get_creation_index, is_eager_program
from mx_rec.tf.ops.graph_state import get_graph_state
from mx_rec.tf.ops.reducers import Reducer
from mx_rec.tf.pipeline.iterator_rewriter import IteratorRegistry
from mx_rec.tf.types import Operation, Optimizer, Structure, Variable

_STEP_COUNT_SETTINGS = ("max_steps", "train_steps", "eval_steps", "save_steps")
_FLAG_SETTINGS = ("if_load", "use_dynamic_expansion")


class _GraphSettings:
    """The graph component with the settings that apply to one graph."""

    def __init__(self) -> None:
        self.feature_modes: Set[bool] = set()  # the `is_training` values for which a dataset has features
        self.sparse_optimizer: Optional[Optimizer] = None


def _get_graph_settings() -> _GraphSettings:
    return get_graph_state().get_component(_GraphSettings)


class TrainParamsConfig:
    """The input pipelines of the default graph, by mode: training or evaluation."""

    def __init__(self) -> None:
        self.ascend_global_hashtable_collection = ASCEND_GLOBAL_HASHTABLE_COLLECTION

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value if name.startswith("_") else check_string(name, value, 255))

    def get_initializer(self, is_training: bool) -> Optional[Operation]:
        """Returns the initializer of the default graph's iterator for a mode. It is known after the modifier has run.

        Args:
            is_training: Selects the mode.

        Returns:
            The op, or None if that mode has no iterator with an initializer.

        Raises:
            ValueError: If the iterator has several initializers.
        """
        iterators = get_graph_state().get_component(IteratorRegistry).iterators.values()
        candidates = [iterator for iterator in iterators if is_training in iterator.modes and iterator.initializers]
        if not candidates:
            return None
        if len(candidates[-1].initializers) > 1:
            raise ValueError("the iterator has several initializers; run the one that make_initializer() returned")
        return candidates[-1].initializers[0]

    def get_target_batch(self, is_training: bool) -> Optional[Structure]:
        """Returns the result of the `get_next()` call that the default graph's latest lookup in a mode reads.

        Args:
            is_training: Selects the mode.

        Returns:
            The batch, or None if no lookup in that mode reads an iterator.
        """
        state = get_graph_state()
        batches = state.get_component(IteratorRegistry).batches
        for lookup in reversed([lookup for lookup in state.lookups.values() if lookup.is_train == is_training]):
            get_next_op = min(state.find_get_next_ops([lookup.ids]), key=get_creation_index, default=None)
            if get_next_op is None:
                continue
            if get_next_op not in batches:
                raise RuntimeError("get_target_batch() knows only the batches of get_next() calls after init()")
            return batches[get_next_op]
        return None

    def insert_training_mode_channel_id(self, is_training: bool) -> None:
        """Records that a dataset of the default graph has features for a mode.

        Args:
            is_training: Selects the mode.
        """
        _get_graph_settings().feature_modes.add(is_training)

    def get_training_mode_channel_id(self, is_training: bool) -> Optional[int]:
        """Returns the channel of a mode, or None until the default graph has a lookup or features in that mode.

        Args:
            is_training: Selects the mode.
        """
        lookup_modes = {lookup.is_train for lookup in get_graph_state().lookups.values()}
        if is_training not in lookup_modes | _get_graph_settings().feature_modes:
            return None
        return TRAIN_CHANNEL_ID if is_training else EVAL_CHANNEL_ID


class SparseEmbedConfig:
    """The access to tables that custom optimizers need."""

    def get_table_instance(self, key: Variable) -> BaseTable:
        """Returns the table of a variable.

        Args:
            key: A table's variable, or the variable that a custom optimizer is passed in its place.
        """
        if not hasattr(key, "table"):
            raise KeyError(f"{key!r} is not the variable of a table")
        return key.table

    def get_table_instance_by_name(self, table_name: str) -> BaseTable:
        """Returns a table of the default graph.

        Args:
            table_name: The `name` that `create_table` was passed.
        """
        tables = get_graph_state().tables
        if table_name not in tables:
            raise KeyError(f"the default graph has no table {table_name!r}; its tables are {list(tables)}")
        return tables[table_name].table

    def insert_removing_var_list(self, var_name: str) -> None:
        """Does nothing, because a table's optimizer state is never in the dense checkpoint."""


class OptimizerConfig:
    """The access to the current sparse optimizer."""

    _eager_optimizer: Optional[Optimizer] = None

    @property
    def optimizer_instance(self) -> Optional[Optimizer]:
        """The newest sparse optimizer. It is stored in the default graph, which it could otherwise keep alive."""
        return self._eager_optimizer if is_eager_program() else _get_graph_settings().sparse_optimizer

    @optimizer_instance.setter
    def optimizer_instance(self, optimizer: Optimizer) -> None:
        if is_eager_program():
            self._eager_optimizer = optimizer
        else:
            _get_graph_settings().sparse_optimizer = optimizer

    def set_optimizer_for_table(self, table_name: str, optimizer_name: str, optimizer_dict: object, **_: Any) -> None:
        """Does nothing, because all slots that an optimizer creates are stored and saved with the table."""


class ConfigInitializer:
    """The settings of `init`, under the names of its arguments. `get_instance()` returns the current instance."""

    _instance: ClassVar[Optional["ConfigInitializer"]] = None

    runtime: Runtime
    reducer: Optional[Reducer]  # all-reduces dense tensors, unless the communicator does
    max_steps: int
    train_steps: int
    eval_steps: int
    save_steps: int
    if_load: bool
    use_static: bool
    use_dynamic_expansion: bool
    is_incremental_checkpoint: bool
    save_checkpoint_due_time: Optional[int]
    save_delta_checkpoints_secs: Optional[int]
    restore_model_version: Optional[int]
    recent_key_count_threshold: int

    def __init__(self) -> None:
        self.modify_graph = False
        self.is_terminated = False
        self.train_params_config = TrainParamsConfig()
        self.optimizer_config = OptimizerConfig()
        self.sparse_embed_config = SparseEmbedConfig()

    def __setattr__(self, name: str, value: object) -> None:
        if name in _STEP_COUNT_SETTINGS:
            value = check_integer(name, value, -1)
        elif name in _FLAG_SETTINGS:
            value = check_flag(name, value)
        super().__setattr__(name, value)

    @property
    def device(self) -> Optional[str]:
        """The device that caches the rows of graph tables, or None for host placement."""
        return self.runtime.device

    @classmethod
    def is_running(cls) -> bool:
        """Returns whether `init` has been called, and `terminate_config_initializer` has not been called since."""
        return cls._instance is not None and not cls._instance.is_terminated

    @classmethod
    def get_instance(cls) -> "ConfigInitializer":
        """Returns the settings of the latest `init`.

        Raises:
            OSError: Before `init`, and after `terminate_config_initializer`.
        """
        if cls._instance is None:
            raise OSError("call mx_rec.init() first")
        if cls._instance.is_terminated:
            raise OSError("mx_rec was used after terminate_config_initializer()")
        return cls._instance


def get_initializer(is_training: bool) -> Optional[Operation]:
    """Returns `TrainParamsConfig.get_initializer(is_training)` of the current settings."""
    return ConfigInitializer.get_instance().train_params_config.get_initializer(is_training)


def get_use_dynamic_expansion() -> bool:
    """Returns the `use_dynamic_expansion` of the current settings."""
    return ConfigInitializer.get_instance().use_dynamic_expansion
