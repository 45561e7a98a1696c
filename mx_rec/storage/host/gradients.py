"""The gradients of a lookup. One thread sums all gradients of a key, in an order that the plan fixes."""

from mx_rec.native.call_frame import allocate_output, as_call_frame, get_input, get_output, report_status
from mx_rec.native.intrinsics import (
    CACHE_LINE_BYTES,
    Address,
    Pointer,
    as_float32_pointer,
    call_address,
    jit_function,
    jit_inline,
    prefetch_range,
)
from mx_rec.native.row_ops import (
    add_four_rows,
    add_row,
    add_scaled_row,
    allocate_stack_row,
    clear_accumulator,
    compute_dot_product,
    copy_row,
    initialize_accumulator,
)
from mx_rec.native.thread_pool import parallel_for
from mx_rec.storage.batch_plan import (
    as_plan,
    get_bag_offsets,
    get_gradient_indices,
    get_inverse_indices,
    get_key_offsets,
    get_output_row_count,
    get_sorted_positions,
)
from mx_rec.storage.errors import OK, OUT_OF_MEMORY, SIZE_MISMATCH
from mx_rec.storage.host.structs import as_table, check_plan, check_sorted_plan, compute_chunk_count

UPDATE_COST = 4  # applying an update rule takes about as long as adding this many gradients
_PREFETCH_DISTANCE = 24
_MAX_PREFETCH_BYTES = 8 * CACHE_LINE_BYTES

_GRADIENTS_INPUT = 1
_WEIGHTS_INPUT = 2


@jit_function
def find_first_key(plan: Address, is_summed: int, chunk: int, chunk_count: int) -> int:
    """Returns the first key index of `chunk`, such that all chunks cost about the same.

    Unless `is_summed`, a frequent key has far more gradients than the others.
    """
    key_offsets = get_key_offsets(plan)
    unique_count = as_plan(plan).unique_count
    if is_summed:
        return unique_count * chunk // chunk_count
    target_cost = (key_offsets[unique_count] + UPDATE_COST * unique_count) * chunk // chunk_count
    low = 0
    high = unique_count
    while low < high:
        middle = (low + high) // 2
        if key_offsets[middle] + UPDATE_COST * middle < target_cost:
            low = middle + 1
        else:
            high = middle
    return low


@jit_inline
def sum_key_gradients(
    accumulator: Address, gradients: Address, dim: int, indices: Pointer, start: int, stop: int, last_offset: int
) -> Address:
    """Sums the rows `indices[start:stop]` of `gradients`, and prefetches later ones up to `indices[last_offset]`.

    Returns:
        The address of the sum: `accumulator`, or the gradient itself if there is only one.
    """
    row_bytes = 4 * dim
    prefetch_bytes = min(row_bytes, _MAX_PREFETCH_BYTES)
    prefetch_range(gradients + row_bytes * indices[min(start + _PREFETCH_DISTANCE, last_offset)], prefetch_bytes)
    if stop == start + 1:
        return gradients + row_bytes * indices[start]
    initialize_accumulator(dim, (accumulator, gradients + row_bytes * indices[start]))
    offset = start + 1
    while offset + 4 <= stop:
        for increment in range(4):
            prefetched_index = indices[min(offset + increment + _PREFETCH_DISTANCE, last_offset)]
            prefetch_range(gradients + row_bytes * prefetched_index, prefetch_bytes)
        first = gradients + row_bytes * indices[offset]
        second = gradients + row_bytes * indices[offset + 1]
        third = gradients + row_bytes * indices[offset + 2]
        fourth = gradients + row_bytes * indices[offset + 3]
        add_four_rows(dim, (accumulator, first, second, third, fourth))
        offset += 4
    while offset < stop:
        prefetch_range(gradients + row_bytes * indices[min(offset + _PREFETCH_DISTANCE, last_offset)], prefetch_bytes)
        add_row(dim, (accumulator, gradients + row_bytes * indices[offset]))
        offset += 1
    return accumulator


def sum_task(frame: Address, chunk: int, chunk_count: int) -> int:
    """Sums unweighted float32 gradients."""
    plan = get_input(frame, 0).data
    gradients = get_input(frame, _GRADIENTS_INPUT).data
    output = get_output(frame).data
    dim = as_table(as_call_frame(frame).context).dim
    indices = get_gradient_indices(plan)
    key_offsets = get_key_offsets(plan)
    stop = find_first_key(plan, 0, chunk + 1, chunk_count)
    accumulator = allocate_stack_row()
    last_offset = key_offsets[stop] - 1
    for key_index in range(find_first_key(plan, 0, chunk, chunk_count), stop):
        gradient = sum_key_gradients(
            accumulator, gradients, dim, indices, key_offsets[key_index], key_offsets[key_index + 1], last_offset
        )
        copy_row(dim, (output + 4 * dim * key_index, gradient))
    return 0


def scaled_sum_task(frame: Address, chunk: int, chunk_count: int) -> int:
    """Sums weighted gradients if the plan has bags, and 16-bit gradients otherwise."""
    table = as_table(as_call_frame(frame).context)
    plan = get_input(frame, 0).data
    gradients = get_input(frame, _GRADIENTS_INPUT).data
    dim = table.dim
    sorted_positions = get_sorted_positions(plan)
    indices = get_gradient_indices(plan)
    key_offsets = get_key_offsets(plan)
    is_weighted = as_plan(plan).bag_count >= 0
    accumulator = allocate_stack_row()
    float32_gradient = allocate_stack_row()
    row_bytes = dim * (4 if is_weighted else 2)
    stop = find_first_key(plan, 0, chunk + 1, chunk_count)
    for key_index in range(find_first_key(plan, 0, chunk, chunk_count), stop):
        clear_accumulator(dim, (accumulator,))
        for offset in range(key_offsets[key_index], key_offsets[key_index + 1]):
            prefetched_index = indices[min(offset + _PREFETCH_DISTANCE, key_offsets[stop] - 1)]
            prefetch_range(gradients + row_bytes * prefetched_index, min(row_bytes, _MAX_PREFETCH_BYTES))
            gradient = gradients + row_bytes * indices[offset]
            if is_weighted:
                weight = as_float32_pointer(get_input(frame, _WEIGHTS_INPUT).data)[sorted_positions[offset]]
                add_scaled_row(dim, (accumulator, gradient, weight))
            else:
                call_address(table.upcast_gradient_function, (float32_gradient, gradient, dim))
                add_row(dim, (accumulator, float32_gradient))
        copy_row(dim, (get_output(frame).data + 4 * dim * key_index, accumulator))
    return 0


def sum_gradients(frame: Address) -> int:
    """Sums the gradients of each key.

    Inputs: the plan; a gradient per id or bag; optionally a weight per id. Without bags, a third input only indicates
    that the gradients have 16 bits. Output: a gradient per key.
    """
    status = check_sorted_plan(frame)
    if status:
        return status
    table = as_table(as_call_frame(frame).context)
    plan = get_input(frame, 0).data
    header = as_plan(plan)
    is_scaled = as_call_frame(frame).input_count > _WEIGHTS_INPUT
    expected_size = get_output_row_count(plan) * table.dim
    if get_input(frame, _GRADIENTS_INPUT).size != expected_size:
        return report_status(frame, SIZE_MISMATCH, get_input(frame, _GRADIENTS_INPUT).size, expected_size)
    if is_scaled and header.bag_count >= 0 and get_input(frame, _WEIGHTS_INPUT).size != header.id_count:
        return report_status(frame, SIZE_MISMATCH, get_input(frame, _WEIGHTS_INPUT).size, header.id_count)
    output = get_output(frame)
    output.rank = 2
    output.dims[0] = header.unique_count
    output.dims[1] = table.dim
    if not allocate_output(frame, header.unique_count * table.dim):
        return OUT_OF_MEMORY
    task = table.scaled_sum_task if is_scaled else table.sum_task
    parallel_for(table.thread_pool, task, frame, compute_chunk_count(header.id_count, table.dim))
    return OK


def compute_weight_gradients(frame: Address) -> int:
    """Computes the gradients of the weights of a pooled lookup.

    Inputs: the plan; a row per key; a gradient per bag. Output: a gradient per id.
    """
    status = check_plan(frame)
    if status:
        return status
    plan = get_input(frame, 0).data
    rows = get_input(frame, 1)
    gradients = get_input(frame, 2)
    header = as_plan(plan)
    dim = as_table(as_call_frame(frame).context).dim
    inverse = get_inverse_indices(plan)
    bag_offsets = get_bag_offsets(plan)
    if rows.size != header.unique_count * dim:
        return report_status(frame, SIZE_MISMATCH, rows.size, header.unique_count * dim)
    if gradients.size != header.bag_count * dim:
        return report_status(frame, SIZE_MISMATCH, gradients.size, header.bag_count * dim)
    output = get_output(frame)
    output.rank = 1
    output.dims[0] = header.id_count
    if not allocate_output(frame, header.id_count):
        return OUT_OF_MEMORY
    for bag in range(header.bag_count):
        for position in range(bag_offsets[bag], bag_offsets[bag + 1]):
            row = rows.data + 4 * dim * inverse[position]
            gradient = gradients.data + 4 * dim * bag
            weight_gradient = 0 if inverse[position] < 0 else compute_dot_product(dim, row, gradient)
            as_float32_pointer(output.data)[position] = weight_gradient
    return OK
