"""Locks on names in a directory, between the processes of any hosts that share it.

It does not use flock, which many shared file systems lack or apply only within one host. A process creates a lock file
whose name identifies the process, and holds the lock if the directory then lists no other live one. A process on
the same host is looked up in /proc. For other hosts, each holder updates its file's modification time as a heartbeat.
"""

import contextlib
import os
import re
import secrets
import socket
import threading
import time
from typing import Dict, Iterator, List, NamedTuple, Optional, Tuple

import xxhash

from mx_rec.checkpoint import files
from mx_rec.checkpoint.errors import CheckpointError, DirectoryInUseError, translate_errors
from mx_rec.checkpoint.file_system import get_file_system, get_local_path

HEARTBEAT_SECONDS = 5.0
HEARTBEAT_TIMEOUT_SECONDS = 30.0  # for a process that waits for the lock
CLEANUP_TIMEOUT_SECONDS = 600.0  # for one that only deletes the holder's abandoned files
_MAX_ATTEMPTS = 3
_MAX_BACKOFF_MILLISECONDS = 50
_LOCK_FILE_PATTERN = re.compile(r"\.lock-([0-9a-f]{8})-([0-9a-f]{8})-([0-9a-f]{8})-(\d{1,9})-(\d+)-(.*)")


class _LockFile(NamedTuple):
    resource_hash: str
    directory_hash: str  # identifies a lock file that was copied with its directory as stale
    namespace_hash: str  # equal for the processes that see the same process ids
    process_id: str
    start_time: str  # distinguishes a process from a later one with the same id
    host: str

    @property
    def name(self) -> str:
        return "-".join([".lock", *self])


def _hash_text(text: str) -> str:
    return xxhash.xxh32_hexdigest(os.fsencode(text))


def _read_start_time(process_id: str) -> Optional[str]:
    """Returns the process's start time in clock ticks, or None for a zombie. Raises OSError if /proc lacks it."""
    with open(f"/proc/{process_id}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
    return None if fields[0] in (b"Z", b"X") else fields[19].decode()


def _create_identity(directory: str, resource: str) -> _LockFile:
    local_path = get_local_path(directory)
    directory_id = directory.rstrip("/") if local_path is None else str(os.stat(local_path).st_ino)
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            namespace = file.read() + os.readlink("/proc/self/ns/pid")
        start_time = _read_start_time("self") or "0"
    except OSError:  # every other process then relies on the heartbeat
        namespace = secrets.token_hex(8)
        start_time = "0"
    host = re.sub(r"[^\w.-]", "_", socket.gethostname())
    return _LockFile(
        resource_hash=_hash_text(resource),
        directory_hash=_hash_text(directory_id),
        namespace_hash=_hash_text(namespace),
        process_id=str(os.getpid()),
        start_time=start_time,
        host=host,
    )


def _is_process_running(lock_file: _LockFile) -> bool:
    try:
        return _read_start_time(lock_file.process_id) == lock_file.start_time
    except OSError:
        pass
    try:
        os.kill(int(lock_file.process_id), 0)  # sends no signal; /proc may hide the processes of other users
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def _remove_file(path: str) -> None:
    with contextlib.suppress(CheckpointError), translate_errors(path, "delete"):
        files.remove_file(path)


class Lock:
    """A lock that this process holds. `acquire_lock` returns it, and each call of that needs one of `release`."""

    def __init__(self, key: Tuple[str, str]) -> None:
        self._key = key
        self._directory, self._resource = key
        self._identity = _create_identity(self._directory, self._resource)
        self._path = os.path.join(self._directory, self._identity.name)
        self._heartbeat_stop = threading.Lock()  # not an Event: its `set` is unsafe in the garbage collector
        self._heartbeat_stop.acquire()
        self.reference_count = 1

    @property
    def is_acquired(self) -> bool:
        """False once the file is gone: the directory was deleted, or another process found the heartbeat expired."""
        return files.exists(self._path)

    def _is_live(self, other: _LockFile, should_wait: bool) -> bool:
        if other.namespace_hash == self._identity.namespace_hash:
            return other.directory_hash == self._identity.directory_hash and _is_process_running(other)
        path = os.path.join(self._directory, other.name)
        last_heartbeat = files.get_modification_time(path)
        if last_heartbeat is None:
            return False
        # Both times are from the file system's clock, so the hosts' clocks need not agree.
        age = max((files.get_modification_time(self._path) or 0) - last_heartbeat, 0)
        if not should_wait:
            return age < CLEANUP_TIMEOUT_SECONDS
        deadline = time.monotonic() + HEARTBEAT_TIMEOUT_SECONDS - age
        while time.monotonic() < deadline:
            time.sleep(HEARTBEAT_SECONDS / 10)
            heartbeat = files.get_modification_time(path)
            if heartbeat != last_heartbeat:
                return heartbeat is not None
        return False

    def _find_other_holders(self, should_wait: bool) -> List[_LockFile]:
        """Returns the other live lock files of the resource, and deletes the stale ones of all resources."""
        holders = []
        for match in filter(None, map(_LOCK_FILE_PATTERN.fullmatch, files.list_directory(self._directory))):
            other = _LockFile(*match.groups())
            is_same_resource = other.resource_hash == self._identity.resource_hash
            if other == self._identity:
                continue
            if not self._is_live(other, should_wait and is_same_resource):
                _remove_file(os.path.join(self._directory, other.name))
            elif is_same_resource:
                holders.append(other)
        return holders

    def _send_heartbeats(self) -> None:
        while not self._heartbeat_stop.acquire(timeout=HEARTBEAT_SECONDS):
            with contextlib.suppress(CheckpointError):
                files.touch_existing_file(self._path)
        if get_local_path(self._path) is None and self._key not in _acquired_locks:
            _remove_file(self._path)  # a remote heartbeat rewrites the file, possibly after `release`

    def acquire(self, should_wait: bool) -> None:
        for attempt in range(_MAX_ATTEMPTS if should_wait else 1):
            if attempt:  # two processes that start together see each other's files, and both back off
                time.sleep(secrets.randbelow(_MAX_BACKOFF_MILLISECONDS) / 1000)
            holders = [self._identity]
            try:
                files.create_empty_file(self._path)
                holders = self._find_other_holders(should_wait)
            finally:
                if holders:
                    _remove_file(self._path)
            if not holders:
                with contextlib.suppress(RuntimeError):  # no thread can start during interpreter shutdown
                    threading.Thread(target=self._send_heartbeats, name="mx_rec-lock", daemon=True).start()
                return
        raise DirectoryInUseError(
            f"another job (process {holders[0].process_id} on host {holders[0].host}) is saving {self._resource!r} "
            f"in {self._directory}; end that job, or save to another directory"
        )

    def release(self) -> None:
        self.reference_count -= 1
        if self.reference_count == 0 and self._identity.process_id == str(os.getpid()):
            if _acquired_locks.get(self._key) is self:
                _remove_file(self._path)
                del _acquired_locks[self._key]
            self._heartbeat_stop.release()


_acquired_locks: Dict[Tuple[str, str], Lock] = {}  # by directory and resource
os.register_at_fork(after_in_child=_acquired_locks.clear)


def acquire_lock(directory: str, resource: str, is_for_cleanup: bool = False) -> Lock:
    """Locks the name `resource` in `directory`, which is created if necessary.

    Raises DirectoryInUseError if another process holds the lock. Within a process the lock is shared, except with
    `is_for_cleanup`, which also never waits for the heartbeat of another host.
    """
    key = (files.get_canonical_path(directory), resource)
    with translate_errors(directory or ".", "write in"):
        lock = _acquired_locks.get(key)
        if lock is not None and lock.is_acquired:
            if is_for_cleanup:
                raise DirectoryInUseError(f"this process is saving {resource!r} in {directory}")
            lock.reference_count += 1
            return lock
        get_file_system(key[0]).create_directory(key[0])
        lock = Lock(key)
        _acquired_locks[key] = lock
        try:
            lock.acquire(should_wait=not is_for_cleanup)
        except BaseException:
            del _acquired_locks[key]
            raise
    return lock


@contextlib.contextmanager
def hold_lock(directory: str, resource: str, is_for_cleanup: bool = False) -> Iterator[Lock]:
    """Calls `acquire_lock` on entry, and releases the lock on exit."""
    lock = acquire_lock(directory, resource, is_for_cleanup)
    try:
        yield lock
    finally:
        lock.release()
