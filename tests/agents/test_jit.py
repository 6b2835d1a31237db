"""Traced code computes what the same formulas do in torch."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ppo_gym.agents.control.compiled import tracing
from ppo_gym.agents.control.compiled.jit import Floats, Int, kernel
from ppo_gym.agents.control.compiled.tracing import LANE, LANES, at_most, loop


def elementwise(function):
    @kernel
    def apply(x: Floats, y: Floats, count: Int):
        for first in loop(count, LANES):
            rows = at_most(first + LANE, count - 1)
            y[rows] = function(x[rows])

    def on(x):
        y = torch.full((len(x) + 1,), 7.0)
        apply(x, y, len(x))
        assert y[-1] == 7
        return y[:-1]

    return on


@pytest.mark.parametrize(("name", "largest"), [("exp", 80), ("expm1", 29), ("tanh", 1e30)])
def test_functions_are_right_to_a_few_bits(name, largest):
    sizes = torch.logspace(-20, math.log10(largest), 20_001)
    x = torch.cat([sizes, -sizes, torch.zeros(1)])
    exact = getattr(torch, name)(x.double())
    found = elementwise(getattr(tracing, name))(x)
    torch.testing.assert_close(found.double(), exact, rtol=5e-7, atol=0)


@pytest.mark.parametrize("name", ["exp", "tanh"])
def test_what_is_not_finite_comes_out_as_in_torch(name):
    x = torch.tensor([math.nan, math.inf, -math.inf, 100, -1e30])
    found = elementwise(getattr(tracing, name))(x)
    torch.testing.assert_close(found, getattr(torch, name)(x), equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize("x", [torch.zeros(4).double(), torch.zeros(8)[::2]])
def test_a_tensor_that_a_kernel_would_misread_is_refused(x):
    with pytest.raises(TypeError, match="contiguous tensor"):
        elementwise(tracing.sqrt)(x)


def test_python_s_own_if_cannot_depend_on_a_traced_number():
    with pytest.raises(TypeError, match="not known until the kernel runs"):
        elementwise(lambda x: x if x > 0 else -x)(torch.zeros(3))


def test_threads_can_compile_at_the_same_time():
    functions = [elementwise(lambda x, k=k: k * x) for k in range(4)]
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda f: f(torch.ones(1)).item(), 2 * functions)
    assert list(results) == [0, 1, 2, 3] * 2
