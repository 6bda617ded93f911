"""Sums that tracekit compiles in its own way, wherever in a model or its gradient they occur."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tracekit.models.arguments import PyTree

_MAX_TERMS_IN_FLOAT32 = 4096
"""Adding so many terms in turn loses no more than a digit to adding them pairwise."""
_MIN_SIZE_TO_STORE = 512

_NOT_FINITE = 2**15  # This stands for an exponent, and is above that of any float.
_FLAG_BITS = 32


def sum_on_cpu(terms: jax.Array, *, axes: Sequence[int], **options: PyTree) -> jax.Array:
    """Sum over some axes in the one loop that also computes the terms.

    By default XLA stores the terms and adds them pairwise, which takes three times as long. Here a
    long sum in float32 keeps its accuracy by being added up in float64.
    """
    if not jnp.issubdtype(terms.dtype, jnp.floating):
        return _sum(terms, axes, options)
    is_strided = math.prod(terms.shape[max(axes, default=terms.ndim) + 1 :]) > 1
    if is_strided and terms.size >= _MIN_SIZE_TO_STORE:
        # That loop gets no vector instructions, so the terms are better computed before it.
        terms = lax.optimization_barrier(terms)
    is_long = math.prod(terms.shape[axis] for axis in axes) > _MAX_TERMS_IN_FLOAT32
    if terms.dtype.itemsize >= 8 or (terms.dtype.itemsize == 4 and not is_long):
        return _sum(terms, axes, options)
    with jax.enable_x64(True):
        return _sum(terms.astype("float64"), axes, options).astype(terms.dtype)


def product_on_cpu(left: jax.Array, right: jax.Array, **options: PyTree) -> jax.Array:
    """Multiply matrices. XLA makes a sum of an inner product, so that needs the same care."""
    (summed, _), (batched, _) = options["dimension_numbers"]
    terms, batches = (math.prod(left.shape[axis] for axis in axes) for axes in (summed, batched))
    is_inner = left.size == right.size == terms * batches
    is_float32 = left.dtype == right.dtype == "float32"
    multiply: Callable[..., jax.Array] = lax.dot_general_p.bind
    if not (is_inner and is_float32 and terms > _MAX_TERMS_IN_FLOAT32):
        return multiply(left, right, **options)
    dtype = options["preferred_element_type"] or left.dtype
    with jax.enable_x64(True):
        wide = (each.astype("float64") for each in (left, right))
        return multiply(*wide, **options | {"preferred_element_type": None}).astype(dtype)


def _sum(terms: jax.Array, axes: Sequence[int], options: PyTree) -> jax.Array:
    total: jax.Array = lax.reduce_sum_p.bind(terms, axes=axes, **options)
    return total


def scatter_add_in_any_order(
    operand: jax.Array, indices: jax.Array, terms: jax.Array, **options: PyTree
) -> jax.Array:
    """Add terms at indices, as the gradient of `a[group]` does, whatever order they land in.

    A GPU's atomic additions of floats round differently each time, and XLA's remedy is to sort all
    terms at each call. But integers add exactly. So each sum's terms become 64-bit integers, in a
    unit that the largest of them decides. Among 100,000 terms, that one keeps 45 bits.
    """
    numbers = options["dimension_numbers"]
    flags = {name: options[name] for name in ("indices_are_sorted", "unique_indices", "mode")}

    def add(to: jax.Array, values: jax.Array) -> jax.Array:
        return lax.scatter_add(to, indices, values, numbers, **flags)

    # An axis over which the chains are vectorized adds nothing to the length of a sum.
    batches = math.prod(indices.shape[axis] for axis in numbers.scatter_indices_batching_dims)
    longest = math.prod(indices.shape[:-1]) // max(batches, 1)
    if terms.dtype not in ("float32", "float64") or flags["unique_indices"] or longest <= 1:
        return add(operand, terms)
    with jax.enable_x64(True):
        bits, wide = 62 - longest.bit_length(), terms.astype("float64")
        least = jnp.full(operand.shape, bits + np.finfo("float64").minexp, "int32")
        exponents = jnp.where(jnp.isfinite(wide), _exponent(wide), _NOT_FINITE)
        largest = lax.scatter_max(least, indices, exponents, numbers, **flags)
        # The factor is 0 for a sum with a term that is not finite. Such terms are then counted.
        factor = jnp.where(largest == _NOT_FINITE, 0, _power_of_two(bits - largest))
        (factors,) = jax.linear_transpose(lambda each: add(jnp.zeros_like(factor), each), wide)(
            factor
        )
        counts = (~(wide < np.inf)).astype("int64") + (
            (~(wide > -np.inf)).astype("int64") << _FLAG_BITS
        )
        whole = jnp.where(factors == 0, counts, jnp.rint(wide * factors).astype("int64"))
        total = add(jnp.zeros(operand.shape, "int64"), whole)
        infinite = jnp.where(total % 2**_FLAG_BITS, np.inf, 0) - jnp.where(
            total >> _FLAG_BITS, np.inf, 0
        )
        return operand + jnp.where(factor == 0, infinite, total / factor).astype(operand.dtype)


def _exponent(values: jax.Array) -> jax.Array:
    """Return, for each finite float64, an `n` for which its size is below `2**n`."""
    return ((lax.bitcast_convert_type(values, np.int64) >> 52) & 0x7FF).astype("int32") - 1022


def _power_of_two(exponents: jax.Array) -> jax.Array:
    """Return exact powers, as float64."""
    return lax.bitcast_convert_type((exponents.astype("int64") + 1023) << 52, np.float64)
