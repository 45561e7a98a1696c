"""Validates the tensors that a lookup takes besides its ids, and converts them into the form that its ops take."""

from typing import List, Optional

from mx_rec.common.validation import make_argument_error
from mx_rec.tf.base_table import BaseTable
from mx_rec.tf.features import Feature
from mx_rec.tf.keys import assert_valid, cast_to_int64, convert_ids
from mx_rec.tf.ops.policy_ops import AccessData, find_collected_timestamps
from mx_rec.tf.types import Tensor, TensorLike, tf


def _convert_numeric_argument(name: str, value: TensorLike, allowed: str) -> Tensor:
    try:
        tensor = tf.convert_to_tensor(value)
    except (TypeError, ValueError) as error:
        raise make_argument_error(name, value, allowed) from error
    if not (tensor.dtype.is_integer or tensor.dtype.is_floating or tensor.dtype.is_bool):
        raise make_argument_error(name, value, allowed)
    return tensor


def convert_lookup_inputs(inputs: List[Optional[TensorLike]]) -> List[Optional[TensorLike]]:
    """Converts the ids, which come first, and the other `inputs` to tensors.

    A tf.function would otherwise be traced again for every Python list of numbers.
    """
    tensors = []
    for index, value in enumerate(inputs):
        if value is None or tf.is_tensor(value):
            tensors.append(value)
        else:
            tensors.append(convert_ids(value) if index == 0 else tf.convert_to_tensor(value))
    return tensors


def convert_default_row(default_value: Optional[TensorLike], dim: int) -> Optional[Tensor]:
    """Returns a `serving_default_value` as a float32 vector of length `dim`, without a gradient."""
    if default_value is None:
        return None
    allowed = f"one number or {dim}, one per column"
    tensor = _convert_numeric_argument("serving_default_value", default_value, allowed)
    if tensor.shape.num_elements() not in (None, 1, dim):
        raise make_argument_error("serving_default_value", default_value, allowed)
    return tf.broadcast_to(tf.reshape(tf.cast(tf.stop_gradient(tensor), tf.float32), [-1]), [dim])


def _convert_clicks(clicks: TensorLike, feature: Feature) -> Tensor:
    """Returns the int64 click count of each id."""
    allowed = "whole numbers from 0 up, one for each example or shaped like dense ids"
    counts = cast_to_int64("clicks", _convert_numeric_argument("clicks", clicks, allowed))
    return feature.broadcast_to_ids(assert_valid(counts, counts >= 0, f"clicks must be {allowed}, but are"))


def _convert_timestamps(timestamps: TensorLike) -> Tensor:
    allowed = "integers, one for the batch or one for each example"
    tensor = _convert_numeric_argument("timestamps", timestamps, allowed)
    if not tensor.dtype.is_integer:
        raise make_argument_error("timestamps", tensor, allowed)
    return tf.cast(tensor, tf.int64)


def build_access_inputs(
    table: BaseTable, feature: Feature, clicks: Optional[TensorLike], timestamps: Optional[TensorLike]
) -> Optional[AccessData]:
    """Returns the clicks and timestamps that a training lookup records, or None if the table has no policy."""
    policy = table.policy
    if clicks is None and policy.click_weight:
        raise make_argument_error("clicks", clicks, f"given, because table {table.table_name!r} has a click weight")
    if clicks is not None and table.config.policy is None:
        raise make_argument_error("clicks", clicks, "None for a table without a ShowClick policy")
    if not policy.time_to_live:
        timestamps = None
    elif timestamps is None:
        timestamps = find_collected_timestamps(feature.ids)
    if timestamps is not None:
        timestamps = _convert_timestamps(timestamps)
    table.register_training_lookup(timestamps is not None)
    if not table.has_policy:
        return None
    return AccessData(_convert_clicks(clicks, feature) if policy.click_weight else None, timestamps)
