"""Restores TensorFlow tables: the neutral restore, plus table history and the merged tables of Ascend mx_rec."""

from typing import Callable, Mapping, Optional, Tuple, TypeVar

from mx_rec.checkpoint import restore
from mx_rec.checkpoint.discovery import open_checkpoint
from mx_rec.checkpoint.paths import CheckpointPath
from mx_rec.checkpoint.rank_group import RankGroup
from mx_rec.checkpoint.reader import Checkpoint
from mx_rec.tf.base_table import BaseTable
from mx_rec.tf.table_scope import get_graph_tables

_AnyTable = TypeVar("_AnyTable", bound=BaseTable)


def _get_merge_key(table: BaseTable) -> Tuple[object, ...]:
    """Returns the settings that are equal for the tables that Ascend mx_rec merges."""
    return (
        table.key_dtype,
        table.emb_size,
        type(table.emb_initializer),
        table.init_param,
        table.is_save,
        table.is_dp,
        table.config.all2all_gradients_op,
        table.padding_keys_mask,
    )


def _add_merged_tables(checkpoint: Checkpoint, saved_names: Mapping[_AnyTable, str]) -> Checkpoint:
    """Returns the checkpoint with each merged table's group also under that table's name in `saved_names`.

    Ascend mx_rec saves each group of tables with `enable_merge=True` as one table.
    """
    saved_tables = dict(checkpoint.tables)
    for table, name in saved_names.items():
        if checkpoint.id is None and table.enable_merge and table.graph is not None and name not in saved_tables:
            merged_tables = [other for other in get_graph_tables(table.graph).values() if other.enable_merge]
            merge_keys = list(dict.fromkeys(map(_get_merge_key, merged_tables)))  # in order of creation
            group_name = f"mergeable_table_{merge_keys.index(_get_merge_key(table))}"
            if group_name in saved_tables:
                saved_tables[name] = saved_tables[group_name]
    return checkpoint._replace(tables=saved_tables)


def restore_tables(
    ranks: RankGroup,
    path: CheckpointPath,
    saved_names: Mapping[_AnyTable, str],
    restore_dense: Optional[Callable[[Checkpoint], None]] = None,
    is_warm_start: bool = False,
    is_path_shared: bool = True,
) -> Checkpoint:
    """Calls `mx_rec.checkpoint.restore.restore_tables`, which describes the arguments."""
    return restore.restore_tables(
        ranks,
        path,
        saved_names,
        restore_dense,
        is_warm_start,
        is_path_shared,
        open_function=lambda path: _add_merged_tables(open_checkpoint(path), saved_names),
        on_table_cleared=lambda table: table.history.record_failed_restore(path.prefix),
    )
