"""`DistributedOptimizer`, for the dense part of a Keras model."""

from typing import Dict, Iterable, List, Optional, Sequence, Union

import numpy as np

from mx_rec.common.validation import make_argument_error
from mx_rec.keras import replication
from mx_rec.keras.internals import get_optimizer_targets, keras
from mx_rec.keras.patches import install_keras_patches
from mx_rec.keras.serialization import Config, register_class
from mx_rec.tf.types import Gradient, TensorLike, tf


@register_class("DistributedOptimizer")
class DistributedOptimizer(keras.optimizers.Optimizer):
    """An optimizer that starts from rank 0's variables, and averages their gradients over the ranks.

    A model with an `Embedding` does so with any optimizer, so only other models need this one.

    Args:
        optimizer: The Keras optimizer that applies the averaged gradients, or its name. It must not scale the loss.
        name: This optimizer's name.
    """

    synchronizes_ranks = True

    def __init__(self, optimizer: Union[str, keras.Optimizer], name: Optional[str] = None) -> None:
        inner = keras.optimizers.get(optimizer)
        if inner is None or inner.loss_scale_factor or isinstance(inner, keras.optimizers.LossScaleOptimizer):
            raise make_argument_error("optimizer", optimizer, "a Keras optimizer or its name, without loss scaling")
        install_keras_patches()
        super().__init__(learning_rate=0.0, name=name)
        self.inner_optimizer = inner  # saved files store this attribute's name

    def build(self, variables: List[keras.Variable]) -> None:
        """Broadcasts the variables from rank 0, and creates the optimizer state.

        Args:
            variables: The variables to train.
        """
        replication.replicate_variables(variables)
        if not self.inner_optimizer.built:
            self.inner_optimizer.build(variables)
        super().build(variables)

    @tf.autograph.experimental.do_not_convert()
    def apply(self, grads: Sequence[Gradient], trainable_variables: Optional[Iterable[keras.Variable]] = None) -> None:
        """Averages the gradients over the ranks, and applies them.

        Args:
            grads: This rank's gradient of each variable.
            trainable_variables: The variables. None selects those that were passed to `build`.
        """
        variables = get_optimizer_targets(self) if trainable_variables is None else list(trainable_variables)
        if not self.built:
            self.build(variables)
        with replication.average_gradients(self, grads, variables) as means:
            self.inner_optimizer.apply(means, variables)

    def set_weights(self, weights: List[np.ndarray]) -> None:
        """Assigns the optimizer state, including that of the inner optimizer, which Keras's method would skip.

        Args:
            weights: One array for each element of `variables`.
        """
        outer_count = len(self._variables)
        super().set_weights(weights[:outer_count])
        self.inner_optimizer.set_weights(weights[outer_count:])

    @property
    def variables(self) -> List[keras.Variable]:
        """This optimizer's variables, followed by those of the inner optimizer."""
        return [*self._variables, *self.inner_optimizer.variables]

    @property
    def iterations(self) -> keras.Variable:
        """The inner optimizer's step count."""
        return self.inner_optimizer.iterations

    @property
    def learning_rate(self) -> TensorLike:
        """The inner optimizer's learning rate."""
        return self.inner_optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, learning_rate: TensorLike) -> None:
        self.inner_optimizer.learning_rate = learning_rate

    def get_config(self) -> Config:
        """Returns the optimizer's arguments in serializable form."""
        return {"optimizer": keras.saving.serialize_keras_object(self.inner_optimizer), "name": self.name}

    @classmethod
    def from_config(cls, config: Config, custom_objects: Optional[Dict[str, object]] = None) -> "DistributedOptimizer":
        """Returns a new optimizer.

        Args:
            config: A result of `get_config`.
            custom_objects: The custom classes that the inner optimizer needs, by name.
        """
        return cls(keras.saving.deserialize_keras_object(config["optimizer"], custom_objects), config["name"])
