"""Initializes, reads and writes the values of keys.

A stored value is *packed* if its row has 16-bit elements, or if its optimizer state is one scalar for the whole row.
Outside the table a value is always unpacked: float32 vectors of `dim` elements each. A `width` is the number of
float32s in the leading vectors of an unpacked value.
"""

from llvmlite import ir

from mx_rec.native.call_frame import as_call_frame, get_input, get_output
from mx_rec.native.intrinsics import (
    Address,
    as_float32_pointer,
    as_int64_pointer,
    call_address,
    jit_function,
    jit_inline,
    jit_portable,
    prefetch_range,
    unlock_mutex,
)
from mx_rec.native.row_ops import allocate_stack_row, copy_row, fill_row
from mx_rec.native.simd import SimdContext, SimdVector, vectorize_row
from mx_rec.numerics.initializers import Distribution, generate_uniform_noise, sample_normal, sample_uniform
from mx_rec.numerics.rounding import round_stochastically
from mx_rec.storage.batch_plan import (
    NOT_FOUND,
    Int64,
    as_plan,
    get_keys_address,
    get_missing_key_indices,
    get_value_indices,
    hash_key,
)
from mx_rec.storage.errors import OK, OVER_BUDGET
from mx_rec.storage.host.key_lookup import INSPECT, LOAD, OVERWRITE, UPDATE, exclude_padding_keys, find_or_insert_keys
from mx_rec.storage.host.structs import as_table, check_plan, get_value_address, get_value_bytes, lock_table

_INITIALIZE_PREFETCH_DISTANCE = 8
_TRANSFER_PREFETCH_DISTANCE = 16
_MAX_PREFETCH_BYTES = 512
_CONSTANT = int(Distribution.CONSTANT)
_UNIFORM = int(Distribution.UNIFORM)


def unpack_value(table_address: Address, target: Address, value: Address, width: int) -> int:
    table = as_table(table_address)
    if table.upcast_row_function:
        call_address(table.upcast_row_function, (target, value, table.dim))
    else:
        copy_row(table.dim, (target, value))
    if table.has_rowwise_state and width > table.dim:
        fill_row(width - table.dim, (target + 4 * table.dim, as_float32_pointer(value + table.row_bytes)[0]))
    else:
        copy_row(width - table.dim, (target + 4 * table.dim, value + table.row_bytes))
    return 0


def pack_value(table_address: Address, value: Address, source: Address, width: int) -> int:
    table = as_table(table_address)
    if table.downcast_row_function:
        call_address(table.downcast_row_function, (value, source, table.dim))
    else:
        copy_row(table.dim, (value, source))
    state_width = width - table.dim
    if table.has_rowwise_state:
        state_width = min(state_width, 1)
    copy_row(state_width, (value + table.row_bytes, source + 4 * table.dim))
    return 0


@jit_inline
def read_value(table_address: Address, target: Address, value: Address, width: int) -> None:
    """Copies the first `width` elements of the stored `value` to `target`, unpacked."""
    if as_table(table_address).unpack_function:
        call_address(as_table(table_address).unpack_function, (table_address, target, value, width))
    else:
        copy_row(width, (target, value))


@jit_inline
def _write_value(table_address: Address, value: Address, source: Address, width: int) -> None:
    if as_table(table_address).pack_function:
        call_address(as_table(table_address).pack_function, (table_address, value, source, width))
    else:
        copy_row(width, (value, source))


@jit_portable
def _compute_key_seeds(keys: Int64, table_seed: int) -> Int64:
    return hash_key(hash_key(keys) ^ table_seed)


@jit_portable
def compute_rounding_seeds(keys: Int64, table_seed: int, update_count: int) -> Int64:
    """Returns the 64-bit seed of the noise with which an update rounds each key's row to 16 bits.

    Args:
        keys: An int64 array, or one key in a kernel.
        table_seed: The table's `seed`.
        update_count: The table's `update_count`, which includes this update.
    """
    return hash_key(_compute_key_seeds(keys, table_seed) + update_count)


def _generate_noise(simd: SimdContext, first_column: ir.Value, low_bits: ir.Value, high_bits: ir.Value) -> SimdVector:
    column_indices = simd.column_indices + simd.broadcast(first_column)
    return generate_uniform_noise(simd, column_indices, simd.broadcast(low_bits), simd.broadcast(high_bits))


@vectorize_row
def _round_elements(
    simd: SimdContext, target: ir.Value, row: ir.Value, parameters: ir.Value, *noise_arguments: ir.Value
) -> None:
    elements = simd.load(row)
    noise = _generate_noise(simd, *noise_arguments)
    relative_step, min_binade = simd.load_scalars(parameters, 2)
    simd.unmasked.store(target, round_stochastically(simd, elements, noise, relative_step, min_binade))


def round_row(table_address: Address, value: Address, row: Address, key: int) -> int:
    """Rounds the updated float32 `row` of `key` stochastically to 16 bits, and stores it in `value`."""
    table = as_table(table_address)
    rounded_row = allocate_stack_row()
    seed = compute_rounding_seeds(key, table.seed, table.update_count)
    _round_elements(table.dim, (rounded_row, row, table.rounding_parameters, table.first_column, seed, seed >> 32))
    return call_address(table.downcast_row_function, (value, rounded_row, table.dim))


@vectorize_row
def _sample_uniform_row(
    simd: SimdContext, row: ir.Value, location: ir.Value, scale: ir.Value, *noise_arguments: ir.Value
) -> None:
    noise = _generate_noise(simd, *noise_arguments)
    simd.store(row, sample_uniform(noise, simd.broadcast(location), simd.broadcast(scale)))


@vectorize_row
def _sample_normal_row(simd: SimdContext, row: ir.Value, parameters: ir.Value, *noise_arguments: ir.Value) -> None:
    location, scale, truncation_bound = simd.load_scalars(parameters, 3)
    noise = _generate_noise(simd, *noise_arguments)
    simd.store(row, sample_normal(simd, noise, location, scale, truncation_bound))


@jit_inline
def _sample_initial_row(table_address: Address, row: Address, key: int) -> None:
    table = as_table(table_address)
    parameters = as_float32_pointer(table.distribution_parameters)
    seed = _compute_key_seeds(key, table.seed)
    if table.distribution == _UNIFORM:
        _sample_uniform_row(table.dim, (row, parameters[0], parameters[1], table.first_column, seed, seed >> 32))
    else:
        _sample_normal_row(table.dim, (row, table.distribution_parameters, table.first_column, seed, seed >> 32))


@jit_function
def read_initial_value(table_address: Address, target: Address, width: int, key: int) -> None:
    """Works like `read_value`, for the value that `key` would be created with."""
    table = as_table(table_address)
    read_value(table_address, target, table.initial_value, width)
    if table.distribution != _CONSTANT:
        _sample_initial_row(table_address, target, key)
        if table.downcast_row_function:
            packed_row = allocate_stack_row()
            call_address(table.downcast_row_function, (packed_row, target, table.dim))
            call_address(table.upcast_row_function, (target, packed_row, table.dim))


def initialize_task(frame: Address, chunk: int, chunk_count: int) -> int:
    """Initializes the values of the plan's first `scratch[0]` missing keys."""
    table_address = as_call_frame(frame).context
    table = as_table(table_address)
    plan = get_input(frame, 0).data
    key_count = as_call_frame(frame).scratch[0]
    keys = as_int64_pointer(get_keys_address(plan))
    value_indices = get_value_indices(plan)
    missing = get_missing_key_indices(plan)
    value_bytes = get_value_bytes(table_address)
    float32_row = allocate_stack_row()
    for position in range(key_count * chunk // chunk_count, key_count * (chunk + 1) // chunk_count):
        prefetched_index = value_indices[missing[min(position + _INITIALIZE_PREFETCH_DISTANCE, key_count - 1)]]
        prefetch_range(get_value_address(table_address, prefetched_index), min(value_bytes, _MAX_PREFETCH_BYTES))
        value = get_value_address(table_address, value_indices[missing[position]])
        copy_row(value_bytes // 4, (value, table.initial_value))
        if table.distribution != _CONSTANT:
            row = float32_row if table.downcast_row_function else value
            _sample_initial_row(table_address, row, keys[missing[position]])
            if table.downcast_row_function:
                call_address(table.downcast_row_function, (value, float32_row, table.dim))
    return 0


def transfer_values(frame: Address) -> int:
    """Looks up a plan's keys, and copies their unpacked values from or to the output.

    Inputs: the plan; [access mode]. Output: empty for the lookup alone, or the leading elements of each key's value.

    With `OVERWRITE` and `LOAD` the output is written to the keys that have a value. With the other modes the values
    are read, and with `INSPECT` a key without a value reads its initial value.
    """
    table_address = as_call_frame(frame).context
    table = as_table(table_address)
    plan = get_input(frame, 0).data
    mode = as_int64_pointer(get_input(frame, 1).data)[0]
    status = check_plan(frame)
    if status == OK:
        status = lock_table(table_address)
    if status:
        return status
    status = find_or_insert_keys(frame, mode)
    output = get_output(frame)
    value_indices = get_value_indices(plan)
    unique_count = as_plan(plan).unique_count
    if mode == UPDATE:
        exclude_padding_keys(table_address, plan)
    if status <= OVER_BUDGET and output.size:
        keys = as_int64_pointer(get_keys_address(plan))
        width = output.size // unique_count
        for key_index in range(unique_count):
            prefetched_index = max(value_indices[min(key_index + _TRANSFER_PREFETCH_DISTANCE, unique_count - 1)], 0)
            prefetch_range(get_value_address(table_address, prefetched_index), min(4 * width, _MAX_PREFETCH_BYTES))
            buffer = output.data + 4 * width * key_index
            if value_indices[key_index] >= 0:
                value = get_value_address(table_address, value_indices[key_index])
                if mode in (OVERWRITE, LOAD):
                    _write_value(table_address, value, buffer, width)
                    if mode == OVERWRITE and table.round_row_function:  # the row may be the result of an update
                        call_address(table.round_row_function, (table_address, value, buffer, keys[key_index]))
                else:
                    read_value(table_address, buffer, value, width)
            elif value_indices[key_index] == NOT_FOUND and mode == INSPECT:
                read_initial_value(table_address, buffer, width, keys[key_index])
        if table.ssd_row_count and mode == INSPECT:
            status = call_address(table.read_through_function, (frame, output.data, width))
    unlock_mutex(table_address)
    return status
