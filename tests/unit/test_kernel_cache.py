"""The kernel cache, with a tiny kernel in a temporary directory."""

import ctypes
import errno
import fcntl
import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from test_layers import MODULE_PATHS, find_imported_modules

from mx_rec.distributed.kernels.progress import run_progress_loop
from mx_rec.native import kernel_cache

pytestmark = pytest.mark.all_versions  # the cache implements an internal interface of Numba


def make_kernel(factor):
    """Returns a new function object, so that only the disk cache can supply its code."""

    def multiply(value):
        return value * factor

    return multiply


def call_kernel(function, value):
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(kernel_cache.get_function_address(function))(value)


def is_cache_hit(factor=3):
    """Compiles or loads a kernel, checks its result, and returns whether the cache supplied it."""
    function = make_kernel(factor)
    assert call_kernel(function, 7) == 7 * factor
    return bool(kernel_cache._compiled_functions[function].cache_hits)


def list_entries():
    return sorted(kernel_cache.get_cache_directory().iterdir())


def make_failing_function(error_number):
    def raise_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    return raise_error


@pytest.fixture(autouse=True)
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MXREC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    kernel_cache._warn_once.cache_clear()
    return tmp_path / "cache"


def test_cache_with_two_closures_keeps_one_entry_for_each():
    assert [is_cache_hit(factor) for factor in (3, 5, 3, 5)] == [False, False, True, True]
    assert len(list_entries()) == 2


@pytest.mark.parametrize("kept_fraction", [0, 0.001, 0.5, 0.9999])
def test_cache_with_truncated_entry_recompiles_and_repairs_it(kept_fraction):
    is_cache_hit()
    (path,) = list_entries()
    os.truncate(path, int(path.stat().st_size * kept_fraction))
    assert [is_cache_hit(), is_cache_hit()] == [False, True]
    assert list_entries() == [path]


def test_cache_with_flipped_bit_rejects_entry():
    is_cache_hit()
    (path,) = list_entries()
    content = path.read_bytes()
    for index in [*range(0, len(content), 29), len(content) - 1]:
        path.write_bytes(content[:index] + bytes([content[index] ^ 1 << index % 8]) + content[index + 1 :])
        assert kernel_cache._read_entry(path) is None
    assert not is_cache_hit()


def test_cache_with_content_of_another_entry_recompiles():
    is_cache_hit(3)
    (source,) = list_entries()
    shutil.copy(source, source.with_name(kernel_cache._build_entry_name(make_kernel(5))))
    assert not is_cache_hit(5)


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_cache_without_flock_stores_entries(monkeypatch, error_number):
    monkeypatch.setattr(fcntl, "flock", make_failing_function(error_number))
    assert [is_cache_hit(), is_cache_hit()] == [False, True]


def test_cache_with_lock_that_is_never_released_compiles_after_timeout(monkeypatch):
    monkeypatch.setattr(kernel_cache, "_LOCK_TIMEOUT_SECONDS", 0)
    with kernel_cache._lock_entry(kernel_cache.get_cache_directory() / kernel_cache._build_entry_name(make_kernel(3))):
        assert [is_cache_hit(), is_cache_hit()] == [False, True]


def test_cache_with_locked_entry_loads_result_of_lock_holder(monkeypatch):
    is_cache_hit()
    (path,) = list_entries()
    content = path.read_bytes()
    with path.open("wb", buffering=0) as holder:
        fcntl.flock(holder, fcntl.LOCK_EX)
        monkeypatch.setattr(kernel_cache.time, "sleep", lambda _: (holder.write(content), holder.close()))
        assert is_cache_hit()


@pytest.mark.parametrize("error_number", [errno.ENOSPC, errno.EROFS])
def test_cache_with_failing_writes_compiles_and_warns_once(monkeypatch, caplog, error_number):
    monkeypatch.setattr(Path, "write_bytes", make_failing_function(error_number))
    assert [is_cache_hit(), is_cache_hit()] == [False, False]
    assert caplog.text.count(os.strerror(error_number)) == 1


def test_cache_in_read_only_directory_is_read_and_extended_in_temporary_directory(monkeypatch, cache_root):
    is_cache_hit(3)
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert [is_cache_hit(factor) for factor in (3, 5, 5)] == [True, False, True]
    assert len(list(cache_root.glob("*/*"))) == 1


def test_cache_in_temporary_directory_that_others_can_write_is_not_loaded(monkeypatch, caplog):
    monkeypatch.setattr(os, "access", lambda *_: False)
    is_cache_hit()
    kernel_cache.get_cache_directory().parent.chmod(0o777)
    assert not is_cache_hit()
    assert "is not private" in caplog.text


def test_cache_after_deletion_is_recreated(cache_root):
    is_cache_hit()
    shutil.rmtree(cache_root)
    assert [is_cache_hit(), is_cache_hit()] == [False, True]


@pytest.mark.parametrize("difference", ["cpu", "python", "numba"])
def test_cache_shared_with_different_host_keeps_separate_entries(monkeypatch, difference):
    is_cache_hit()
    codegen = kernel_cache.registry.cpu_target.target_context.codegen()
    replacements = {
        "cpu": (codegen, "magic_tuple", lambda: ("x86_64-unknown-linux-gnu", "other", "")),
        "python": (kernel_cache.sys.implementation, "cache_tag", "cpython-30"),
        "numba": (kernel_cache.numba, "__version__", "0.1"),
    }
    with monkeypatch.context() as other_host:
        other_host.setattr(*replacements[difference])
        assert not is_cache_hit()
    assert is_cache_hit()


def test_cache_key_covers_all_modules_that_kernel_modules_import():
    kernel_code = re.compile(r"@jit_|@vectorize_row|@intrinsic|\bas_call_frame\(|\bget_function_address\(")
    pending = [name for name, path in MODULE_PATHS.items() if kernel_code.search(path.read_text("utf-8"))]
    reachable = set()
    while pending:
        name = pending.pop()
        if name in MODULE_PATHS and name not in reachable:
            reachable.add(name)
            pending.extend(find_imported_modules(MODULE_PATHS[name]))
    assert {"mx_rec.storage.host.update", "mx_rec.numerics.update_rules", "mx_rec.common.limits"} <= reachable
    hashed_files = {path.relative_to(kernel_cache._PACKAGE_ROOT) for path in kernel_cache._list_source_files()}
    package_root = MODULE_PATHS["mx_rec"].parent
    unhashed = {name for name in reachable if MODULE_PATHS[name].relative_to(package_root) not in hashed_files}
    exchange_modules = {name for name in unhashed if name.startswith(kernel_cache._EXCHANGE_PACKAGE)}
    assert "mx_rec.distributed.kernels.progress" in exchange_modules  # the names of their entries cover them
    assert unhashed - exchange_modules == {kernel_cache.__name__}  # `_FORMAT_VERSION` represents it


def test_entry_name_of_exchange_kernel_depends_on_exchange_sources(monkeypatch):
    original_name = kernel_cache._build_entry_name(run_progress_loop)
    monkeypatch.setattr(kernel_cache, "_hash_exchange_sources", lambda: b"edited")
    assert kernel_cache._build_entry_name(run_progress_loop) != original_name


def test_cache_key_depends_on_each_source_file_but_not_on_installation_path(monkeypatch, tmp_path):
    hash_sources = kernel_cache._hash_sources.__wrapped__
    original_hash = hash_sources()
    for path in kernel_cache._list_source_files():
        copy = tmp_path / "mx_rec" / path.relative_to(kernel_cache._PACKAGE_ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    monkeypatch.setattr(kernel_cache, "_PACKAGE_ROOT", tmp_path / "mx_rec")
    hashes = [hash_sources()]
    assert hashes == [original_hash]
    for path in kernel_cache._list_source_files():
        path.write_bytes(path.read_bytes() + b"#")
        hashes.append(hash_sources())
    assert len(set(hashes)) == len(hashes)
