"""MMoE, modelled on a script for Ascend hardware. Rank 0 writes its losses and metrics to result.json."""

# isort: skip_file
import json

import numpy as np
from mpi4py import MPI
from npu_bridge.npu_init import *
import rec_sdk_common
from sklearn.metrics import roc_auc_score

from mx_rec.constants.constants import ASCEND_SPARSE_LOOKUP_ID_OFFSET, ASCEND_SPARSE_LOOKUP_LOCAL_EMB, ASCEND_TIMESTAMP
from mx_rec.core.asc.manager import start_asc_pipeline
from mx_rec.core.embedding import create_table, sparse_lookup
from mx_rec.core.feature_process import EvictHook
from mx_rec.graph.modifier import GraphModifierHook, modify_graph_and_start_emb_cache
from mx_rec.optimizers import lazy_adam, lazy_adam_by_addr
from mx_rec.util.initialize import ConfigInitializer, init, terminate_config_initializer
from mx_rec.util.variable import get_dense_and_sparse_variable

from config import Config, create_session_config, read_flag
from inputs import THRESHOLDS, create_feature_spec_list, make_batch_and_iterator
from model import build_model

npu_plugin.set_device_sat_mode(0)
MODIFY = read_flag("USE_MODIFY_GRAPH")
FAAE = read_flag("USE_FAAE")
EXPANSION = read_flag("USE_DYNAMIC_EXPANSION")
STEPS_PER_RUN = 10
TRAIN_STEPS = 100
EVAL_STEPS = 15


def model_forward(specs, table, batch, is_train):
    features = [batch["sparse_feature"]] * (1 + read_flag("USE_MULTI_LOOKUP")) if MODIFY else specs[: len(specs) - FAAE]
    options = {"dim": None, "is_train": is_train, "name": "user_embedding_lookup", "modify_graph": MODIFY}
    options["access_and_evict_config"] = THRESHOLDS if FAAE else None
    options["batch"] = batch if read_flag("USE_DYNAMIC") else None
    embedding = sum(sparse_lookup(table, feature, cfg.send_count, **options) for feature in features)
    return build_model(embedding, batch["dense_feature"], batch["label"])


def evaluate():
    params = ConfigInitializer.get_instance().train_params_config
    label = params.get_target_batch(False).get("label") if MODIFY else eval_model["label"]
    sess.run(params.get_initializer(False) if MODIFY else eval_iterator.initializer)
    results = []
    try:
        while True:
            results.append(sess.run([label, eval_model["pred"]]))
    except tf.errors.OutOfRangeError:
        MPI.COMM_WORLD.Barrier()
    assert len(results) == EVAL_STEPS
    labels = np.concatenate([pair[0] for pair in results])
    scores = np.concatenate([pair[1] for pair in results], 1)
    return roc_auc_score(labels, scores.T)


if __name__ == "__main__":
    rank_id = rec_sdk_common.communication.hccl.hccl_info.get_rank_id()
    rank_size = get_rank_size()
    cfg = Config()
    rec_sdk_common.log.logger.info("rank %d of %d starts", rank_id, rank_size)
    init(
        train_steps=TRAIN_STEPS,
        eval_steps=EVAL_STEPS,
        use_dynamic=read_flag("USE_DYNAMIC"),
        use_dynamic_expansion=EXPANSION,
    )
    ConfigInitializer.get_instance().if_load = False

    train_specs = create_feature_spec_list(cfg, FAAE)
    eval_specs = create_feature_spec_list(cfg, FAAE)
    train_batch, train_iterator = make_batch_and_iterator(cfg, train_specs, True)
    eval_batch, eval_iterator = make_batch_and_iterator(cfg, eval_specs, False)
    if FAAE:
        cfg.dev_vocab_size //= 2
        tf.add_to_collection(ASCEND_TIMESTAMP, train_batch["timestamp"])

    dense_optimizer = tf.train.AdamOptimizer(cfg.learning_rate[0])
    create_optimizer = (
        lazy_adam_by_addr.create_hash_optimizer_by_address if EXPANSION else lazy_adam.create_hash_optimizer
    )
    sparse_optimizer = create_optimizer(learning_rate=cfg.learning_rate[1])
    table = create_table(
        key_dtype=cfg.key_type,
        dim=tf.TensorShape([cfg.emb_dim]),
        name="sparse_embeddings",
        emb_initializer=tf.constant_initializer(0.01),
        is_dp=read_flag("USE_DP"),
        **cfg.get_emb_table_cfg(),
    )
    train_model = model_forward(train_specs, table, train_batch, True)
    eval_model = model_forward(eval_specs, table, eval_batch, False)

    dense_variables, sparse_variables = get_dense_and_sparse_variable()
    if EXPANSION:
        sparse_variables = [tf.get_collection(ASCEND_SPARSE_LOOKUP_LOCAL_EMB)[0]]
    pairs = dense_optimizer.compute_gradients(train_model["loss"], var_list=dense_variables + sparse_variables)
    averaged = []
    for gradient, variable in pairs[:-1]:
        averaged.append(((hccl_ops.allreduce(gradient, "sum") if rank_size > 1 else gradient) / 8.0, variable))
    targets = tf.get_collection(ASCEND_SPARSE_LOOKUP_ID_OFFSET) if EXPANSION else sparse_variables
    updates = [
        dense_optimizer.apply_gradients(averaged),
        sparse_optimizer.apply_gradients(zip([pairs[-1][0]], targets)),
    ]
    with tf.control_dependencies(updates):
        train_op = tf.no_op()
        cfg.learning_rate = [tf.identity(learning_rate) for learning_rate in cfg.learning_rate]

    if MODIFY:
        modify_graph_and_start_emb_cache(dump_graph=True)
    else:
        start_asc_pipeline()

    if FAAE:
        hooks = [EvictHook(evict_enable=True, evict_time_interval=1)]
        if MODIFY:
            hooks.append(GraphModifierHook(modify_graph=False))
        sess = tf.train.MonitoredTrainingSession(hooks=hooks, config=create_session_config())
        sess.graph._unsafe_unfinalize()
    else:
        sess = tf.Session(config=create_session_config())
        sess.run(tf.global_variables_initializer())
    params = ConfigInitializer.get_instance().train_params_config
    sess.run(params.get_initializer(True) if MODIFY else train_iterator.initializer)
    train_op = util.set_iteration_per_loop(sess, train_op, STEPS_PER_RUN)

    history = {"losses": [], "aucs": [], "sizes": []}
    while True:
        try:
            _, loss, _ = sess.run([train_op, train_model["loss"], cfg.learning_rate])
        except tf.errors.OutOfRangeError:
            break
        history["losses"].append(float(loss))
        history["sizes"].append([table.size(), table.capacity()])
        if len(history["losses"]) * STEPS_PER_RUN % TRAIN_STEPS == 0:
            history["aucs"].append(evaluate())
    history["rows_on_ssd"] = table.stats()["rows_on_ssd"]
    sess.close()
    terminate_config_initializer()
    if rank_id == 0:
        with open("result.json", "w") as file:
            json.dump(history, file)
