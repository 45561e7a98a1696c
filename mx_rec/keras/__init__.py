"""Tables for Keras 3 on its TensorFlow backend."""

from mx_rec.keras.callbacks import AverageMetrics, Evict, TensorBoard
from mx_rec.keras.embedding import Embedding
from mx_rec.keras.optimizer import DistributedOptimizer

__all__ = ["AverageMetrics", "DistributedOptimizer", "Embedding", "Evict", "TensorBoard"]
