"""TensorFlow's version 1 API as `tf`, and the type aliases of the TensorFlow front end."""

from typing import TYPE_CHECKING, Any, Tuple

import mx_rec.tf.internals.version  # noqa: F401 (first, because it rejects a missing or unsupported TensorFlow)

# isort: split
import tensorflow
import tensorflow.compat.v1 as tf

if TYPE_CHECKING:
    from typing_extensions import TypeAlias

Dataset: "TypeAlias" = tensorflow.data.Dataset
DatasetIterator: "TypeAlias" = tf.data.Iterator
DType: "TypeAlias" = tf.DType
Graph: "TypeAlias" = tf.Graph
IndexedSlices: "TypeAlias" = tf.IndexedSlices
Operation: "TypeAlias" = tf.Operation
Optimizer: "TypeAlias" = tf.train.Optimizer
RaggedTensor: "TypeAlias" = tf.RaggedTensor
Session: "TypeAlias" = tf.Session
SparseTensor: "TypeAlias" = tf.SparseTensor
Tensor: "TypeAlias" = tf.Tensor
TensorShape: "TypeAlias" = tf.TensorShape
Variable: "TypeAlias" = tensorflow.Variable

TensorLike = Any  # any argument of `tf.convert_to_tensor`, or a composite tensor
Structure = Any  # any value that `tf.nest` can flatten
Gradient = Any  # a Tensor, an IndexedSlices or None
GradientPair = Tuple[Gradient, Variable]
