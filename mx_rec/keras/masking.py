"""The Keras mask that marks a layer's padding."""

from typing import Optional, Sequence

from mx_rec.common.limits import NO_KEY
from mx_rec.keras.internals import keras
from mx_rec.keras.serialization import Config, register_class
from mx_rec.tf.features import parse_feature
from mx_rec.tf.keys import is_padding
from mx_rec.tf.table import Table
from mx_rec.tf.types import Tensor, TensorLike, tf


@register_class("PaddingMask")
class PaddingMask(keras.Operation):
    """An operation that maps ids to a boolean mask, which is false for padding.

    Args:
        key_dtype: The name of the table's key type.
        padding_keys: The keys that are padding, in addition to -1.
        is_pooled: Whether the last axis of the ids is a bag. The mask is then false for a bag that has only padding.
        name: The operation's name.
    """

    def __init__(
        self, key_dtype: str, padding_keys: Sequence[int], is_pooled: bool, name: Optional[str] = None
    ) -> None:
        super().__init__(name=name)
        self._key_dtype = key_dtype
        self._padding_keys = sorted({NO_KEY, *padding_keys})
        self._is_pooled = is_pooled

    def compute_output_spec(self, ids: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(ids.shape[:-1] if self._is_pooled else ids.shape, "bool")

    def call(self, ids: TensorLike) -> Tensor:
        keys = parse_feature(ids, tf.as_dtype(self._key_dtype), None, None).ids
        mask = ~is_padding(keys, self._padding_keys)
        return tf.reduce_any(mask, -1) if self._is_pooled else mask

    def get_config(self) -> Config:
        return {
            "key_dtype": self._key_dtype,
            "padding_keys": self._padding_keys,
            "is_pooled": self._is_pooled,
            "name": self.name,
        }


def _is_dense(ids: TensorLike) -> bool:
    if isinstance(ids, keras.KerasTensor):
        return not (ids.sparse or getattr(ids, "ragged", False))
    return not isinstance(ids, (tf.SparseTensor, tf.RaggedTensor))


def compute_padding_mask(table: Table, ids: TensorLike, is_pooled: bool, mask_zero: bool) -> Optional[TensorLike]:
    """Returns the mask of a lookup's output, or None if the output needs none.

    Args:
        table: The table that defines the padding keys.
        ids: The lookup's ids. Sparse and ragged ones have no mask.
        is_pooled: Whether the lookup combines the last axis of `ids`.
        mask_zero: Whether an output without a sequence axis is masked too, unless it is pooled. As in Keras, such a
            mask drops whole examples from the loss.
    """
    if not _is_dense(ids):
        return None
    if not isinstance(ids, keras.KerasTensor):
        ids = tf.convert_to_tensor(ids, preferred_dtype=tf.int64)
    id_rank = tf.TensorShape(ids.shape).rank
    if id_rank is None:
        has_sequence_axis = not is_pooled
    else:
        mask_rank = id_rank - 1 if is_pooled else id_rank
        has_sequence_axis = mask_rank > 1
    if not (has_sequence_axis or (mask_zero and not is_pooled)):
        return None
    return PaddingMask(table.key_dtype.name, table.padding_keys, is_pooled)(ids)
