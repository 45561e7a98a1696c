"""Bags of ids, and the pooling of their rows with built-in ops."""

import enum
from typing import NamedTuple, Optional

from mx_rec.common.limits import NO_KEY
from mx_rec.tf.types import DType, Tensor, TensorShape, tf


class Combiner(enum.Enum):
    """How the rows of a bag are pooled."""

    SUM = "sum"
    MEAN = "mean"
    SQRTN = "sqrtn"


class Bags(NamedTuple):
    """A partition of a vector of ids into bags.

    Attributes:
        row_splits: The offset of each bag, followed by the id count.
        shape: The shape in which the bags are arranged.
        weights: One float32 per id, or None.
        combiner: How each bag is pooled.
        static_shape: What is known of `shape` while the graph is built.
    """

    row_splits: Tensor
    shape: Tensor
    weights: Optional[Tensor]
    combiner: Combiner
    static_shape: TensorShape


def search_sorted(sorted_values: Tensor, queries: Tensor, side: str = "left", out_type: DType = tf.int32) -> Tensor:
    """Returns `tf.searchsorted` of two vectors. It pads `queries`: TensorFlow 1.15's GPU kernel aborts without any."""
    padded_queries = tf.concat([queries, tf.zeros([1], queries.dtype)], 0)
    return tf.searchsorted(sorted_values, padded_queries, side, out_type)[:-1]


def _sum_by_bag(values: Tensor, ids: Tensor, bags: Bags, width: int) -> Tensor:
    """Returns each bag's sum of `values`, which has `width` values per id."""
    bag_indices = search_sorted(bags.row_splits[1:], tf.range(tf.size(ids, out_type=tf.int64)), "right")
    bag_indices = tf.where_v2(tf.equal(ids, NO_KEY), -1, bag_indices)  # the sum skips a negative index
    sums = tf.unsorted_segment_sum(
        tf.reshape(values, [-1, width]), tf.reshape(bag_indices, [-1]), tf.size(bags.row_splits) - 1
    )
    return tf.reshape(sums, tf.concat([bags.shape, [width]], 0))


def _build_weight_column(ids: Tensor, bags: Bags) -> Tensor:
    """Returns the weights with shape [id, 1]. Those of padding, which may be NaN, are replaced with 0."""
    weights = 1.0 if bags.weights is None else bags.weights
    return tf.reshape(tf.where_v2(tf.equal(ids, NO_KEY), 0.0, weights), [-1, 1])


def normalize_sums(sums: Tensor, ids: Tensor, bags: Bags, bag_sizes: Optional[Tensor] = None) -> Tensor:
    """Divides each bag's weighted sum as its combiner requires.

    Args:
        sums: One per bag.
        ids: The flat ids.
        bags: Their partition.
        bag_sizes: For unweighted bags, their id counts without padding, if the caller has them.
    """
    if bags.combiner is Combiner.SUM:
        return sums
    if bag_sizes is not None:
        return sums / (bag_sizes if bags.combiner is Combiner.MEAN else tf.sqrt(bag_sizes))
    if bags.combiner is Combiner.MEAN:
        return tf.div_no_nan(sums, _sum_by_bag(_build_weight_column(ids, bags), ids, bags, 1))
    squared_norms = _sum_by_bag(tf.square(_build_weight_column(ids, bags)), ids, bags, 1)
    return sums / tf.sqrt(tf.where_v2(squared_norms > 0, squared_norms, 1.0))


def pool_rows(rows: Tensor, ids: Tensor, bags: Bags, dim: int) -> Tensor:
    """Returns one pooled row per bag, from `rows` with one row per id."""
    weighted_rows = rows if bags.weights is None else rows * _build_weight_column(ids, bags)
    return normalize_sums(_sum_by_bag(weighted_rows, ids, bags, dim), ids, bags)


def pool_rows_by_key(rows: Tensor, key_indices: Tensor, ids: Tensor, bags: Bags, dim: int) -> Tensor:
    """Works like `pool_rows` for unweighted bags, without materializing a row per id.

    Args:
        rows: One per unique id. That of padding must be zero.
        key_indices: The index in `rows` of each id.
        ids: The flat ids.
        bags: Their partition.
        dim: The length of a row.
    """
    bag_count = tf.size(bags.row_splits) - 1
    bag_ends = bags.row_splits[1:]
    end_counts = tf.unsorted_segment_sum(tf.ones_like(bag_ends, tf.int32), bag_ends, tf.size(ids) + 1)
    bag_indices = tf.cumsum(end_counts)[:-1]
    sums = tf.sparse.segment_sum(rows, key_indices, bag_indices, num_segments=bag_count)
    sums = tf.reshape(sums, tf.concat([bags.shape, [dim]], 0))
    if bags.combiner is Combiner.SUM:
        return sums
    bag_sizes = tf.unsorted_segment_sum(tf.cast(tf.not_equal(ids, NO_KEY), tf.float32), bag_indices, bag_count)
    return normalize_sums(sums, ids, bags, tf.reshape(tf.maximum(bag_sizes, 1.0), tf.concat([bags.shape, [1]], 0)))
