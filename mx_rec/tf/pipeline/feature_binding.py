"""`get_asc_insert_func`, which binds FeatureSpecs or table names to the columns of a dataset."""

from typing import Any, Callable, List, Optional, Sequence, Tuple, Union

from mx_rec.common.validation import check_flag, check_integer, check_unknown_keywords, make_argument_error
from mx_rec.tf.context import ConfigInitializer
from mx_rec.tf.pipeline.column_tags import ColumnTag, tag_column
from mx_rec.tf.pipeline.feature_spec import (
    FeatureSpec,
    get_table_tag_name,
    normalize_table_name,
    starts_with_features,
)
from mx_rec.tf.types import Structure, Tensor, tf

# Takes a dataset element, and returns the columns to tag as (tag name, column) pairs.
_ColumnSelector = Callable[[Structure], List[Tuple[str, Tensor]]]


def _create_spec_selector(tgt_key_specs: object, is_training: bool) -> _ColumnSelector:
    specs: List[Any] = list(tgt_key_specs) if isinstance(tgt_key_specs, (list, tuple)) else [tgt_key_specs]
    if not specs or not all(isinstance(spec, FeatureSpec) for spec in specs):
        raise make_argument_error("tgt_key_specs", tgt_key_specs, "a FeatureSpec or a list of them")
    for spec in specs:
        spec.bound_modes.add(is_training)

    def select_columns(element: Structure) -> List[Tuple[str, Tensor]]:
        columns = []
        for spec in specs:
            column = spec.get_column(element)
            if column is not None:
                columns.append((spec.tag_name, column))
            elif spec.is_timestamp:
                raise KeyError(f"the dataset has no column {spec.index_key!r} for the timestamps")
        return columns

    return select_columns


def _create_index_selector(indices: object, table_names: object) -> _ColumnSelector:
    if not (
        isinstance(indices, (list, tuple))
        and isinstance(table_names, (list, tuple))
        and len(indices) == len(table_names)
    ):
        raise ValueError("pass either tgt_key_specs, or args_index_list and table_names as lists of equal length")
    names = [normalize_table_name("table_names", name) for name in table_names]
    tag_names = [get_table_tag_name(name, is_only_column=names.count(name) == 1) for name in names]

    def select_columns(element: Structure) -> List[Tuple[str, Tensor]]:
        flat_element = tf.nest.flatten(element)
        columns = [flat_element[check_integer("args_index_list", index, 0, len(flat_element) - 1)] for index in indices]
        return list(zip(tag_names, columns))

    return select_columns


def _append_dummy_tensor(element: Structure) -> Structure:
    """Adds a tensor to the features as Ascend mx_rec does, because scripts that unpack a tuple expect it."""
    if starts_with_features(element):
        return (_append_dummy_tensor(element[0]), *element[1:])
    if isinstance(element, dict):
        return {**element, f"{max(element)}_read_emb_key": tf.constant(0)}
    columns = element if isinstance(element, (tuple, list)) else [element]
    return (*columns, tf.constant(0))


def get_asc_insert_func(
    tgt_key_specs: Union[FeatureSpec, Sequence[FeatureSpec], None] = None,
    args_index_list: Optional[Sequence[int]] = None,
    table_names: Optional[Sequence[str]] = None,
    *,
    is_training: bool = True,
    dump_graph: bool = False,
    **unknown: Any,
) -> Callable[..., Structure]:
    """Returns a function for `Dataset.map` that binds columns to specs or tables, and adds one dummy tensor.

    Args:
        tgt_key_specs: A FeatureSpec or a list of them. Pass either this, or `args_index_list` and `table_names`.
        args_index_list: The indices of the id columns in the flattened element.
        table_names: The table of each column in `args_index_list`.
        is_training: Whether the dataset is for training lookups.
        dump_graph: Accepted for compatibility with Ascend mx_rec, and ignored.
        **unknown: A misspelled parameter raises ValueError. Other keywords are ignored with a warning.
    """
    config = ConfigInitializer.get_instance()
    check_unknown_keywords(get_asc_insert_func, unknown, {"is_train": "is_training"})
    is_training = check_flag("is_training", is_training)
    check_flag("dump_graph", dump_graph)
    if tgt_key_specs is None:
        select_columns = _create_index_selector(args_index_list, table_names)
    elif args_index_list is None and table_names is None:
        select_columns = _create_spec_selector(tgt_key_specs, is_training)
    else:
        raise ValueError("pass either tgt_key_specs, or args_index_list and table_names, but not both")

    def bind_columns(*components: Structure) -> Structure:
        config.train_params_config.insert_training_mode_channel_id(is_training)
        element = components[0] if len(components) == 1 else components
        replacements = {id(column): column for column in tf.nest.flatten(element)}
        for tag_name, column in select_columns(element):
            if not isinstance(column, tf.Tensor):
                raise make_argument_error("the column of a FeatureSpec", column, "a dense tensor (pad with -1)")
            replacements[id(column)] = tag_column(replacements[id(column)], ColumnTag(tag_name, is_training))
        return _append_dummy_tensor(tf.nest.map_structure(lambda column: replacements[id(column)], element))

    map_function: Callable[..., Structure] = tf.autograph.experimental.do_not_convert()(bind_columns)
    return map_function
