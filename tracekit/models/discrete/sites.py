"""Summing a discrete site out of the density, and drawing it given all the other sites.

Elements of a site that share no term of the density are independent given the rest. So one
evaluation of the terms tries a new value in each of them, and they are drawn together.
"""

import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tracekit.models.arguments import Call
from tracekit.models.discrete.programs import Terms, elements_reached, with_defined_gradient
from tracekit.models.interface import Values

UNBOUNDED = 2**30
"""This stands for no bound. A step beyond it still fits in 32 bits."""

_FEW_VALUES = 32
"""So many values of a site are always tried all at once, however large the model."""
_MAX_TERMS_TO_SUM = 2**17  # for each gradient, over all values of a site
_MAX_TERMS_TO_TRY = 2**22  # for each draw
_LOG_WINDOWS = 4, 21
"""A slice begins with a window of 2 to a random power in this range, so it needs no tuning."""


class Support(NamedTuple):
    """The bounds within which a site lies, whatever the other sites are. They have its shape."""

    low: np.ndarray
    high: np.ndarray
    keeps_sum: bool = False
    """Whether its last axis has a fixed sum, as that of a multinomial has."""


class DiscreteSites:
    """Implements `DiscreteStep`, and sums out each site for which that is cheap.

    Args:
        terms: The model's terms.
        position: The shapes of what `terms` takes.
        without_gradient: The terms that JAX cannot differentiate, and so cannot sum over.
    """

    def __init__(
        self,
        terms: Terms,
        position: Values,
        supports: Mapping[str, Support],
        without_gradient: Collection[str],
    ) -> None:
        self._terms, self._names = terms, list(supports)
        self._summed: list[_Site] = []
        self._stepped: list[_Site] = []
        taken = set(without_gradient)
        sites = [_Site(name, supports[name], terms, position) for name in supports]
        # Two sums over one term would multiply. A site with many elements gains the most.
        for site in sorted(sites, key=lambda site: -site.rows):
            is_cheap = site.colours == 1 and site.can_try_all(_MAX_TERMS_TO_SUM)
            is_summed = is_cheap and taken.isdisjoint(site.first)
            (self._summed if is_summed else self._stepped).append(site)
            taken.update(site.first if is_summed else ())
        self.changes_density = bool(self._stepped)

    def log_density(self, terms: Terms, position: Values) -> jax.Array:
        """Add up these terms, which may be fewer than the model's, with some sites summed out.

        The position need not have those sites.
        """
        terms = with_defined_gradient(terms, self._names)
        position = position | {site.name: jnp.asarray(site.support.low) for site in self._summed}
        found, total = terms(position), jnp.zeros(())
        for site in self._summed:
            total += jax.nn.logsumexp(site.table(terms, position, colour=0), axis=0).sum()
            found = {name: found[name] for name in found if name not in site.first}
        return sum(map(jnp.sum, found.values()), total)

    def move(self, key: jax.Array, position: Values, call: Call) -> Values:
        """The summed sites come first, as their values date from before the last step of NUTS."""
        for number, site in enumerate([*self._summed, *self._stepped]):
            moved = site.move(jax.random.fold_in(key, number), self._terms, position)
            position = position | {site.name: moved}
        return {name: position[name] for name in self._names}


class _Site:
    """A site as `rows` that each move as a whole: single elements, unless they have a fixed sum.

    Row i has the *colour* `i % colours`. No element of a term depends on two rows of one colour.
    """

    def __init__(self, name: str, support: Support, terms: Terms, position: Values) -> None:
        self.name, self.support = name, support
        self._width = support.low.shape[-1] if support.keeps_sum else 1
        self.rows = support.low.size // self._width
        reached = elements_reached(terms, position, name)
        self.first = {term: first.ravel() // self._width for term, (first, _) in reached.items()}
        """The first row on which each element of a term depends."""
        spans = (last // self._width - first // self._width for first, last in reached.values())
        self.colours = 1 + max(int(span.max(initial=0)) for span in spans)
        self._together = math.ceil(self.rows / self.colours)
        self._values = int((support.high - support.low).max(initial=0)) + 1

    def can_try_all(self, limit: int) -> bool:
        """Return whether all values can be tried at once, within so many elements of terms."""
        cost = self._values * sum(first.size for first in self.first.values())
        return not self.support.keeps_sum and (self._values <= _FEW_VALUES or cost <= limit)

    def table(self, terms: Terms, position: Values, colour: jax.Array | int) -> jax.Array:
        """Return the log density of each value, from the lowest, in each row of a colour."""
        low, high = (self._take(bound, colour) for bound in self.support[:2])

        def at(offset: jax.Array) -> jax.Array:
            found = self._density(terms, position, colour, jnp.minimum(low + offset, high))
            return jnp.where((low + offset <= high)[:, 0], found, -jnp.inf)

        return jax.vmap(at)(jnp.arange(self._values))

    def move(self, key: jax.Array, terms: Terms, position: Values) -> jax.Array:
        """Update each row once, by a step that leaves its conditional distribution unchanged."""
        step = self._draw if self.can_try_all(_MAX_TERMS_TO_TRY) else self._slice

        def update(number: jax.Array, value: jax.Array) -> jax.Array:
            now, colour = position | {self.name: value}, number % self.colours
            rows = step(jax.random.fold_in(key, number), terms, now, colour)
            return self._put(value, colour, rows)

        moved: jax.Array = lax.fori_loop(0, self.colours * self._width, update, position[self.name])
        return moved

    def _draw(self, key: jax.Array, terms: Terms, position: Values, colour: jax.Array) -> jax.Array:
        """Draw the rows of a colour from their exact conditional distribution."""
        table = self.table(terms, position, colour)
        below = jnp.cumsum(jnp.exp(table - table.max(axis=0)), axis=0)
        level = (1 - jax.random.uniform(key, below.shape[1:])) * below[-1]
        return self._take(self.support.low, colour) + (below < level).sum(axis=0)[:, None]

    def _slice(
        self, key: jax.Array, terms: Terms, position: Values, colour: jax.Array
    ) -> jax.Array:
        """Move the rows of a colour along a line. With a fixed sum, one entry gives to another."""
        key, pair_key = jax.random.split(key)
        rows, direction = self._take(position[self.name], colour), jnp.ones(1, int)
        if self.support.keeps_sum:
            places = jax.random.permutation(pair_key, self._width)
            direction = 1 * (places == 0) - (places == self._width - 1)
        ends = jnp.stack([direction * (self._take(b, colour) - rows) for b in self.support[:2]])
        lowest = jnp.where(direction == 0, -UNBOUNDED, ends.min(axis=0)).max(axis=1)
        highest = jnp.where(direction == 0, UNBOUNDED, ends.max(axis=0)).min(axis=1)
        density = partial(self._density, terms, position, colour)
        distance = _slice_step(
            key, lambda t: density(rows + t[:, None] * direction), lowest, highest
        )
        return rows + distance[:, None] * direction

    def _density(
        self, terms: Terms, position: Values, colour: jax.Array | int, rows: jax.Array
    ) -> jax.Array:
        """Return each row's share of the log density, if those of a colour had these values."""
        found = terms(position | {self.name: self._put(position[self.name], colour, rows)})
        total = jnp.zeros(self._together)
        for name, first in self.first.items():
            # A term that depends on no row of this colour is a constant, which any row may take.
            total += self._add_by_row(jnp.ravel(found[name]), first, colour)
        return jnp.where(jnp.isnan(total), -jnp.inf, total)

    def _add_by_row(self, term: jax.Array, first: np.ndarray, colour: jax.Array | int) -> jax.Array:
        count = self._together
        in_order = np.arange(count).repeat(term.size // count)
        if count == 1 or (self.colours == 1 and np.array_equal(first, in_order)):
            return term.reshape(count, -1).sum(axis=1)
        row = first + (colour - first) % self.colours
        return jax.ops.segment_sum(term, jnp.minimum(row // self.colours, count - 1), count)

    def _take(self, array: jax.Array | np.ndarray, colour: jax.Array | int) -> jax.Array:
        rows = jnp.asarray(array).reshape(self.rows, self._width)
        return rows if self.colours == 1 else rows.at[self._places(colour)].get(mode="clip")

    def _put(self, value: jax.Array, colour: jax.Array | int, rows: jax.Array) -> jax.Array:
        if self.colours > 1:
            old = value.reshape(self.rows, self._width)
            rows = old.at[self._places(colour)].set(rows, mode="drop")
        return rows.reshape(value.shape)

    def _places(self, colour: jax.Array | int) -> jax.Array:
        return colour + self.colours * jnp.arange(self._together)


def _slice_step(
    key: jax.Array,
    log_density: Callable[[jax.Array], jax.Array],
    lowest: jax.Array,
    highest: jax.Array,
) -> jax.Array:
    """Move independent integers away from 0 by slice sampling with shrinkage (Neal, 2003)."""
    key, size_key, place_key, level_key = jax.random.split(key, 4)
    window = 1 << jax.random.randint(size_key, (), *_LOG_WINDOWS)
    left = -jax.random.randint(place_key, lowest.shape, 0, window)
    level = log_density(0 * left) - jax.random.exponential(level_key, left.shape)

    def shrink(search: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        key, own_key = jax.random.split(search[0])
        left, right = search[1:]
        tried = jax.random.randint(own_key, left.shape, left, right + 1)
        is_taken = (log_density(tried) > level) | (tried == 0) | (left == right)
        left = jnp.where(is_taken, tried, jnp.where(tried < 0, tried + 1, left))
        right = jnp.where(is_taken, tried, jnp.where(tried > 0, tried - 1, right))
        return key, left, right

    first: tuple[jax.Array, ...] = (
        key,
        jnp.maximum(left, lowest),
        jnp.minimum(left + window - 1, highest),
    )
    return lax.while_loop(lambda search: (search[1] < search[2]).any(), shrink, first)[1]
