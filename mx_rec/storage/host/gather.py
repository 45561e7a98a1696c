"""The gather stage, which inserts a plan's new keys and writes a row per id, or the sum of the rows of each bag."""

from mx_rec.native.call_frame import allocate_output, as_call_frame, get_input, get_output, report_status
from mx_rec.native.intrinsics import (
    CACHE_LINE_BYTES,
    Address,
    Pointer,
    aligned_alloc,
    as_int64_pointer,
    call_address,
    free,
    jit_function,
    jit_inline,
    memory_fence,
    prefetch_range,
    select,
    unlock_mutex,
)
from mx_rec.native.row_ops import MIN_STREAMING_BYTES, STREAM_LANE_COUNT, copy_row, stream_row
from mx_rec.native.thread_pool import parallel_for
from mx_rec.storage.batch_plan import (
    NOT_FOUND,
    OutputFormat,
    as_plan,
    get_inverse_indices,
    get_keys_address,
    get_output_row_count,
    get_value_indices,
)
from mx_rec.storage.errors import OK, OUT_OF_MEMORY, OVER_BUDGET, SIZE_MISMATCH
from mx_rec.storage.host.key_lookup import EVALUATE, EXPAND, INSPECT, find_or_insert_keys
from mx_rec.storage.host.structs import (
    as_table,
    check_plan,
    compute_chunk_count,
    count_lookup,
    get_value_address,
    lock_table,
    set_output_shape,
)
from mx_rec.storage.host.values import read_initial_value, read_value

_FLOAT16_OUTPUT = int(OutputFormat.FLOAT16)
_PER_KEY_OUTPUT = int(OutputFormat.PER_KEY)

_OPTIONS_INPUT = 1
_DEFAULT_ROW_INPUT = 2
_UNIQUE_ROWS_INPUT = 3
WEIGHTS_INPUT = 4

_UNIQUE_ROWS_SCRATCH = 0
_ROW_ADDRESSES_SCRATCH = 1

_ROW_PREFETCH_DISTANCE = 48
_MAX_PREFETCH_BYTES = 4 * CACHE_LINE_BYTES  # the CPU prefetches the rest of a long row by itself


@jit_inline
def _get_default_row(frame: Address) -> Address:
    default_row = get_input(frame, _DEFAULT_ROW_INPUT)
    return default_row.data if default_row.size else as_table(as_call_frame(frame).context).zero_row


@jit_inline
def get_row_addresses(frame: Address) -> Pointer:
    """Returns each key's row address by key index, with index -1 for `NO_KEY`. This shortens the loops over ids."""
    return as_int64_pointer(as_call_frame(frame).scratch[_ROW_ADDRESSES_SCRATCH] + 8)


@jit_function
def _fill_row_addresses(frame: Address, unique_rows: Address) -> None:
    """Points the row addresses into `unique_rows`, which has a row per key, or into the table if that is 0."""
    table_address = as_call_frame(frame).context
    plan = get_input(frame, 0).data
    addresses = get_row_addresses(frame)
    value_indices = get_value_indices(plan)
    row_bytes = 4 * as_table(table_address).dim
    default_row = _get_default_row(frame)
    addresses[-1] = default_row
    for key_index in range(as_plan(plan).unique_count):
        if unique_rows:
            addresses[key_index] = unique_rows + row_bytes * key_index
        else:
            stored_row = get_value_address(table_address, max(value_indices[key_index], 0))
            addresses[key_index] = select(value_indices[key_index] < 0, default_row, stored_row)


@jit_inline
def get_row_and_prefetch(
    addresses: Pointer, inverse: Pointer, position: int, stop: int, prefetch_bytes: int
) -> Address:
    """Returns the row of the id at `position`, and prefetches that of a later position before `stop`."""
    prefetch_range(addresses[inverse[min(position + _ROW_PREFETCH_DISTANCE, stop - 1)]], prefetch_bytes)
    return addresses[inverse[position]]


def gather_task(frame: Address, chunk: int, chunk_count: int) -> int:
    """Writes a row per id to the output."""
    table = as_table(as_call_frame(frame).context)
    plan = get_input(frame, 0).data
    addresses = get_row_addresses(frame)
    inverse = get_inverse_indices(plan)
    dim = table.dim
    id_count = as_plan(plan).id_count
    output = get_output(frame).data
    output_format = as_int64_pointer(get_input(frame, _OPTIONS_INPUT).data)[1]
    downcast_function = table.downcast_output_function if output_format == _FLOAT16_OUTPUT else 0
    is_aligned = dim % STREAM_LANE_COUNT == 0 and output % CACHE_LINE_BYTES == 0
    prefetch_bytes = min(4 * dim, _MAX_PREFETCH_BYTES)
    start = id_count * chunk // chunk_count
    stop = id_count * (chunk + 1) // chunk_count
    if downcast_function:
        for position in range(start, stop):
            row = get_row_and_prefetch(addresses, inverse, position, stop, prefetch_bytes)
            call_address(downcast_function, (output + 2 * dim * position, row, dim))
    elif is_aligned and 4 * dim * id_count >= MIN_STREAMING_BYTES:
        for position in range(start, stop):
            row = get_row_and_prefetch(addresses, inverse, position, stop, prefetch_bytes)
            stream_row(dim, (output + 4 * dim * position, row))
    else:
        for position in range(start, stop):
            row = get_row_and_prefetch(addresses, inverse, position, stop, prefetch_bytes)
            copy_row(dim, (output + 4 * dim * position, row))
    memory_fence()
    return 0


def gather_unique_task(frame: Address, chunk: int, chunk_count: int) -> int:
    """Writes a float32 row per key to `scratch[_UNIQUE_ROWS_SCRATCH]`. A key on the SSD gets the default row."""
    table_address = as_call_frame(frame).context
    table = as_table(table_address)
    plan = get_input(frame, 0).data
    value_indices = get_value_indices(plan)
    default_row = _get_default_row(frame)
    stop = as_plan(plan).unique_count * (chunk + 1) // chunk_count
    for key_index in range(as_plan(plan).unique_count * chunk // chunk_count, stop):
        prefetched_index = max(value_indices[min(key_index + _ROW_PREFETCH_DISTANCE, stop - 1)], 0)
        prefetch_range(get_value_address(table_address, prefetched_index), min(table.row_bytes, _MAX_PREFETCH_BYTES))
        row = as_call_frame(frame).scratch[_UNIQUE_ROWS_SCRATCH] + 4 * table.dim * key_index
        key = as_int64_pointer(get_keys_address(plan))[key_index]
        if value_indices[key_index] >= 0:
            read_value(table_address, row, get_value_address(table_address, value_indices[key_index]), table.dim)
        elif value_indices[key_index] == NOT_FOUND and 0 <= key < table.vocabulary_size:
            read_initial_value(table_address, row, table.dim, key)
        else:
            copy_row(table.dim, (row, default_row))
    return 0


@jit_function
def _check_input_sizes(frame: Address, mode: int) -> int:
    header = as_plan(get_input(frame, 0).data)
    dim = as_table(as_call_frame(frame).context).dim
    if get_input(frame, _DEFAULT_ROW_INPUT).size not in (0, dim):
        return report_status(frame, SIZE_MISMATCH, get_input(frame, _DEFAULT_ROW_INPUT).size, dim)
    if mode == EXPAND and get_input(frame, _UNIQUE_ROWS_INPUT).size != header.unique_count * dim:
        return report_status(frame, SIZE_MISMATCH, get_input(frame, _UNIQUE_ROWS_INPUT).size, header.unique_count * dim)
    if as_call_frame(frame).input_count > WEIGHTS_INPUT and get_input(frame, WEIGHTS_INPUT).size != header.id_count:
        return report_status(frame, SIZE_MISMATCH, get_input(frame, WEIGHTS_INPUT).size, header.id_count)
    return OK


@jit_function
def _expand_rows(frame: Address, unique_rows: Address) -> int:
    """Writes a row per id or a sum per bag. It reads `unique_rows`, or the table if that is 0."""
    table = as_table(as_call_frame(frame).context)
    header = as_plan(get_input(frame, 0).data)
    address_buffer = aligned_alloc(8, 8 * (header.unique_count + 1))
    if not address_buffer:
        return OUT_OF_MEMORY
    as_call_frame(frame).scratch[_ROW_ADDRESSES_SCRATCH] = address_buffer
    _fill_row_addresses(frame, unique_rows)
    task = table.gather_task if header.bag_count < 0 else table.pooling_task
    parallel_for(table.thread_pool, task, frame, compute_chunk_count(header.id_count, table.dim))
    free(address_buffer)
    return OK


@jit_function
def _write_output(frame: Address, mode: int, output_format: int) -> int:
    table = as_table(as_call_frame(frame).context)
    unique_count = as_plan(get_input(frame, 0).data).unique_count
    is_read_only = mode in (EVALUATE, INSPECT)
    # Rows that are not float32s in the table's memory are first gathered into a buffer with a row per key.
    has_indirect_rows = table.upcast_row_function or (is_read_only and (table.ssd_row_count or table.vocabulary_size))
    needs_buffer = False
    unique_rows = 0
    if mode == EXPAND:
        unique_rows = get_input(frame, _UNIQUE_ROWS_INPUT).data
    elif output_format == _PER_KEY_OUTPUT:
        unique_rows = get_output(frame).data
    elif has_indirect_rows:
        needs_buffer = True
        buffer_bytes = (4 * unique_count * table.dim + CACHE_LINE_BYTES) & -CACHE_LINE_BYTES
        unique_rows = aligned_alloc(CACHE_LINE_BYTES, buffer_bytes)
        if not unique_rows:
            return OUT_OF_MEMORY
    as_call_frame(frame).scratch[_UNIQUE_ROWS_SCRATCH] = unique_rows
    status = OK
    if needs_buffer or output_format == _PER_KEY_OUTPUT:
        parallel_for(table.thread_pool, table.gather_unique_task, frame, compute_chunk_count(unique_count, table.dim))
        if is_read_only and table.ssd_row_count:
            status = call_address(table.read_through_function, (frame, unique_rows, table.dim))
    if output_format != _PER_KEY_OUTPUT and status == OK:
        status = _expand_rows(frame, unique_rows)
    if needs_buffer:
        free(unique_rows)
    return status


def gather_rows(frame: Address) -> int:
    """Looks up the rows of a plan.

    Inputs: the plan; [access mode, output format]; the default row, or an empty tensor for zeros; optionally a row per
    key, which `EXPAND` reads instead of the table; optionally a weight per id. Output: see `OutputFormat`.
    """
    table_address = as_call_frame(frame).context
    plan = get_input(frame, 0).data
    options = as_int64_pointer(get_input(frame, _OPTIONS_INPUT).data)
    status = check_plan(frame)
    if status:
        return status
    mode = options[0]
    output_format = options[1]
    status = _check_input_sizes(frame, mode)
    if status:
        return status
    dim = as_table(table_address).dim
    output = get_output(frame)
    row_count = get_output_row_count(plan)
    set_output_shape(frame, plan, dim)
    if output_format == _PER_KEY_OUTPUT:
        row_count = as_plan(plan).unique_count
        output.rank = 2
        output.dims[0] = row_count
        output.dims[1] = dim
    elif as_call_frame(frame).allocate:  # the caller is a graph op, and not an owner that serves another rank
        count_lookup(frame)
    if not allocate_output(frame, row_count * dim):
        return OUT_OF_MEMORY
    status = lock_table(table_address)
    if status:
        return status
    if mode != EXPAND:
        status = find_or_insert_keys(frame, mode)
    if status <= OVER_BUDGET:
        status = max(status, _write_output(frame, mode, output_format))
    unlock_mutex(table_address)
    return status
