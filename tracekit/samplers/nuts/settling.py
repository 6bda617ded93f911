"""Judging whether a warmup whose length was left open has settled, or must be made longer.

Just before the metric becomes final, the last quarter of the planned length is compared with the
quarter before it. The chain has settled if its log density has stopped drifting, and its trees
have stopped getting smaller.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from tracekit.samplers.states import stored_as

_MAX_DRIFT = 1.0
"""In standard deviations of the log density. A healthy chain drifts by about a third of this."""
_MAX_DRIFT_OF_ONE = 3.0
"""Vectorized chains are judged by their mean, unless one of them drifts by this much."""
_MIN_SIZE_RATIO = 0.7
"""Trees that have shrunk to less than this share of their size may shrink further."""


@stored_as(length="length", draws="count", mean="mean", squares="squares", leaves="leaves")
class Plan(NamedTuple):
    """How long a chain's warmup is to be, with running sums over the two quarters."""

    length: Array
    draws: Array
    mean: Array
    squares: Array
    """The mean of the potential, and the summed squared deviations from it."""
    leaves: Array


def new_plan(length: int, dtype: np.dtype) -> Plan:
    """Return the plan of a warmup with this length, before any evidence."""
    return Plan(jnp.asarray(length, int), *jnp.zeros((4, 2), dtype))


def add_iteration(plan: Plan, until_judged: Array, potential: Array, leaves: Array) -> Plan:
    """Add an iteration to the quarter that it is in, given how many follow before the judgement."""
    is_in = until_judged // (plan.length // 4) == 1 - jnp.arange(2)
    draws, deviation = plan.draws + is_in, jnp.where(is_in, potential - plan.mean, 0)
    mean = plan.mean + deviation / jnp.maximum(draws, 1)
    squares = plan.squares + deviation * (potential - mean)
    return Plan(plan.length, draws, mean, squares, plan.leaves + is_in * leaves)


def has_settled(plan: Plan) -> bool:
    """Judge a chain, or a batch of vectorized chains as one."""
    draws, mean, squares, leaves = (np.asarray(each).reshape(-1, 2) for each in plan[1:])
    with np.errstate(all="ignore"):
        drift = abs(mean[:, 1] - mean[:, 0]) / np.sqrt(squares[:, 1] / draws[:, 1])
    is_level = leaves[:, 1].sum() >= _MIN_SIZE_RATIO * leaves[:, 0].sum()
    return bool(is_level and drift.mean() <= _MAX_DRIFT and drift.max() <= _MAX_DRIFT_OF_ONE)
