"""TensorFlow classes that have no public name in some supported release."""

from typing import TYPE_CHECKING

from mx_rec.tf.types import tf

# isort: split
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig
from tensorflow.python.data.ops.dataset_ops import DatasetV2
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable, ResourceVariable
from tensorflow.python.training.saving.saveable_object import SaveableObject, SaveSpec

if TYPE_CHECKING:
    from typing_extensions import TypeAlias

__all__ = [
    "AttrValue",
    "BaseResourceVariable",
    "DatasetV2",
    "PythonState",
    "ResourceVariable",
    "RewriterConfig",
    "SaveSpec",
    "SaveableObject",
]

PythonState: "TypeAlias" = tf.train.experimental.PythonState
