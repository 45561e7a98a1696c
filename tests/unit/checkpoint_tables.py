"""Framework-neutral tables on one rank, for the tests of checkpoints."""

import functools

import numpy as np

from mx_rec.checkpoint.paths import CheckpointPath
from mx_rec.checkpoint.rank_group import RankGroup
from mx_rec.checkpoint.restore import restore_tables
from mx_rec.checkpoint.save import save_tables
from mx_rec.config import TableConfig, TableNeeds
from mx_rec.numerics.initializers import Distribution, Initializer
from mx_rec.numerics.update_rules import ADAGRAD
from mx_rec.runtime.context import FrontEnd, Runtime
from mx_rec.runtime.registry import TableRegistry
from mx_rec.runtime.table import Table
from mx_rec.storage.batch_plan import AccessMode

_NO_VALUES = np.empty(0, np.int64)


@functools.lru_cache(maxsize=None)
def get_test_runtime():
    """Returns a runtime that does not replace the process's, which the TensorFlow tests may be using."""
    return Runtime(seed=0, bind_cpu=False, front_end=FrontEnd())


def create_table(name="items", dim=3, **options):
    config = TableConfig(name, dim, Initializer(Distribution.UNIFORM, (0.0,), 1.0), **options)
    needs = TableNeeds(name, dim, sharding="row").validate(1)
    return Table(config, needs, get_test_runtime(), TableRegistry(), use_dynamic_expansion=True)


def train_table(table, *batches):
    """Runs one Adagrad step with gradients of 1 for each batch of ids."""
    storage = table.storage
    storage.register_update_rule(ADAGRAD, [0.5])
    for ids in batches:
        plan = storage.prepare_batch(np.array(ids, np.int64))
        if table.has_policy:
            storage.record_accesses(plan, _NO_VALUES, _NO_VALUES, _NO_VALUES, table.step_count + 1)
        rows = storage.gather_rows(plan, AccessMode.TRAIN)
        storage.apply_gradients(plan, np.ones_like(rows), ADAGRAD, np.array([1, 0.1, 0], np.float32))
    return table


def read_contents(blocks):
    """Returns the metadata words and the values of each key in the (kind, block) pairs."""
    return {
        int(key): (metadata.tolist(), values.tolist()) for _, block in blocks for key, metadata, values in zip(*block)
    }


def read_table_state(table):
    with table.storage.pause_tier_movement():
        return read_contents(table.storage.export_blocks()), table.storage.get_counters()


def save_checkpoint(prefix, tables, **options):
    ranks = RankGroup(get_test_runtime().communicator, "save")
    save_tables(ranks, CheckpointPath.from_prefix(str(prefix)), tables, **options)


def restore_checkpoint(prefix, saved_names, **options):
    ranks = RankGroup(get_test_runtime().communicator, "restore")
    return restore_tables(ranks, CheckpointPath.from_prefix(str(prefix)), saved_names, **options)
