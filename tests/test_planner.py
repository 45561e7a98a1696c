"""The sharding planner, and the accuracy of its traffic estimate."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from helpers import create_iterator, create_optimizer, create_test_table, open_session, run_to_end

import mx_rec
from mx_rec import TableNeeds, plan_sharding

# The numbers of distinct values of the 26 categorical fields in Criteo's Kaggle data.
CRITEO_ROW_COUNTS = [
    1460,
    583,
    10131227,
    2202608,
    305,
    24,
    12517,
    633,
    3,
    93145,
    5683,
    8351593,
    3194,
    27,
    14992,
    5461306,
    10,
]
CRITEO_ROW_COUNTS += [5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572]


@pytest.mark.parametrize("ranks", [2, 8, 64])
@pytest.mark.parametrize("dim", [16, 128])
def test_plan_sharding_for_criteo_balances_memory_and_traffic(ranks, dim):
    plan = plan_sharding([TableNeeds(f"c{index}", dim, rows) for index, rows in enumerate(CRITEO_ROW_COUNTS)], ranks)
    for load in (plan.memory, plan.traffic):
        assert np.abs(load / load.mean() - 1).max() < 0.1
    assert plan.sharding["c2"] == "row" and len(str(plan).splitlines()) == 1 + 26 + 3


def test_plan_sharding_keeps_fixed_shardings_and_shards_wide_table_by_column():
    kinds = ["row", "table", "column", "replicated"]
    fixed = [TableNeeds(kind, 3, 1000, sharding=kind) for kind in kinds]
    plan = plan_sharding([*fixed, TableNeeds("wide", 8192, 2), TableNeeds("unknown", 8)], 8)
    assert plan.sharding == {**dict(zip(kinds, kinds)), "wide": "column", "unknown": "row"}
    assert [len(plan.layouts[kind].holders) for kind in kinds] == [8, 1, 3, 8]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ([], "a list of TableNeeds"),
        ([TableNeeds("a", 1)] * 2, "distinct names"),
        ([TableNeeds("a", 1, 0)], "rows must be"),
        ([TableNeeds("a", 1, 5, [1, 2, 3])], "one for each of 2 ranks"),
        ([TableNeeds("a", 1, sharding="rows")], "sharding must be one of"),
    ],
)
def test_plan_sharding_with_invalid_tables_raises(tables, message):
    with pytest.raises(ValueError, match=message):
        plan_sharding(tables, 2)


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["auto", "column", "replicated"])
def test_plan_sharding_traffic_matches_sent_bytes(run_on_new_ranks, sharding):
    batch_sizes = [512, 1024, 2048]
    step_count = 12
    skew = 1.05
    names = [f"{sharding}_{index}" for index in range(len(CRITEO_ROW_COUNTS))]

    def train_on_rank(rank):
        random = np.random.RandomState(rank)
        options = {"sharding": sharding, "ids_per_batch": batch_sizes[rank], "skew": skew}
        tables = [
            create_test_table(16, name=name, host_vocabulary_size=rows, **options)
            for name, rows in zip(names, CRITEO_ROW_COUNTS)
        ]
        columns = []
        for rows in CRITEO_ROW_COUNTS:
            cumulative = np.cumsum(np.arange(1, rows + 1) ** -skew)
            columns.append(
                np.searchsorted(cumulative, random.random_sample((step_count, batch_sizes[rank])) * cumulative[-1])
            )
        ids, initializer = create_iterator(np.stack(columns, -1), (None, len(CRITEO_ROW_COUNTS)))
        rows = [mx_rec.sparse_lookup(table, ids[:, index]) for index, table in enumerate(tables)]
        train_op = create_optimizer().minimize(tf.reduce_sum(rows))
        communicator = tables[0].runtime.communicator
        mx_rec.modify_graph_and_start_emb_cache()
        tables[0].sharded_table.ensure_declarations_match()
        initial_byte_count = communicator.sent_byte_count
        with open_session(initializer) as session:
            run_to_end(session, train_op)
        return (communicator.sent_byte_count - initial_byte_count) / step_count, {
            table.table_name: table.sharding for table in tables
        }

    plan = plan_sharding(
        [TableNeeds(name, 16, rows, batch_sizes, skew, sharding) for name, rows in zip(names, CRITEO_ROW_COUNTS)], 3
    )
    sent_byte_counts, shardings = zip(*run_on_new_ranks(3, train_on_rank))
    assert shardings == (plan.sharding,) * 3
    np.testing.assert_allclose(sent_byte_counts, plan.traffic, rtol=0.1)
