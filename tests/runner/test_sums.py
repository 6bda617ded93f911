"""The sums that tracekit compiles in its own way are at least as right as XLA's."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tracekit.models import compiling
from tracekit.models.compiling import compile_loops, compile_program

ROWS, GROUPS = 24, 4


@pytest.mark.parametrize(("shape", "axis"), [((10**6,), 0), ((10**5, 3), 0), ((2, 4096), 1)])
def test_a_long_sum_in_float32_keeps_its_digits(shape, axis):
    terms = np.random.default_rng(0).uniform(1, 2, shape).astype("float32")
    (program,) = compile_loops([jax.jit(lambda x: x.sum(axis)).trace(terms)])
    assert program(terms).dtype == "float32"
    np.testing.assert_allclose(program(terms), terms.sum(axis, dtype=float), rtol=5e-7)


@pytest.mark.parametrize("shape", [(4 * 10**6,), (2, 2 * 10**6)])
def test_so_does_an_inner_product(shape):
    terms = np.random.default_rng(0).uniform(1, 2, shape).astype("float32")
    (program,) = compile_loops([jax.jit(lambda x: jnp.vecdot(x, x)).trace(terms)])
    np.testing.assert_allclose(program(terms), (terms.astype(float) ** 2).sum(-1), rtol=2e-7)


def as_on_a_gpu(function, *inputs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiling, "target_platform", lambda: "gpu")
        return compile_program(jax.jit(function).trace(*inputs))


@functools.cache
def sums_by_group(dtype):
    add = functools.partial(jax.ops.segment_sum, num_segments=GROUPS)
    return as_on_a_gpu(add, np.zeros(ROWS, dtype), np.zeros(ROWS, "int32"))


NOT_FINITE = st.sampled_from([math.inf, -math.inf, math.nan])
TERMS = st.builds(math.ldexp, st.floats(-1, 1, width=16), st.integers(-80, 80))


@given(
    terms=arrays(float, ROWS, elements=TERMS) | arrays(float, ROWS, elements=TERMS | NOT_FINITE),
    groups=arrays("int32", ROWS, elements=st.integers(0, GROUPS)),  # The last is out of range.
    order=st.permutations(range(ROWS)),
    dtype=st.sampled_from(["float32", "float64"]),
    scale=st.sampled_from([1, 1e-250, 1e250]),
)
def test_a_sum_by_group_is_right_and_the_same_in_any_order(terms, groups, order, dtype, scale):
    terms = (terms * scale if dtype == "float64" else terms).astype(dtype)
    with jax.enable_x64(dtype == "float64"):
        found = np.asarray(sums_by_group(dtype)(terms, groups))
        np.testing.assert_array_equal(sums_by_group(dtype)(terms[order], groups[order]), found)
    for group, total in enumerate(found):
        own = terms[groups == group].tolist()
        if not math.isfinite(sum(own)):
            np.testing.assert_equal(total, sum(own))
        else:
            rounding = np.finfo(dtype).eps * sum(map(abs, own))
            assert abs(float(total) - math.fsum(own)) <= 2 * rounding


def test_so_is_the_gradient_of_an_index_in_vectorized_chains():
    rng = np.random.default_rng(0)
    effects, index = rng.normal(size=(3, GROUPS, 2)), rng.integers(-GROUPS, GROUPS, (3, 5000))
    gradient = jax.grad(lambda a, own, shared: jnp.sin(a[own] * a[shared, :1]).sum())
    with jax.enable_x64(True):
        each_chain, inputs = jax.vmap(gradient, (0, 0, None)), (effects, index, index[0] // 2)
        program = as_on_a_gpu(each_chain, *inputs)
        np.testing.assert_allclose(program(*inputs), each_chain(*inputs), rtol=1e-11)
    assert "s64[3,4,2]" in program.compiled.as_text()
