"""Converts dense, sparse and ragged ids, and their weights, into a tensor of keys and the bags that partition it."""

import functools
from typing import Callable, NamedTuple, Optional, Sequence, Union

from mx_rec.common.limits import MAX_AXIS_COUNT, NO_KEY
from mx_rec.common.validation import check_choice, make_argument_error
from mx_rec.tf.internals.graphs import get_owning_graph, is_eager_program
from mx_rec.tf.keys import assert_valid, cast_to_int64, compute_fingerprints, convert_ids, is_padding
from mx_rec.tf.ops.pooling import Bags, Combiner, search_sorted
from mx_rec.tf.types import DType, RaggedTensor, SparseTensor, Tensor, TensorLike, tf


class Feature(NamedTuple):
    """The ids of a lookup, in the form that its ops take.

    Attributes:
        ids: The int64 keys. With bags they are a vector.
        bags: The partition of `ids` that a combiner pools, if there is one.
        broadcast_to_ids: Takes one value per example, and returns for each id the value of its example.
        outer_splits: The row splits of the ragged axes that the result keeps.
    """

    ids: Tensor
    bags: Optional[Bags]
    broadcast_to_ids: Callable[[Tensor], Tensor]
    outer_splits: Sequence[Tensor] = ()

    def restore_ragged_axes(self, rows: Tensor) -> Union[Tensor, RaggedTensor]:
        """Returns the looked-up `rows` with the ragged axes of the ids that were not pooled."""
        if not self.outer_splits:
            return rows
        return tf.RaggedTensor.from_nested_row_splits(rows, self.outer_splits, validate=False)


def _convert_to_keys(ids: TensorLike, key_dtype: DType) -> Tensor:
    element_types = "strings or integers" if key_dtype == tf.string else "integers (strings need key_dtype=tf.string)"
    allowed = f"a tensor of {element_types} with at most {MAX_AXIS_COUNT - 1} axes"
    try:
        tensor = convert_ids(ids)
    except (TypeError, ValueError) as error:
        raise make_argument_error("ids", ids, allowed) from error
    is_string = tensor.dtype == key_dtype == tf.string
    has_valid_dtype = tensor.dtype.is_integer or tensor.dtype.is_floating or is_string
    if not has_valid_dtype or (tensor.shape.rank or 0) >= MAX_AXIS_COUNT:
        raise make_argument_error("ids", tensor, allowed)
    owning_graph = get_owning_graph(tf.get_default_graph())
    if not is_eager_program() and get_owning_graph(tensor.graph) is not owning_graph:
        raise make_argument_error("ids", tensor, "a tensor of the default graph")
    return compute_fingerprints(tensor) if is_string else cast_to_int64("ids", tensor)


def _build_equality_check(left: Tensor, right: Tensor) -> Tensor:
    """Returns whether two integer tensors of any sizes have the same elements."""
    left = tf.reshape(tf.cast(left, tf.int64), [-1])
    right = tf.reshape(tf.cast(right, tf.int64), [-1])
    size = tf.minimum(tf.size(left), tf.size(right))
    return tf.equal(tf.size(left), tf.size(right)) & tf.reduce_all(tf.equal(left[:size], right[:size]))


def _get_composite_class(value: TensorLike) -> Optional[type]:
    """Returns SparseTensor or RaggedTensor if `value` is one, and otherwise None."""
    return next((cls for cls in (tf.SparseTensor, tf.RaggedTensor) if isinstance(value, cls)), None)


def _flatten_weights(weights: Optional[TensorLike], ids: TensorLike) -> Optional[Tensor]:
    """Returns `weights` as a float32 vector, which fails at run time unless they have the layout of `ids`."""
    if weights is None:
        return None
    composite_class = _get_composite_class(ids)
    allowed = f"numbers in a {composite_class.__name__ if composite_class else 'dense tensor'}, arranged like the ids"
    if _get_composite_class(weights) is not composite_class:
        raise make_argument_error("weights", weights, allowed)
    if composite_class is tf.SparseTensor:
        values = weights.values
        layout_pairs = [(weights.indices, ids.indices)]
    elif composite_class is tf.RaggedTensor:
        values = weights.flat_values
        layout_pairs = list(zip(weights.nested_row_splits, ids.nested_row_splits))
        layout_pairs.append((tf.shape(values), tf.shape(ids.flat_values)))
    else:
        values = tf.convert_to_tensor(weights)
        layout_pairs = [(tf.shape(values), tf.shape(ids))]
    is_numeric = values.dtype.is_floating or values.dtype.is_integer
    if not is_numeric or (composite_class is None and not values.shape.is_compatible_with(ids.shape)):
        raise make_argument_error("weights", weights, allowed)
    is_same_layout = tf.stack([_build_equality_check(left, right) for left, right in layout_pairs])
    # The product is a copy: the backward pass reads the weights again, and a reference variable is updated in place.
    flat_weights = tf.reshape(tf.cast(values, tf.float32), [-1]) * 1.0
    return assert_valid(flat_weights, is_same_layout, f"weights must be {allowed}, but are")


def _broadcast_to_ids(ids: Tensor, values: Tensor) -> Tensor:
    """Broadcasts `values`, which have the shape of `ids` or of its leading axes, to the shape of `ids`."""
    padded_shape = tf.concat([tf.shape(values), tf.ones([MAX_AXIS_COUNT], tf.int32)], 0)[: tf.rank(ids)]
    return tf.broadcast_to(tf.reshape(values, padded_shape), tf.shape(ids))


def _build_dense_feature(keys: Tensor, combiner: Optional[Combiner], weights: Optional[Tensor]) -> Feature:
    broadcast_to_ids = functools.partial(_broadcast_to_ids, keys)
    if combiner is None:
        return Feature(keys, None, broadcast_to_ids)
    if keys.shape.rank == 0:
        raise make_argument_error("ids", keys, "a tensor with an axis for the combiner to pool")
    shape = tf.shape(keys, out_type=tf.int64)
    row_splits = tf.range(tf.reduce_prod(shape[:-1]) + 1) * shape[-1]
    static_shape = keys.shape[:-1] if keys.shape.rank else keys.shape
    bags = Bags(row_splits, shape[:-1], weights, combiner, static_shape)
    return Feature(tf.reshape(keys, [-1]), bags, broadcast_to_ids)


def _build_sparse_feature(ids: SparseTensor, keys: Tensor, combiner: Combiner, weights: Optional[Tensor]) -> Feature:
    shape = ids.dense_shape[:-1]
    coordinates = ids.indices[:, :-1]
    bag_indices = tf.reduce_sum(coordinates * tf.cumprod(shape, exclusive=True, reverse=True), 1)
    is_sorted = tf.reduce_all(bag_indices[1:] >= bag_indices[:-1])
    is_in_bounds = tf.reduce_all((coordinates >= 0) & (coordinates < shape))
    message = (
        "sparse ids must lie within their dense_shape, in the order that tf.sparse.reorder gives, but are in the bags"
    )
    bag_indices = assert_valid(bag_indices, [is_sorted, is_in_bounds], message)
    row_splits = search_sorted(bag_indices, tf.range(tf.reduce_prod(shape) + 1), out_type=tf.int64)
    static_shape = ids.shape[:-1] if ids.shape.rank else ids.shape
    bags = Bags(row_splits, shape, weights, combiner, static_shape)
    return Feature(keys, bags, lambda values: tf.gather(tf.reshape(values, [-1]), ids.indices[:, 0]))


def _build_ragged_feature(
    ids: RaggedTensor, keys: Tensor, combiner: Optional[Combiner], weights: Optional[Tensor]
) -> Feature:
    nested_splits = list(ids.nested_row_splits)

    def broadcast_to_ids(values: Tensor) -> Tensor:
        values = tf.reshape(values, [-1])
        for splits in nested_splits:
            values = tf.gather(values, search_sorted(splits[1:], tf.range(splits[-1]), "right"))
        return _broadcast_to_ids(keys, values)

    if combiner is None or keys.shape.rank != 1:
        dense_feature = _build_dense_feature(keys, combiner, weights)
        return dense_feature._replace(broadcast_to_ids=broadcast_to_ids, outer_splits=nested_splits)
    row_splits = tf.cast(nested_splits[-1], tf.int64)
    static_shape = ids.shape[:1] if len(nested_splits) == 1 else tf.TensorShape([None])
    bags = Bags(row_splits, tf.shape(row_splits, out_type=tf.int64) - 1, weights, combiner, static_shape)
    return Feature(keys, bags, broadcast_to_ids, nested_splits[:-1])


def check_combiner(combiner: object) -> Optional[str]:
    """Returns `combiner` if it is None or the name of a `Combiner`, and otherwise raises ValueError."""
    return check_choice("combiner", combiner, [None, *(member.value for member in Combiner)])


def parse_feature(
    ids: TensorLike,
    key_dtype: DType,
    combiner: Optional[str],
    weights: Optional[TensorLike],
    padding_keys: Sequence[int] = (),
) -> Feature:
    """Validates the arguments of a lookup, and builds the ops that compute its keys and bags.

    Args:
        ids: A dense, sparse or ragged tensor.
        key_dtype: The table's `key_dtype`.
        combiner: None, or the name of the combiner that pools the last axis.
        weights: None, or one number per id, in the same kind of tensor.
        padding_keys: The sorted keys that bags exclude.
    """
    is_sparse = isinstance(ids, tf.SparseTensor)
    is_ragged = isinstance(ids, tf.RaggedTensor)
    if check_combiner(combiner) is None and (weights is not None or is_sparse):
        raise make_argument_error("combiner", None, "'sum', 'mean' or 'sqrtn' for weights or for sparse ids")
    bag_combiner = None if combiner is None else Combiner(combiner)
    if is_sparse:
        keys = _convert_to_keys(ids.values, key_dtype)
    elif is_ragged:
        keys = _convert_to_keys(ids.flat_values, key_dtype)
    else:
        keys = _convert_to_keys(ids, key_dtype)
    if bag_combiner is not None and padding_keys:  # bags exclude NO_KEY
        keys = tf.where_v2(is_padding(keys, padding_keys), tf.constant(NO_KEY, tf.int64), keys)
    if is_sparse:
        return _build_sparse_feature(ids, keys, Combiner(combiner), _flatten_weights(weights, ids))
    if is_ragged:
        return _build_ragged_feature(ids, keys, bag_combiner, _flatten_weights(weights, ids))
    return _build_dense_feature(keys, bag_combiner, _flatten_weights(weights, keys))
