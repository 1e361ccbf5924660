"""What a program does is read from its operations, wherever they are nested."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fisheral as fal
from fisheral.models.programs import Program


def program(f):
    return Program.of(jax.jit(f).trace(np.ones(4, "f"), 1))


def test_a_functions_name_is_not_taken_for_an_operation():
    def gather_convolution(x, i):
        return x * i

    def meanwhile(x, i):
        return x[i]

    assert not program(gather_convolution).convolves
    assert not program(gather_convolution).plainly_indexes
    assert program(meanwhile).plainly_indexes


def test_operations_count_inside_a_branch_and_not_if_they_are_unused():
    def smoothed(x):
        return jnp.convolve(x, x, "same")

    assert program(lambda x, i: jax.lax.cond(i > 0, smoothed, jnp.sin, x)).convolves
    assert not program(lambda x, i: (smoothed(x), x)[1]).convolves
    assert not program(
        lambda x, i: jax.lax.fori_loop(0, i, lambda k, s: s + x[k], 0.0)
    ).plainly_indexes


def test_a_clash_of_integer_types_does_not_lower_the_precision():
    def f(slope, x):
        return slope * x * jax.lax.cond(x > 0, lambda: jnp.int32(1), lambda: jnp.array(2, int))

    with pytest.raises(fal.InputError, match="int32"):
        fal.assume(f, 1.0).predict(np.ones(3))
