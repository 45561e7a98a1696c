"""Compiles kernels on first use, into a disk cache that ranks, hosts and later runs share.

An entry is one file: a checksum, then the serialized machine code. An entry whose checksum does not match is a cache
miss, which covers corruption as well as interrupted and concurrent writes. No failure of the cache is fatal.
"""

import contextlib
import fcntl
import functools
import hashlib
import logging
import os
import pickle
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Callable, Dict, Iterator, List, Optional

import llvmlite
import numba
import numpy as np
import platformdirs
from numba import types
from numba.core import ccallback, compiler, registry, serialize
from numba.core.base import BaseContext

from mx_rec.native.intrinsics import JIT_OPTIONS, Address

ENTRY_SUFFIX = ".kernel"

# The cache key covers these files: the layers that contain kernels, and everything that those can import.
_SOURCE_PATTERNS = ("common/**/*.py", "config.py", "native/**/*.py", "numerics/**/*.py", "storage/**/*.py")
# The kernels of this package import only each other and the files above. Their entries' names cover it as well.
_EXCHANGE_PACKAGE = "mx_rec.distributed.kernels"
_PACKAGE_ROOT = Path(__file__).parent.parent
# The cache key omits this file. Increment the version when a change here alters the content of an entry.
_FORMAT_VERSION = 1
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_LOCK_TIMEOUT_SECONDS = 120.0  # the process that holds a lock may have been stopped
_LOCK_POLL_SECONDS = 0.02

_compiled_functions: Dict[Callable[..., int], ccallback.CFunc] = {}
# Reentrant, because the garbage collector may request a kernel on a thread that is compiling.
_compile_lock = threading.RLock()


def _get_configured_root() -> Path:
    return Path(os.environ.get("MXREC_CACHE_DIR") or platformdirs.user_cache_dir("mx_rec"))


def _get_writable_root() -> Path:
    preferred = _get_configured_root()
    with contextlib.suppress(OSError):
        preferred.mkdir(parents=True, exist_ok=True)
        if os.access(preferred, os.W_OK):
            return preferred
    # The cache holds machine code, so a shared directory may be used only if nobody else can write to it.
    fallback = Path(tempfile.gettempdir()) / f"mx_rec-{os.getuid()}"
    fallback.mkdir(mode=0o700, exist_ok=True)
    status = fallback.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(
            f"{preferred} is not writable and {fallback} is not private; set MXREC_CACHE_DIR to a writable directory"
        )
    return fallback


def _list_source_files() -> List[Path]:
    """Returns the files of all modules that a kernel may depend on."""
    this_file = Path("native", Path(__file__).name)
    paths = [path for pattern in _SOURCE_PATTERNS for path in _PACKAGE_ROOT.glob(pattern)]
    return sorted(path for path in paths if path.relative_to(_PACKAGE_ROOT) != this_file)


@functools.lru_cache(maxsize=None)
def _hash_sources() -> str:
    """Hashes the contents of the source files. The installation path has no effect."""
    digest = hashlib.sha256(str(_FORMAT_VERSION).encode())
    for path in _list_source_files():
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@functools.lru_cache(maxsize=None)
def _hash_exchange_sources() -> bytes:
    paths = sorted(_PACKAGE_ROOT.parent.joinpath(*_EXCHANGE_PACKAGE.split(".")).glob("**/*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


def get_cache_directory() -> Path:
    """Returns the directory for new entries, and creates it if it is missing."""
    directory = _get_writable_root() / _hash_sources()
    directory.mkdir(exist_ok=True)
    return directory


def _describe_target() -> str:
    """Describes everything besides the sources that the machine code or its serialization depends on."""
    versions = (sys.implementation.cache_tag, sys.abiflags, numba.__version__, llvmlite.__version__, np.__version__)
    cpu = registry.cpu_target.target_context.codegen().magic_tuple()  # the triple, the CPU name and its features
    return repr((versions, cpu, numba.config.BOUNDSCHECK, numba.config.OPT))


def _build_entry_name(function: Callable[..., int]) -> str:
    code = function.__code__
    digest = hashlib.sha256(f"{_describe_target()} {function.__qualname__} {code.co_firstlineno}".encode())
    digest.update(code.co_code)
    if function.__module__.startswith(_EXCHANGE_PACKAGE):
        digest.update(_hash_exchange_sources())
    digest.update(serialize.dumps([cell.cell_contents for cell in function.__closure__ or ()]))
    return f"{function.__module__}.{function.__name__}-{digest.hexdigest()[:32]}{ENTRY_SUFFIX}"


def _compute_checksum(path: Path, payload: bytes) -> bytes:
    """Hashes the cache key and `payload`, so that a valid entry under another entry's name is a miss."""
    return hashlib.sha256(f"{_hash_sources()}/{path.name}".encode() + payload).digest()


def _read_entry(path: Path) -> Optional[bytes]:
    """Returns the payload, or None if the entry is missing, unreadable or corrupt."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    payload = content[_CHECKSUM_BYTES:]
    return payload if content[:_CHECKSUM_BYTES] == _compute_checksum(path, payload) else None


@contextlib.contextmanager
def _lock_entry(path: Path) -> Iterator[None]:
    """Lets one process compile while the others wait for its result. The lock only saves time, so it is optional."""
    with path.open("ab") as file:
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        with contextlib.suppress(OSError):  # the file system does not support flock
            while not _try_lock(file.fileno()) and time.monotonic() < deadline:
                time.sleep(_LOCK_POLL_SECONDS)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(file.fileno(), fcntl.LOCK_UN)  # closing is not enough if a forked child shares the file


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@functools.lru_cache(maxsize=None)
def _warn_once(reason: str) -> None:
    logging.getLogger("mx_rec").warning("cannot write the kernel cache, so later runs will compile again: %s", reason)


@contextlib.contextmanager
def _tolerate_cache_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        _warn_once(f"{error.strerror} (MXREC_CACHE_DIR={_get_configured_root()})" if error.strerror else str(error))


class _KernelCache:
    """Numba's cache interface for one kernel. After a miss, `locks` holds the entry's lock."""

    def __init__(self, entry_name: str, locks: contextlib.ExitStack) -> None:
        self._entry_name = entry_name
        self._locks = locks

    def load_overload(self, _: object, target_context: BaseContext) -> Optional[compiler.CompileResult]:
        target_context.refresh()
        payload = _read_entry(_get_configured_root() / _hash_sources() / self._entry_name)  # it may be read-only
        if payload is None:
            with _tolerate_cache_errors():
                path = get_cache_directory() / self._entry_name
                self._locks.enter_context(_lock_entry(path))
                payload = _read_entry(path)
        return None if payload is None else compiler.CompileResult._rebuild(target_context, *pickle.loads(payload))

    def save_overload(self, _: object, result: compiler.CompileResult) -> None:
        if result.library.has_dynamic_globals:  # the code contains addresses that are valid only in this process
            return
        payload = serialize.dumps(result._reduce())
        with _tolerate_cache_errors():
            path = get_cache_directory() / self._entry_name
            path.write_bytes(_compute_checksum(path, payload) + payload)


def _load_or_compile(function: Callable[..., int]) -> ccallback.CFunc:
    signature = ((types.int64,) * function.__code__.co_argcount, types.int64)
    kernel = ccallback.CFunc(function, signature, locals={}, options=dict(JIT_OPTIONS))
    with contextlib.ExitStack() as locks:
        kernel._cache = _KernelCache(_build_entry_name(function), locks)
        kernel.compile()
    return kernel


def get_function_address(function: Callable[..., int]) -> Address:
    """Compiles `function`, or loads it from the cache, and returns its address.

    Args:
        function: A Python function that Numba can compile. It becomes a C function that takes and returns int64s.
    """
    if function not in _compiled_functions:
        with _compile_lock:
            if function not in _compiled_functions:
                _compiled_functions[function] = _load_or_compile(function)
    return int(_compiled_functions[function].address)
