"""Exports the keys, metadata and values of a host table in blocks of bounded size, and imports such blocks."""

from typing import Iterable, Iterator, List, Optional, Tuple

import numpy as np

from mx_rec.native.call_frame import as_call_frame, get_input, get_output
from mx_rec.native.intrinsics import Address, as_int64_pointer, prefetch_range, unlock_mutex
from mx_rec.storage.batch_plan import NOT_FOUND, AccessMode, as_plan
from mx_rec.storage.blocks import Block, BlockKind, PreparedBlock, split_into_blocks
from mx_rec.storage.host.admission import insert_metadata
from mx_rec.storage.host.context import TableContext
from mx_rec.storage.host.key_lookup import INSPECT, find_entries, find_or_insert_keys
from mx_rec.storage.host.metadata import KeyMetadataTable
from mx_rec.storage.host.ssd_tier import SsdTier, split_by_host_capacity
from mx_rec.storage.host.structs import (
    BASIC_METADATA_WORDS,
    METADATA_PREFETCH_DISTANCE,
    get_entry_indices,
    get_metadata,
    get_metadata_address,
    get_value_address,
    lock_table,
    prefetch_metadata,
)
from mx_rec.storage.host.values import read_value

_VALUE_PREFETCH_DISTANCE = 24
_NO_METADATA = -1  # in the first exported word, in place of `is_assigned`
_EXPORT_OPTIONS = np.array([0], np.int64)
_IMPORT_OPTIONS = np.array([1], np.int64)


def _copy_metadata(frame: Address) -> int:
    """Kernel: (plan, [is_import]) -> the saved words of each key's metadata.

    An import inserts metadata for the missing keys, and copies in the other direction.
    """
    table = as_call_frame(frame).context
    plan = get_input(frame, 0).data
    is_import = as_int64_pointer(get_input(frame, 1).data)[0]
    status = lock_table(table)
    if status:
        return status
    status = insert_metadata(frame, find_entries(table, plan)) if is_import else find_or_insert_keys(frame, INSPECT)
    if status:
        unlock_mutex(table)
        return status
    entry_indices = get_entry_indices(table, plan)
    key_count = as_plan(plan).unique_count
    word_count = get_output(frame).size // key_count
    for key_index in range(key_count):
        prefetch_metadata(table, entry_indices[min(key_index + METADATA_PREFETCH_DISTANCE, key_count - 1)])
        saved_words = as_int64_pointer(get_output(frame).data + 8 * word_count * key_index)
        if entry_indices[key_index] == NOT_FOUND:
            saved_words[0] = _NO_METADATA
            continue
        metadata = get_metadata(table, entry_indices[key_index])
        # These omit the key. Of word 0, which also has the value's location, only `is_assigned` is saved.
        stored_words = as_int64_pointer(get_metadata_address(table, entry_indices[key_index]) + 8)
        if is_import:
            metadata.is_assigned = saved_words[0] != 0
            for word_index in range(1, word_count):
                stored_words[word_index] = saved_words[word_index]
        else:
            saved_words[0] = metadata.is_assigned
            for word_index in range(1, word_count):
                saved_words[word_index] = stored_words[word_index]
    unlock_mutex(table)
    return status


def _copy_values(frame: Address) -> int:
    """Kernel: the indices of values in host memory -> those values, unpacked."""
    table = as_call_frame(frame).context
    value_indices = as_int64_pointer(get_input(frame, 0).data)
    value_count = get_input(frame, 0).size
    status = lock_table(table)
    if status:
        return status
    width = get_output(frame).size // value_count
    for position in range(value_count):
        prefetched_index = value_indices[min(position + _VALUE_PREFETCH_DISTANCE, value_count - 1)]
        prefetch_range(get_value_address(table, prefetched_index), min(4 * width, 512))
        target = get_output(frame).data + 4 * width * position
        read_value(table, target, get_value_address(table, value_indices[position]), width)
    unlock_mutex(table)
    return status


def _split_key_arrays(key_arrays: Iterable[np.ndarray], word_count: int, value_width: int) -> Iterator[np.ndarray]:
    for keys in key_arrays:
        for chunk in split_into_blocks(keys.size, word_count, value_width):
            yield keys[chunk]


def _fit_columns(array: np.ndarray, defaults: np.ndarray) -> np.ndarray:
    """Returns `array` with as many columns as `defaults` has elements. Missing columns get their default."""
    if array.shape[1] >= defaults.size:
        return np.ascontiguousarray(array[:, : defaults.size])
    padding = defaults[array.shape[1] :]
    return np.concatenate([array, np.broadcast_to(padding, (len(array), padding.size))], 1)


class BlockConverter:
    """Converts between a host table and blocks, for the export and import methods of `HostTable`."""

    def __init__(
        self, context: TableContext, key_metadata: Optional[KeyMetadataTable], ssd_tier: Optional[SsdTier]
    ) -> None:
        self._context = context
        self._ssd_tier = ssd_tier
        self._has_metadata = key_metadata is not None
        self._word_count = 0 if key_metadata is None else key_metadata.saved_word_count

    def _iterate_keys(self) -> Iterator[np.ndarray]:
        """Yields all keys, with or without a row. Those in the SSD tier come last, in file order."""
        context = self._context
        initial_access_clock = int(context.struct["access_clock"])
        for keys, _ in context.iterate_index():
            if self._ssd_tier is not None and keys.size:
                plan = context.prepare_batch(keys)
                context.transfer_values(plan, AccessMode.INSPECT)
                keys = keys[~plan.is_on_ssd()]
            yield keys
        if self._ssd_tier is not None:
            yield from self._ssd_tier.iterate_keys()
            if context.struct["access_clock"] != initial_access_clock:
                raise RuntimeError(
                    f"table {context.name!r} was trained while it was being saved; save it between steps"
                )

    def export_keys(self, key_arrays: Iterable[np.ndarray]) -> Iterator[Tuple[BlockKind, Block]]:
        """Yields the blocks of the keys in `key_arrays`. A key that the table does not have counts as removed."""
        context = self._context
        value_width = context.initial_value.size
        for keys in _split_key_arrays(key_arrays, self._word_count, value_width):
            plan = context.prepare_batch(keys)
            metadata = np.empty((keys.size, self._word_count), np.int64)
            if self._word_count:
                context.run_kernel(_copy_metadata, [plan.buffer, _EXPORT_OPTIONS], metadata)
            block = Block(keys, metadata, np.empty((keys.size, value_width), np.float32))
            context.transfer_values(plan, AccessMode.INSPECT, block.values)
            has_row = plan.has_row()
            if has_row.all():
                yield BlockKind.ROWS, block
                continue
            is_present = metadata[:, 0] != _NO_METADATA if self._word_count else has_row
            yield BlockKind.ROWS, block.select(has_row)
            yield BlockKind.PENDING, Block.from_keys(keys, metadata).select(is_present & ~has_row)
            yield BlockKind.REMOVED, Block.from_keys(keys[~is_present])

    def export_blocks(self) -> Iterator[Tuple[BlockKind, Block]]:
        if self._has_metadata:
            yield from self.export_keys(self._iterate_keys())
            return
        value_width = self._context.initial_value.size
        for keys, value_indices in self._context.iterate_index():  # the index leads to the values, so no plan is needed
            for chunk in split_into_blocks(keys.size, 0, value_width):
                values = np.empty((keys[chunk].size, value_width), np.float32)
                self._context.run_kernel(_copy_values, [value_indices[chunk]], values)
                yield BlockKind.ROWS, Block.from_keys(keys[chunk], None, values)

    def iterate_admitted_keys(self) -> Iterator[np.ndarray]:
        for keys in _split_key_arrays(self._iterate_keys(), 0, self._context.dim):
            yield self._select_admitted_keys(keys) if self._has_metadata else keys

    def _select_admitted_keys(self, keys: np.ndarray) -> np.ndarray:
        struct = self._context.struct
        requested_key_count = int(struct["requested_key_count"])
        missed_key_count = int(struct["missed_key_count"])
        plan = self._context.prepare_batch(keys)
        self._context.transfer_values(plan, AccessMode.EVALUATE)
        # This is not a lookup, so it must not change the hit rate.
        struct["requested_key_count"] = requested_key_count
        struct["missed_key_count"] = missed_key_count
        return keys[plan.has_row()]

    def fit_block(self, block: Block, step_count: int) -> Optional[Block]:
        """Returns `block` with the table's widths, or None if the table stores nothing of it."""
        keys, metadata, values = block
        has_rows = values.shape[1] > 0
        if not has_rows and not self._word_count:
            return None
        if self._has_metadata:
            # A row that was saved without metadata stays admitted, as if it had been assigned.
            defaults = np.array([1, 0, 0, 0, 0, -1, step_count], np.int64)
            metadata = _fit_columns(metadata, defaults[: max(self._word_count, BASIC_METADATA_WORDS)])
        if has_rows:
            values = _fit_columns(values, self._context.initial_value)
        return Block(keys, metadata, values)

    def prepare_block(self, block: Block) -> List[PreparedBlock]:
        """Plans the import of a result of `fit_block`, in parts that each fit in host memory."""
        prepared_blocks = [
            PreparedBlock(self._context.prepare_batch(block.keys[chunk]), block.metadata[chunk], block.values[chunk])
            for chunk in split_by_host_capacity(self._ssd_tier, block.keys.size)
        ]
        if any(plan.unique_count != plan.id_count for plan, _, _ in prepared_blocks):
            raise ValueError(f"the saved keys of table {self._context.name!r} hold -1, or one key twice")
        return prepared_blocks

    def import_blocks(self, prepared_blocks: Iterable[PreparedBlock]) -> None:
        for plan, metadata, values in prepared_blocks:
            if self._has_metadata:
                self._context.run_kernel(_copy_metadata, [plan.buffer, _IMPORT_OPTIONS], metadata)
            if values.size:
                self._context.transfer_values(plan, AccessMode.LOAD, values)
