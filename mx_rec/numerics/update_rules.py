"""Each optimizer's arithmetic on one key, as `apply(ops, row, gradient, *state, *hyperparameters)`.

A function returns the new row, followed by the new state. It uses only operators and `ops`, so the CPU kernels and the
device ops are generated from it. The order of its operations is the order that runs.
"""

from typing import Callable, List, NamedTuple, Sequence, Tuple

from mx_rec.numerics.math_ops import MathOps, Vector

OptimizerState = Tuple[Tuple[str, float], ...]  # the name and the initial value of each state vector
_Vectors = Tuple[Vector, ...]

_MAX_SQUARED_GRADIENT = 1e30  # an accumulator must be able to sum many of these


def _apply_gradient_descent(
    ops: MathOps, row: Vector, gradient: Vector, learning_rate: Vector, weight_decay: Vector
) -> _Vectors:
    return (row - learning_rate * (gradient + weight_decay * row),)


def _apply_adagrad(
    ops: MathOps, row: Vector, gradient: Vector, accumulator: Vector, learning_rate: Vector, epsilon: Vector
) -> _Vectors:
    squares = gradient * gradient
    return _apply_rowwise_adagrad(ops, row, gradient, accumulator, squares, learning_rate, epsilon)


def _apply_rowwise_adagrad(
    ops: MathOps,
    row: Vector,
    gradient: Vector,
    accumulator: Vector,
    mean_square: Vector,
    learning_rate: Vector,
    epsilon: Vector,
) -> _Vectors:
    accumulator = accumulator + mean_square
    return row - learning_rate * gradient / (ops.sqrt(accumulator) + epsilon), accumulator


def _apply_adam(
    ops: MathOps, row: Vector, gradient: Vector, momentum: Vector, velocity: Vector, *hyperparameters: Vector
) -> _Vectors:
    corrected_learning_rate, beta1, beta2, epsilon = hyperparameters
    momentum = beta1 * momentum + (1.0 - beta1) * gradient
    velocity = beta2 * velocity + (1.0 - beta2) * (gradient * gradient)
    return row - corrected_learning_rate * momentum / (ops.sqrt(velocity) + epsilon), momentum, velocity


def _apply_adamw(
    ops: MathOps, row: Vector, gradient: Vector, momentum: Vector, velocity: Vector, *hyperparameters: Vector
) -> _Vectors:
    decay, *adam_hyperparameters = hyperparameters
    return _apply_adam(ops, row - decay * row, gradient, momentum, velocity, *adam_hyperparameters)


def _build_ftrl(uses_square_root: bool) -> Callable[..., _Vectors]:
    def apply_ftrl(
        ops: MathOps, row: Vector, gradient: Vector, accumulator: Vector, linear: Vector, *hyperparameters: Vector
    ) -> _Vectors:
        inverse_learning_rate, exponent, l1, l2, l2_shrinkage = hyperparameters
        new_accumulator = accumulator + gradient * gradient
        if uses_square_root:
            old_power = ops.sqrt(accumulator)
            new_power = ops.sqrt(new_accumulator)
            # This equals new_power - old_power, without the cancellation.
            increase = gradient * gradient / (new_power + old_power + 1e-30)
        else:
            old_power = ops.pow(accumulator, exponent)
            new_power = ops.pow(new_accumulator, exponent)
            increase = new_power - old_power
        linear = linear + (gradient + 2.0 * l2_shrinkage * row - increase * inverse_learning_rate * row)
        excess = ops.minimum(ops.maximum(linear, 0.0 - l1), l1) - linear
        return excess / (new_power * inverse_learning_rate + 2.0 * l2 + 1e-30), new_accumulator, linear

    return apply_ftrl


def _apply_assignment(ops: MathOps, row: Vector, value: Vector) -> _Vectors:
    return (value,)


class UpdateRule(NamedTuple):
    """An optimizer's arithmetic, and the shape of its arguments.

    Attributes:
        name: Identifies the rule.
        apply: The arithmetic.
        state_names: The names of its state vectors, which checkpoints store.
        hyperparameter_count: How many scalars follow the state.
        is_rowwise: Whether the state is one value per row. The gradient's mean square then follows it.
    """

    name: str
    apply: Callable[..., _Vectors]
    state_names: Tuple[str, ...]
    hyperparameter_count: int
    is_rowwise: bool = False

    def apply_if_finite(
        self, ops: MathOps, row: Vector, gradient: Vector, state: Sequence[Vector], hyperparameters: Sequence[Vector]
    ) -> Tuple[List[Vector], Vector]:
        """Applies the rule, but keeps the values whose gradient is NaN or at least 1e15 in magnitude.

        Returns:
            The new row and state, and the mask of the values that were updated.
        """
        is_finite = (state[-1] if self.is_rowwise else gradient * gradient) < _MAX_SQUARED_GRADIENT
        results = self.apply(ops, row, gradient, *state, *hyperparameters)
        return [ops.where(is_finite, new, old) for new, old in zip(results, (row, *state))], is_finite


GRADIENT_DESCENT = UpdateRule("gradient_descent", _apply_gradient_descent, (), 2)
ADAGRAD = UpdateRule("adagrad", _apply_adagrad, ("accumulator",), 2)
LAZY_ADAM = UpdateRule("lazy_adam", _apply_adam, ("momentum", "velocity"), 4)
LAZY_ADAMW = UpdateRule("lazy_adamw", _apply_adamw, LAZY_ADAM.state_names, 5)
ROWWISE_ADAGRAD = UpdateRule("rowwise_adagrad", _apply_rowwise_adagrad, ("rowwise_accumulator",), 2, is_rowwise=True)
FTRL = UpdateRule("ftrl", _build_ftrl(uses_square_root=True), ("accum", "linear"), 5)
FTRL_ANY_POWER = UpdateRule("ftrl_any_power", _build_ftrl(uses_square_root=False), ("accum", "linear"), 5)
ASSIGN = UpdateRule("assign", _apply_assignment, (), 0)

# The update kernel selects a rule by its index here.
UPDATE_RULES = (GRADIENT_DESCENT, ADAGRAD, LAZY_ADAM, LAZY_ADAMW, ROWWISE_ADAGRAD, FTRL, FTRL_ANY_POWER, ASSIGN)
# A table recognizes row-wise state by its name, which is all that a checkpoint stores about it.
ROWWISE_STATE_NAMES = tuple(name for rule in UPDATE_RULES if rule.is_rowwise for name in rule.state_names)
