"""Assigns a GPU to each rank, and selects host or device placement for the rows."""

import collections
import os
import re
from typing import Counter, List, NamedTuple, Optional, Sequence, Tuple

from mx_rec.common.log import logger
from mx_rec.common.validation import make_argument_error
from mx_rec.distributed.launcher import ProcessGroup, get_node_group
from mx_rec.tf.internals import gpus
from mx_rec.tf.internals.graphs import is_determinism_enabled

HOST = "host"
_FIRST_GPU = "/device:GPU:0"
_DEVICE_NAME = re.compile(r"/?(?:device:)?([A-Z_]+):(\d+)", re.IGNORECASE)


def parse_device(device: object) -> Optional[str]:
    """Returns HOST, a device's full name, or None if neither `device` nor MXREC_DEVICE is set."""
    argument_name = "device"
    if device is None:
        argument_name = "MXREC_DEVICE"
        device = os.environ.get(argument_name) or None
    if device is None:
        return None
    if device == HOST:
        return HOST
    match = _DEVICE_NAME.fullmatch(device) if isinstance(device, str) else None
    if match is None:
        allowed = f"{HOST!r} or the name of a TensorFlow device, such as '/GPU:0'"
        raise make_argument_error(argument_name, device, allowed)
    device_type = match[1].upper()
    if device_type.startswith(("XLA", "TPU")):
        allowed = "a device that updates variables in place, which XLA and TPU devices do not"
        raise make_argument_error(argument_name, device, allowed)
    return f"/device:{device_type}:{int(match[2])}"


class GpuAssignment(NamedTuple):
    """The GPU of one rank."""

    candidate_index: int  # into the rank's candidates
    is_shared: bool  # with another rank


def assign_gpus(candidates: Sequence[Sequence[str]]) -> List[Optional[GpuAssignment]]:
    """Assigns each rank of a machine the least used of its candidate GPUs. Ranks with few candidates choose first."""
    rank_counts: Counter[str] = collections.Counter()
    choices = {}
    for rank in sorted(range(len(candidates)), key=lambda rank: len(candidates[rank])):
        if candidates[rank]:
            choices[rank] = min(candidates[rank], key=rank_counts.__getitem__)
            rank_counts[choices[rank]] += 1
    return [
        GpuAssignment(cuda_ids.index(choices[rank]), rank_counts[choices[rank]] > 1) if cuda_ids else None
        for rank, cuda_ids in enumerate(candidates)
    ]


def _get_cuda_ids(physical_gpus: Sequence[int]) -> List[str]:
    """Returns names for TensorFlow's physical GPUs that are equal in all processes of the machine."""
    cuda_ids = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(" ", "").split(",")
    return [cuda_ids[gpu] if gpu < len(cuda_ids) and cuda_ids[gpu] else str(gpu) for gpu in physical_gpus]


def _get_gpu_index(device: Optional[str]) -> Optional[int]:
    return int(device.rpartition(":")[2]) if device and device.startswith("/device:GPU:") else None


def _claim_gpu(node_group: ProcessGroup, requested_device: Optional[str]) -> Tuple[Optional[str], bool]:
    """Restricts this rank to one GPU if other ranks on its machine see the same ones.

    Returns:
        The name that `requested_device` has afterwards, and whether the rank has a GPU to itself.
    """
    visible_gpus = gpus.get_visible_gpus()
    index = _get_gpu_index(requested_device)
    if len(visible_gpus) == 1 and index is not None and index == gpus.restriction.original_index:
        requested_device = _FIRST_GPU  # an earlier init() has renumbered it
        index = 0
    # Every rank has a separate "/GPU:0", so only a higher index selects a GPU.
    candidates = visible_gpus[index : index + 1] if index else visible_gpus
    local_ids = (_get_cuda_ids(visible_gpus), _get_cuda_ids(candidates))
    visible_by_rank, candidates_by_rank = zip(*node_group.all_gather_object(local_ids))
    assignment = assign_gpus(candidates_by_rank)[node_group.rank]
    if assignment is None:
        return requested_device, False
    peer_gpus = {gpu for rank, cuda_ids in enumerate(visible_by_rank) if rank != node_group.rank for gpu in cuda_ids}
    if peer_gpus.isdisjoint(visible_by_rank[node_group.rank]):
        return requested_device, True
    gpu = candidates[assignment.candidate_index]
    if assignment.is_shared:
        logger.info("this rank shares GPU %d with other ranks, and allocates its memory on demand", gpu)
    gpus.restrict_to_gpu(gpu, assignment.is_shared)
    return (requested_device if index is None else _FIRST_GPU), not assignment.is_shared


def claim_device(world: ProcessGroup, requested_device: Optional[str]) -> Optional[str]:
    """Assigns this rank's GPU, and returns the device for rows, or None for host placement. All ranks must call it."""
    device, has_exclusive_gpu = _claim_gpu(get_node_group(), requested_device)
    if device is None and has_exclusive_gpu and is_determinism_enabled():
        logger.info("rows stay on the host, because op determinism is enabled")
        device = HOST
    device = device or (_FIRST_GPU if has_exclusive_gpu else HOST)
    requested_by_rank, devices_by_rank = zip(*world.all_gather_object((requested_device, device)))
    if HOST in devices_by_rank:
        if any(name not in (None, HOST) for name in requested_by_rank):
            raise make_argument_error("device", list(devices_by_rank), "a device on all ranks or on none")
        return None
    logger.info("rows are placed on %s", device)
    return device
