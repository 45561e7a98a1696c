"""`run_rank.py DIRECTORY` registers the mock GPU, runs the call that is pickled there, and adds this rank's result."""

import ctypes
import os
import sys
from pathlib import Path

import cloudpickle
import tensorflow as tf

import mx_rec

tf.Graph()  # TensorFlow 1.15 loads its libraries lazily, and the mock links against them
ctypes.CDLL(os.environ["MOCK_GPU_LIBRARY"])
os.environ.pop("CUDA_VISIBLE_DEVICES", None)
sys.path[0] = str(Path(__file__).parent.parent)
function, arguments = cloudpickle.loads(Path(sys.argv[1], "call").read_bytes())
rank = mx_rec.get_rank_id()
Path(sys.argv[1], str(rank)).write_bytes(cloudpickle.dumps(function(rank, *arguments)))
