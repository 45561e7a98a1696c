"""Sums rows over bags of ids, without materializing a row per id."""

from mx_rec.native.call_frame import allocate_output, as_call_frame, get_input, get_output
from mx_rec.native.intrinsics import CACHE_LINE_BYTES, Address, as_float32_pointer, find_highest_bit, jit_function
from mx_rec.native.row_ops import add_row, add_scaled_row, allocate_stack_row, clear_accumulator, copy_row
from mx_rec.storage.batch_plan import as_plan, get_bag_key_counts, get_bag_offsets, get_inverse_indices
from mx_rec.storage.errors import OK, OUT_OF_MEMORY
from mx_rec.storage.host.gather import WEIGHTS_INPUT, get_row_addresses, get_row_and_prefetch
from mx_rec.storage.host.structs import as_table, check_plan, set_output_shape

_MAX_PREFETCH_BYTES = 8 * CACHE_LINE_BYTES
_MIN_BLOCK_LENGTH = 256


@jit_function
def _find_first_bag(plan: Address, chunk: int, chunk_count: int) -> int:
    """Returns the first bag of `chunk`, such that all chunks have about the same number of ids plus bags."""
    bag_offsets = get_bag_offsets(plan)
    low = 0
    high = as_plan(plan).bag_count
    target_cost = (as_plan(plan).id_count + high) * chunk // chunk_count
    while low < high:
        middle = (low + high) // 2
        if bag_offsets[middle] + middle < target_cost:
            low = middle + 1
        else:
            high = middle
    return low


def pooling_task(frame: Address, chunk: int, chunk_count: int) -> int:
    """Writes the sum of each bag's rows, which may be weighted, to the output of `gather_rows`."""
    plan = get_input(frame, 0).data
    dim = as_table(as_call_frame(frame).context).dim
    addresses = get_row_addresses(frame)
    inverse = get_inverse_indices(plan)
    bag_offsets = get_bag_offsets(plan)
    id_count = as_plan(plan).id_count
    weights = get_input(frame, WEIGHTS_INPUT).data if as_call_frame(frame).input_count > WEIGHTS_INPUT else 0
    accumulator = allocate_stack_row()
    total = allocate_stack_row()
    prefetch_bytes = min(4 * dim, _MAX_PREFETCH_BYTES)
    for bag in range(_find_first_bag(plan, chunk, chunk_count), _find_first_bag(plan, chunk + 1, chunk_count)):
        start = bag_offsets[bag]
        stop = bag_offsets[bag + 1]
        # A long bag is summed in about sqrt(length) blocks, which keeps the rounding error of both levels small.
        block_length = max(1 << (find_highest_bit((stop - start) | 1) // 2), _MIN_BLOCK_LENGTH)
        has_blocks = stop - start > block_length
        if has_blocks:
            clear_accumulator(dim, (total,))
        while True:
            clear_accumulator(dim, (accumulator,))
            for position in range(start, min(start + block_length, stop)):
                row = get_row_and_prefetch(addresses, inverse, position, id_count, prefetch_bytes)
                if inverse[position] >= 0:
                    if weights:
                        add_scaled_row(dim, (accumulator, row, as_float32_pointer(weights)[position]))
                    else:
                        add_row(dim, (accumulator, row))
            if has_blocks:
                add_row(dim, (total, accumulator))
            start += block_length
            if start >= stop:
                break
        copy_row(dim, (get_output(frame).data + 4 * dim * bag, total if has_blocks else accumulator))
    return 0


def get_bag_sizes(frame: Address) -> int:
    """Computes the divisors for mean pooling.

    Inputs: the plan. Output: each bag's number of keys, but at least 1, as float32s with a last axis of size 1.
    """
    status = check_plan(frame)
    if status:
        return status
    plan = get_input(frame, 0).data
    set_output_shape(frame, plan, 1)
    if not allocate_output(frame, as_plan(plan).bag_count):
        return OUT_OF_MEMORY
    for bag in range(as_plan(plan).bag_count):
        as_float32_pointer(get_output(frame).data)[bag] = max(get_bag_key_counts(plan)[bag], 1)
    return OK
