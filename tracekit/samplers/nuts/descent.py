"""Bringing a starting point down from the posterior's steepest walls before warmup begins.

A random start can lie where the log density is -1e20, as it does under a log link. The draws and
gradients there say nothing about the posterior, and a metric learnt from them freezes the chain.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

MAX_GRADIENTS = 200
FIRST_STEP = 0.5
"""How far the steepest coordinate moves in the first step, on the unconstrained scale."""
MIN_FALL = 100
"""A step is taken only if it promises to lower the potential by this, plus 1 for each parameter.

NUTS makes smaller falls by itself, and following them would lead into the neck of a funnel.
"""

Potential = Callable[[jax.Array], jax.Array]


class Point(NamedTuple):
    """A flat position, with the potential (minus the log density) and its gradient there."""

    position: jax.Array
    potential: jax.Array
    gradient: jax.Array


def descend(potential: Potential, start: Point) -> Point:
    """Follow the gradient downhill while the slope is steep. A gentle start is left as it is."""
    min_fall = MIN_FALL + start.position.size

    def move(point: Point, step: jax.Array) -> jax.Array:
        return -step * (point.gradient / jnp.abs(point.gradient).max())

    def promised_fall(point: Point, step: jax.Array) -> jax.Array:
        return -(move(point, step) * point.gradient).sum()

    def is_steep(carry: tuple[Point, jax.Array, int]) -> jax.Array:
        point, step, count = carry
        return (promised_fall(point, step) > min_fall) & (count < MAX_GRADIENTS)

    def try_step(carry: tuple[Point, jax.Array, int]) -> tuple[Point, jax.Array, int]:
        point, step, count = carry
        position = point.position + move(point, step)
        tried = Point(position, *jax.value_and_grad(potential)(position))
        fall = point.potential - tried.potential
        is_lower = (fall > 0) & jnp.isfinite(fall) & jnp.isfinite(tried.gradient).all()
        # The step grows only on an even slope. Off a curved wall it would overshoot by far.
        growth = jnp.where(fall > 0.75 * promised_fall(point, step), 2, 1)
        step = jnp.where(is_lower, growth * step, step / 4)
        point = jax.tree.map(lambda new, old: jnp.where(is_lower, new, old), tried, point)
        return point, step, count + 1

    step = jnp.asarray(FIRST_STEP, start.position.dtype)
    return lax.while_loop(is_steep, try_step, (start, step, 0))[0]
