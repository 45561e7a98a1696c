"""The names that Keras files store, and the conversion of table options to and from a layer's config.

Released files contain these strings, so none may change. The config keys of a class's other arguments are the literals
in its `get_config`. `tf.train.Checkpoint` also stores attribute names, which are marked where they are assigned.
"""

import os
from typing import Any, Callable, Dict, NamedTuple, TypeVar

from mx_rec.config import BloomFilter, KeyLimit, ShowClick
from mx_rec.keras.internals import keras
from mx_rec.tf.types import tf

Config = Dict[str, Any]  # JSON values, by argument name
_Class = TypeVar("_Class", bound=type)

# A config names a class as "mx_rec>NAME", and also by module and name. Some Keras releases import that module.
_REGISTRY_PACKAGE = "mx_rec"
MODULES_BY_CLASS_NAME = {
    "DistributedOptimizer": "mx_rec.keras.optimizer",
    "Embedding": "mx_rec.keras.embedding",
    "PaddingMask": "mx_rec.keras.masking",
}

# The name of a layer's weight, and of the table and its checkpoint among the layer's saved arrays.
TABLE_WEIGHT_NAME = "table"
SAVED_TABLE_NAME = "table"

# The names of a layer's other saved arrays.
STEP_COUNT_KEY = "steps"
OPTIMIZER_VARIABLE_KEY = "optimizer_{index}"
LEARNING_RATE_KEY = "rate"
FOLLOWED_RATE_KEY = "followed_rate"
MODEL_RATES_KEY = "model_rates"

# The parameters of `create_table` that a layer accepts. Each name is also a config key.
_DTYPE_OPTIONS = ("key_dtype", "row_dtype", "value_dtype")
TABLE_OPTIONS = frozenset(
    [
        *_DTYPE_OPTIONS,
        "all2all_gradients_op",
        "device_vocabulary_size",
        "enable_merge",
        "fusion_optimizer_var",
        "hashtable_threshold",
        "host_vocabulary_size",
        "ids_per_batch",
        "init_param",
        "is_dp",
        "is_save",
        "padding_keys",
        "padding_keys_len",
        "padding_keys_mask",
        "policy",
        "shard_num",
        "sharding",
        "skew",
        "ssd_data_path",
        "ssd_vocabulary_size",
    ]
)


class _PolicyFormat(NamedTuple):
    policy_class: type
    fields_by_key: Dict[str, str]  # maps each config key to a field of the class


_POLICY_NAME_KEY = "policy"
_POLICY_FORMATS = {
    "BloomFilter": _PolicyFormat(BloomFilter, {"keys": "keys"}),
    "KeyLimit": _PolicyFormat(KeyLimit, {"max_keys": "max_keys", "order": "order"}),
    "ShowClick": _PolicyFormat(
        ShowClick,
        {
            "alpha": "alpha",
            "beta": "beta",
            "admit_threshold": "admit_threshold",
            "evict_percentage": "evict_percentage",
            "score_decay": "score_decay",
        },
    ),
}


def register_class(stored_name: str) -> Callable[[_Class], _Class]:
    """Returns a decorator that makes Keras save and load a class under `stored_name`, wherever it is defined.

    Args:
        stored_name: A key of `MODULES_BY_CLASS_NAME`. That module must export the class under this name.
    """

    def decorate_class(cls: _Class) -> _Class:
        cls.__module__ = MODULES_BY_CLASS_NAME[stored_name]
        cls.__name__ = stored_name
        keras.saving.register_keras_serializable(_REGISTRY_PACKAGE, stored_name)(cls)
        return cls

    return decorate_class


def serialize_table_option(value: object) -> object:
    """Returns the value of a table option as a config stores it. A value in that form is returned unchanged."""
    for stored_name, (policy_class, fields_by_key) in _POLICY_FORMATS.items():
        if type(value) is policy_class:
            fields = {key: getattr(value, field) for key, field in fields_by_key.items()}
            return {_POLICY_NAME_KEY: stored_name, **fields}
    if isinstance(value, (list, tuple)):
        return [serialize_table_option(item) for item in value]
    if isinstance(value, tf.DType):
        return value.name
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value


def _deserialize_policy(value: Any) -> object:
    """Returns the policy or policies that `value` describes. Other values are left for `create_table` to reject."""
    if isinstance(value, list):
        return [_deserialize_policy(item) for item in value]
    if not isinstance(value, dict) or value.get(_POLICY_NAME_KEY) not in _POLICY_FORMATS:
        return value
    policy_class, fields_by_key = _POLICY_FORMATS[value[_POLICY_NAME_KEY]]
    fields = {fields_by_key.get(key) or key: item for key, item in value.items() if key != _POLICY_NAME_KEY}
    return policy_class(**fields)


def deserialize_table_options(options: Config) -> Dict[str, Any]:
    """Returns the keyword arguments of `create_table` for the table options of a config."""
    dtypes = {name: tf.as_dtype(value) for name, value in options.items() if name in _DTYPE_OPTIONS}
    return {**options, **dtypes, "policy": _deserialize_policy(options.get("policy"))}
