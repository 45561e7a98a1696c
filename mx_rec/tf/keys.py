"""Converts ids of any type into int64 keys."""

from typing import Sequence

import numpy as np

from mx_rec.common.limits import NO_KEY
from mx_rec.tf.ops.pooling import search_sorted
from mx_rec.tf.types import Tensor, TensorLike, tf

_SIGNIFICAND_BITS = {tf.float64: 53, tf.float32: 24, tf.float16: 11}
_BFLOAT16_SIGNIFICAND_BITS = 8


def assert_valid(tensor: Tensor, is_valid: TensorLike, message: str) -> Tensor:
    """Returns an identity of `tensor` that fails with `message` and its value unless all of `is_valid` is true."""
    # Not tf.Assert, whose conditional would prevent the modifier from moving these ops into the pipeline.
    with tf.control_dependencies([tf.raw_ops.Assert(condition=tf.reduce_all(is_valid), data=[message, tensor])]):
        return tf.identity(tensor)


def convert_ids(ids: TensorLike) -> Tensor:
    """Converts `ids` to a tensor. Python integers become int64, and values of any other type keep theirs.

    With a preferred type, TensorFlow would cast NumPy floats and booleans before they could be checked.
    """
    if hasattr(ids, "dtype"):
        return tf.convert_to_tensor(ids)
    if not any(map(tf.is_tensor, tf.nest.flatten(ids))):
        array = np.asarray(ids)
        if array.size and array.dtype.kind in "fbc":
            return tf.convert_to_tensor(array)
    return tf.convert_to_tensor(ids, preferred_dtype=tf.int64)


def is_padding(keys: Tensor, padding_keys: Sequence[int]) -> Tensor:
    """Returns which of the int64 `keys` are among `padding_keys`, which are sorted and not empty."""
    candidates = tf.constant(padding_keys, tf.int64)
    if len(padding_keys) == 1:
        return tf.equal(keys, candidates[0])
    indices = search_sorted(candidates[:-1], tf.reshape(keys, [-1]))
    mask = tf.equal(keys, tf.reshape(tf.gather(candidates, indices), tf.shape(keys)))
    mask.set_shape(keys.shape)
    return mask


def cast_to_int64(name: str, tensor: Tensor) -> Tensor:
    """Casts the argument `name` to int64. Floats fail at run time unless they represent integers exactly."""
    if tensor.dtype.is_floating:
        bits = _SIGNIFICAND_BITS.get(tensor.dtype.base_dtype, _BFLOAT16_SIGNIFICAND_BITS)
        is_exact = tf.equal(tf.floor(tensor), tensor) & (tf.abs(tensor) < 2.0**bits)
        message = (
            f"{name} of type {tensor.dtype.name} must be whole and below 2^{bits}, or they would be rounded, but are"
        )
        tensor = assert_valid(tensor, is_exact, message)
    return tf.cast(tensor, tf.int64)


def compute_fingerprints(strings: Tensor) -> Tensor:
    """Returns FarmHash's Fingerprint64 of each string, which is equal in all TensorFlow releases. "" becomes NO_KEY."""
    flat_strings = tf.concat([[""], tf.reshape(strings, [-1])], 0)  # TensorFlow 1.15 crashes on an empty tensor
    flat_hashes = tf.bitcast(tf.reshape(tf.fingerprint(flat_strings), [-1, 8]), tf.int64)[1:]
    hashes = tf.reshape(flat_hashes, tf.shape(strings))
    keys = tf.where_v2(tf.equal(strings, ""), tf.constant(NO_KEY, tf.int64), hashes)
    keys.set_shape(strings.shape)
    return keys


def compute_string_keys(strings: object) -> np.ndarray:
    """Returns the int64 keys of an array or a nested list of strings, in any execution mode."""
    with tf.Graph().as_default(), tf.Session(config=tf.ConfigProto(device_count={"GPU": 0})) as session:
        placeholder = tf.placeholder(tf.string)
        return np.array(session.run(compute_fingerprints(placeholder), {placeholder: np.array(strings, object)}))
