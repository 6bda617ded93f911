"""The `Density` of a NumPyro model, through which its other parts run it."""

import functools
import importlib.util
from collections.abc import Callable, Collection, Sequence

import jax
import jax.numpy as jnp
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer import init_to_uniform
from numpyro.primitives import Message

from tracekit.errors import ModelError
from tracekit.models.arguments import Call, PyTree
from tracekit.models.interface import (
    Density,
    Start,
    Values,
    fixed_key,
)
from tracekit.models.jax_private import names_that_depend
from tracekit.models.numpyro import numpyro_private
from tracekit.models.numpyro.edges import AtPosition, at_values
from tracekit.models.numpyro.numpyro_private import ModelFunction
from tracekit.models.numpyro.sites import (
    DefaultKey,
    find_sites,
    masked_terms,
    prototype_trace,
    trace_at,
)
from tracekit.models.variables import in_present_precision


class NumPyroDensity(Density):
    """Runs the user's function under NumPyro's handlers, with any params held as they start."""

    def __init__(
        self, function: ModelFunction, call: Call, init_strategy: PyTree, forward_mode: bool
    ) -> None:
        super().__init__(find_sites(function, call))
        self._init_strategy = in_present_precision(init_strategy) or init_to_uniform
        self._forward_mode, self.call = forward_mode, call
        params = {name: self.sites[name].value for name in self.sites.names("param")}
        self.function = handlers.substitute(function, params) if params else function

    def log_density(self, position: Values, call: Call) -> jax.Array:
        return self.log_density_of(self.function, position, call)

    def values(
        self,
        position: Values,
        call: Call,
        key: jax.Array,
        unconstrained: Collection[str] | None = None,
    ) -> Values:
        """A Gibbs kernel names the sites that are `unconstrained`, as only some of its are."""
        # The model is run again, since cached transforms miss a bound that depends on another site.
        unconstrained = unconstrained or self.sites.names("continuous")
        free = {name: value for name, value in position.items() if name in unconstrained}
        rest = {name: value for name, value in position.items() if name not in free}
        function = handlers.substitute(self.function, rest)
        if self.sites.names("enumerated"):
            function = handlers.seed(function, key)
        traced = handlers.trace(at_values(DefaultKey(function), free))
        return rest | {
            name: site["value"]
            for name, site in traced.get_trace(*call.args, **call.kwargs).items()
            if name in free or site["type"] == "deterministic"
        }

    def position_of(self, latents: Values, call: Call) -> Values:
        trace = trace_at(DefaultKey(self.function), latents, call, fixed_key())
        return {name: biject_to(trace[name]["fn"].support).inv(latents[name]) for name in latents}

    def deterministics(
        self, names: Sequence[str], latents: Values, call: Call, key: jax.Array
    ) -> Values:
        # A scan passes the key through, so all that is inside one would seem to depend on it.
        key = key if self.sites.names("enumerated") else fixed_key()
        trace = trace_at(DefaultKey(self.function), latents, call, key)
        return {name: trace[name]["value"] for name in names}

    def unused_elements(self, call: Call) -> Values:
        """`obs_mask` gives every element a latent value, and uses those of the missing ones."""
        return self._placeholders(self._partly_observed, call, fixed_key())

    @functools.cached_property
    def _partly_observed(self) -> list[str]:
        """The latent sites that `obs_mask` has made, if no latent bears on the mask."""
        names = [
            name
            for name in self.sites.names("continuous")
            if name.endswith("_unobserved")
            and name.removesuffix("_unobserved") + "_observed" in self.sites.names("observed")
        ]
        varying = names_that_depend(
            functools.partial(self._placeholders, names, self.call), fixed_key()
        )
        return [name for name in names if name not in varying]

    def _placeholders(self, names: Sequence[str], call: Call, key: jax.Array) -> Values:
        trace = prototype_trace(self.function, key, init_to_uniform, call) if names else {}
        found, zeros = {}, self.sites.zero_position() if names else {}
        for name in names:
            # A further mask hides an element from both sites, and its latent value may be used.
            is_hidden = masked_terms(trace[name.removesuffix("_unobserved") + "_observed"])
            if is_hidden is not None:
                event_axes = tuple(range(is_hidden.ndim, zeros[name].ndim))
                found[name] = jnp.broadcast_to(
                    jnp.expand_dims(~is_hidden, event_axes), zeros[name].shape
                )
        return found

    def find_start(self, key: jax.Array, hint: PyTree, call: Call, *, as_library: bool) -> Start:
        """The default draws as `init_to_uniform` does, but compiles much sooner."""
        if not (as_library or hint or self._init_strategy is not init_to_uniform):
            return super().find_start(key, hint, call, as_library=False)
        return numpyro_private.find_start(
            key, self.function, call, self.strategy(hint), forward_mode=self._forward_mode
        )

    def log_density_of(self, function: ModelFunction, position: Values, call: Call) -> jax.Array:
        """Return the log density of the model under further handlers."""
        function, has_enumerated = DefaultKey(function), bool(self.sites.names("enumerated"))
        if has_enumerated:
            trace = prototype_trace(self.function, fixed_key(), init_to_uniform, call)
            function = numpyro_private.summing_out(function, trace)
        placed = AtPosition(function, position)
        return numpyro_private.log_joint(placed, call, has_enumerated=has_enumerated)

    def strategy(self, given: Values) -> PyTree:
        """Return the `init_strategy` that starts at the given values, where there are any."""
        if not given:
            return self._init_strategy
        return functools.partial(given_or, given=given, otherwise=self._init_strategy)

    def prototype(self, key: jax.Array) -> dict[str, Message]:
        """Run the model once, with its latent sites at random."""
        return prototype_trace(self.function, key, init_to_uniform, self.call)

    def require_funsor(self) -> None:
        """Raise if the model has sites to sum out, and the package for that is missing."""
        if (summed := self.sites.names("enumerated")) and not importlib.util.find_spec("funsor"):
            raise ModelError(f"Summing out {summed[0]!r} needs funsor. Install that package.")


def given_or(site: Message, given: Values, otherwise: Callable[[Message], object]) -> object:
    """Return a site's given value, or else the one that another `init_strategy` chooses."""
    if site["type"] == "sample" and site["name"] in given:
        return given[site["name"]]
    return otherwise(site)
