"""`core.criterion` against plain algebra, and its derivatives against differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fisheral as fal
from tests.support.models import linear


def saturating(w, x):
    return jnp.tanh(x @ w / 4)


def kernel(a, b):
    return jnp.exp(-((a[:, None] - b[None]) ** 2).sum(axis=2) / 2)


def assert_gradient_matches_differences(value, arguments, rng):
    """Along a random direction for each argument, by central differences."""
    value_and_gradient = jax.jit(jax.value_and_grad(value))
    for i, gradient in enumerate(value_and_gradient(arguments)[1]):
        direction = rng.normal(size=gradient.shape)
        shifted = (arguments[i] + step * direction for step in (-1e-5, 1e-5))
        low, high = (
            value_and_gradient([*arguments[:i], a, *arguments[i + 1 :]])[0] for a in shifted
        )
        assert_allclose(np.vdot(gradient, direction), (high - low) / 2e-5, rtol=1e-5)
    return value_and_gradient(arguments)[0]


@pytest.mark.parametrize("size", [3, 30])
@pytest.mark.parametrize("name", ["D", "Ds", "A", "I"])
def test_value_and_gradient_with_no_labels(strict, name, size, rng):
    w, points = rng.normal(size=size), rng.normal(size=(2, size))
    x, weights = rng.normal(size=(2 * size, size)), rng.uniform(0.5, 2, 2 * size)
    source, rule = fal.assume(saturating, w), {"A": fal.AOptimal(), "I": fal.IOptimal(points)}
    rule, target = rule.get(name, fal.DOptimal()), [0, 2] if name == "Ds" else None

    def gradients(x):
        return x / 4 / np.cosh(x @ w / 4)[:, None] ** 2

    covariance = np.linalg.inv(gradients(x).T * weights / 1.25 @ gradients(x))
    expected = {
        "D": np.linalg.slogdet(covariance)[1],
        "Ds": np.linalg.slogdet(covariance[np.ix_([0, 2], [0, 2])])[1],
        "A": np.trace(covariance),
        "I": np.trace(gradients(points) @ covariance @ gradients(points).T) / 2,
    }[name]

    def value(design):
        return fal.core.criterion(source, design[0], rule, target, 0.5, design[1])

    assert_allclose(assert_gradient_matches_differences(value, [x, weights], rng), expected)


@pytest.mark.parametrize("name", ["D", "I"])
def test_value_and_gradient_for_a_gaussian_process(strict, name, rng):
    (known, x, points), weights = rng.normal(size=(3, 6, 2)), rng.uniform(0.5, 2, 6)
    source = fal.gaussian_process(kernel, known, np.ones(6), scatter=0.3)
    rule = fal.DOptimal() if name == "D" else fal.IOptimal(points)

    def value(design):
        return fal.core.criterion(source, design[0], rule, weights=design[1])

    both, noise = np.vstack([known, x]), 0.09 / np.append(np.ones(6), weights)
    labels, cross = (
        np.asarray(kernel(both, both)) + np.diag(noise),
        np.asarray(kernel(both, points)),
    )
    expected = 1 - (cross * np.linalg.solve(labels, cross)).sum(axis=0).mean()
    if name == "D":
        determinants = np.linalg.slogdet(labels)[1] - np.linalg.slogdet(labels[:6, :6])[1]
        expected = np.log(noise[6:]).sum() - determinants
    assert_allclose(assert_gradient_matches_differences(value, [x, weights], rng), expected)


def test_the_gradient_at_a_weight_of_zero_is_the_sensitivity_function(strict, rng):
    x, weights = rng.normal(size=(12, 6)), np.repeat([1.0, 0.0], [8, 4])
    source = fal.assume(linear, np.ones(6))
    gradient = jax.jit(jax.grad(lambda w: fal.core.criterion(source, x, fal.DOptimal(), weights=w)))
    assert_allclose(-gradient(weights), (x @ np.linalg.inv(x[:8].T @ x[:8]) * x).sum(axis=1))


def test_a_singular_design_is_finite_only_for_what_it_determines(strict):
    source, x = fal.assume(linear, np.ones(3)), np.array([[2.0, 0, 0], [0, 1, 1], [0, 2, 2]])

    @jax.jit
    def values(x):
        targets = [None, 1, 0, lambda w: jnp.stack([w[0], w[1] + w[2]])]
        return [fal.core.criterion(source, x, fal.DOptimal(), target) for target in targets]

    assert_allclose(values(x), [np.inf, np.inf, -np.log(4), -np.log(20)])


def test_a_posterior_averages_its_draws(strict, rng):
    draws, x = rng.normal(size=(16, 2)), rng.normal(size=(5, 2))
    source = fal.Posterior.from_draws(saturating, draws, fal.Gaussian(0.1))
    rows = x[None] / 0.4 / np.cosh(draws @ x.T / 4)[..., None] ** 2
    covariances = np.linalg.inv(np.linalg.inv(np.cov(draws.T)) + rows.mT @ rows)
    value = jax.jit(lambda x: fal.core.criterion(source, x, fal.AOptimal()))(x)
    assert_allclose(value, np.trace(covariances, axis1=1, axis2=2).mean())


def test_bad_arguments_are_named():
    source = fal.assume(linear, np.ones(3))
    with pytest.raises(fal.InputError, match="CoreSet has no criterion"):
        fal.core.criterion(source, np.eye(3), fal.CoreSet())
    with pytest.raises(fal.InputError, match=r"weights has the shape \(2,\), but x has 3 rows"):
        fal.core.criterion(source, np.eye(3), fal.DOptimal(), weights=np.ones(2))


def test_a_row_that_is_not_a_number_matters_only_if_it_has_weight():
    source, x = fal.assume(linear, np.ones(2)), np.array([[2.0, 0], [0, 1], [np.nan, 1]])
    value = jax.jit(lambda w: fal.core.criterion(source, x, fal.DOptimal(), weights=w))
    assert_allclose(value(np.array([1.0, 1, 0])), -np.log(4), rtol=1e-6)
    assert np.isnan(value(np.ones(3)))


@pytest.mark.parametrize(
    "x", [[0.0, 1.0], pd.DataFrame({"t": [0.0, 1.0]}), {"t": np.ones(2), "u": np.ones(3)}, {}]
)
def test_a_table_that_is_not_arrays_of_one_length_is_refused(x):
    guess = fal.assume(lambda p, row: p * row["t"], 1.0, fal.Gaussian(1.0))
    with pytest.raises(fal.InputError, match="x must be an array or a pytree of equally long"):
        fal.core.criterion(guess, x, fal.AOptimal())
    with pytest.raises(fal.InputError, match="pool must be an array"):
        fal.core.greedy(guess, x, 1, fal.AOptimal())
