"""What can be tested about accelerators without one: device selection, kernel registration, and XLA."""

import os
from unittest import mock

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf
from cluster import Cluster
from helpers import build_loss, build_training, create_iterator, create_optimizer, create_test_table, open_session
from tensorflow.python.framework import kernels
from workloads import OPTIMIZERS

import mx_rec
from mx_rec.distributed.launcher import get_world
from mx_rec.numerics.rounding import BFLOAT16
from mx_rec.numerics.update_rules import ASSIGN, UPDATE_RULES
from mx_rec.tf import devices
from mx_rec.tf.ops import device_compute


def build_all_step_kinds(rank):
    """Returns each op's serialized definition, its device, and whether it outputs a plan."""
    ids, _ = create_iterator([[1, 2]])
    for optimizer in OPTIMIZERS:
        policy = mx_rec.KeyLimit(5) if optimizer == "adam" else None
        table = create_test_table(policy=policy, row_dtype=tf.float16 if optimizer == "sgd" else tf.float32)
        losses = [
            build_loss(lookup_ids, mx_rec.sparse_lookup(table, lookup_ids, serving_default_value=1))
            for lookup_ids in (ids, ids + 1)
        ]
        create_optimizer(optimizer).minimize(sum(losses), colocate_gradients_with_ops=optimizer == "sgd")
        mx_rec.sparse_lookup(table, ids, is_train=False)
    mx_rec.modify_graph_and_start_emb_cache()
    operations = tf.get_default_graph().get_operations()
    plan_ops = set()
    for op in operations * 3:  # the modifier rewires ops to later ones, so one pass is not enough
        forwards_plan = op.type in ("Identity", "Switch", "Merge") and op.inputs[0].op in plan_ops
        if forwards_plan or op.type in ("MxRecPrepare", "MxRecExchangeKeys", "MxRecExchangeCounts"):
            plan_ops.add(op)
    return [(op.node_def.SerializeToString(), op.device, op in plan_ops) for op in operations]


@pytest.fixture(scope="module", params=[pytest.param(1, marks=pytest.mark.slow), 2])
def gpu_graph(request):
    if not tf.test.is_built_with_cuda():
        pytest.skip("only the full tensorflow wheel lists GPU kernels")
    with Cluster(request.param, MXREC_DEVICE="/GPU:0") as cluster:
        operations = cluster.run(build_all_step_kinds)[0]
    return [(tf.NodeDef.FromString(node), device, outputs_plan) for node, device, outputs_plan in operations]


def has_gpu_kernel(node):
    """Returns whether a GPU kernel, or a DEFAULT kernel for any device, accepts the node's types."""

    def is_satisfied(constraint):
        value = node.attr[constraint.name]
        return set(value.list.type or [value.type]) <= set(constraint.allowed_values.list.type)

    return any(
        kernel.device_type in ("GPU", "DEFAULT") and all(map(is_satisfied, kernel.constraint))
        for kernel in kernels.get_registered_kernels_for_op(node.op).kernel
    )


def test_device_ops_all_have_gpu_kernels(gpu_graph):
    gpu_nodes = [node for node, device, _ in gpu_graph if "GPU" in device]
    expected_types = {"ResourceGather", "ResourceScatterUpdate", "UnsortedSegmentSum", "Pow", "RightShift"}
    assert expected_types <= {node.op for node in gpu_nodes}
    assert not {node.op for node in gpu_nodes if not has_gpu_kernel(node)}
    assert not has_gpu_kernel(next(node for node, _, _ in gpu_graph if node.op == "RangeDataset"))


def test_bridge_ops_and_plans_are_placed_on_host(gpu_graph):
    for node, device, outputs_plan in gpu_graph:
        if outputs_plan or node.op.startswith("MxRec"):
            assert device == "/device:CPU:0" and (node.op == "Switch" or "_class" not in node.attr), node


@pytest.mark.skipif(tf.__version__.startswith("1."), reason="it compiles through TensorFlow 2's tf.function")
@pytest.mark.slow(sample_every=3)
@pytest.mark.parametrize("rule", [rule for rule in UPDATE_RULES if rule is not ASSIGN], ids=lambda rule: rule.name)
def test_device_step_under_xla_matches_uncompiled_step(rule):
    random = np.random.RandomState(0)
    vector_count = 1 + len(rule.state_names)
    dim = 5
    initial_values = random.uniform(0.5, 1, (8 * vector_count, dim)).astype(np.float32)
    spilled_values = random.uniform(0.5, 1, (1, vector_count, dim)).astype(np.float32)
    first_rows = np.int32([3, 0, 7]) * vector_count
    key_indices = np.int32([[0, 1], [2, -1], [0, 0]])

    def run_step(variable, first_rows, key_indices, spilled_values, hyperparameters):
        spilled_rows = tf.concat([tf.zeros([1, dim]), spilled_values[:, 0]], 0)
        rows_by_key = device_compute.gather_rows(variable.handle, tf.pad(first_rows, [[1, 0]]), [0, 2], spilled_rows)
        rows_by_id = device_compute.expand_rows(rows_by_key, key_indices)
        sums = device_compute.sum_by_key(tf.sin(rows_by_id), key_indices, tf.size(first_rows), dim)
        _, new_spilled_values, _ = device_compute.apply_update_rule(
            variable.handle, first_rows, [1], spilled_values, sums, rule, hyperparameters
        )
        return rows_by_id, new_spilled_values

    results = []
    for is_compiled in (False, True):
        variable = tf.Variable(initial_values)
        inputs = [tf.constant(array) for array in (first_rows, key_indices, spilled_values)]
        hyperparameters = tf.fill([1 + rule.hyperparameter_count], 0.5)
        outputs = tf.function(run_step, jit_compile=is_compiled)(variable, *inputs, hyperparameters)
        results.append([tensor.numpy() for tensor in (*outputs, variable)])
    assert not np.allclose(results[0][-1], initial_values)
    for uncompiled, compiled in zip(*results):
        np.testing.assert_allclose(compiled, uncompiled, atol=1e-5)


@pytest.mark.skipif(tf.__version__.startswith("1."), reason="it compiles through TensorFlow 2's tf.function")
@pytest.mark.slow
def test_stochastic_rounding_under_xla_is_bit_identical():
    random = np.random.RandomState(0)
    rows = tf.constant(random.normal(size=(50, 7)), tf.float32)
    seeds = tf.constant(random.randint(-(2**63), 2**63 - 1, 50, np.int64))

    def round_rows(rows, seeds):
        return device_compute.round_rows(rows, BFLOAT16, range(3, 10), seeds)

    np.testing.assert_array_equal(tf.function(round_rows, jit_compile=True)(rows, seeds), round_rows(rows, seeds))


@pytest.mark.slow
def test_xla_auto_clustering_excludes_cache_variable():
    def list_executed_nodes(rank):
        _, train_op = build_training(create_test_table(), tf.placeholder_with_default([1, 2], [None]))
        trace = tf.RunMetadata()
        with open_session() as session:
            session.run(train_op, options=tf.RunOptions(output_partition_graphs=True), run_metadata=trace)
        return [node for graph in trace.partition_graphs for node in graph.node]

    flags = "--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit"
    with Cluster(1, MXREC_DEVICE="/CPU:0", TF_XLA_FLAGS=flags) as cluster:
        (nodes,) = cluster.run(list_executed_nodes)
    (variable_name,) = (node.name for node in nodes if node.attr["shared_name"].s.endswith(b"/rows"))
    assert {node.op for node in nodes if variable_name in node.input} == {"ResourceGather", "ResourceScatterUpdate"}
    assert any(node.op == "_XlaRun" for node in nodes) or tf.__version__.startswith("1.")


@pytest.mark.parametrize(
    ("candidates", "expected_gpus", "expected_shared"),
    [
        (["01", "01"], "01", ""),
        (["0123"] * 3, "012", ""),
        (["01"] * 3, "010", "0"),
        (["5", "6"], "56", ""),
        (["01", "02"], "02", ""),
        (["01", "0"], "10", ""),
        (["", "0"], "-0", ""),
    ],
)
def test_assign_gpus_gives_each_rank_the_least_used_candidate(candidates, expected_gpus, expected_shared):
    expected = [
        None if gpu == "-" else (gpus.index(gpu), gpu in expected_shared)
        for gpus, gpu in zip(candidates, expected_gpus)
    ]
    assert devices.assign_gpus([list(gpus) for gpus in candidates]) == expected


def test_claim_device_with_distinct_cuda_visible_devices_restricts_nothing(run_on_ranks):
    def claim_gpu(rank):
        gpus = mock.Mock(**{"get_visible_gpus.return_value": [0]})
        environment = {"CUDA_VISIBLE_DEVICES": str(5 + rank)}
        with mock.patch.object(devices, "gpus", gpus), mock.patch.dict(os.environ, environment):
            return devices.claim_device(get_world(), None), gpus.restrict_to_gpu.called

    assert run_on_ranks(2, claim_gpu) == [("/device:GPU:0", False)] * 2


@pytest.mark.skipif(tf.__version__.startswith("1."), reason="TensorFlow 1.15 has no op determinism")
def test_op_determinism_prevents_gpu_placement():
    def run_with_determinism(rank):
        tensorflow.config.experimental.enable_op_determinism()
        with mock.patch.object(devices, "gpus", mock.Mock(**{"get_visible_gpus.return_value": [0]})):
            assert devices.claim_device(get_world(), None) is None
        rows = mx_rec.sparse_lookup(create_test_table(), [1])
        with open_session(allow_soft_placement=True) as session, pytest.raises(
            RuntimeError, match='pass device="host"'
        ):
            session.run(rows)

    with Cluster(1, MXREC_DEVICE="/GPU:0") as cluster:
        cluster.run(run_with_determinism)


@pytest.mark.parametrize(
    ("name", "expected"), [("host", "host"), ("/gpu:1", "/device:GPU:1"), ("/device:NPU:0", "/device:NPU:0")]
)
def test_parse_device_returns_canonical_name(name, expected):
    assert devices.parse_device(name) == expected


@pytest.mark.parametrize("name", ["", "gpu", "/job:worker/GPU:0", 0, "/XLA_GPU:0"])
def test_parse_device_with_invalid_name_raises(name):
    with pytest.raises(ValueError, match=r"device must be ('host' or the name of a TensorFlow device|a device that)"):
        devices.parse_device(name)


def test_claim_device_with_mixed_placements_raises(run_on_ranks):
    def claim_by_rank(rank):
        with pytest.raises(ValueError, match="a device on all ranks or on none"):
            devices.claim_device(get_world(), ["host", "/device:CPU:0"][rank])

    run_on_ranks(2, claim_by_rank)
