"""The update stage, which applies an update rule once per key, to the sum of the key's gradients."""

import functools
import math

import numpy as np
from llvmlite import ir

from mx_rec.native.call_frame import CALL_FRAME, as_call_frame, get_input, report_status
from mx_rec.native.intrinsics import (
    CACHE_LINE_BYTES,
    Address,
    Task,
    as_float32_pointer,
    as_int64_pointer,
    call_address,
    get_field_offset,
    jit_inline,
    prefetch_range,
    unlock_mutex,
)
from mx_rec.native.row_ops import allocate_stack_row, compute_dot_product
from mx_rec.native.simd import RowFunction, SimdContext, vectorize_row_variants
from mx_rec.native.thread_pool import parallel_for
from mx_rec.numerics import update_rules
from mx_rec.numerics.update_rules import UPDATE_RULES, UpdateRule
from mx_rec.storage.batch_plan import (
    NOT_FOUND,
    as_plan,
    get_gradient_indices,
    get_key_offsets,
    get_keys_address,
    get_output_row_count,
    get_value_indices,
)
from mx_rec.storage.errors import GRADIENT_SKIPPED, NOT_FINITE, OVER_BUDGET, SIZE_MISMATCH, should_log_warning
from mx_rec.storage.host.gradients import UPDATE_COST, find_first_key, sum_key_gradients
from mx_rec.storage.host.key_lookup import ASSIGN, UPDATE, exclude_padding_keys, find_or_insert_keys
from mx_rec.storage.host.structs import (
    as_table,
    check_sorted_plan,
    compute_chunk_count,
    get_value_address,
    get_value_bytes,
    lock_table,
)

_GRADIENTS_INPUT = 1
_HYPERPARAMETERS_INPUT = 2
_OPTIONS_INPUT = 3

_PREFETCH_DISTANCE = 12
_MAX_PREFETCH_BYTES = 16 * CACHE_LINE_BYTES
_SKIPPED_FLAG_OFFSET = get_field_offset(CALL_FRAME, "scratch") + 8  # `scratch[1]` is set if a gradient is skipped
_ASSIGN_RULE_INDEX = UPDATE_RULES.index(update_rules.ASSIGN)
_IS_RULE_ROWWISE = tuple(rule.is_rowwise for rule in UPDATE_RULES)
_should_log_warning = jit_inline(should_log_warning)


def _build_row_update(rule: UpdateRule) -> RowFunction:
    def update_row(
        simd: SimdContext,
        row: ir.Value,
        state: ir.Value,
        state_stride: ir.Value,
        gradient: ir.Value,
        hyperparameters: ir.Value,
        skipped_flag: ir.Value,
        *rowwise_scalars: ir.Value,
    ) -> None:
        """Updates `row` and `state` in place. `rowwise_scalars` are a row-wise rule's state and mean square."""
        state_addresses = simd.get_strided_addresses(state, state_stride, len(rule.state_names))
        if rule.is_rowwise:
            old_state = [simd.broadcast(scalar) for scalar in rowwise_scalars]
        else:
            old_state = [simd.load(address) for address in state_addresses]
        gradient_scale, *rule_hyperparameters = simd.load_scalars(hyperparameters, 1 + rule.hyperparameter_count)
        old_row = simd.load(row)
        scaled_gradient = simd.load(gradient) * gradient_scale
        if rule is update_rules.ASSIGN:
            new_row, *new_state = rule.apply(simd, old_row, scaled_gradient)
        else:
            results, is_finite = rule.apply_if_finite(simd, old_row, scaled_gradient, old_state, rule_hyperparameters)
            new_row, *new_state = results
            simd.set_flag_unless_all(is_finite, skipped_flag)
        simd.store(row, new_row)
        store_state = simd.store_scalar if rule.is_rowwise else simd.store
        for address, vector in zip(state_addresses, new_state):
            store_state(address, vector)

    return update_row


_update_row = vectorize_row_variants([_build_row_update(rule) for rule in UPDATE_RULES])


@functools.lru_cache(maxsize=None)
def build_update_task(rule: UpdateRule) -> Task:
    """Returns the task of `apply_gradients` for `rule`, for the table's `update_tasks`."""
    rule_index = UPDATE_RULES.index(rule)
    is_rowwise = rule.is_rowwise

    def update_task(frame: Address, chunk: int, chunk_count: int) -> int:
        table_address = as_call_frame(frame).context
        table = as_table(table_address)
        plan = get_input(frame, 0).data
        gradients = get_input(frame, _GRADIENTS_INPUT).data
        hyperparameters = get_input(frame, _HYPERPARAMETERS_INPUT).data
        is_summed = as_int64_pointer(get_input(frame, _OPTIONS_INPUT).data)[0]
        dim = table.dim
        row_bytes = table.row_bytes
        has_float16_rows = table.upcast_row_function != 0
        gradient_dim = table.full_dim if is_rowwise else dim
        scale = as_float32_pointer(hyperparameters)[0]
        gradient_indices = get_gradient_indices(plan)
        key_offsets = get_key_offsets(plan)
        value_indices = get_value_indices(plan)
        prefetch_bytes = min(get_value_bytes(table_address), _MAX_PREFETCH_BYTES)
        stop = find_first_key(plan, is_summed, chunk + 1, chunk_count)
        last_offset = key_offsets[stop] - 1
        accumulator = allocate_stack_row()
        float32_row = allocate_stack_row()
        skipped_flag = frame + _SKIPPED_FLAG_OFFSET
        row_state = np.float32(0)
        mean_square = np.float32(0)
        for key_index in range(find_first_key(plan, is_summed, chunk, chunk_count), stop):
            prefetched_index = max(value_indices[min(key_index + _PREFETCH_DISTANCE, stop - 1)], 0)
            prefetch_range(get_value_address(table_address, prefetched_index), prefetch_bytes)
            if value_indices[key_index] == NOT_FOUND:
                continue
            if is_summed:
                gradient = gradients + 4 * gradient_dim * key_index
            else:
                start_offset = key_offsets[key_index]
                stop_offset = key_offsets[key_index + 1]
                gradient = sum_key_gradients(
                    accumulator, gradients, gradient_dim, gradient_indices, start_offset, stop_offset, last_offset
                )
            value = get_value_address(table_address, value_indices[key_index])
            state = value + row_bytes
            if is_rowwise:
                row_state = as_float32_pointer(state)[0]
                sum_of_squares = compute_dot_product(gradient_dim, gradient, gradient)
                mean_square = sum_of_squares * (scale * scale) / np.float32(gradient_dim)
                gradient += 4 * table.first_column
            if has_float16_rows:
                call_address(table.upcast_row_function, (float32_row, value, dim))
            row = float32_row if has_float16_rows else value
            _update_row(
                rule_index, dim, (row, state, 4 * dim, gradient, hyperparameters, skipped_flag, row_state, mean_square)
            )
            if has_float16_rows and rule_index == _ASSIGN_RULE_INDEX:
                call_address(table.downcast_row_function, (value, float32_row, dim))
            elif has_float16_rows:
                key = as_int64_pointer(get_keys_address(plan))[key_index]
                call_address(table.round_row_function, (table_address, value, float32_row, key))
        return 0

    return update_task


def apply_gradients(frame: Address) -> int:
    """Updates the values of a plan's keys.

    Inputs: the plan; a gradient per id or bag, or per key if `is_summed`; [gradient scale, *hyperparameters];
    [is_summed, index in `UPDATE_RULES`]. No output.

    A row-wise rule needs all columns of the gradients, including those that other ranks store.
    """
    status = check_sorted_plan(frame)
    if status:
        return status
    table_address = as_call_frame(frame).context
    table = as_table(table_address)
    plan = get_input(frame, 0).data
    header = as_plan(plan)
    hyperparameters = get_input(frame, _HYPERPARAMETERS_INPUT)
    options = as_int64_pointer(get_input(frame, _OPTIONS_INPUT).data)
    is_summed = options[0]
    rule_index = options[1]
    gradient_dim = table.full_dim if _IS_RULE_ROWWISE[rule_index] else table.dim
    actual_size = get_input(frame, _GRADIENTS_INPUT).size
    expected_size = gradient_dim * (header.unique_count if is_summed else get_output_row_count(plan))
    if actual_size != expected_size:
        return report_status(frame, SIZE_MISMATCH, actual_size, expected_size)
    for position in range(hyperparameters.size):
        if not math.isfinite(as_float32_pointer(hyperparameters.data)[position]):
            return NOT_FINITE
    status = lock_table(table_address)
    if status:
        return status
    status = find_or_insert_keys(frame, ASSIGN if rule_index == _ASSIGN_RULE_INDEX else UPDATE)
    if status <= OVER_BUDGET:
        if rule_index != _ASSIGN_RULE_INDEX:
            exclude_padding_keys(table_address, plan)
        cost = (header.unique_count if is_summed else header.id_count) + UPDATE_COST * header.unique_count
        skipped_flag = as_int64_pointer(frame + _SKIPPED_FLAG_OFFSET)
        skipped_flag[0] = 0
        parallel_for(table.thread_pool, table.update_tasks[rule_index], frame, compute_chunk_count(cost, table.dim))
        table.skipped_update_count += skipped_flag[0]
        if skipped_flag[0] and not status and _should_log_warning(table.skipped_update_count):
            status = report_status(frame, GRADIENT_SKIPPED, table.skipped_update_count, 0)
    unlock_mutex(table_address)
    return status
