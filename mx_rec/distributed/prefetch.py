"""The Python side of the cache of receive plans, which `kernels/plan_cache.py` describes."""

import ctypes
from typing import Dict, List

from mx_rec.distributed.collective_kernel import CollectiveKernel
from mx_rec.distributed.kernels import plan_cache
from mx_rec.distributed.kernels.interop import (
    BufferFunctions,
    StructView,
    get_kernel_address,
    iterate_list,
    make_function_type,
)
from mx_rec.distributed.kernels.linked_list import ItemView
from mx_rec.native.intrinsics import Address


class PlanCache:
    """The receive plans of future batches. Only the thread that runs the collectives may use their entries.

    Attributes:
        address: Of the `PLAN_CACHE`.
        queues: The `PLAN_QUEUE` of each lookup, by its name.
    """

    def __init__(self, buffer_functions: BufferFunctions) -> None:
        self._struct = plan_cache.PlanCacheView(acquire=buffer_functions.acquire, release=buffer_functions.release)
        self.address: Address = ctypes.addressof(self._struct)
        self.queues: Dict[str, StructView] = {}
        self._kernels: List[CollectiveKernel] = []

    def get_queue_address(self, lookup_name: str) -> Address:
        queue: StructView = self.queues.setdefault(lookup_name, plan_cache.PlanQueueView())
        return ctypes.addressof(queue)

    def register_kernel(self, kernel: CollectiveKernel) -> None:
        """Lets `kernel` add entries, and keeps it alive, because they point into its struct."""
        self._kernels.append(kernel)
        self._struct.prepare_function = get_kernel_address(plan_cache.prepare_next_plan)

    def clear(self) -> None:
        """Frees all entries."""
        links = iterate_list(ItemView, self._struct.unprepared[0])
        entries = {ctypes.addressof(link) - plan_cache.UNPREPARED_LINK_OFFSET for link in links}
        self._struct.unprepared[0] = 0
        for queue in list(self.queues.values()):
            entries.update(map(ctypes.addressof, iterate_list(ItemView, queue.entries[0])))
            queue.entries[0] = 0
            queue.entry_count = 0
        release = make_function_type(3)(self._struct.release)
        for entry in entries:
            release(entry, 0, 0)
