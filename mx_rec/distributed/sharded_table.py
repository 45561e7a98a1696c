"""One rank's part of a table, and the collectives that access the whole table outside a step.

A send plan is the plan of this rank's ids, with the keys grouped by owner. A receive plan is the plan of the keys that
all ranks have sent to this one. A parameter named `plan` is always a send plan.
"""

from typing import Callable, Optional

import numpy as np

from mx_rec.config import Sharding, ShardingSpec
from mx_rec.distributed import eviction
from mx_rec.distributed.collectives import AllToAll, Collective, Received, run_locally, split_array
from mx_rec.distributed.communicator import Communicator
from mx_rec.distributed.group_kernel import GroupKernel, KernelMember, Phase, PhaseSpec, look_up_through_storage
from mx_rec.storage.base import TableStorage
from mx_rec.storage.batch_plan import AccessMode, BatchPlan
from mx_rec.storage.kernel_set import EMPTY


class ShardedTable:
    """This rank's storage of a table, with the means to reach the other ranks' parts.

    A table that waits for the planner has no holders, and gets another storage when it is placed.

    Args:
        communicator: Connects the ranks.
        sharding_spec: How the table is distributed.
        storage: The rows, or the columns of them, that this rank holds.
        key_router: Builds send plans and works on whole rows, and need not hold any. It may be `storage` if that has
            all columns and partitions the keys among all ranks.
        device: The name of the device that caches rows, or None for host placement.
        ensure_placed: Runs the planner if the table waits for it. All ranks must call it before they use `storage`.
        ensure_declarations_match: Checks that all ranks have declared the table alike. All must call it before a
            collective.
    """

    def __init__(
        self,
        communicator: Communicator,
        sharding_spec: ShardingSpec,
        storage: TableStorage,
        key_router: TableStorage,
        device: Optional[str] = None,
        ensure_placed: Callable[[], None] = lambda: None,
        ensure_declarations_match: Callable[[], None] = lambda: None,
    ) -> None:
        self.communicator = communicator
        self.is_distributed = communicator.size > 1
        self.device = device
        self.ensure_placed = ensure_placed
        self.ensure_declarations_match = ensure_declarations_match
        self.replace_storage(sharding_spec, storage, key_router)

    def replace_storage(self, sharding_spec: ShardingSpec, storage: TableStorage, key_router: TableStorage) -> None:
        """Switches to another sharding, and to the storage that was created for it."""
        self.sharding_spec = sharding_spec
        self.storage = storage
        self.key_router = key_router
        self.is_replicated = sharding_spec.sharding is Sharding.REPLICATED
        self._columns_by_rank = [
            sharding_spec.get_columns(rank, key_router.dim) for rank in range(self.communicator.size)
        ]

    def prepare_send_plan(self, ids: np.ndarray) -> BatchPlan:
        """Returns the send plan of int64 `ids`. It has no side effects."""
        return self.key_router.prepare_batch(ids, is_routed=True)

    def join_columns(self, received: Received, rows: np.ndarray) -> None:
        """Fills `rows`, whose last axis is the table's dim, with the columns that each holder has sent."""
        for columns, part in zip(self._columns_by_rank, split_array(*received)):
            rows[..., columns.start : columns.stop] = part.reshape(*rows.shape[:-1], len(columns))

    def all_gather_columns(self, local_columns: np.ndarray, whole_rows: np.ndarray) -> Collective:
        """Fills `whole_rows` on every holder, given each holder's columns of the same rows."""
        flat_values = local_columns.reshape(-1)
        received = yield AllToAll([flat_values if columns else flat_values[:0] for columns in self._columns_by_rank])
        self.join_columns(received, whole_rows)

    def enforce_key_limit(self) -> Collective:
        """Returns the collective that applies the policy's key limit. With one owner, it must be run locally."""
        return eviction.enforce_key_limit(self.storage, self.sharding_spec.owner_count)

    def evict_keys(self) -> None:
        """Runs one eviction pass. All ranks must call it."""
        owner_count = self.sharding_spec.owner_count
        collective = eviction.evict_keys(self.storage, owner_count)
        if owner_count == 1:  # every holder has all keys, and reaches the same result
            run_locally(collective)
        else:
            self.ensure_declarations_match()
            self.communicator.run_collective(f"evict() of table {self.storage.name!r}", collective)

    def read_local_rows(self, keys: np.ndarray) -> np.ndarray:
        """Returns this rank's columns of the rows of `keys`, with zeros for those that it does not hold."""
        return self.storage.gather_rows(self.storage.prepare_batch(keys), AccessMode.INSPECT)

    def _create_exact_kernel(self, phase: Phase, is_write: bool) -> GroupKernel:
        """Returns a phase of this table alone, which sends values as float32 whatever the table's value format."""
        member = KernelMember(self.storage, self.sharding_spec, None, "", is_train=is_write, has_default_row=False)
        return GroupKernel(self.communicator, [member], PhaseSpec(phase))

    def inspect_rows(self, plan: BatchPlan, rows: np.ndarray) -> Collective:
        """Fills `rows` with the row of each key of `plan`, or with zeros, and changes nothing."""
        keys_kernel = self._create_exact_kernel(Phase.KEYS, is_write=False)
        rows_kernel = self._create_exact_kernel(Phase.ROWS, is_write=False)
        inputs = [plan.buffer, EMPTY, EMPTY, EMPTY]
        yield from look_up_through_storage(keys_kernel, rows_kernel, [inputs], [rows], AccessMode.INSPECT)

    def read_rows(self, keys: np.ndarray) -> np.ndarray:
        """Returns the rows of the flat array `keys`, and changes nothing. All ranks must call it."""
        if not self.is_distributed:  # saves a second deduplication and a copy
            return self.read_local_rows(keys)
        plan = self.prepare_send_plan(keys)
        rows = np.empty((plan.unique_count, self.key_router.dim), np.float32)
        self.communicator.run_collective(f"get() of table {self.storage.name!r}", self.inspect_rows(plan, rows))
        return self.key_router.expand_rows(plan, rows)

    def assign_rows(self, keys: np.ndarray, rows: np.ndarray) -> None:
        """Sets the rows of the flat array `keys`; the last of equal keys takes precedence. All ranks must call it."""
        if not self.is_distributed:  # saves a second deduplication and a copy
            self.storage.assign_rows(keys, rows)
            return
        plan = self.prepare_send_plan(keys)
        order = np.argsort(keys, kind="stable")
        unique_rows = rows[order[np.searchsorted(keys[order], plan.keys, side="right") - 1]]
        kernel = self._create_exact_kernel(Phase.GRADIENTS, is_write=True)  # the rows travel as gradients would

        def send_assignments() -> Collective:
            ((received_rows, receive_plan),) = yield from kernel.run_members([[plan.buffer, unique_rows]])
            assert received_rows is not None and receive_plan is not None
            self.storage.assign_rows(BatchPlan(receive_plan).get_ids(), received_rows.reshape(-1, self.storage.dim))

        self.communicator.run_collective(f"assign() of table {self.storage.name!r}", send_assignments())
