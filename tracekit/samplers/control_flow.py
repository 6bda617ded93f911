"""Branching on traced conditions, for states that are trees of arrays."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

T = TypeVar("T")


def choose(condition: jax.Array, if_true: T, if_false: T) -> T:
    """Choose between two trees of arrays."""
    chosen: T = jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
    return chosen


def when(condition: jax.Array, change: Callable[[T], T], state: T) -> T:
    """Return `change(state)` if the condition holds, and otherwise the state.

    This is a loop that runs at most once. `lax.cond` would copy the state even to leave it alone.
    But XLA compiles a small loop on one core, so keep the change short.
    """
    return lax.while_loop(
        lambda carry: carry[0],
        lambda carry: (jnp.zeros_like(condition), change(carry[1])),
        (condition, state),
    )[1]
