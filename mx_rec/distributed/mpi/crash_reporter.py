"""Reports the step that a rank had reached, even after the rank has been killed."""

import contextlib
import ctypes
import fcntl
import os
import socket
import tempfile
from typing import Sequence

from mx_rec.distributed.kernels.position import StepRecordView
from mx_rec.native.intrinsics import Address, libc

# The shell waits for the end of its input, which the rank's death causes, and then prints its argument and the step
# that it reads from descriptor 1. A line of input makes it exit silently.
_SCRIPT = (
    "read -r _ && exit; read -r step <&1; "
    'printf "%s died %s\\n" "$0" "${step:+at step }${step:-before its first training step}" >&2'
)

_FileActions = ctypes.c_int64 * 32  # larger than posix_spawn_file_actions_t, which has 80 bytes


def _check_status(error_number: int) -> None:
    if error_number:
        raise OSError(error_number, f"posix_spawn failed: {os.strerror(error_number)}")


def spawn_process(command: Sequence[str], descriptors: Sequence[int]) -> int:
    """Starts `command` with an empty environment, and returns its process id.

    It does not fork, because libfabric's EFA provider aborts a process that forks after MPI_Init. posix_spawn neither
    copies the address space nor runs the fork handlers. Python 3.7 has no `os.posix_spawn`, hence ctypes.

    Args:
        command: The absolute path of the program, and its arguments.
        descriptors: The file descriptors that become the child's 0, 1, 2 and so on. It inherits no others.
    """
    actions = _FileActions()
    process_id = ctypes.c_int()
    with contextlib.ExitStack() as cleanup:
        _check_status(libc.posix_spawn_file_actions_init(actions))
        cleanup.callback(libc.posix_spawn_file_actions_destroy, actions)
        for target, source in enumerate(descriptors):
            duplicate = fcntl.fcntl(source, fcntl.F_DUPFD_CLOEXEC, len(descriptors))  # above every target
            cleanup.callback(os.close, duplicate)
            _check_status(libc.posix_spawn_file_actions_adddup2(actions, duplicate, target))
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            if descriptor >= len(descriptors):
                libc.posix_spawn_file_actions_addclose(actions, descriptor)
        argv = (ctypes.c_char_p * (len(command) + 1))(*map(os.fsencode, command))
        environment = (ctypes.c_char_p * 1)()
        _check_status(libc.posix_spawn(ctypes.byref(process_id), argv[0], actions, None, argv, environment))
    return process_id.value


class CrashReporter:
    """A shell process that outlives the rank, and prints the rank's last step if it dies.

    A launcher terminates the whole process group of each remaining rank, so only the first death is reported.
    """

    def __init__(self, rank: int) -> None:
        prefix = f"[mx_rec rank {rank}] ERROR: rank {rank} (process {os.getpid()} on {socket.gethostname()})"
        self._step_file = tempfile.TemporaryFile()  # noqa: SIM115
        self._step_record = StepRecordView(descriptor=self._step_file.fileno())
        self.step_record_address: Address = ctypes.addressof(self._step_record)  # for the kernel `record_step`
        # MPICH's launcher kills everything as soon as its connection closes, so the shell keeps that open.
        has_launcher_connection = os.path.exists(f"/dev/fd/{os.environ.get('PMI_FD')}")
        launcher_descriptors = [int(os.environ["PMI_FD"])] if has_launcher_connection else []
        read_end, write_end = os.pipe()
        self._pipe = os.fdopen(write_end, "wb", buffering=0)
        descriptors = [read_end, self._step_file.fileno(), 2, *launcher_descriptors]
        try:
            self._shell_id = spawn_process(["/bin/sh", "-c", _SCRIPT, prefix], descriptors)
        finally:
            os.close(read_end)
        os.register_at_fork(after_in_child=self._pipe.close)

    def format_step(self) -> str:
        """Returns the current step as a phrase for messages."""
        step = self._step_record.step
        return f"at step {step}" if step else "before its first training step"

    def stop(self) -> None:
        """Makes the shell exit without a report, and waits for it."""
        # The pipe is closed after an earlier call and in a forked child, and a signal may have ended the shell.
        with contextlib.suppress(ValueError, ChildProcessError), self._pipe:
            with contextlib.suppress(BrokenPipeError):
                self._pipe.write(b"\n")
            os.waitpid(self._shell_id, 0)
