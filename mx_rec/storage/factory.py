"""Creates the storage of one rank's part of a table from the table's configuration."""

import os
from typing import Optional

from mx_rec.common.validation import make_argument_error
from mx_rec.config import TableConfig, TierCapacities
from mx_rec.native.thread_pool import ThreadPool
from mx_rec.storage.base import StorageLayout, TableStorage
from mx_rec.storage.device.table import DeviceCachedTable
from mx_rec.storage.host.ssd_tier import SsdConfig, SsdFileError
from mx_rec.storage.host.table import HostTable


def create_ssd_directories(config: TableConfig) -> None:
    """Creates the directories of the table's SSD tier, if it has one. Raises ValueError if that fails."""
    try:
        for directory in config.ssd_directories:
            os.makedirs(directory, exist_ok=True)
    except OSError as error:
        raise _make_unwritable_error(config, error) from error


def _make_unwritable_error(config: TableConfig, error: OSError) -> ValueError:
    return make_argument_error("ssd_data_path", config.ssd_directories, f"writable ({error.strerror})")


def create_storage(
    config: TableConfig,
    thread_pool: ThreadPool,
    seed: int,
    columns: range,
    owner_count: int,
    row_budget: Optional[int],
    has_device_cache: bool,
) -> TableStorage:
    """Returns an empty storage for one rank's part of a table.

    Args:
        config: The table's configuration.
        thread_pool: Runs the parallel parts of its kernels.
        seed: The job's seed.
        columns: The columns that this rank stores. They are empty on a rank that holds nothing of the table.
        owner_count: The number of ranks that partition the keys, and with them the capacities.
        row_budget: The row count of the whole table above which it logs a warning, or None for no limit.
        has_device_cache: Whether to cache values in device memory.

    Raises:
        ValueError: The SSD tier cannot create its files.
    """
    # A rank that holds nothing gets a full-width storage that stays empty. It needs no files, but it has key metadata
    # whenever the holders do, so that all ranks run the same collectives.
    is_holder = len(columns) > 0
    layout = StorageLayout(
        config.dim,
        columns if is_holder else range(config.dim),
        owner_count,
        config.row_format,
        config.value_format,
        config.vocabulary_size,
    )
    local_capacities = config.capacities.divide(owner_count)
    ssd_config = None
    if config.ssd_directories:
        ssd_config = SsdConfig(local_capacities.host, config.ssd_directories if is_holder else ())
    try:
        host = HostTable(
            config.name,
            layout,
            config.initializer,
            thread_pool,
            seed,
            row_budget=None if row_budget is None else -(-row_budget // owner_count),
            padding_keys=config.padding_keys,
            policy=config.policy,
            ssd_config=ssd_config,
        )
    except SsdFileError as error:
        raise _make_unwritable_error(config, error) from error
    if not has_device_cache:
        return host
    if not is_holder:
        return DeviceCachedTable(host, capacity=1)
    has_device_capacity = row_budget is not None and config.capacities.device != TierCapacities().device
    return DeviceCachedTable(host, local_capacities.device if has_device_capacity else None)


def create_key_router(config: TableConfig, thread_pool: ThreadPool, seed: int) -> TableStorage:
    """Returns a storage that stays empty, for planning and pooling this rank's batches with full-width rows.

    Args:
        config: The configuration of a table that is not sharded by row.
        thread_pool: Runs the parallel parts of its kernels.
        seed: The job's seed.
    """
    layout = StorageLayout(config.dim, range(config.dim), value_format=config.value_format)
    return HostTable(config.name, layout, config.initializer, thread_pool, seed)
