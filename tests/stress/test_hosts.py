"""Jobs over TCP, on four hosts that are network namespaces of this machine. Creating them requires root."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from cluster import MPIRUN, run_python
from scale import IS_LONG

ROOT = Path(__file__).parent.parent.parent
ADDRESSES = [f"10.0.0.{index}" for index in range(1, 5)]
TCP_RETRIES_PATH = "/proc/sys/net/ipv4/tcp_retries2"  # per namespace
# Replaces ssh. Each host gets a unique name, so that no MPI mistakes two for one and uses shared memory between them.
REMOTE_SHELL = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=$1; shift
exec ip netns exec {prefix}$host unshare --uts sh -c "hostname host-${{host##*.}}; $*"
"""


def run_ip(command):
    return subprocess.check_output(["ip", *command.split()], text=True)


def kill_host_processes(host):
    """Kills the processes in the namespace `host`. A launcher's daemon outlives the job if it is disconnected."""
    for process_id in run_ip(f"netns pids {host}").split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(process_id), signal.SIGKILL)


class Hosts:
    def __init__(self, prefix, directory):
        self.prefix = prefix
        self._launcher = directory / "mpirun"
        shell = directory / "shell"
        shell.write_text(REMOTE_SHELL.format(prefix=prefix))
        if "Open MPI" in subprocess.check_output([MPIRUN, "--version"], text=True):
            options = f"--mca plm_rsh_agent {shell} --mca plm_rsh_no_tree_spawn 1 --mca pml ob1 --mca btl tcp,self"
            options += " --mca mpi_yield_when_idle 1 -H"
        else:
            options = f"-launcher ssh -launcher-exec {shell} -iface eth0 -localhost {ADDRESSES[0]}"
            options += " -genv UCX_TLS tcp,self -genv UCX_NET_DEVICES eth0 -hosts"  # or it uses shared memory
        namespace_command = f"ip netns exec {prefix}{ADDRESSES[0]}"
        self._launcher.write_text(
            f'#!/bin/sh\nexec {namespace_command} {MPIRUN} {options} {",".join(ADDRESSES)} "$@"\n'
        )
        for script in (shell, self._launcher):
            script.chmod(0o700)

    def run_job(self, *arguments, **environment):
        environment = {"MXREC_THREADS": 1, "TF_NUM_INTRAOP_THREADS": 1, "TF_NUM_INTEROP_THREADS": 1, **environment}
        return run_python(
            *arguments, ranks=4, launcher=str(self._launcher), environment=environment, use_new_interpreter=True
        )

    def get_sent_byte_counts(self):
        counter = "cat /sys/class/net/eth0/statistics/tx_bytes"
        return [int(run_ip(f"netns exec {self.prefix}{address} {counter}")) for address in ADDRESSES]


@pytest.fixture
def hosts(tmp_path):
    prefix = f"mx_rec-{os.getpid()}-"
    switch = f"{prefix}switch"
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", switch], capture_output=True).returncode:
        pytest.skip("requires iproute2 and the permission to create network namespaces")
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(run_ip, f"netns delete {switch}")
        run_ip(f"-n {switch} link add name switch up type bridge")
        for index, address in enumerate(ADDRESSES):
            host = prefix + address
            run_ip(f"netns add {host}")
            cleanup.callback(run_ip, f"netns delete {host}")
            run_ip(f"-n {switch} link add port{index} up master switch type veth peer name eth0 netns {host}")
            for command in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
                run_ip(f"-n {host} {command}")
            cleanup.callback(kill_host_processes, host)
            # Open MPI's launcher waits for a lost host until TCP times out, which this cuts from 15 minutes to 13 s.
            subprocess.run(["ip", "netns", "exec", host, "sh", "-c", f"echo 5 >{TCP_RETRIES_PATH}"], check=True)
        yield Hosts(prefix, tmp_path)


@pytest.mark.parametrize(
    ("example", "options", "min_auc"),
    [
        ("mmoe", ["--epochs", 1], 0.93),
        pytest.param(
            "dlrm",
            ["--steps", 100, "--bottom", 32, "--top", 64, "--batch", 1024],
            0.7,
            marks=pytest.mark.skipif(not IS_LONG, reason="runs only in the long stress test"),
        ),
    ],
)
def test_example_over_tcp_reaches_min_auc(hosts, example, options, min_auc):
    run = hosts.run_job(ROOT / "examples" / example / "train.py", *options)
    assert run.returncode == 0 and "on 4 rank(s)" in run.stdout, run.stderr
    print(run.stdout, hosts.get_sent_byte_counts())
    assert float(re.search(r"test AUC \D*([\d.]+)", run.stdout)[1]) > min_auc
    assert min(hosts.get_sent_byte_counts()) > 10**7


def test_job_with_disconnected_host_aborts(hosts, tmp_path):
    job = ROOT / "tests" / "scripts" / "resumable.py"
    assert run_python(job, tmp_path / "compiles", 5, ranks=2).returncode == 0
    run = hosts.run_job(
        job, tmp_path / "run", 20, f"os.system('ip -n {hosts.prefix}switch link set port3 down')", MXREC_TIMEOUT=15
    )
    expected_message = "at step [56], because it received no heartbeat from rank 3"
    assert run.returncode and re.search(expected_message, run.stderr), run.stderr
