"""The numerics on NumPy arrays, with no kernel and no framework."""

import numpy as np
import pytest
from scipy import special

from mx_rec.numerics import initializers, optimizers, rounding
from mx_rec.numerics.math_ops import NumpyMathOps

OPS = NumpyMathOps()


def generate_noise(count):
    seed_halves = (np.full(count, half, np.uint32) for half in (0x89ABCDEF, 0x01234567))
    return initializers.generate_uniform_noise(OPS, np.arange(count, dtype=np.uint32), *seed_halves)


def apply_steps(config, row, gradients, learning_rate):
    row = np.float32([row])
    state = [np.float32([value]) for _, value in config.get_initial_state()]
    scalars = config.get_initial_scalars()
    for gradient in gradients:
        hyperparameters = np.float32(config.compute_hyperparameters(OPS, learning_rate, scalars))
        assert len(hyperparameters) == config.get_update_rule().hyperparameter_count
        (row, *state), _ = config.get_update_rule().apply_if_finite(
            OPS, row, np.float32([gradient]), state, hyperparameters
        )
        scalars = config.advance_scalars(scalars)
    return float(row[0])


@pytest.mark.parametrize(
    ("config", "gradients", "expected"),
    [
        (optimizers.GradientDescentConfig(weight_decay=0.5), [2], 1 - 0.1 * (2 + 0.5)),
        (optimizers.AdagradConfig(initial_accumulator_value=7), [3, 3], 1 - 0.1 * 3 / 4 - 0.1 * 3 / 5),
        # With bias correction, a constant gradient moves the row by the learning rate in every step.
        (optimizers.AdamConfig(), [5, 5, 5], 0.7),
        (optimizers.AdamWConfig(weight_decay=2), [5], 0.8 - 0.1),
        # linear = 3 - (5 - 4) / 0.1, and the row is (l1 * sign(linear) - linear) / (5 / 0.1).
        (optimizers.FtrlConfig(initial_accumulator_value=16, l1_regularization_strength=2), [3], 0.1),
        (optimizers.AdagradConfig(), [np.nan, np.inf, 1e16], 1),
    ],
)
def test_optimizer_steps_match_hand_calculation(config, gradients, expected):
    with np.errstate(invalid="ignore"):
        assert apply_steps(config, 1, gradients, 0.1) == pytest.approx(expected, abs=1e-5)


def test_uniform_noise_has_uniform_quantiles():
    noise = generate_noise(100_000)
    assert noise.dtype == np.float32 and np.abs(noise).max() < 1
    np.testing.assert_allclose(np.quantile(noise, np.linspace(0, 1, 11)), np.linspace(-1, 1, 11), atol=0.01)


def test_sample_normal_matches_inverse_error_function():
    noise = generate_noise(10_000)
    samples = initializers.sample_normal(OPS, noise, 1.0, 2.0, 1.0)
    np.testing.assert_allclose(samples, 1 + 2 * np.sqrt(2) * special.erfinv(np.float64(noise)), atol=1e-5)


@pytest.mark.parametrize("row_format", rounding.FLOAT16_FORMATS.values(), ids=repr)
def test_round_stochastically_gives_neighbours_with_unbiased_mean(row_format):
    step = row_format.relative_step
    values = np.full(100_000, 1 + 0.25 * step, np.float32)
    rounded = rounding.round_stochastically(OPS, values, generate_noise(values.size), step, row_format.min_binade)
    assert set(rounded.tolist()) == {1, 1 + step}
    assert np.mean(rounded > 1) == pytest.approx(0.25, abs=0.01)
