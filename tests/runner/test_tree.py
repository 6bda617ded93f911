"""The parts of the tree that stand in for something plainer, each beside that."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from tracekit.models import compiling
from tracekit.samplers.nuts import tree, u_turns
from tracekit.samplers.nuts.descent import Point
from tracekit.samplers.nuts.integrator import Leaf

DEPTH = 6


def stans_pairs(first, last):
    """Yield the pairs of leaves that Stan's recursion tests in building a subtree."""
    if first < last:
        middle = (first + last) // 2
        yield from stans_pairs(first, middle)
        yield from stans_pairs(middle + 1, last)
        yield from {(first, last), (first, middle + 1), (middle, last)}


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_each_leaf_is_tested_with_those_that_stan_tests_it_with(monkeypatch, platform):
    monkeypatch.setattr(compiling, "target_platform", lambda: platform)
    numbers = jnp.arange(2**DEPTH)

    def turns_if_only_this_leaf_faces_back(earlier_number):
        def add(earlier, number):
            momentum = jnp.where(number == earlier_number, -1.0, 1.0)[None]
            leaf = Leaf(Point(-0.5 * number[None], 0.0, None), momentum, 0.0)
            earlier = u_turns.remember(earlier, -0.5, (number, leaf))
            return earlier, u_turns.turns(earlier, number)

        return jax.lax.scan(add, u_turns.no_leaves(1, DEPTH), numbers)[1]

    turns = jax.jit(jax.vmap(turns_if_only_this_leaf_faces_back))(numbers)
    in_subtree, with_tree = (set(map(tuple, np.argwhere(np.triu(t, 1)).tolist())) for t in turns)
    expected = set(stans_pairs(0, 2**DEPTH - 1))
    assert with_tree == {(a, b) for a, b in expected if a.bit_length() < b.bit_length()}
    assert in_subtree == expected - with_tree


def test_a_transitions_chances_are_uniform_and_independent():
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), jnp.arange(50_000))

    def chances(key):
        seed = jax.random.key_data(key)
        own = [tree._chance(seed, purpose, jnp.arange(16)) for purpose in range(3)]
        return jnp.concatenate([*own, jax.scipy.stats.norm.cdf(jax.random.normal(key, (4,)))])

    found = np.asarray(jax.jit(jax.vmap(chances))(keys), float)
    assert min(stats.kstest(column, "uniform").pvalue for column in found.T) > 1e-3 / 52
    cells, pairs = (8 * found).astype(int), np.transpose(np.triu_indices(52, 1))
    counts = [np.bincount(8 * cells[:, a] + cells[:, b], minlength=64) for a, b in pairs]
    assert stats.chisquare(counts, axis=1).pvalue.min() > 1e-3 / len(pairs)
