"""The optimizers whose update rules run in the tables' kernels. Each changes only the rows of the batch's keys.

Their defaults, validation and arithmetic are in `mx_rec.numerics.optimizers`. The class names and the order of the
parameters are those of Ascend mx_rec.
"""

import dataclasses
from typing import Any, ClassVar, List, Optional, Type

from mx_rec.common.validation import check_flag, check_number, check_unknown_keywords
from mx_rec.numerics.optimizers import (
    DEFAULT_LEARNING_RATE,
    AdagradConfig,
    AdamConfig,
    AdamWConfig,
    FtrlConfig,
    GradientDescentConfig,
    RowwiseAdagradConfig,
)
from mx_rec.tf.optimizers.base import LearningRate, SparseOptimizer, check_learning_rate
from mx_rec.tf.types import Variable, tf

_BY_ADDRESS_ADAGRAD_EPSILON = 1e-7  # Ascend mx_rec adds it inside the square root


class CustomizedGradientDescent(SparseOptimizer, tf.train.GradientDescentOptimizer):
    """Gradient descent: `w -= learning_rate * (g + weight_decay * w)`.

    Args:
        learning_rate: A number, a scalar tensor, or a callable that returns one.
        use_locking: Accepted as in TensorFlow's optimizer; updates of a table never overlap.
        name: The name scope of the update.
        use_fusion_optim: Accepted for Ascend mx_rec's scripts; it has no effect.
        weight_decay: From 0 to 1. None means 0.
    """

    def __init__(
        self,
        learning_rate: LearningRate,
        use_locking: bool = False,
        name: str = "GradientDescent",
        use_fusion_optim: bool = False,
        weight_decay: Optional[float] = None,
    ) -> None:
        check_flag("use_fusion_optim", use_fusion_optim)
        config = GradientDescentConfig() if weight_decay is None else GradientDescentConfig(weight_decay)
        learning_rate = check_learning_rate(learning_rate, config)
        super().__init__(learning_rate, check_flag("use_locking", use_locking), config=config, name=name)


class CustomizedGradientDescentByAddr(CustomizedGradientDescent):
    """Gradient descent with weight decay by default.

    Args:
        learning_rate: A number, a scalar tensor, or a callable that returns one.
        weight_decay: From 0 to 1. None means 0.
        use_locking: Accepted as in TensorFlow's optimizer; updates of a table never overlap.
        name: The name scope of the update.
    """

    def __init__(
        self,
        learning_rate: LearningRate,
        weight_decay: Optional[float] = 0.0001,
        use_locking: bool = False,
        name: str = "GradientDescentByAddr",
    ) -> None:
        super().__init__(learning_rate, use_locking, name, weight_decay=weight_decay)


class CustomizedAdagrad(SparseOptimizer, tf.train.AdagradOptimizer):
    """Adagrad: `a += g * g; w -= learning_rate * g / (sqrt(a) + epsilon)`.

    Args:
        learning_rate: A number, a scalar tensor, or a callable that returns one.
        initial_accumulator_value: The initial `a`. It may be 0 if `epsilon` is positive.
        use_locking: Accepted as in TensorFlow's optimizer; updates of a table never overlap.
        name: The name scope of the update.
        epsilon: Added to the denominator.
    """

    _config_class: ClassVar[Type[AdagradConfig]] = AdagradConfig

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT_LEARNING_RATE,
        initial_accumulator_value: float = AdagradConfig.initial_accumulator_value,
        use_locking: bool = False,
        name: str = "Adagrad",
        epsilon: float = AdagradConfig.epsilon,
    ) -> None:
        config = self._config_class(initial_accumulator_value, epsilon)
        learning_rate = check_learning_rate(learning_rate, config)
        super().__init__(learning_rate, use_locking=check_flag("use_locking", use_locking), config=config, name=name)
        # TensorFlow's constructor would reject 0. Its slots are used if a subclass overrides the update.
        self._initial_accumulator_value = config.initial_accumulator_value


class CustomizedAdagradByAddress(CustomizedAdagrad):
    """Adagrad with `w -= learning_rate * g / sqrt(a + 1e-7)`, computed by starting `a` that much higher.

    Args:
        learning_rate: A number, a scalar tensor, or a callable that returns one.
        initial_accumulator_value: The initial `a`.
        name: The name scope of the update.
    """

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT_LEARNING_RATE,
        initial_accumulator_value: float = AdagradConfig.initial_accumulator_value,
        name: str = "Adagrad",
    ) -> None:
        initial_value = check_number("initial_accumulator_value", initial_accumulator_value, 0)
        super().__init__(learning_rate, initial_value + _BY_ADDRESS_ADAGRAD_EPSILON, name=name)


class CustomizedRowwiseAdagrad(CustomizedAdagrad):
    """Adagrad with one accumulator per row: `a += mean(g * g); w -= learning_rate * g / (sqrt(a) + epsilon)`.

    Args:
        learning_rate: A number, a scalar tensor, or a callable that returns one.
        initial_accumulator_value: The initial `a`. It may be 0 if `epsilon` is positive.
        epsilon: Added to the denominator.
        name: The name scope of the update.
    """

    _config_class = RowwiseAdagradConfig

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT_LEARNING_RATE,
        initial_accumulator_value: float = RowwiseAdagradConfig.initial_accumulator_value,
        epsilon: float = RowwiseAdagradConfig.epsilon,
        name: str = "RowwiseAdagrad",
    ) -> None:
        super().__init__(learning_rate, initial_accumulator_value, name=name, epsilon=epsilon)


class CustomizedLazyAdam(SparseOptimizer, tf.train.AdamOptimizer):
    """Adam on the keys of the batch. Bias correction uses the optimizer's step count, in two dense variables.

    Args:
        learning_rate: A number, a scalar tensor, or a callable that returns one.
        beta1: The decay rate of the first moment, in [0, 1).
        beta2: The decay rate of the second moment, in [0, 1).
        epsilon: Added to the denominator. It is above 0 and at most 1.
        name: The name scope of the update and of the two variables.
        use_fusion_optim: Accepted for Ascend mx_rec's scripts; it has no effect.
    """

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT_LEARNING_RATE,
        beta1: float = AdamConfig.beta1,
        beta2: float = AdamConfig.beta2,
        epsilon: float = AdamConfig.epsilon,
        name: str = "LazyAdam",
        use_fusion_optim: bool = False,
    ) -> None:
        check_flag("use_fusion_optim", use_fusion_optim)
        config = self._create_config(beta1, beta2, epsilon)
        learning_rate = check_learning_rate(learning_rate, config)
        super().__init__(learning_rate, config.beta1, config.beta2, config.epsilon, config=config, name=name)

    def variables(self) -> List[Variable]:
        """Returns the powers of `beta1` and `beta2`. In a graph they exist once an update has been built."""
        return list(self._get_scalars().values())

    def _create_config(self, beta1: float, beta2: float, epsilon: float) -> AdamConfig:
        return AdamConfig(beta1, beta2, epsilon)

    def _read_learning_rate(self) -> LearningRate:
        return self._lr


class CustomizedLazyAdamByAddress(CustomizedLazyAdam):
    """Lazy Adam, under the name that by-address scripts use.

    Args:
        learning_rate: A number, a scalar tensor, or a callable that returns one.
        beta1: The decay rate of the first moment, in [0, 1).
        beta2: The decay rate of the second moment, in [0, 1).
        epsilon: Added to the denominator. It is above 0 and at most 1.
        name: The name scope of the update and of the optimizer's variables.
    """

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT_LEARNING_RATE,
        beta1: float = AdamConfig.beta1,
        beta2: float = AdamConfig.beta2,
        epsilon: float = AdamConfig.epsilon,
        name: str = "LazyAdamByAddress",
    ) -> None:
        super().__init__(learning_rate, beta1, beta2, epsilon, name)


class CustomizedAdamW(CustomizedLazyAdam):
    """Lazy Adam after `w -= learning_rate * weight_decay * w`. A row decays only in the steps that use it.

    Args:
        learning_rate: A number, a scalar tensor, or a callable that returns one.
        weight_decay: The coefficient of the decoupled weight decay.
        beta1: The decay rate of the first moment, in [0, 1).
        beta2: The decay rate of the second moment, in [0, 1).
        epsilon: Added to the denominator. It is above 0 and at most 1.
        name: The name scope of the update and of the optimizer's variables.
    """

    def __init__(
        self,
        learning_rate: LearningRate = DEFAULT_LEARNING_RATE,
        weight_decay: float = AdamWConfig.weight_decay,
        beta1: float = AdamWConfig.beta1,
        beta2: float = AdamWConfig.beta2,
        epsilon: float = AdamWConfig.epsilon,
        name: str = "AdamW",
    ) -> None:
        self._weight_decay = weight_decay
        super().__init__(learning_rate, beta1, beta2, epsilon, name)

    def _create_config(self, beta1: float, beta2: float, epsilon: float) -> AdamConfig:
        return AdamWConfig(beta1, beta2, epsilon, self._weight_decay)


class CustomizedFtrl(SparseOptimizer, tf.train.FtrlOptimizer):
    """FTRL-Proximal, with the arithmetic of `tf.train.FtrlOptimizer`.

    Args:
        learning_rate: A positive number, a scalar tensor, or a callable that returns one.
        use_locking: Accepted as in TensorFlow's optimizer; updates of a table never overlap.
        name: The name scope of the update.
        learning_rate_power: The exponent of the accumulator in the step size. It is at most 0.
        initial_accumulator_value: The initial sum of squared gradients.
        l1_regularization_strength: The coefficient of the L1 penalty.
        l2_regularization_strength: The coefficient of the L2 stabilization penalty.
        l2_shrinkage_regularization_strength: The coefficient of the L2 magnitude penalty.
        accum_name: Passed to TensorFlow's optimizer. The table's state has fixed names.
        linear_name: Passed to TensorFlow's optimizer. The table's state has fixed names.
        **unknown: Ignored with a warning, unless a name resembles a parameter.
    """

    def __init__(
        self,
        learning_rate: LearningRate,
        use_locking: bool = False,
        name: str = "Ftrl",
        *,
        learning_rate_power: float = FtrlConfig.learning_rate_power,
        initial_accumulator_value: float = FtrlConfig.initial_accumulator_value,
        l1_regularization_strength: float = FtrlConfig.l1_regularization_strength,
        l2_regularization_strength: float = FtrlConfig.l2_regularization_strength,
        l2_shrinkage_regularization_strength: float = FtrlConfig.l2_shrinkage_regularization_strength,
        accum_name: Optional[str] = None,
        linear_name: Optional[str] = None,
        **unknown: Any,
    ) -> None:
        check_unknown_keywords(CustomizedFtrl, unknown)
        config = FtrlConfig(
            learning_rate_power=learning_rate_power,
            initial_accumulator_value=initial_accumulator_value,
            l1_regularization_strength=l1_regularization_strength,
            l2_regularization_strength=l2_regularization_strength,
            l2_shrinkage_regularization_strength=l2_shrinkage_regularization_strength,
        )
        super().__init__(
            check_learning_rate(learning_rate, config),
            use_locking=check_flag("use_locking", use_locking),
            config=config,
            name=name,
            accum_name=accum_name,
            linear_name=linear_name,
            **dataclasses.asdict(config),  # the fields have the names of TensorFlow's parameters
        )
