"""`sparse_lookup`."""

import functools
import re
from typing import Any, Dict, NamedTuple, Optional, Union

from mx_rec.common.validation import (
    check_flag,
    check_integer,
    check_string,
    check_unknown_keywords,
    make_argument_error,
)
from mx_rec.config import parse_thresholds
from mx_rec.tf.context import ConfigInitializer
from mx_rec.tf.features import check_combiner, parse_feature
from mx_rec.tf.internals.eager import is_exporting
from mx_rec.tf.internals.graphs import is_eager_program, require_graph_mode
from mx_rec.tf.lookup_inputs import build_access_inputs, convert_default_row, convert_lookup_inputs
from mx_rec.tf.ops.graph_tables import ensure_placed
from mx_rec.tf.ops.table_ops import build_lookup
from mx_rec.tf.ops.tracing import call_in_graph
from mx_rec.tf.pipeline.feature_spec import FeatureSpec, find_lookup_inputs
from mx_rec.tf.table import Table
from mx_rec.tf.types import RaggedTensor, Structure, Tensor, TensorLike, tf

# Maps the keywords of other libraries to the parameter that an error message suggests.
_KEYWORD_ALIASES = {
    "training": "is_train",
    "is_eval": "is_train",
    "trainable": "is_grad",
    "requires_grad": "is_grad",
    "pooling": "combiner",
    "mode": "combiner",
    "sp_weights": "weights",
    "per_sample_weights": "weights",
    "default_value": "serving_default_value",
    "access_threshold": "access_and_evict_config",
    "eviction_threshold": "access_and_evict_config",
}


class _LookupOptions(NamedTuple):
    """The arguments of a lookup that are not tensors. An eager program traces one function for each combination."""

    name_scope: str
    is_train: bool
    is_grad: bool
    combiner: Optional[str]


@tf.autograph.experimental.do_not_convert()
def sparse_lookup(
    hashtable: Table,
    ids: Union[TensorLike, FeatureSpec],
    send_count: Optional[int] = None,
    is_train: bool = True,
    name: Optional[str] = None,
    modify_graph: bool = False,
    batch: Optional[Structure] = None,
    access_and_evict_config: Optional[Dict[str, Optional[int]]] = None,
    is_grad: bool = True,
    serving_default_value: Optional[TensorLike] = None,
    clicks: Optional[TensorLike] = None,
    timestamps: Optional[TensorLike] = None,
    combiner: Optional[str] = None,
    weights: Optional[TensorLike] = None,
    **unknown: Any,
) -> Union[Tensor, RaggedTensor]:
    """Returns the row of each id, or with a combiner one vector for each bag along the last axis.

    Args:
        hashtable: A table from `create_table`.
        ids: A dense tensor with up to 7 axes, a ragged tensor, a `FeatureSpec`, or with a combiner a sparse tensor.
            The id -1 is padding: it reads zeros, is never stored, and belongs to no bag.
        send_count: Accepted for Ascend mx_rec's scripts; it has no effect.
        is_train: True inserts absent keys. False reads zeros for them, changes nothing, and has no gradient.
        name: The name scope of the ops.
        modify_graph: Accepted for Ascend mx_rec's scripts; it only sets `ConfigInitializer.modify_graph`.
        batch: For a `FeatureSpec` that several `get_next()` calls return, the batch to read.
        access_and_evict_config: The table's thresholds, with the keys "access_threshold", "eviction_threshold" and
            "faae_coefficient". They must be equal in all lookups of the table.
        is_grad: False gives this lookup no gradient. It still inserts keys.
        serving_default_value: One number, or one per column, that absent keys read instead of zeros.
        clicks: For a `ShowClick` policy, the click count of each example, or of each dense id.
        timestamps: For an eviction threshold, the integer time of the batch or of each example.
        combiner: "sum", "mean" or "sqrtn", to pool the last axis of `ids`.
        weights: For a combiner, one number per id, in the same kind of tensor as `ids`.
        **unknown: Ignored with a warning, unless a name resembles a parameter.

    Returns:
        A tensor of the table's `value_dtype`, with the shape `ids.shape + [dim]`, or with a combiner
        `ids.shape[:-1] + [dim]`. Ragged axes that are not pooled stay ragged.

    Raises:
        ValueError: If an argument is invalid, or the table belongs to another graph.
    """
    config = ConfigInitializer.get_instance()
    if not isinstance(hashtable, Table):
        raise make_argument_error("hashtable", hashtable, "a table from create_table")
    if send_count is not None:
        hashtable.send_count = check_integer("send_count", send_count, 1)
    config.modify_graph |= check_flag("modify_graph", modify_graph)
    check_unknown_keywords(sparse_lookup, unknown, _KEYWORD_ALIASES)
    is_train = check_flag("is_train", is_train)
    is_grad = check_flag("is_grad", is_grad)
    name_scope = "sparse_lookup" if name is None else re.sub(r"[^A-Za-z0-9_.\-]", "_", check_string("name", name, 255))
    if isinstance(ids, FeatureSpec):
        require_graph_mode("a FeatureSpec")
        access_and_evict_config = ids.thresholds
        ids, bound_timestamps = find_lookup_inputs(ids, hashtable.table_name, is_train, batch)
        timestamps = bound_timestamps if timestamps is None else timestamps
    if not tf.executing_eagerly() or hashtable.graph is not None:
        is_train = is_train and not hashtable.get_graph_table().is_borrowed
    hashtable.sharded_table.ensure_placed()
    hashtable.is_grad |= is_train and is_grad
    thresholds = parse_thresholds(access_and_evict_config)
    if thresholds is not None:
        hashtable.set_thresholds(thresholds)
    options = _LookupOptions(name_scope, is_train, is_grad, check_combiner(combiner))
    inputs = [ids, weights, serving_default_value, clicks, timestamps]
    if hashtable.history.skipped_checkpoint is not None and is_eager_program():
        hashtable.history.check_eager_lookup(is_train, hashtable.size() > 0)
    if tf.executing_eagerly():
        inputs = convert_lookup_inputs(inputs)
        hashtable.sharded_table.ensure_declarations_match()
    build = functools.partial(_build_lookup, hashtable, options)
    return call_in_graph(hashtable.eager_functions, options, build, *inputs)


def _build_lookup(
    table: Table,
    options: _LookupOptions,
    ids: TensorLike,
    weights: Optional[TensorLike],
    default_value: Optional[TensorLike],
    clicks: Optional[TensorLike],
    timestamps: Optional[TensorLike],
) -> Union[Tensor, RaggedTensor]:
    if is_eager_program() and is_exporting():
        raise ValueError(
            f"tf.saved_model.save cannot export table {table.table_name!r}; use a Keras model's export(), or "
            "mx_rec.export_saved_model on a graph"
        )
    graph_table = ensure_placed(table.get_graph_table())
    with tf.name_scope(f"{graph_table.variable.name.rpartition(':')[0]}/{options.name_scope}"):
        feature = parse_feature(ids, table.key_dtype, options.combiner, weights, table.padding_keys)
        default_row = convert_default_row(default_value, table.emb_size)
        access_data = build_access_inputs(table, feature, clicks, timestamps) if options.is_train else None
        rows = build_lookup(
            graph_table, feature.ids, feature.bags, options.is_train, options.is_grad, default_row, access_data
        )
        return feature.restore_ragged_axes(rows)
