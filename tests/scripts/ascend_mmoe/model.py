import zlib

from npu_bridge.npu_init import tf

EXPERT_COUNT = 8
EXPERT_SIZE = 16
TOWER_SIZE = 8
GATE_COUNT = 2


def apply_linear(inputs, units, name):
    initializer = tf.glorot_uniform_initializer(seed=zlib.crc32(name.encode()) % 1000)
    weights = tf.get_variable(f"{name}_w", [inputs.shape[-1], units], initializer=initializer)
    return tf.matmul(inputs, weights) + tf.get_variable(f"{name}_b", [units], initializer=tf.constant_initializer(0.1))


def build_model(embedding, dense_feature, label):
    with tf.variable_scope("mmoe", reuse=tf.AUTO_REUSE):
        slices = tf.split(tf.reduce_sum(embedding, 1), [EXPERT_SIZE] * EXPERT_COUNT + [EXPERT_COUNT] * GATE_COUNT, 1)
        experts = [
            tf.nn.relu(apply_linear(dense_feature, EXPERT_SIZE, f"expert{i}") + slices[i]) for i in range(EXPERT_COUNT)
        ]
        predictions = []
        losses = []
        for task in range(GATE_COUNT):
            gate = tf.nn.softmax(apply_linear(dense_feature, EXPERT_COUNT, f"gate{task}") + slices[EXPERT_COUNT + task])
            mixed = tf.reduce_sum(tf.stack(experts, 1) * gate[:, :, None], 1)
            output = apply_linear(tf.nn.relu(apply_linear(mixed, TOWER_SIZE, f"tower{task}")), 2, f"output{task}")
            predictions.append(tf.clip_by_value(tf.nn.softmax(output), 1e-15, 1 - 1e-15)[:, 1])
            losses.append(tf.losses.log_loss(label[:, task], predictions[-1], epsilon=1e-4))
        variables = tf.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES, "mmoe")
    return {"loss": sum(losses) / GATE_COUNT, "pred": predictions, "label": label, "variable": variables}
