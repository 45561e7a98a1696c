"""The loss scale policies of `NPULossScaleOptimizer`."""

from mx_rec.common.validation import check_flag, check_integer, check_number
from mx_rec.tf.types import Operation, Tensor, Variable, tf


class FixedLossScaleManager:
    """A constant loss scale.

    Args:
        loss_scale: The scale, at least 1.
        enable_overflow_check: Whether a step with a non-finite gradient is skipped.
    """

    def __init__(self, loss_scale: float, enable_overflow_check: bool = True) -> None:
        self._loss_scale = check_number("loss_scale", loss_scale, 1)
        self.checks_overflow = check_flag("enable_overflow_check", enable_overflow_check)

    def get_loss_scale(self) -> Tensor:
        """Returns the scale as a scalar."""
        return tf.constant(self._loss_scale)

    def update_loss_scale(self, finite_grads: Tensor) -> Operation:
        """Returns a no-op.

        Args:
            finite_grads: Ignored.
        """
        return tf.no_op()


class ExponentialUpdateLossScaleManager:
    """A loss scale that increases after consecutive finite steps, and decreases, down to 1, after overflows.

    Args:
        init_loss_scale: The initial scale, at least 1.
        incr_every_n_steps: The number of consecutive finite steps after which the scale increases.
        decr_every_n_nan_or_inf: The number of steps with an overflow after which the scale decreases.
        incr_ratio: The factor of an increase.
        decr_ratio: The factor of a decrease.
    """

    checks_overflow = True

    def __init__(
        self,
        init_loss_scale: float,
        incr_every_n_steps: int,
        decr_every_n_nan_or_inf: int = 2,
        incr_ratio: float = 2,
        decr_ratio: float = 0.8,
    ) -> None:
        self._increase_interval = check_integer("incr_every_n_steps", incr_every_n_steps, 1)
        self._decrease_interval = check_integer("decr_every_n_nan_or_inf", decr_every_n_nan_or_inf, 1)
        self._increase_ratio = check_number("incr_ratio", incr_ratio, 1)
        self._decrease_ratio = check_number("decr_ratio", decr_ratio, 0, 1, "(]")
        initial_scale = check_number("init_loss_scale", init_loss_scale, 1)
        # Checkpoints store the names of these variables.
        self._loss_scale = tf.Variable(initial_scale, False, name="loss_scale", use_resource=True)
        self._finite_step_count = tf.Variable(0, False, name="good_steps", use_resource=True)
        self._overflow_step_count = tf.Variable(0, False, name="bad_steps", use_resource=True)

    def get_loss_scale(self) -> Variable:
        """Returns the variable that holds the scale."""
        return self._loss_scale

    def update_loss_scale(self, finite_grads: Tensor) -> Operation:
        """Returns an op that counts one step, and changes the scale if that is due.

        Args:
            finite_grads: A boolean scalar: whether all gradients of the step are finite.
        """
        scale = self._loss_scale.read_value()
        finite_count = tf.where(finite_grads, self._finite_step_count.read_value() + 1, 0)
        overflow_count = self._overflow_step_count.read_value()
        overflow_count = tf.where(finite_grads, overflow_count, overflow_count + 1)
        should_increase = finite_count >= self._increase_interval
        should_decrease = overflow_count >= self._decrease_interval
        increased_scale = scale * self._increase_ratio
        scale = tf.where(should_increase & tf.is_finite(increased_scale), increased_scale, scale)
        scale = tf.where(should_decrease, tf.maximum(scale * self._decrease_ratio, 1), scale)
        should_reset = should_increase | should_decrease
        return tf.group(
            self._loss_scale.assign(scale),
            self._finite_step_count.assign(tf.where(should_reset, 0, finite_count)),
            self._overflow_step_count.assign(tf.where(should_reset, 0, overflow_count)),
        )
