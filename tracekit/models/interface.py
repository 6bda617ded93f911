"""What a sampler or an analysis needs from a model, whichever library it is written in.

A *site* is a named quantity of the model. A *position* is a point of the unconstrained space in
which chains move: a dict with a real array for each continuous site. *Values* are what the user
sees at a position, which are the constrained latent sites and the deterministic ones.

Every method that takes a `Call` can be traced by JAX, with the call's arrays as tracers.
"""

import abc
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from tracekit.errors import InputError, ModelError
from tracekit.format.fit import Kind
from tracekit.format.migrate import Support
from tracekit.models.priors import Place
from tracekit.validation import describe, suggestion

if TYPE_CHECKING:
    from tracekit.models.arguments import Arguments

PyTree: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
Values: TypeAlias = dict[str, jax.Array]
HostValues: TypeAlias = dict[str, np.ndarray]

MAX_START_ATTEMPTS = 100  # as in NumPyro
INVALID_PREFIX = "\0invalid "
_CHECK_JITTER = 0.1


class Call(NamedTuple):
    """The arguments that a model is called with."""

    args: Sequence[object]
    kwargs: Mapping[str, object]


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
    """The shape that a NumPyro model's continuous site has in a position."""


class Start(NamedTuple):
    """A position, with the potential (minus the log density) and its gradient there."""

    position: Values
    potential: jax.Array
    gradient: Values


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


class Model(abc.ABC):
    """A model together with its data.

    A front end sets `library` and `sites`, and implements the abstract methods. The defaults of the
    others suit a plain density over unconstrained arrays, which has no observed sites.
    """

    library: str
    """The distribution that the model is written in, whose version is stored with a run."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.sites: dict[str, Site] = {}
        self.hidden: Collection[str] = ()
        """The sites that the user never named. They are not stored."""
        self.coords: Mapping[str, Sequence[object]] = {}
        """The labels that the model itself holds."""
        self.renamed: Mapping[str, str] = {}
        """The name of a latent site, by its name in the user's model, where those differ."""

    def names(self, *kinds: Kind) -> list[str]:
        """Return the names of the sites of these kinds, in the model's order."""
        return [name for name, site in self.sites.items() if site.kind in kinds]

    @property
    def latents(self) -> list[str]:
        """The names of the stored values from which all others follow."""
        return self.names("continuous", "discrete")

    @property
    def dimension(self) -> int:
        """The number of scalars in the continuous sites."""
        return sum(int(np.prod(self.sites[name].shape or ())) for name in self.names("continuous"))

    def position_name(self, latent: str) -> str:
        """Return the name that a latent site has in a position."""
        return latent

    @abc.abstractmethod
    def data(self) -> dict[str, object]:
        """Return the model's data by name, for the record of the fit."""

    # The density

    @abc.abstractmethod
    def values(self, position: Values, call: Call, key: jax.Array) -> Values:
        """Return the values at a position. `key` draws any sites that the density sums out."""

    def position_of(self, latents: Values, call: Call) -> Values:
        """Return the position at which the latent sites have these values."""
        return latents

    def masks(self) -> HostValues:
        """Return, for each observed site that has a mask, which of its terms it leaves out."""
        return {}

    @abc.abstractmethod
    def log_density_terms(
        self, values: Values, call: Call, names: Sequence[str] | None = None
    ) -> Values:
        """Return the terms of the log density by name: all, or those of some observed sites."""

    def elementwise_terms(self, values: Values, call: Call) -> Values:
        """Like `log_density_terms`, with no term summed."""
        return self.log_density_terms(values, call)

    def log_density(self, position: Values, call: Call) -> jax.Array:
        """Return the log density that the sampler targets, with the Jacobian of any transform."""
        return sum(map(jnp.sum, self.log_density_terms(position, call).values()), jnp.zeros(()))

    def exact_supports(self) -> dict[str, Support]:
        """Return the supports of the sites whose exact density replaces one that was clipped."""
        return {}

    # Learning the centring

    @functools.cached_property
    def hierarchical_sites(self) -> dict[str, str]:
        """The sites that have a `Prior` whose location or scale depends on other latents.

        Each key is the name that the user knows, and its value is the name in a position.
        """
        return {}

    def log_density_without_priors(
        self, position: Values, call: Call, names: Collection[str], place: Place
    ) -> jax.Array:
        """Return the log density without the priors and Jacobians of some hierarchical sites.

        `place` is called for each of them, in the model's order, and gives its unconstrained value.
        """
        return self.log_density(position, call)

    # Starting a chain

    def check_initial_values(self, given: Mapping[str, ArrayLike]) -> HostValues:
        """Return one chain's `initial_values` in their sites' shapes, or raise `InputError`."""
        for name in given:
            if name not in self.latents:
                raise InputError(
                    f"initial_values names {name!r}, which is not a latent site. "
                    f"{suggestion(name, self.latents)}"
                )
        return {name: initial_array(name, given[name], self.sites[name].shape) for name in given}

    def start_hint(self, initial_values: HostValues, seed: int, chain: int) -> PyTree:
        """Return the NumPy arrays that guide a chain's start. It is empty if there are none."""
        return initial_values

    def propose_start(self, key: jax.Array, hint: PyTree, call: Call) -> Values:
        """Return one candidate for a start, in the form that `log_density_terms` takes."""
        return dict(hint)

    def find_start(self, key: jax.Array, hint: PyTree, call: Call) -> Start:
        """Return the first candidate with a finite density and gradient, or else the last one."""
        return self._search(key, lambda key: self.propose_start(key, hint, call), call)

    def quick_start(self, key: jax.Array, hint: PyTree, call: Call) -> Start:
        """Like `find_start`, for a sampler that need not start where the model's library would."""
        return self.find_start(key, hint, call)

    def _search(self, key: jax.Array, propose: Callable[[jax.Array], Values], call: Call) -> Start:
        def attempt(search: tuple[int, jax.Array, Start]) -> tuple[int, jax.Array, Start]:
            key, own_key = jax.random.split(search[1])
            position = propose(own_key)
            evaluate = jax.value_and_grad(lambda position: -self.log_density(position, call))
            return search[0] + 1, key, Start(position, *evaluate(position))

        def has_failed(search: tuple[int, jax.Array, Start]) -> jax.Array:
            numbers, _ = ravel_pytree((search[2].potential, search[2].gradient))
            return ~jnp.isfinite(numbers).all() & (search[0] < MAX_START_ATTEMPTS)

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(propose, key))
        nothing_yet = Start(zeros, jnp.full((), np.nan), zeros)
        return jax.lax.while_loop(has_failed, attempt, (0, key, nothing_yet))[2]

    # Evaluating the model at stored draws

    def log_likelihoods(self, names: Sequence[str], latents: Values, call: Call) -> Values:
        """Return the log density of each value of these sites: a likelihood, or else a prior."""
        return {}

    def deterministics(
        self, names: Sequence[str], latents: Values, call: Call, key: jax.Array
    ) -> Values:
        """Return these deterministic sites. `key` draws any sites that the density sums out."""
        values = self.values(latents, call, key)
        return {name: values[name] for name in names}

    def require_priors(self) -> None:
        """Raise unless each latent site has a distribution of its own."""
        raise ModelError(
            "A LogDensity does not tell its prior from its likelihood. "
            "Pass a NumPyro or a PyMC model."
        )

    def prior_predictor(self, names: Sequence[str]) -> Predictor:
        """Return what draws these sites from the prior."""
        return self.predictor(names, ())

    def predictor(self, names: Sequence[str], latents: Collection[str]) -> Predictor:
        """Return what predicts these sites, given draws of the sites in `latents`."""
        return Predictor(functools.partial(self.deterministics, names))

    def redrawing_predictor(self, names: Sequence[str], redraws: Redraws) -> Predictor:
        """Like `predictor`, for a prediction that has some `Redraws`."""
        raise ModelError(
            "new_groups needs a NumPyro model. Give the new groups a variable of their own."
        )

    def shared_enumerated_sites(self, latents: Collection[str]) -> list[str]:
        """Return the enumerated sites of which one value bears on several predicted values."""
        return []

    # What the checks of the data and of the start examine

    def observation_error(self, arguments: "Arguments", names: Sequence[str]) -> ModelError | None:
        """Return the error for the first of these observed sites whose data are at fault."""
        return None

    def random_terms(self, latents: Values, call: Call, key: jax.Array) -> Values:
        """Return the terms of the log density, with the sites that `latents` lacks at random."""
        start = self.propose_start(key, self.start_hint({}, 0, 0), call)
        flat, unravel = ravel_pytree(start)
        jitter = jax.random.uniform(key, flat.shape, flat.dtype, maxval=_CHECK_JITTER)
        return self.elementwise_terms(unravel(flat + jitter) | latents, call)

    def has_own_random_numbers(self) -> bool:
        """Return whether the model makes any from a fixed key. Each precision gives other ones."""
        return False

    def intermediates(self, key: jax.Array, call: Call) -> PyTree:
        """Return all that a result could depend on, at a position that is drawn with `key`."""
        zeros = self._zero_position()
        return self._evaluate({n: jax.random.uniform(key, zeros[n].shape) for n in zeros}, call)

    def outside_support(self, values: Values, call: Call) -> Values:
        """Return, by site, which of its values are outside its support."""
        return {name: ~jnp.isfinite(value) for name, value in values.items()}

    def _zero_position(self) -> Values:
        return {name: jnp.zeros(self.sites[name].shape) for name in self.names("continuous")}

    def _evaluate(self, position: Values, call: Call) -> tuple[Values, Values]:
        return self.log_density_terms(position, call), self.values(position, call, fixed_key())


def initial_array(name: str, value: ArrayLike, shape: Shape | None) -> np.ndarray:
    """Return an initial value as floats, broadcast to `shape` if that is given."""
    try:
        array = np.asarray(value, jnp.result_type(float))
        return array if shape is None else np.broadcast_to(array, shape)
    except (TypeError, ValueError) as error:
        wanted = "numbers" if shape is None else f"numbers in the shape {shape}"
        raise InputError(
            f"The initial value of {name!r} must be {wanted} ({describe(error)})."
        ) from error


def named_arguments(function: Callable[..., object], call: Call) -> dict[str, object]:
    """Return a call's arguments by name, whether they are passed by position or by keyword."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"argument {i + 1}" for i in range(len(names), len(call.args))]
    return {**dict(zip(names, call.args, strict=False)), **call.kwargs}


def fixed_key() -> jax.Array:
    """Return the key for all but the chains, so that no compiled program depends on the seed."""
    return jax.random.key(0)


def seed_words(seed: int) -> np.ndarray:
    """Split a 64-bit seed into two words, which JAX accepts in any precision."""
    return np.array([seed % 2**32, seed >> 32], np.uint32)


def seeded_key(words: np.ndarray | jax.Array) -> jax.Array:
    """Return the random key for the result of `seed_words`."""
    return jax.random.fold_in(jax.random.key(words[0]), words[1])
