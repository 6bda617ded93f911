"""Which elements of a discrete site a term depends on, against trying each element."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tracekit.models.discrete.programs import elements_reached

TABLE = np.random.default_rng(0).normal(size=(6, 6))
ORDER = np.array([3, 3, 0, 5, 1, 2])


def as_index(values):
    return (100 * abs(values)).astype(int) % 6


# Each takes six numbers and a continuous site, and returns six numbers.
SEPARATE = [
    lambda v, x: jnp.sin(v) + x,
    lambda v, x: jnp.where(v > x, jax.nn.softplus(v), v**2),
    lambda v, x: v[::-1],
    lambda v, x: v[ORDER],
    lambda v, x: v.reshape(2, 3).T.ravel(),
    lambda v, x: jnp.pad(v[1:], (0, 1)),
    lambda v, x: jnp.asarray(TABLE)[as_index(v)].sum(axis=1),
    lambda v, x: (v[:, None] * TABLE)[np.arange(6), as_index(v)],
    lambda v, x: jnp.zeros(6).at[np.array([4, 1])].set(v[:2]),
]
JOINING = [
    lambda v, x: v + jnp.roll(v, 1),
    lambda v, x: v.reshape(3, 2).max(axis=1).repeat(2),
    lambda v, x: jnp.zeros(6).at[ORDER].add(v),
    lambda v, x: jnp.zeros(6).at[as_index(v)].add(1),
    lambda v, x: v[as_index(v)],
    lambda v, x: v[as_index(x + np.arange(6) / 100)],
    lambda v, x: (v * TABLE)[np.arange(6), as_index(v)],
    lambda v, x: TABLE @ v,
    lambda v, x: jnp.cumsum(v),
    lambda v, x: jax.lax.scan(lambda total, each: (total + each, total), x, v)[1],
]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(SEPARATE + JOINING), min_size=1, max_size=3), st.integers(0, 99))
def test_no_dependence_is_missed_and_separate_elements_stay_separate(steps, seed):
    def terms(position):
        values = position["z"] / 7
        for step in steps:
            values = step(values, position["x"])
        return {"term": values, "other": position["x"]}

    random = np.random.default_rng(seed)
    z, x = jnp.asarray(random.integers(9, size=6)), jnp.asarray(random.normal())
    ((first, last),) = elements_reached(terms, {"x": x, "z": z}, "z").values()
    before = terms({"x": x, "z": z})["term"]
    for element in range(6):
        has_changed = terms({"x": x, "z": z.at[element].add(3)})["term"] != before
        assert not (has_changed & ((element < first) | (element > last))).any()
    if set(steps) <= set(SEPARATE):
        np.testing.assert_array_equal(first, last)
