from .hccl_info import *
