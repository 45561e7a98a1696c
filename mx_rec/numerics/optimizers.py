"""Each optimizer's settings, their defaults and limits, and the hyperparameters that its update rule takes.

The learning rate is not among the settings, because every front end has its own schedules for it.
"""

import abc
import dataclasses
import math
from typing import ClassVar, Dict, Mapping, Tuple

from mx_rec.common.validation import MIN_NORMAL_FLOAT32, check_number, make_argument_error
from mx_rec.numerics import update_rules
from mx_rec.numerics.math_ops import MathOps, Vector
from mx_rec.numerics.update_rules import OptimizerState, UpdateRule

DEFAULT_LEARNING_RATE = 0.001

Scalars = Mapping[str, Vector]  # state that all keys share, by the name under which front ends save it
_Hyperparameters = Tuple[Vector, ...]


class OptimizerConfig(abc.ABC):
    """What a front end needs to run an optimizer. Subclasses are frozen dataclasses that validate their fields."""

    _learning_rate_interval: ClassVar[str] = "[]"

    @abc.abstractmethod
    def get_update_rule(self) -> UpdateRule:
        """Returns the arithmetic that updates one key."""

    @abc.abstractmethod
    def compute_hyperparameters(self, ops: MathOps, learning_rate: Vector, scalars: Scalars) -> _Hyperparameters:
        """Returns the rule's hyperparameters for one step, each a Python number or a scalar `Vector`.

        Args:
            ops: Computes on `learning_rate` and `scalars`.
            learning_rate: This step's, as a float32 scalar.
            scalars: The current values of `get_initial_scalars`.
        """

    def get_initial_state(self) -> OptimizerState:
        """Returns the name and the initial value of each state vector of a key. They start at 0 by default."""
        return tuple((name, 0.0) for name in self.get_update_rule().state_names)

    def get_initial_scalars(self) -> Dict[str, float]:
        """Returns the initial values of the state that all keys share. The front end stores and saves it."""
        return {}

    def advance_scalars(self, scalars: Scalars) -> Dict[str, Vector]:
        """Returns the values that `scalars` have after one more step."""
        return {}

    @classmethod
    def check_learning_rate(cls, learning_rate: object) -> float:
        """Returns a constant `learning_rate` as a float, or raises ValueError."""
        return check_number("learning_rate", learning_rate, 0, math.inf, cls._learning_rate_interval)

    def _check_field(self, name: str, low: float, high: float = math.inf, interval: str = "[]") -> None:
        object.__setattr__(self, name, check_number(name, getattr(self, name), low, high, interval))


@dataclasses.dataclass(frozen=True)
class GradientDescentConfig(OptimizerConfig):
    """`w -= learning_rate * (g + weight_decay * w)`"""

    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        self._check_field("weight_decay", 0, 1)

    def get_update_rule(self) -> UpdateRule:
        return update_rules.GRADIENT_DESCENT

    def compute_hyperparameters(self, ops: MathOps, learning_rate: Vector, scalars: Scalars) -> _Hyperparameters:
        return learning_rate, self.weight_decay


@dataclasses.dataclass(frozen=True)
class AdagradConfig(OptimizerConfig):
    """`a += g * g; w -= learning_rate * g / (sqrt(a) + epsilon)`"""

    initial_accumulator_value: float = 0.9
    epsilon: float = 0.0

    def __post_init__(self) -> None:
        self._check_field("epsilon", 0)
        self._check_field("initial_accumulator_value", 0)
        if max(self.initial_accumulator_value, self.epsilon) < MIN_NORMAL_FLOAT32:
            allowed = "above 0 unless epsilon is"
            raise make_argument_error("initial_accumulator_value", self.initial_accumulator_value, allowed)

    def get_update_rule(self) -> UpdateRule:
        return update_rules.ADAGRAD

    def get_initial_state(self) -> OptimizerState:
        return ((self.get_update_rule().state_names[0], self.initial_accumulator_value),)

    def compute_hyperparameters(self, ops: MathOps, learning_rate: Vector, scalars: Scalars) -> _Hyperparameters:
        return learning_rate, self.epsilon


@dataclasses.dataclass(frozen=True)
class RowwiseAdagradConfig(AdagradConfig):
    """`a += mean(g * g); w -= learning_rate * g / (sqrt(a) + epsilon)`, with one accumulator per row."""

    def get_update_rule(self) -> UpdateRule:
        return update_rules.ROWWISE_ADAGRAD


@dataclasses.dataclass(frozen=True)
class AdamConfig(OptimizerConfig):
    """Adam on the keys of the batch. Bias correction uses the optimizer's step count, not the key's."""

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    def __post_init__(self) -> None:
        self._check_field("beta1", 0, 1, "[)")
        self._check_field("beta2", 0, 1, "[)")
        self._check_field("epsilon", MIN_NORMAL_FLOAT32, 1)

    def get_update_rule(self) -> UpdateRule:
        return update_rules.LAZY_ADAM

    def get_initial_scalars(self) -> Dict[str, float]:
        return {"beta1_power": self.beta1, "beta2_power": self.beta2}

    def advance_scalars(self, scalars: Scalars) -> Dict[str, Vector]:
        return {name: scalars[name] * beta for name, beta in self.get_initial_scalars().items()}

    def compute_hyperparameters(self, ops: MathOps, learning_rate: Vector, scalars: Scalars) -> _Hyperparameters:
        corrected_learning_rate = learning_rate * ops.sqrt(1 - scalars["beta2_power"]) / (1 - scalars["beta1_power"])
        return corrected_learning_rate, self.beta1, self.beta2, self.epsilon


@dataclasses.dataclass(frozen=True)
class AdamWConfig(AdamConfig):
    """Adam after `w -= learning_rate * weight_decay * w`. A row decays only in the steps that use it."""

    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        self._check_field("weight_decay", 0)
        super().__post_init__()

    def get_update_rule(self) -> UpdateRule:
        return update_rules.LAZY_ADAMW

    def compute_hyperparameters(self, ops: MathOps, learning_rate: Vector, scalars: Scalars) -> _Hyperparameters:
        return (learning_rate * self.weight_decay, *super().compute_hyperparameters(ops, learning_rate, scalars))


@dataclasses.dataclass(frozen=True)
class FtrlConfig(OptimizerConfig):
    """FTRL-Proximal, with the arithmetic of `tf.train.FtrlOptimizer`."""

    _learning_rate_interval: ClassVar[str] = "(]"

    learning_rate_power: float = -0.5
    initial_accumulator_value: float = 0.1
    l1_regularization_strength: float = 0.0
    l2_regularization_strength: float = 0.0
    l2_shrinkage_regularization_strength: float = 0.0

    def __post_init__(self) -> None:
        self._check_field("learning_rate_power", -math.inf, 0)
        self._check_field("initial_accumulator_value", 0)
        self._check_field("l1_regularization_strength", 0)
        self._check_field("l2_regularization_strength", 0)
        self._check_field("l2_shrinkage_regularization_strength", 0)

    def get_update_rule(self) -> UpdateRule:
        return update_rules.FTRL if self.learning_rate_power == -0.5 else update_rules.FTRL_ANY_POWER

    def get_initial_state(self) -> OptimizerState:
        return tuple(zip(self.get_update_rule().state_names, (self.initial_accumulator_value, 0.0)))

    def compute_hyperparameters(self, ops: MathOps, learning_rate: Vector, scalars: Scalars) -> _Hyperparameters:
        return (
            1 / learning_rate,
            -self.learning_rate_power,
            self.l1_regularization_strength,
            self.l2_regularization_strength,
            self.l2_shrinkage_regularization_strength,
        )
