"""Launcher detection, CPU quotas and the crash reporter."""

import os
import sys
from unittest import mock

import pytest

from mx_rec.distributed.kernels.interop import load_kernel
from mx_rec.distributed.kernels.position import record_step
from mx_rec.distributed.launcher import ProcessGroup, get_world
from mx_rec.distributed.mpi.crash_reporter import CrashReporter, spawn_process
from mx_rec.distributed.topology import CpuQuota, NodeTopology, read_cpu_quotas
from mx_rec.runtime import context

SLURM_STEP = {"SLURM_STEP_NUM_TASKS": "8"}
SLURM_TASK_0 = {**SLURM_STEP, "SLURM_PROCID": "0", "SLURM_TASK_PID": "0"}


@pytest.fixture
def detect_world(monkeypatch):
    def detect_world_size(environment, mpi_size=1):
        mpi = mock.Mock(THREAD_MULTIPLE=3)
        mpi.Get_library_version.return_value = "MPICH Version: 5.0"
        mpi.Is_initialized.return_value = False
        mpi.Query_thread.return_value = 3
        mpi.COMM_WORLD.Get_size.return_value = mpi_size
        monkeypatch.setitem(sys.modules, "mpi4py", mock.Mock(MPI=mpi))
        monkeypatch.delitem(sys.modules, "mpi4py.MPI", raising=False)
        with mock.patch.dict(os.environ, environment, clear=True):
            return get_world.__wrapped__().size, mpi.Init_thread.called

    return detect_world_size


@pytest.mark.parametrize(
    "environment",
    [
        {},
        SLURM_STEP,
        {**SLURM_TASK_0, "SLURM_PTY_PORT": "1"},
        {**SLURM_TASK_0, "PMI_SIZE": "1"},
        {**SLURM_TASK_0, "OMPI_COMM_WORLD_SIZE": "1"},
    ],
)
def test_world_of_one_process_does_not_initialize_mpi(detect_world, environment):
    assert detect_world(environment) == (1, False)


@pytest.mark.parametrize("variables", [{}, {"PMIX_RANK": "0"}, {"PMI_SIZE": "8"}])
def test_world_in_slurm_step_that_mpi_connects_has_all_tasks(detect_world, variables):
    assert detect_world({**SLURM_TASK_0, **variables}, mpi_size=8) == (8, True)


def test_world_in_child_of_slurm_task_0_has_one_rank_and_warns(detect_world, caplog):
    assert detect_world(SLURM_TASK_0)[0] == 1
    assert "running as a job of 1 rank: this Slurm step has 8 tasks" in caplog.text


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({**SLURM_TASK_0, "SLURM_PROCID": "3"}, "no PMI.*unset SLURM_STEP_NUM_TASKS"),
        ({**SLURM_TASK_0, "SLURM_TASK_PID": "{pid}"}, "no PMI.*unset SLURM_STEP_NUM_TASKS"),
        ({**SLURM_TASK_0, "PMIX_RANK": "0"}, "srun started 8 ranks, but mpi4py uses another MPI"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "started 2 ranks, but mpi4py uses another MPI"),
        ({"PMI_SIZE": "2"}, "started 2 ranks, but mpi4py uses another MPI"),
    ],
)
def test_world_with_unconnected_ranks_raises(detect_world, environment, message):
    with pytest.raises(RuntimeError, match=message):
        detect_world({name: value.format(pid=os.getpid()) for name, value in environment.items()})


@pytest.mark.parametrize(
    ("cgroup", "mount", "files", "expected"),
    [
        ("0::/", "/ {} rw - cgroup2", {"cpu.max": "250000 100000"}, [2.5]),
        ("0::/", "/ {} rw - cgroup2", {"cpu.max": "max 100000"}, []),
        ("0::/a/b", "/ {} rw - cgroup2", {"a/cpu.max": "100 100", "a/b/cpu.max": "400 100"}, [4, 1]),
        ("0::/a", "/b {} rw - cgroup2", {"cpu.max": "100 100"}, []),
        (
            "3:cpu,cpuacct:/a\n2:cpuset:/",
            "/a {} rw - cgroup",
            {"cpu.cfs_quota_us": "50", "cpu.cfs_period_us": "100"},
            [0.5],
        ),
        ("3:cpu:/", "/ {} rw - cgroup", {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100"}, []),
    ],
)
def test_read_cpu_quotas_finds_limits_of_cgroup_and_ancestors(tmp_path, cgroup, mount, files, expected):
    mountinfo = f"30 20 0:26 {mount.format(tmp_path)} cgroup rw"
    for name, content in {"cgroup": cgroup, "mountinfo": mountinfo, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert [quota.cpu_count for quota in read_cpu_quotas(tmp_path)] == expected


def test_read_cpu_quotas_without_cgroups_finds_none(tmp_path):
    assert read_cpu_quotas(tmp_path) == []


@pytest.mark.parametrize(
    ("cgroup_ids", "cpu_count", "expected"),
    [([1], 2.5, 3), ([1], 0.1, 1), ([1], 100, 64), ([1, 1], 8, 4), ([1, 2], 8, 8), ([1, 1], 100, 32)],
)
def test_thread_count_under_cpu_quota_is_divided_among_ranks(monkeypatch, cgroup_ids, cpu_count, expected):
    quotas = [[CpuQuota((0, cgroup_id), cpu_count)] for cgroup_id in cgroup_ids]
    node = NodeTopology(0, [list(range(64))] * len(quotas), quotas)
    monkeypatch.delenv("MXREC_THREADS", raising=False)
    monkeypatch.setattr(context, "get_world", lambda: ProcessGroup(0, len(quotas), None))
    monkeypatch.setattr(context, "detect_topology", lambda node_group: node)
    monkeypatch.setattr(context, "configure_logging", mock.Mock())
    monkeypatch.setattr(context, "_get_thread_pool", lambda thread_count: thread_count)
    front_end = mock.Mock(get_shared_settings=dict)
    assert context.Runtime(0, False, front_end).thread_pool == min(expected, 16)
    assert front_end.limit_thread_count.call_args_list == ([] if expected == 64 else [mock.call(expected)])


def call_record_step(record, step):
    record_step(record, step)
    return 0


def test_crash_reporter_after_death_of_rank_prints_rank_and_step(capfd):
    reporter = CrashReporter(2)
    for step in (123, 5):
        load_kernel(call_record_step)(reporter.step_record_address, step)
    reporter._pipe.close()  # as the kernel does when the process dies
    os.waitpid(reporter._shell_id, 0)
    message = capfd.readouterr().err
    assert f"rank 2 (process {os.getpid()} on " in message
    assert message.endswith("died at step 5\n")


def test_crash_reporter_after_stop_exits_silently(capfd):
    reporter = CrashReporter(2)
    reporter.stop()
    reporter.stop()
    with pytest.raises(ChildProcessError):
        os.waitpid(reporter._shell_id, os.WNOHANG)
    assert capfd.readouterr().err == ""


def test_spawn_process_passes_only_listed_descriptors(tmp_path):
    with open(tmp_path / "output", "w") as output:
        os.set_inheritable(output.fileno(), True)
        script = f"echo started; test -e /proc/$$/fd/{output.fileno()} && echo inherited"
        os.waitpid(spawn_process(["/bin/sh", "-c", script], [output.fileno()] * 3), 0)
    assert (tmp_path / "output").read_text() == "started\n"


def test_spawn_process_with_missing_program_raises(tmp_path):
    with pytest.raises(FileNotFoundError):
        spawn_process([str(tmp_path / "missing")], [])
