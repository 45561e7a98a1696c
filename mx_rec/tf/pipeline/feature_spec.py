"""`FeatureSpec`, with which a lookup names a dataset column instead of a tensor, and the search for that column."""

import itertools
from typing import Dict, Optional, Set, Tuple, Union

from mx_rec.common.validation import check_flag, check_integer, check_string, make_argument_error
from mx_rec.config import parse_thresholds
from mx_rec.tf.internals.graphs import flatten_tensors, get_creation_index
from mx_rec.tf.ops.graph_state import get_graph_state
from mx_rec.tf.pipeline.column_tags import ColumnTag, find_tagged_columns
from mx_rec.tf.pipeline.iterator_rewriter import IteratorRegistry
from mx_rec.tf.types import Operation, Structure, Tensor, tf

_TIMESTAMP_TAG_NAME = "timestamp"
_MAX_NAME_LENGTH = 255

_spec_ids = itertools.count()


class FeatureSpec:
    """A column of ids for one table, or the column of timestamps. `get_asc_insert_func` binds it to a dataset.

    Args:
        name: The spec's name, and the default of `table_name` and `index_key`.
        table_name: The name of the table that the ids are for.
        index_key: The column's key in a dict element, or its index in a tuple element.
        access_threshold: The access count at which a key is admitted. None or -1 admits every key.
        eviction_threshold: The time without access after which a key is evicted. None or -1 evicts no key.
        is_timestamp: Whether the column contains timestamps instead of ids.
        batch_size: The initial value of the attribute `batch_size`, which a lookup sets from the column's shape.
        faae_coefficient: The amount that each access adds to a key's access count.
        feat_count: Accepted for compatibility with Ascend mx_rec, and ignored.
    """

    def __init__(
        self,
        name: str,
        table_name: Optional[str] = None,
        index_key: Union[str, int, None] = None,
        access_threshold: Optional[int] = None,
        eviction_threshold: Optional[int] = None,
        is_timestamp: Optional[bool] = None,
        batch_size: Optional[int] = None,
        faae_coefficient: int = 1,
        feat_count: Optional[int] = None,
    ) -> None:
        spec_id = next(_spec_ids)
        self.name = f"{check_string('name', name, _MAX_NAME_LENGTH)}_{spec_id}"
        self.table_name = normalize_table_name("table_name", name if table_name is None else table_name)
        self.index_key = name if index_key is None else index_key
        if not isinstance(self.index_key, str):
            check_integer("index_key", index_key, 0)
        self.is_timestamp = is_timestamp is not None and check_flag("is_timestamp", is_timestamp)
        self.batch_size = None if batch_size is None else check_integer("batch_size", batch_size, 1)
        self.access_threshold = access_threshold
        self.eviction_threshold = eviction_threshold
        self.faae_coefficient = faae_coefficient
        parse_thresholds(self.thresholds)
        self.bound_modes: Set[bool] = set()  # the `is_training` values with which `get_asc_insert_func` has bound it
        self.tag_name = _TIMESTAMP_TAG_NAME if self.is_timestamp else f"spec_{spec_id}"

    def __repr__(self) -> str:
        return f"<FeatureSpec {self.name!r} of column {self.index_key!r}, for table {self.table_name!r}>"

    @property
    def thresholds(self) -> Dict[str, Optional[int]]:
        """The spec's policy, in the form of `sparse_lookup`'s `access_and_evict_config`."""
        return {
            "access_threshold": self.access_threshold,
            "eviction_threshold": self.eviction_threshold,
            "faae_coefficient": self.faae_coefficient,
        }

    def get_column(self, element: Structure) -> Optional[Tensor]:
        """Returns the column that `index_key` selects, or None if there is none.

        Args:
            element: The features, or a tuple that starts with them, as the element of an Estimator's dataset does.
        """
        features = element[0] if starts_with_features(element) else element
        if isinstance(features, dict):
            return features.get(self.index_key)
        columns = features if isinstance(features, (tuple, list)) else [features]
        if isinstance(self.index_key, str) or self.index_key not in range(len(columns)):
            return None
        return columns[self.index_key]


class _FeatureSpecState:
    """The graph component that stores what lookups by FeatureSpec need."""

    def __init__(self) -> None:
        self.estimator_features: Structure = {}  # the argument of `model_fn`
        self.used_columns: Set[Tuple[Operation, str]] = set()  # a `get_next` op, and a spec's tag name looked up in it


def _get_state() -> _FeatureSpecState:
    return get_graph_state().get_component(_FeatureSpecState)


def record_estimator_features(features: Structure) -> None:
    """Stores the features that an Estimator passes to `model_fn`, for specs that are bound to no dataset."""
    _get_state().estimator_features = features


def normalize_table_name(argument_name: str, table_name: object) -> str:
    """Validates `table_name`, and returns it without dots."""
    return check_string(argument_name, table_name, _MAX_NAME_LENGTH).replace(".", "")


def starts_with_features(element: Structure) -> bool:
    """Returns whether `element` is a sequence such as (features, labels), whose first item is itself a structure."""
    return isinstance(element, (tuple, list)) and bool(element) and isinstance(element[0], (dict, tuple, list))


def get_table_tag_name(table_name: str, is_only_column: bool) -> str:
    """Returns the tag name of a column that `args_index_list` binds to a table, alone or with other columns."""
    return f"{'only' if is_only_column else 'some'}_{table_name}"


def _find_bindings(spec: FeatureSpec, is_train: bool, batch: Optional[Structure]) -> Dict[Operation, ColumnTag]:
    """Returns the `get_next` ops to which `spec` is bound, in order of creation, each with the tag of the column."""
    graph_state = get_graph_state()
    if batch is None:
        get_next_ops = list(graph_state.get_component(IteratorRegistry).batches)
    else:
        get_next_ops = list(graph_state.find_get_next_ops(flatten_tensors(batch)))
    columns_by_op = {op: find_tagged_columns(op) for op in sorted(get_next_ops, key=get_creation_index)}
    tag_names = (spec.tag_name, get_table_tag_name(spec.table_name, True), get_table_tag_name(spec.table_name, False))
    for mode, tag_name in itertools.product([is_train, not is_train], tag_names):
        tag = ColumnTag(tag_name, mode)
        bound_ops = [op for op, columns in columns_by_op.items() if tag in columns]
        if mode != is_train and batch is None:
            # The user may have omitted is_training=. Accept the other mode's batches only if they cannot be meant for
            # another lookup.
            if is_train in spec.bound_modes:
                break
            bound_ops = [op for op in bound_ops if (op, spec.tag_name) not in _get_state().used_columns]
        if bound_ops:
            return dict.fromkeys(bound_ops, tag)
    return {}


def _get_tagged_output(get_next_op: Operation, tag: ColumnTag, description: str) -> Tensor:
    output_index = find_tagged_columns(get_next_op)[tag]
    if output_index is None:
        raise ValueError(
            f"a stage of the dataset changes or drops {description} after the function from get_asc_insert_func; "
            "map that function after the stage"
        )
    return get_next_op.outputs[output_index]


def _get_ids(get_next_op: Operation, tag: ColumnTag, spec: FeatureSpec) -> Tensor:
    """Returns the column of `spec`. A binding by index names only the table, so it must agree with `index_key`."""
    named_column = None
    if tag.name != spec.tag_name:
        batches = get_graph_state().get_component(IteratorRegistry).batches
        named_column = spec.get_column(batches.get(get_next_op, {}))
    has_several_columns = tag.name == get_table_tag_name(spec.table_name, is_only_column=False)
    ids = named_column if has_several_columns else _get_tagged_output(get_next_op, tag, str(spec))
    if ids is None or (named_column is not None and named_column is not ids):
        raise ValueError(f"{spec} names none of the columns that args_index_list binds to its table")
    return ids


def find_lookup_inputs(
    spec: FeatureSpec, table_name: str, is_train: bool, batch: Optional[Structure]
) -> Tuple[Tensor, Optional[Tensor]]:
    """Returns the ids of a lookup by `spec`, and their timestamps if the same dataset has a column bound for them.

    Args:
        spec: The `ids` argument of the lookup.
        table_name: The name of the lookup's table.
        is_train: The lookup's mode.
        batch: The batch that has the column. None searches all batches of the default graph.
    """
    if spec.is_timestamp or spec.table_name != table_name:
        raise make_argument_error("ids", spec, f"a FeatureSpec of ids with table_name={table_name!r}")
    state = _get_state()
    bindings = _find_bindings(spec, is_train, batch)
    if not bindings:
        ids = spec.get_column(state.estimator_features if batch is None else batch)
        if ids is None:
            raise ValueError(
                f"{spec} is in no batch with is_training={is_train}. Map get_asc_insert_func(specs) over a dataset "
                "that has that column, and call get_next() before the lookup; or pass a batch= that has it"
            )
        return ids, None

    # Scripts build one iterator and its model after another, and may use the same specs for each.
    unused_ops = [op for op in bindings if (op, spec.tag_name) not in state.used_columns]
    if len(unused_ops) > 1:
        raise ValueError(f"{spec} is in the batches of {len(unused_ops)} get_next() calls; pass batch= to select one")
    get_next_op = unused_ops[0] if unused_ops else list(bindings)[-1]
    state.used_columns.add((get_next_op, spec.tag_name))
    tag = bindings[get_next_op]
    ids = _get_ids(get_next_op, tag, spec)
    spec.batch_size = tf.dimension_value(ids.shape[0]) if ids.shape.rank else None
    timestamp_tag = tag._replace(name=_TIMESTAMP_TAG_NAME)
    if timestamp_tag not in find_tagged_columns(get_next_op):
        return ids, None
    return ids, _get_tagged_output(get_next_op, timestamp_tag, "the timestamps")
