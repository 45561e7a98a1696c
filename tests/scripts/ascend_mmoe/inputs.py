import glob

from config import read_flag
from npu_bridge.npu_init import os, tf

from mx_rec.constants.constants import LIBREC_EOS_OPS_SO
from mx_rec.core.asc.helper import FeatureSpec, get_asc_insert_func
from mx_rec.util.initialize import ConfigInitializer
from mx_rec.util.ops import import_host_pipeline_ops

THRESHOLDS = {"access_threshold": 20, "eviction_threshold": 180}
COLUMNS = {
    "label": tf.FixedLenFeature([2], tf.int64),
    "dense_feature": tf.FixedLenFeature([11], tf.float32),
    "sparse_feature": tf.FixedLenFeature([29], tf.int64),
}


def create_feature_spec_list(cfg, use_timestamp):
    options = {"table_name": "sparse_embeddings", "batch_size": cfg.batch_size, **(THRESHOLDS if use_timestamp else {})}
    specs = [FeatureSpec("sparse_feature", **options) for _ in range(1 + read_flag("USE_MULTI_LOOKUP"))]
    if use_timestamp:
        specs.append(FeatureSpec("timestamp", is_timestamp=True))
    return specs


def add_timestamp(batch):
    batch["timestamp"] = import_host_pipeline_ops().return_timestamp(tf.cast(batch["label"], tf.int64))
    return batch


def make_batch_and_iterator(cfg, specs, is_training):
    files = sorted(glob.glob(os.path.join(cfg.data_path, "train" if is_training else "test", "*.tfrecord")))
    dataset = tf.data.TFRecordDataset(files).shard(cfg.rank_size, cfg.rank_id)
    dataset = dataset.shuffle(32000, seed=1).repeat(cfg.train_epoch) if is_training else dataset.repeat(cfg.test_epoch)
    dataset = dataset.map(lambda record: tf.parse_single_example(record, COLUMNS), num_parallel_calls=2)
    dataset = dataset.batch(cfg.batch_size, drop_remainder=True)
    if read_flag("USE_FAAE"):
        dataset = dataset.map(add_timestamp)
    if not read_flag("USE_MODIFY_GRAPH"):
        limits = ConfigInitializer.get_instance()
        librec = import_host_pipeline_ops(LIBREC_EOS_OPS_SO)
        dataset = dataset.eos_map(librec, 0 if is_training else 1, limits.max_steps, limits.eval_steps)
        dataset = dataset.map(get_asc_insert_func(tgt_key_specs=specs, is_training=is_training, dump_graph=False))
    iterator = dataset.prefetch(100).make_initializable_iterator()
    return iterator.get_next(), iterator
