"""The Python side of the `TABLE` struct, which is the context of all of a table's kernels."""

import contextlib
import ctypes
import functools
import hashlib
import itertools
from typing import Callable, Dict, Iterator, Optional, Sequence, Tuple

import numpy as np

from mx_rec.common.limits import MAX_KEYS
from mx_rec.common.log import logger
from mx_rec.common.process import check_not_forked, disable_after_fork
from mx_rec.native.float16 import downcast, get_downcast_address, get_upcast_address
from mx_rec.native.intrinsics import Address, Kernel, get_field_offset, libc
from mx_rec.native.kernel_cache import get_function_address
from mx_rec.native.thread_pool import ThreadPool
from mx_rec.numerics.initializers import Initializer
from mx_rec.storage.base import StorageLayout
from mx_rec.storage.batch_plan import AccessMode, BatchPlan, OutputFormat, compute_plan_size
from mx_rec.storage.errors import WARNING_STATUSES, KernelError, Status, run_kernel
from mx_rec.storage.host import admission, gather, gradients, key_lookup, maintenance, pooling, prepare, update
from mx_rec.storage.host.kernel_registry import FUNCTION_FIELDS, KERNEL_TASKS
from mx_rec.storage.host.structs import INDEX_LOCK_OFFSET, INDEX_OFFSET, TABLE
from mx_rec.storage.host.values import pack_value, round_row, transfer_values, unpack_value
from mx_rec.storage.kernel_set import EMPTY, KernelBinding, KernelFeature, KernelId, KernelSet, build_prepare_options

# The input that selects the access mode, with float32 output.
MODE_OPTIONS = {mode: np.array([mode, OutputFormat.FLOAT32], np.int64) for mode in AccessMode}
_ROUTING_OPTIONS = {is_routed: build_prepare_options(is_routed) for is_routed in (False, True)}

_KERNELS: Dict[KernelId, Kernel] = {
    KernelId.PREPARE_BATCH: prepare.prepare_batch,
    KernelId.UNIQUE_KEYS: prepare.get_unique_keys,
    KernelId.KEY_INDICES: prepare.get_key_indices,
    KernelId.PREFETCH_VALUES: key_lookup.prefetch_values,
    KernelId.RECORD_ACCESSES: admission.record_accesses,
    KernelId.GATHER_ROWS: gather.gather_rows,
    KernelId.BAG_SIZES: pooling.get_bag_sizes,
    KernelId.SUM_GRADIENTS: gradients.sum_gradients,
    KernelId.WEIGHT_GRADIENTS: gradients.compute_weight_gradients,
    KernelId.APPLY_GRADIENTS: update.apply_gradients,
}
_FEATURE_TASKS = {
    KernelFeature.POOLING: pooling.pooling_task,
    KernelFeature.PER_KEY_OUTPUT: gather.gather_unique_task,
    KernelFeature.SCALED_SUM: gradients.scaled_sum_task,
}

_KEYS_PER_LISTING = 1 << 16
# The versions of different tables never overlap, because a plan may outlive its table and be passed to a new table with
# the same name.
_initial_index_versions = itertools.count(0, 1 << 36)


class TableContext(KernelSet):
    """Owns a `TABLE` struct and the arrays that it points to, and runs kernels on it.

    The parts of a `HostTable` share this object. Its arguments are those of `HostTable`.

    Attributes:
        struct: The struct. It is never freed, so that a call after `close` is an error and not a crash.
        address: The struct's address.
        row_word_count: The size of a stored row, in 32-bit words.
        initial_value: The value that a new key starts from, as float32 vectors. Its row applies only to constant
            initializers.
        packed_initial_value: The same as it is stored, with a 16-bit row or one element of row-wise state.
    """

    def __init__(
        self,
        name: str,
        layout: StorageLayout,
        initializer: Initializer,
        thread_pool: ThreadPool,
        seed: int,
        row_budget: Optional[int],
        padding_keys: Sequence[int],
    ) -> None:
        self.name = name
        self.layout = layout
        self.dim = len(layout.columns)
        self.row_word_count = self.dim if layout.row_format is None else -(-self.dim // 2)
        self.initial_value = np.full(layout.full_dim, initializer.location, np.float32)[layout.columns]
        self.packed_initial_value = self.pack_value(self.initial_value, has_rowwise_state=False)
        self._kernel_addresses: Dict[Kernel, Address] = {}
        # The struct has only the addresses of these.
        self._thread_pool = thread_pool
        self._padding_keys = np.array(sorted(padding_keys), np.int64)
        self._zero_row = np.zeros(self.dim, np.float32)
        self._distribution_parameters = initializer.get_parameters()

        memory = np.zeros(1, TABLE)
        self.struct = memory[0]
        self.address: Address = memory.ctypes.data
        _initialize_locks(self.address)
        disable_after_fork(functools.partial(_disable_table, memory))

        struct = self.struct
        digest = hashlib.sha256(f"{seed}/{initializer.seed}/{name}".encode()).digest()
        struct["table_id"] = int.from_bytes(digest[:8], "little", signed=True)
        struct["seed"] = struct["table_id"]
        struct["row_budget"] = MAX_KEYS if row_budget is None else row_budget
        struct["zero_row"] = self._zero_row.ctypes.data
        struct["initial_value"] = self.packed_initial_value.ctypes.data
        struct["values"]["items"]["item_bytes"] = self.packed_initial_value.nbytes
        struct["distribution"] = initializer.distribution
        struct["distribution_parameters"] = self._distribution_parameters.ctypes.data
        struct["padding_keys"] = self._padding_keys.ctypes.data
        struct["padding_key_count"] = self._padding_keys.size
        struct["thread_pool"] = thread_pool.address
        struct["last_counted_run"] = -1
        struct["last_offloaded_time"] = -1
        struct["index_version"] = next(_initial_index_versions)
        self._store_layout()
        # Compiled now, because the garbage collector may close the table on a thread that is compiling.
        self._get_kernel_address(maintenance.close_table)

    def _store_layout(self) -> None:
        struct = self.struct
        layout = self.layout
        struct["dim"] = self.dim
        struct["full_dim"] = layout.full_dim
        struct["first_column"] = layout.columns.start
        struct["owner_count"] = layout.owner_count
        struct["row_bytes"] = 4 * self.row_word_count
        struct["vocabulary_size"] = layout.vocabulary_size
        if layout.value_format is not None:
            struct["downcast_output_function"] = get_downcast_address(layout.value_format)
            struct["upcast_gradient_function"] = get_upcast_address(layout.value_format)
        row_format = layout.row_format
        if row_format is not None:
            struct["downcast_row_function"] = get_downcast_address(row_format)
            struct["upcast_row_function"] = get_upcast_address(row_format)
            self._rounding_parameters = np.array([row_format.relative_step, row_format.min_binade], np.float32)
            struct["rounding_parameters"] = self._rounding_parameters.ctypes.data
            self.link_functions(pack_value, unpack_value, round_row)
        if row_format is not None or layout.vocabulary_size:
            self.enable_feature(KernelFeature.PER_KEY_OUTPUT)

    def pack_value(self, value: np.ndarray, has_rowwise_state: bool) -> np.ndarray:
        """Returns the stored form of `value`, which consists of float32 vectors."""
        row = value[: self.dim]
        state = value[self.dim :]
        if self.layout.row_format is not None:
            row = np.zeros(self.row_word_count, np.float32)
            downcast(self.layout.row_format, value, row.view(np.uint16)[: self.dim])
        return np.concatenate([row, state[:1] if has_rowwise_state else state])

    @property
    def row_count(self) -> int:
        # Not the sum over the tiers, which is wrong while the pipeline moves a row between them.
        return int(self.struct["admitted_key_count"] - self.struct["evicted_key_count"])

    def link_functions(self, *functions: Callable[..., int]) -> None:
        """Compiles functions that kernels call by address, and stores their addresses in the struct."""
        for function in functions:
            self.struct[FUNCTION_FIELDS[function]] = get_function_address(function)

    def _get_kernel_address(self, kernel: Kernel) -> Address:
        if kernel not in self._kernel_addresses:
            self.link_functions(*KERNEL_TASKS.get(kernel, ()))
            self._kernel_addresses[kernel] = get_function_address(kernel)
        return self._kernel_addresses[kernel]

    def bind(self, kernel_id: KernelId) -> KernelBinding:
        return KernelBinding(self._get_kernel_address(_KERNELS[kernel_id]), self.address)

    @property
    def update_counter_address(self) -> Address:
        return self.address + get_field_offset(TABLE, "update_count")

    def enable_feature(self, feature: KernelFeature) -> None:
        self.link_functions(_FEATURE_TASKS[feature])

    def run(self, kernel_id: KernelId, inputs: Sequence[np.ndarray], output: np.ndarray = EMPTY, step: int = 0) -> None:
        self.run_kernel(_KERNELS[kernel_id], inputs, output, step)

    def run_kernel(
        self, kernel: Kernel, inputs: Sequence[np.ndarray], output: np.ndarray = EMPTY, step: int = 0
    ) -> None:
        """Like `run`, for any kernel function that takes this context."""
        check_not_forked()
        try:
            run_kernel(self._get_kernel_address(kernel), self.address, self.name, inputs, output, step)
        except KernelError as error:
            self.report_error(error)

    def report_error(self, error: KernelError) -> None:
        if error.status not in WARNING_STATUSES:
            raise error
        logger.warning("%s", error)

    @contextlib.contextmanager
    def lock_table(self) -> Iterator[None]:
        """Holds the table's mutex. Raises `KernelError` if the table is closed."""
        libc.pthread_mutex_lock(ctypes.c_void_p(self.address))
        try:
            if self.struct["is_closed"]:
                raise KernelError(self.name, Status.CLOSED, 0, 0)
            yield
        finally:
            libc.pthread_mutex_unlock(ctypes.c_void_p(self.address))

    def prepare_batch(self, ids: np.ndarray, is_routed: bool = False) -> BatchPlan:
        """Implements `TableStorage.prepare_batch`."""
        owner_count = self.layout.owner_count if is_routed else 1
        buffer = np.empty(compute_plan_size(ids.size, owner_count, -1), np.int64)
        self.run_kernel(prepare.prepare_batch, [ids, _ROUTING_OPTIONS[is_routed]], buffer)
        return BatchPlan(buffer)

    def transfer_values(self, plan: BatchPlan, mode: AccessMode, values: np.ndarray = EMPTY) -> None:
        """Resolves the plan's keys in `mode`. Then `INSPECT` fills `values`, and `OVERWRITE` and `LOAD` store them."""
        self.run_kernel(transfer_values, [plan.buffer, MODE_OPTIONS[mode]], values)

    def iterate_index(self, index_address: Optional[Address] = None) -> Iterator[Tuple[np.ndarray, np.ndarray]]:
        """Yields the keys of a hash index and the integers that they map to, in arrays of bounded size.

        Args:
            index_address: The index of the dirty-key set, or None for the table's key index.
        """
        # The kernel updates the last three: the next bucket or -1, the number of listed keys, and the bucket count.
        options = np.array([index_address or self.address + INDEX_OFFSET, 0, 0, 0], np.int64)
        capacity = _KEYS_PER_LISTING
        while options[1] >= 0:
            output = np.empty((2, capacity), np.int64)
            self.run_kernel(maintenance.list_index_keys, [options], output)
            key_count = options[2]
            if not key_count:  # a chain of keys that were chosen to collide may not fit
                capacity *= 2
            yield output[0, :key_count], output[1, :key_count]


def _initialize_locks(table: Address) -> None:
    libc.pthread_mutex_init(ctypes.c_void_p(table), None)
    libc.pthread_rwlock_init(ctypes.c_void_p(table + INDEX_LOCK_OFFSET), None)


def _disable_table(memory: np.ndarray) -> None:
    """Runs in a forked child, where the threads that may hold the locks do not exist."""
    memory["is_closed"] = 1
    _initialize_locks(memory.ctypes.data)
