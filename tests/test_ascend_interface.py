"""Import paths and behaviour that programs for Ascend mx_rec depend on."""

import importlib

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from helpers import create_iterator, create_optimizer, create_test_table, open_session
from npu_bridge import npu_init
from workloads import capture_log

import mx_rec
from mx_rec.common.validation import check_unknown_keywords
from mx_rec.constants.constants import ASCEND_SPARSE_LOOKUP_LOCAL_EMB, ASCEND_TIMESTAMP
from mx_rec.optimizers.base import CustomizedOptimizer, control_update_op_decorator
from mx_rec.tf.internals.estimators import HAS_ESTIMATORS

# By module: the names that it exports, and the module that they must come from.
REEXPORTS = [
    ("mx_rec.constants", "ASCEND_TIMESTAMP", "mx_rec.constants.constants"),
    ("mx_rec.core", "create_table sparse_lookup EvictHook", "mx_rec"),
    ("mx_rec.core.asc", "FeatureSpec get_asc_insert_func start_asc_pipeline", "mx_rec"),
    ("mx_rec.core.table", "Table", "mx_rec.tf.table"),
    ("mx_rec.graph", "GraphModifierHook modify_graph_and_start_emb_cache", "mx_rec"),
    ("mx_rec.graph", "do_merge_lookup", "mx_rec.graph.merge_lookup"),
    ("mx_rec.optimizers", "create_hash_optimizer", "mx_rec.optimizers.lazy_adam"),
    ("mx_rec.optimizers", "create_hash_optimizer_by_addr", "mx_rec.optimizers.gradient_descent_by_addr"),
    ("mx_rec.optimizers", "create_hash_optimizer_by_address", "mx_rec.optimizers.lazy_adam_by_addr"),
    ("mx_rec.saver", "export", "mx_rec.saver.sparse"),
    ("mx_rec.util", "init terminate_config_initializer ConfigInitializer get_dense_and_sparse_variable", "mx_rec"),
    ("mx_rec.util", "import_host_pipeline_ops", "mx_rec.util.ops"),
    ("mx_rec.util", "hccl_ops", "npu_bridge.hccl"),
    ("mx_rec.util.communication", "get_rank_id get_rank_size", "mx_rec"),
    ("mx_rec.util.config_utils", "TrainParamsConfig", "mx_rec.util.initialize"),
    ("mx_rec.util.tf_version_adapter", "hccl_ops npu_ops NPUCheckpointSaverHook", "npu_bridge.npu_init"),
    ("npu_device.compat.v1.estimator", "npu_ops", "npu_bridge.npu_init"),
    ("npu_device.compat.v1.estimator.npu.npu_config", "NPURunConfig ProfilingConfig", "npu_bridge.npu_init"),
    ("npu_device.compat.v1.hccl", "hccl_ops", "npu_bridge.npu_init"),
    ("rec_sdk_common.communication.hccl", "get_device_id get_min_device_id", "mx_rec.util.communication.hccl_ops"),
    ("rec_sdk_common.util", "hccl_ops", "npu_bridge.npu_init"),
]


@pytest.mark.all_versions
def test_reexported_names_are_the_defining_objects():
    for module_name, names, source_name in REEXPORTS:
        module = importlib.import_module(module_name)
        for name in names.split():
            assert getattr(module, name) is getattr(importlib.import_module(source_name), name), (module_name, name)
        assert all(hasattr(module, name) for name in getattr(module, "__all__", []))
    assert mx_rec.util.communication.hccl_ops.get_local_rank_size() == 1
    assert importlib.import_module("hccl.manage.api").get_rank_size() == 1


def test_exported_methods_save_and_restore_tables(graph, tmp_path):
    table = create_test_table(1, tf.ones_initializer())
    rows = mx_rec.sparse_lookup(table, [5])
    saver = tf.train.Saver()
    with open_session() as session:
        table.assign([5], [[7]])
        prefix = mx_rec.saver.save(saver, session, str(tmp_path / "model"))
        table.assign([5], [[8]])
        mx_rec.saver.restore(saver, session, prefix)
        assert mx_rec.graph.run(session, rows).tolist() == [[7]]


def test_channel_id_exists_once_a_dataset_has_features_for_the_mode(graph):
    get_channel_id = mx_rec.ConfigInitializer.get_instance().train_params_config.get_training_mode_channel_id
    insert = mx_rec.get_asc_insert_func(mx_rec.FeatureSpec("ids"), is_training=False)
    assert get_channel_id(False) is None
    tf.data.Dataset.from_tensors({"ids": [1]}).map(insert)
    assert [get_channel_id(True), get_channel_id(False)] == [None, 1]


def test_lookup_of_constant_ids_uses_collected_timestamps(graph):
    timestamps, initializer = create_iterator([[100], [200]])
    tf.add_to_collection(ASCEND_TIMESTAMP, timestamps[0])
    table = create_test_table()
    ids = tf.placeholder(tf.int64, [1])
    rows = mx_rec.sparse_lookup(table, ids, access_and_evict_config={"access_threshold": 1, "eviction_threshold": 50})
    with open_session(initializer) as session:
        for key in (1, 2):
            session.run(rows, {ids: [key]})
        table.evict()
    assert table.items()[0].tolist() == [2]


@pytest.mark.parametrize(
    ("function", "near_miss"),
    [
        (lambda **keywords: mx_rec.get_asc_insert_func(mx_rec.FeatureSpec("ids"), **keywords), "is_train"),
        (lambda **keywords: mx_rec.ftrl.create_hash_optimizer(0.1, **keywords), "l1_regularisation_strength"),
    ],
)
def test_unknown_keyword_warns_and_near_miss_raises(graph, function, near_miss):
    with capture_log() as messages:
        function(rank_id=0)
    assert "rank_id" in str(messages)
    with pytest.raises(ValueError, match="did you mean"):
        function(**{near_miss: 1})


def test_init_keywords_of_older_releases_only_warn():
    names = ["use_mpi", "rank_id", "rank_size", "prefetch_batch_number", "train_interval", "use_hot", "use_shm_swap"]
    with capture_log() as messages:
        check_unknown_keywords(mx_rec.init, dict.fromkeys(names, 1))
    assert ", ".join(names) in str(messages)


@pytest.mark.all_versions
@pytest.mark.skipif(not HAS_ESTIMATORS, reason="needs Estimators")
def test_run_config_accepts_device_options_and_rejects_near_miss():
    with capture_log() as messages:
        config = npu_init.NPURunConfig(
            save_checkpoints_steps=7, distribute=None, session_device_id=0, jit_compile=False
        )
    assert npu_init.npu_run_config_init(config).save_checkpoints_steps == 7 and not messages
    with pytest.raises(ValueError, match="did you mean 'save_checkpoints_steps'"):
        npu_init.NPURunConfig(save_checkpoint_steps=7)


def test_npu_reductions_average_dense_gradients_and_skip_tables(run_on_ranks):
    def compute_gradients(rank):
        config = mx_rec.ConfigInitializer.get_instance()
        table = create_test_table(1, tf.ones_initializer())
        config.use_dynamic_expansion = True
        expanding_table = create_test_table(1, tf.ones_initializer())
        config.use_dynamic_expansion = False
        weight = tf.Variable(3.0)
        keys = np.arange(rank + 1)
        loss = weight * sum(tf.reduce_sum(mx_rec.sparse_lookup(source, keys)) for source in (table, expanding_table))
        variables = [weight, table.variable, *tf.get_collection(ASCEND_SPARSE_LOOKUP_LOCAL_EMB)]
        optimizer = tf.train.GradientDescentOptimizer(1.0)
        assert npu_init.npu_distributed_optimizer_wrapper(optimizer) is optimizer
        wrapped = [gradient for gradient, _ in optimizer.compute_gradients(loss, variables)]
        with open_session() as session:
            results = session.run([wrapped, npu_init.npu_allreduce(tf.gradients(loss, variables))])
        return [[dense, sparse.values.tolist(), by_address.tolist()] for dense, sparse, by_address in results]

    assert run_on_ranks(2, compute_gradients) == [[[3, [[3]] * count, [[3]] * count]] * 2 for count in (1, 2)]


class MomentumOptimizer(tf.train.MomentumOptimizer, CustomizedOptimizer):
    """Uses the members and the configuration calls that Ascend mx_rec's optimizers use."""

    def __init__(self):
        self._get_name(name="momentum")
        super().__init__(1.0, 0.5, name=self.unique_name)
        self._slot_num = 1

    def _create_slots(self, var_list):
        config = mx_rec.ConfigInitializer.get_instance()
        for variable in var_list:
            slot = self._zeros_slot(variable, "momentum", self.base_name)
            config.sparse_embed_config.insert_removing_var_list(slot.name)
            table_name = config.sparse_embed_config.get_table_instance(variable).table_name
            config.optimizer_config.set_optimizer_for_table(table_name, self.base_name, {"momentum": slot})

    @control_update_op_decorator
    def _apply_sparse_duplicate_indices(self, grad, var):
        gradients, indices = self.sum_same_id_gradients(grad=grad.values, var=var, is_expansion=False)
        return self._apply_sparse(tf.IndexedSlices(self._process_grad_value_mask(var, gradients), indices), var)


@pytest.mark.all_versions
def test_customized_optimizer_members_give_reference_update(graph):
    table = create_test_table(1, tf.zeros_initializer(), padding_keys=[0])
    loss = tf.reduce_sum(mx_rec.sparse_lookup(table, [9, 0, 4, 9]))
    optimizer = MomentumOptimizer()
    train = optimizer.minimize(loss, var_list=[table.variable])
    with open_session() as session:
        for _ in range(2):
            session.run(train)
    assert table.get([0, 4, 9]).tolist() == [[0], [-2.5], [-5]]
    assert optimizer.slot_num == 1 and create_optimizer("adam").slot_num == 2
    with pytest.raises(RuntimeError, match="only inside an optimizer"):
        mx_rec.core.asc.get_restore_vector_second(table.table_name)


def test_variance_scaling_fan_in_is_vocabulary_size_per_rank(run_on_ranks):
    cases = [
        ("fan_in", {"device_vocabulary_size": 8000}, 4000),
        ("fan_avg", {"device_vocabulary_size": 160}, 50),
        ("fan_out", {"device_vocabulary_size": 8000}, 20),
        ("fan_in", {"device_vocabulary_size": 8000, "is_dp": True}, 8000),
        ("fan_in", {"device_vocabulary_size": 5000, "host_vocabulary_size": 20000}, 10000),
        ("fan_in", {}, 20),
    ]

    def measure_deviations(rank):
        tables = [
            create_test_table(20, tf.variance_scaling_initializer(mode=mode), **sizes) for mode, sizes, _ in cases
        ]
        rows = [mx_rec.sparse_lookup(table, np.arange(150)) for table in tables]
        with open_session() as session:
            return [values.std() for values in session.run(rows)]

    np.testing.assert_allclose(run_on_ranks(2, measure_deviations)[0], [fan**-0.5 for _, _, fan in cases], rtol=0.05)
