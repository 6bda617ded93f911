"""What a sampler or an analysis needs from a model, whichever library it is written in.

A *site* is a named quantity of the model. A *position* is a point of the unconstrained space in
which chains move: a dict with a real array for each continuous site, and integers for each discrete
one. *Values* are what the user sees at a position: the constrained latent sites and the others.

A `Model` describes its sites and data, and has up to five parts. A front end must write only the
`Density`. Every method that takes a `Call` can be traced by JAX, with the call's arrays as tracers.
"""

import abc
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from tracekit.errors import Failure, ModelError
from tracekit.format.fit import Kind
from tracekit.format.migrate import Support
from tracekit.models.arguments import Arguments, Call, PyTree
from tracekit.models.priors import Place

Shape: TypeAlias = tuple[int, ...]
Values: TypeAlias = dict[str, jax.Array]
HostValues: TypeAlias = dict[str, np.ndarray]

MAX_START_ATTEMPTS = 100  # as in NumPyro
_START_RADIUS = 2  # as in NumPyro and Stan
INVALID_PREFIX = "\0invalid "
_CHECK_JITTER = 0.1


@dataclass(frozen=True)
class Site:
    """What is known of a site without computing it."""

    kind: Kind
    shape: Shape | None
    """None if the value is not an array of numbers."""
    dims: tuple[str | None, ...] = ()
    """The name of each axis, where the model gives one."""
    value: PyTree = None
    """The site's data, or the value at which a "param" is held."""
    free_shape: Shape | None = None
    """The shape that a continuous site has in a position, if that may be another."""

    @property
    def position_shape(self) -> Shape:
        """The shape that a latent site has in a position."""
        return (self.shape if self.free_shape is None else self.free_shape) or ()


class Sites(dict[str, Site]):
    """A model's sites by name, in the model's order."""

    def names(self, *kinds: Kind) -> list[str]:
        """Return the names of the sites of these kinds."""
        return [name for name, site in self.items() if site.kind in kinds]

    def zero_position(self) -> Values:
        """Return the continuous sites of the position that is 0 everywhere."""
        return {name: jnp.zeros(self[name].position_shape) for name in self.names("continuous")}

    def position_shapes(self) -> PyTree:
        """Return the shapes of a position, with any discrete sites."""
        dtypes = {"continuous": jnp.result_type(float), "discrete": jnp.result_type(int)}
        return {
            name: jax.ShapeDtypeStruct(self[name].position_shape, dtypes[self[name].kind])
            for name in self.names("continuous", "discrete")
        }


class Start(NamedTuple):
    """A position, with the potential (minus the log density) and its gradient there.

    The gradient has only the continuous sites.
    """

    position: Values
    potential: jax.Array
    gradient: Values


class Density(abc.ABC):
    """A model at a position. The defaults suit one whose latent sites are unconstrained."""

    def __init__(self, sites: Sites) -> None:
        self.sites = sites

    @abc.abstractmethod
    def log_density(self, position: Values, call: Call) -> jax.Array:
        """Return the log density that the sampler targets, with the Jacobian of any transform."""

    @abc.abstractmethod
    def values(self, position: Values, call: Call, key: jax.Array) -> Values:
        """Return the values at a position. `key` draws the generated and the summed-out sites."""

    def position_of(self, latents: Values, call: Call) -> Values:
        """Return the position at which the latent sites have these values."""
        return latents

    def deterministics(
        self, names: Sequence[str], latents: Values, call: Call, key: jax.Array
    ) -> Values:
        """Return these deterministic sites, given the values of the latent ones."""
        values = self.values(self.position_of(latents, call), call, key)
        return {name: values[name] for name in names}

    def unused_elements(self, call: Call) -> Values:
        """Return, for some sites of a position, which of their elements are mere placeholders."""
        return {}

    def start_hint(self, initial_values: HostValues, seed: int, chain: int) -> PyTree:
        """Return the NumPy arrays that guide a chain's start. It is empty if there are none."""
        return initial_values

    def propose_start(self, key: jax.Array, hint: PyTree, call: Call) -> Values:
        """Return a position at which a chain might start."""
        zeros, unravel = ravel_pytree(self.sites.zero_position())
        flat = jax.random.uniform(key, zeros.shape, minval=-_START_RADIUS, maxval=_START_RADIUS)
        return {**unravel(flat), **hint}

    def find_start(self, key: jax.Array, hint: PyTree, call: Call, *, as_library: bool) -> Start:
        """Return the first proposal with a finite density and gradient, or else the last one.

        `as_library` asks for the very start that the model's library would choose with this key.
        """

        def attempt(search: tuple[int, jax.Array, Start]) -> tuple[int, jax.Array, Start]:
            key, own_key = jax.random.split(search[1])
            return search[0] + 1, key, start_at(self, self.propose_start(own_key, hint, call), call)

        def has_failed(search: tuple[int, jax.Array, Start]) -> jax.Array:
            return ~is_finite(search[2]) & (search[0] < MAX_START_ATTEMPTS)

        shapes = jax.eval_shape(lambda key: self.propose_start(key, hint, call), key)
        zeros = jax.tree.map(jnp.zeros_like, shapes)
        nothing_yet = Start(zeros, jnp.full((), np.nan), continuous_part(zeros))
        return jax.lax.while_loop(has_failed, attempt, (0, key, nothing_yet))[2]


def start_at(density: Density, position: Values, call: Call) -> Start:
    """Return a position with the potential and its gradient there."""
    evaluate = jax.value_and_grad(lambda moved: -density.log_density(position | moved, call))
    return Start(position, *evaluate(continuous_part(position)))


def continuous_part(position: Values) -> Values:
    """Return a position without its discrete sites."""
    return {n: v for n, v in position.items() if jnp.issubdtype(jnp.result_type(v), jnp.floating)}


def is_finite(start: Start) -> jax.Array:
    """Return whether a chain can start there."""
    return jnp.isfinite(ravel_pytree((start.potential, start.gradient))[0]).all()


class Inspector:
    """What the checks of the data and of the start examine, in order to name a site and a row.

    This class sees the density as one term with the given name. A front end that knows more
    overrides what it can.
    """

    def __init__(self, density: Density, term: str = "the model") -> None:
        self._density, self._term = density, term

    def terms(self, values: Values, call: Call) -> Values:
        """Return the terms of the log density by name. Probes keep a checksum of each."""
        return {self._term: self._density.log_density(values, call)}

    def prior_terms(self) -> dict[str, str]:
        """Return, for each latent whose prior is one of the `terms`, the name of that term."""
        return {}

    def elementwise_terms(self, values: Values, call: Call) -> Values:
        """Like `terms`, with no term summed."""
        return self.terms(values, call)

    def start_values(self, key: jax.Array, hint: PyTree, call: Call) -> Values:
        """Return a point at which a chain might start, in the form that `terms` takes."""
        return self._density.propose_start(key, hint, call)

    def random_terms(self, latents: Values, call: Call, key: jax.Array) -> Values:
        """Return the terms of the log density, with the sites that `latents` lacks at random."""
        start = self.start_values(key, self._density.start_hint({}, 0, 0), call)
        flat, unravel = ravel_pytree(start)
        jitter = jax.random.uniform(key, flat.shape, flat.dtype, maxval=_CHECK_JITTER)
        return self.elementwise_terms(unravel(flat + jitter) | latents, call)

    def intermediates(self, key: jax.Array, call: Call) -> PyTree:
        """Return all that a result could depend on, at a position that is drawn with `key`."""
        zeros = self._density.sites.zero_position()
        position = {name: jax.random.uniform(key, zeros[name].shape) for name in zeros}
        return self.terms(position, call), self._density.values(position, call, fixed_key())

    def outside_support(self, values: Values, call: Call) -> Values:
        """Return, by site, which of its values are outside its support."""
        return {name: ~jnp.isfinite(value) for name, value in values.items()}

    def observation_error(self, arguments: Arguments, names: Sequence[str]) -> ModelError | None:
        """Return the error for the first of these observed sites whose data are at fault."""
        return None

    def masks(self) -> HostValues:
        """Return, for each observed site that has a mask, which of its terms it leaves out."""
        return {}

    def exact_supports(self) -> dict[str, Support]:
        """Return the supports of the sites whose exact density replaces one that was clipped."""
        return {}

    def has_own_random_numbers(self) -> bool:
        """Return whether the model makes any from a fixed key. Each precision gives other ones."""
        return False

    def take_failures(self) -> Counter[Failure]:
        """Return how often the model has given NaN since the last call, by its own reason."""
        return Counter()


class Predictor(NamedTuple):
    """How to predict some sites at one draw of the latent sites."""

    compute: Callable[[Values, Call, jax.Array], Values]
    """Takes the latent values, the call and a random key."""
    simulate: Callable[[HostValues, np.random.SeedSequence], HostValues] | None = None
    """If given, it draws the predictions with NumPy from the parameters that `compute` returns."""
    terms: Callable[[Values, Call, jax.Array], Mapping[str, PyTree]] | None = None
    """What the checks of the data examine in place of `compute`, by site. It draws nothing."""


def invalid_key(site: str) -> str:
    """Return the name under which `Predictor.compute` may give a site's `first_invalid_row`."""
    return INVALID_PREFIX + site


def first_invalid_row(faults: Iterable[jax.Array]) -> jax.Array:
    """Return the first row at fault in the first of these arrays that has one, or else -1."""
    row = jnp.asarray(-1)
    for is_invalid in map(jnp.atleast_1d, faults):
        if is_invalid.size:
            rows = is_invalid.reshape(len(is_invalid), -1).any(1)
            row = jnp.where((row < 0) & rows.any(), rows.argmax(), row)
    return row


@dataclass(frozen=True)
class Redraws:
    """The latent values that a prediction takes neither from the trace alone nor from the prior."""

    is_stored: Mapping[str, np.ndarray] = field(default_factory=dict)
    """For each site that has new groups, which of its values the trace has. The rest are drawn."""
    given_data: Collection[str] = ()
    """The enumerated sites that are drawn given the data."""


class Replayer(Protocol):
    """The part of a model that tells its prior from its likelihood, and can draw from both."""

    def log_likelihoods(self, names: Sequence[str], latents: Values, call: Call) -> Values:
        """Return the log density of each value of these sites: a likelihood, or else a prior."""

    def predictor(
        self, names: Sequence[str], latents: Collection[str], redraws: Redraws
    ) -> Predictor:
        """Return what predicts these sites given `latents` or, with none, from the prior."""

    def shared_enumerated_sites(self, latents: Collection[str]) -> list[str]:
        """Return the enumerated sites of which one value bears on several predicted values."""


class Hierarchy(Protocol):
    """The part of a model with which warmup learns how far to centre its sites."""

    @property
    def sites(self) -> list[str]:
        """The latent sites with a `Prior` whose location or scale depends on other latents."""

    @property
    def plain_sites(self) -> list[str]:
        """The other latent arrays of independent real numbers, which the user may have scaled."""

    def log_density_without_priors(
        self, position: Values, call: Call, names: Collection[str], place: Place
    ) -> tuple[jax.Array, dict[str, PyTree]]:
        """Return the log density without the priors and Jacobians of some of all those sites.

        `names` are those in a position. `place` is called for each, in the model's order. Its notes
        are returned too, with those of a scan's steps stacked.
        """


class DiscreteStep(Protocol):
    """The part of a model that moves its discrete sites, between two transitions of NUTS."""

    @property
    def changes_density(self) -> bool:
        """False if all of them are summed out of the `Density`, which then ignores them."""

    def move(self, key: jax.Array, position: Values, call: Call) -> Values:
        """Return their next values, by a step that leaves the posterior unchanged."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Model:
    """A model together with its data, as a front end has loaded it."""

    library: str
    """The distribution that the model is written in, whose version is stored with a run."""
    call: Call
    data: Mapping[str, object]
    """The model's data by name, for the record of the fit."""
    density: Density
    own_inspector: Inspector | None = None
    replayer: Replayer | None = None
    hierarchy: Hierarchy | None = None
    discrete: DiscreteStep | None = None
    needs_cpu: bool = False
    """Whether its density calls a `NativeFunction`."""
    can_reject: bool = False
    """Whether a density of NaN is the model's way to rule a point out, as it is in Stan."""
    coords: Mapping[str, Sequence[object]] = field(default_factory=dict)
    """The labels that the model itself holds."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """The name of a latent site, by its name in the user's model, where those differ."""
    position_names: Mapping[str, str] | None = None
    """The name in a position of each latent site, if some have a hidden site for that."""
    own_likelihoods: Collection[str] = ()
    """The values that are log likelihoods, and so are stored in that group."""
    source_hash: str | None = None
    """What identifies a model that JAX cannot see into."""

    @property
    def sites(self) -> Sites:
        """The sites. The model of a kernel that has only a `potential_fn` has none."""
        return self.density.sites

    @property
    def inspector(self) -> Inspector:
        """The front end's own, or else the one that sees the density as a whole."""
        return self.own_inspector or Inspector(self.density)

    def names(self, *kinds: Kind) -> list[str]:
        """Return the names of the sites of these kinds, in the model's order."""
        return self.sites.names(*kinds)

    @property
    def latents(self) -> list[str]:
        """The names of the stored values from which all others follow."""
        return list(self.position_names or self.names("continuous", "discrete"))

    @property
    def hidden(self) -> set[str]:
        """The sites that the user never named, such as "scale_log__". They are not stored."""
        return {own for name, own in (self.position_names or {}).items() if own != name}

    @property
    def dimension(self) -> int:
        """The number of scalars in the continuous sites."""
        return sum(math.prod(self.sites[name].shape or ()) for name in self.names("continuous"))

    def position_name(self, latent: str) -> str:
        """Return the name that a latent site has in a position."""
        return self.position_names[latent] if self.position_names else latent


def fixed_key() -> jax.Array:
    """Return the key for all but the chains, so that no compiled program depends on the seed."""
    return jax.random.key(0)


def seed_words(seed: int) -> np.ndarray:
    """Split a 64-bit seed into two words, which JAX accepts in any precision."""
    return np.array([seed % 2**32, seed >> 32], np.uint32)


def seeded_key(words: np.ndarray | jax.Array) -> jax.Array:
    """Return the random key for the result of `seed_words`."""
    return jax.random.fold_in(jax.random.key(words[0]), words[1])
