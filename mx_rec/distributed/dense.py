"""Collectives on flat dense arrays."""

from typing import List

import numpy as np

from mx_rec.common.validation import check_choice
from mx_rec.distributed.collective_kernel import CollectiveKernel
from mx_rec.distributed.collectives import AllToAll, Collective
from mx_rec.distributed.kernels.interop import BufferFunctions, StructView, get_kernel_address
from mx_rec.distributed.kernels.reduction import COMBINE_KERNELS, REDUCTIONS, ReductionView, all_reduce
from mx_rec.native.float16 import get_downcast_address, get_upcast_address
from mx_rec.numerics.rounding import FLOAT16

_MIN_SCATTER_BYTES = 256 << 10  # below this, a second round costs more than the traffic that it saves


class AllReduceKernel(CollectiveKernel):
    """Reduces all ranks' arrays in rank order. A large array takes a reduce-scatter and an all-gather.

    Args:
        dtype: The type of the arrays.
        reduction: One of `REDUCTIONS`.
        rank: This process's rank.
        rank_count: The number of ranks.
        buffer_functions: Allocate the messages.
    """

    def __init__(
        self, dtype: np.dtype, reduction: str, rank: int, rank_count: int, buffer_functions: BufferFunctions
    ) -> None:
        check_choice("dtype", dtype.name, list(COMBINE_KERNELS))
        check_choice("reduction", reduction, [name for name in REDUCTIONS if name != "mean" or dtype.kind == "f"])
        context = ReductionView(
            item_bytes=dtype.itemsize,
            combine_function=get_kernel_address(COMBINE_KERNELS[dtype.name]),
            operation=REDUCTIONS.index(reduction),
            min_scatter_bytes=_MIN_SCATTER_BYTES,
        )
        if dtype == np.float16:
            context.upcast_function = get_upcast_address(FLOAT16)
            context.downcast_function = get_downcast_address(FLOAT16)
        super().__init__(all_reduce, context, rank, rank_count, buffer_functions)

    def set_skips_empty_parts(self, skips_empty_parts: bool) -> None:
        """Sets whether a rank may pass an empty array to take no part. All ranks must make the same choice."""
        self.context.skips_empty_parts = skips_empty_parts

    def handle_report(self, report: StructView, received_byte_counts: List[int]) -> None:
        sizes = [byte_count // self.context.item_bytes for byte_count in received_byte_counts]
        raise ValueError(f"allreduce got tensors of {sizes} values from the ranks")

    def reduce_array(self, values: np.ndarray, result: np.ndarray) -> Collective:
        """Reduces all ranks' `values` into `result`."""
        yield from self.run([values], [result])


def broadcast(values: np.ndarray, result: np.ndarray, rank: int, rank_count: int) -> Collective:
    """Copies the `values` of rank 0 into every rank's `result`."""
    yield AllToAll([values if rank == 0 else values[:0]] * rank_count, output=result)
