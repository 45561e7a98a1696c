"""Divides the cores and the CPU quotas of a node among the ranks on it."""

import contextlib
import math
import os
from pathlib import Path, PurePosixPath
from typing import Iterator, List, NamedTuple, Optional, Sequence, Tuple

from mx_rec.distributed.launcher import ProcessGroup


class CpuQuota(NamedTuple):
    """A limit on CPU time that a cgroup, of version 1 or 2, imposes."""

    cgroup_id: Tuple[int, int]  # the device and inode of the cgroup, which are the same in every container
    cpu_count: float


def _list_cgroup_directories(process_directory: Path) -> Iterator[Path]:
    """Yields the directories of the process's CPU cgroup and of its visible ancestors."""
    paths = {}
    for line in (process_directory / "cgroup").read_text(errors="replace").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (process_directory / "mountinfo").read_text(errors="replace").splitlines():
        mount_fields, _, file_system_fields = line.partition(" - ")
        file_system = file_system_fields.split(" ")[0]
        if file_system in paths:
            root, mount_point = mount_fields.split()[3:5]
            for cgroup in (paths[file_system], *paths[file_system].parents):
                with contextlib.suppress(ValueError):  # the cgroup is outside of the mounted subtree
                    yield Path(mount_point) / cgroup.relative_to(root)


def _read_quota(directory: Path) -> Optional[CpuQuota]:
    try:
        if (directory / "cpu.max").exists():
            quota, period = (directory / "cpu.max").read_text().split()
        else:
            quota = (directory / "cpu.cfs_quota_us").read_text()
            period = (directory / "cpu.cfs_period_us").read_text()
        status = directory.stat()
    except OSError:  # the CPU controller is not enabled for this cgroup
        return None
    if quota == "max" or int(quota) <= 0:
        return None
    return CpuQuota((status.st_dev, status.st_ino), int(quota) / int(period))


def read_cpu_quotas(process_directory: Path = Path("/proc/self")) -> List[CpuQuota]:
    """Returns the quotas of the process's cgroup and its ancestors, all of which apply."""
    try:
        quotas = map(_read_quota, _list_cgroup_directories(process_directory))
        return [quota for quota in quotas if quota is not None]
    except OSError:  # the kernel has no cgroups
        return []


class NodeTopology(NamedTuple):
    """The CPU resources of the ranks on one node."""

    local_rank: int
    cores: List[List[int]]  # by local rank: the affinity mask
    cpu_quotas: Sequence[Sequence[CpuQuota]]  # by local rank

    @property
    def local_cores(self) -> List[int]:
        """The cores that this rank may use."""
        return self.cores[self.local_rank]


def detect_topology(node_group: ProcessGroup) -> NodeTopology:
    """Returns the topology of this node. All ranks of `node_group` must call it."""
    cores = node_group.all_gather_object(sorted(os.sched_getaffinity(0)))
    return NodeTopology(node_group.rank, cores, node_group.all_gather_object(read_cpu_quotas()))


def partition_cores(cores: List[int], index: int, rank_count: int) -> List[int]:
    """Returns part `index` of `rank_count` parts of `cores`. Some are empty if there are more ranks than cores."""
    return cores[len(cores) * index // rank_count : len(cores) * (index + 1) // rank_count]


def _apply_cpu_quotas(node: NodeTopology, thread_count: int) -> int:
    """Returns `thread_count`, limited to this rank's fraction of each CPU quota, rounded up."""
    for quota in node.cpu_quotas[node.local_rank]:
        rank_count = sum(quota in quotas for quotas in node.cpu_quotas)
        thread_count = min(thread_count, math.ceil(quota.cpu_count / rank_count))
    return thread_count


def claim_cores(node: NodeTopology, bind_cpu: bool) -> int:
    """Returns how many threads this rank may run.

    Args:
        node: The topology of this node.
        bind_cpu: Whether to restrict all threads of this process to its part of the cores.
    """
    # A launcher may have bound the ranks already. Only those with the same affinity mask divide it.
    sharing_ranks = [rank for rank, cores in enumerate(node.cores) if cores == node.local_cores]
    assigned_cores = partition_cores(node.local_cores, sharing_ranks.index(node.local_rank), len(sharing_ranks))
    if bind_cpu and len(sharing_ranks) <= len(node.local_cores):
        for thread_id in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread_id), assigned_cores)
    return _apply_cpu_quotas(node, max(len(assigned_cores), 1))
