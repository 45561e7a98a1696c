"""The shim for Huawei's rec_sdk_common. Scripts import only this package, and then use dotted paths."""

from . import log
from .communication.hccl import hccl_info
from .util import tf_adapter
