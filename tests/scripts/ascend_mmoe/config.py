import os

from npu_bridge.npu_init import *

from mx_rec.constants.constants import BaseEnum


class CacheMode(BaseEnum):
    HBM = "HBM"
    DDR = "DDR"
    SSD = "SSD"


def read_flag(name):
    return bool(int(os.getenv(name, "0")))


class Config:
    def __init__(self):
        self.rank_id = int(os.environ["OMPI_COMM_WORLD_RANK"])
        self.rank_size = int(os.environ["TRAIN_RANK_SIZE"])
        self.data_path = os.environ["DLRM_CRITEO_DATA_PATH"]
        self.cache_mode = CacheMode.mapping(os.environ["CACHE_MODE"])
        self.batch_size = 32
        self.train_epoch = 6
        self.test_epoch = 100
        self.key_type = tf.int64
        self.emb_dim = 8 * 16 + 2 * 8
        self.send_count = 46000 // self.rank_size
        self.dev_vocab_size = 100 * self.rank_size  # less than the data needs, so that each tier is used
        self.global_step = tf.Variable(0, trainable=False)
        learning_rate = tf.cond(self.global_step < 1, lambda: tf.constant(0.003), lambda: tf.constant(0.0))
        self.learning_rate = [learning_rate, learning_rate]

    def get_emb_table_cfg(self):
        sizes = {"device_vocabulary_size": self.dev_vocab_size}
        if self.cache_mode is not CacheMode.HBM:
            sizes["host_vocabulary_size"] = 100 * self.rank_size
        if self.cache_mode is CacheMode.SSD:
            sizes.update(ssd_vocabulary_size=1000 * self.rank_size, ssd_data_path=["ssd_data"])
        return sizes


def create_session_config():
    config = tf.ConfigProto(allow_soft_placement=False)
    rewrite_options = config.graph_options.rewrite_options
    npu = rewrite_options.custom_optimizers.add()
    npu.name = "NpuOptimizer"
    npu.parameter_map["iterations_per_loop"].i = 10
    npu.parameter_map["precision_mode"].s = tf.compat.as_bytes("must_keep_origin_dtype")
    rewrite_options.remapping = RewriterConfig.OFF
    rewrite_options.memory_optimization = RewriterConfig.OFF
    return config
