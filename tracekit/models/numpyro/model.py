"""The `Model` for a NumPyro model, or for the model inside one of NumPyro's kernels."""

import contextlib
import functools
import importlib.util
import math
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from numpyro import handlers, validation_enabled
from numpyro.distributions.transforms import biject_to
from numpyro.infer import init_to_uniform
from numpyro.infer.mcmc import MCMCKernel
from numpyro.primitives import Message

from tracekit.errors import InputError, ModelError, warn
from tracekit.format.migrate import Support
from tracekit.models.arguments import Arguments, numbers_in
from tracekit.models.compiling import compile_for_few_runs
from tracekit.models.interface import (
    Call,
    HostValues,
    Model,
    Predictor,
    PyTree,
    Redraws,
    Start,
    Values,
    fixed_key,
    initial_array,
    named_arguments,
)
from tracekit.models.jax_private import SplitProgram, names_that_depend, operation_names
from tracekit.models.numpyro import numpyro_private
from tracekit.models.numpyro.edges import AtPosition, at_values, exact_support
from tracekit.models.numpyro.numpyro_private import ModelFunction, kernel_option
from tracekit.models.numpyro.observations import observation_error, outside_support
from tracekit.models.numpyro.predictions import Prediction
from tracekit.models.numpyro.priors import PlaceSites, prior_of
from tracekit.models.numpyro.sites import (
    AllRows,
    DefaultKey,
    find_sites,
    is_improper,
    masked_terms,
    prototype_trace,
    trace_at,
)
from tracekit.models.numpyro.widening import widened
from tracekit.models.priors import Place
from tracekit.models.variables import in_present_precision
from tracekit.validation import listing

_START_RADIUS = 2  # as in NumPyro


def load_numpyro(
    model: ModelFunction | MCMCKernel, call: Call, *, sampled: bool, init_strategy: object
) -> Model:
    """Return the `Model` for a model function or a kernel, and refuse anything else."""
    forward_mode = False
    if isinstance(model, MCMCKernel):
        if getattr(model, "model", None) is None:
            if not sampled:
                raise InputError("This kernel has no model, so no observed sites. Pass the model.")
            return KernelWithoutModel(model, call)
        init_strategy = kernel_option(model, "init_strategy")
        forward_mode = bool(kernel_option(model, "forward_mode_differentiation"))
        model = model.model
    elif not callable(model) or isinstance(model, type):
        hint = " Pass its kernel: mcmc.sampler." if hasattr(model, "sampler") else ""
        raise InputError(
            "The model must be a NumPyro model (a function), an MCMCKernel such as NUTS(model), "
            f"a PyMC model or a tracekit.LogDensity, not {type(model).__name__}.{hint}"
        )
    return NumPyroModel(
        model, call, sampled=sampled, init_strategy=init_strategy, forward_mode=forward_mode
    )


class NumPyroModel(Model):
    """Runs the user's function under NumPyro's handlers. `Model` documents the methods."""

    library = "numpyro"

    def __init__(
        self,
        function: ModelFunction,
        call: Call,
        *,
        sampled: bool,
        init_strategy: PyTree = None,
        forward_mode: bool = False,
    ) -> None:
        super().__init__(call)
        self._data = named_arguments(function, call)
        self._init_strategy = in_present_precision(init_strategy) or init_to_uniform
        self._forward_mode = forward_mode
        function = function if sampled else AllRows(function)
        self.sites = find_sites(function, call)
        self._params = {name: self.sites[name].value for name in self.names("param")}
        self._function = handlers.substitute(function, self._params) if self._params else function
        if sampled and not self.latents:
            raise ModelError(
                f"The model has no latent site to sample. Its sites are: {listing(self.sites)}. "
                "Add a numpyro.sample of a continuous distribution without obs=."
            )
        if sampled:
            self._require_funsor()

    def _require_funsor(self) -> None:
        if (summed := self.names("enumerated")) and not importlib.util.find_spec("funsor"):
            raise ModelError(f"Summing out {summed[0]!r} needs funsor. Install that package.")

    def holding_params(self) -> contextlib.AbstractContextManager[object]:
        """Return a context in which a kernel that runs the model itself sees this model's params.

        MCMC leaves `numpyro.param` sites as they start, so every program must see the same values.
        """
        return handlers.substitute(data=self._params) if self._params else contextlib.nullcontext()

    def data(self) -> dict[str, object]:
        return self._data

    def values(
        self,
        position: Values,
        call: Call,
        key: jax.Array,
        unconstrained: Collection[str] | None = None,
    ) -> Values:
        """A Gibbs kernel names the sites that are `unconstrained`, as only some of its are."""
        # The model is run again, since cached transforms miss a bound that depends on another site.
        unconstrained = unconstrained or self.names("continuous")
        free = {name: value for name, value in position.items() if name in unconstrained}
        rest = {name: value for name, value in position.items() if name not in free}
        function = handlers.substitute(self._function, rest)
        if self.names("enumerated"):
            function = handlers.seed(function, key)
        traced = handlers.trace(at_values(DefaultKey(function), free))
        return rest | {
            name: site["value"]
            for name, site in traced.get_trace(*call.args, **call.kwargs).items()
            if name in free or site["type"] == "deterministic"
        }

    def position_of(self, latents: Values, call: Call) -> Values:
        trace = trace_at(DefaultKey(self._function), latents, call, fixed_key())
        return {name: biject_to(trace[name]["fn"].support).inv(latents[name]) for name in latents}

    def masks(self) -> HostValues:
        def masked(key: jax.Array) -> Values:
            trace = prototype_trace(AllRows(self._function), key, init_to_uniform, self.call)
            found = {name: masked_terms(trace[name]) for name in self.names("observed")}
            return {name: each for name, each in found.items() if each is not None}

        if not self.names("observed"):
            return {}
        traced = jax.jit(masked).trace(key := fixed_key())
        return jax.device_get(compile_for_few_runs(traced, 1)(key)) if traced.out_info else {}

    def log_density_terms(
        self, values: Values, call: Call, names: Sequence[str] | None = None
    ) -> Values:
        latents = self.names("continuous", "discrete", "enumerated")
        function = handlers.seed(DefaultKey(self._function), fixed_key())
        given = {name: values[name] for name in latents if name in values}
        terms = numpyro_private.log_prob_terms(function, call, given)
        return {name: terms[name] for name in names or terms}

    def log_density(self, position: Values, call: Call) -> jax.Array:
        return self._log_density_of(self._function, position, call)

    def exact_supports(self) -> dict[str, Support]:
        found: dict[str, Support | None] = {}

        def inspect_sites(key: jax.Array) -> None:
            trace = prototype_trace(self._function, key, init_to_uniform, self.call)
            found.update({n: exact_support(trace[n]["fn"]) for n in self.names("continuous")})

        jax.eval_shape(inspect_sites, fixed_key())
        return {name: support for name, support in found.items() if support}

    @functools.cached_property
    def hierarchical_sites(self) -> dict[str, str]:
        continuous = self.names("continuous")

        def prior_parameters(key: jax.Array) -> Mapping[str, PyTree]:
            trace = prototype_trace(self._function, key, init_to_uniform, self.call)
            found = {name: prior_of(trace[name]) for name in continuous}
            return {name: prior.parameters() for name, prior in found.items() if prior}

        def given_continuous(key: jax.Array) -> Mapping[str, PyTree]:
            zeros = self._zero_position()
            trace = prototype_trace(self._function, key, lambda s: zeros.get(s["name"]), self.call)
            return {name: numbers_in(trace[name]["fn"]) for name in continuous}

        names = names_that_depend(prior_parameters, fixed_key())
        if names and self.names("enumerated"):  # Such a prior is part of what is summed out.
            names -= names_that_depend(given_continuous, fixed_key())
        return {name: name for name in continuous if name in names}

    def log_density_without_priors(
        self, position: Values, call: Call, names: Collection[str], place: Place
    ) -> jax.Array:
        rest = {name: value for name, value in position.items() if name not in names}
        return self._log_density_of(PlaceSites(self._function, names, place), rest, call)

    def check_initial_values(self, given: Mapping[str, ArrayLike]) -> HostValues:
        if self.names("discrete"):
            raise InputError(
                "initial_values cannot be used with discrete latent sites. "
                "Give the inner kernel init_strategy=init_to_value(values=...) instead."
            )
        return super().check_initial_values(given)

    def propose_start(self, key: jax.Array, hint: PyTree, call: Call) -> Values:
        trace = prototype_trace(self._function, key, self._strategy(hint), call)
        return {n: trace[n]["value"] for n in self.names("continuous", "discrete", "enumerated")}

    def find_start(self, key: jax.Array, hint: PyTree, call: Call) -> Start:
        return numpyro_private.find_start(
            key, self._function, call, self._strategy(hint), forward_mode=self._forward_mode
        )

    def quick_start(self, key: jax.Array, hint: PyTree, call: Call) -> Start:
        """Draw as `init_to_uniform` does, but all sites at once, which compiles much sooner."""
        if hint or self._init_strategy is not init_to_uniform:
            return self.find_start(key, hint, call)
        names = self.names("continuous")
        zeros, unravel = ravel_pytree({n: jnp.zeros(self.sites[n].free_shape) for n in names})

        def propose(key: jax.Array) -> Values:
            flat = jax.random.uniform(key, zeros.shape, minval=-_START_RADIUS, maxval=_START_RADIUS)
            return dict(unravel(flat))

        return self._search(key, propose, call)

    def log_likelihoods(self, names: Sequence[str], latents: Values, call: Call) -> Values:
        """As in NumPyro's `log_likelihood`, masked observations count 0 and `scale` is ignored."""
        function = widened(DefaultKey(AllRows(self._function)))
        trace = trace_at(function, latents, call, fixed_key())
        terms = {name: trace[name]["fn"].log_prob(trace[name]["value"]) for name in names}
        if not self.names("enumerated"):
            return terms
        self._require_funsor()
        from tracekit.models.numpyro.enumeration import SummedOut

        summed = SummedOut(function, call, latents, trace)
        for name in filter(summed.involves_enumerated, names):
            if self.sites[name].kind != "observed":
                raise ModelError(
                    f"The prior of {name!r} depends on a site that is summed out, so it has no "
                    "density of its own. Leave it out with var_names."
                )
            terms[name] = summed.log_likelihood(name, jnp.shape(terms[name]))
        return terms

    def deterministics(
        self, names: Sequence[str], latents: Values, call: Call, key: jax.Array
    ) -> Values:
        # A scan passes the key through, so all that is inside one would seem to depend on it.
        key = key if self.names("enumerated") else fixed_key()
        trace = trace_at(DefaultKey(self._function), latents, call, key)
        return {name: trace[name]["value"] for name in names}

    def require_priors(self) -> None:
        """Every site has a distribution."""

    def prior_predictor(self, names: Sequence[str]) -> Predictor:
        factors: list[str] = []

        def inspect_sites(key: jax.Array) -> None:
            for name, site in prototype_trace(
                self._function, key, init_to_uniform, self.call
            ).items():
                if site["type"] == "sample" and name not in self.sites:
                    factors.append(name)
                elif site["type"] == "sample" and is_improper(site["fn"]):
                    raise ModelError(
                        f"The prior of {name!r} is improper, so nothing can be drawn from it. "
                        "Give it a proper one."
                    )

        jax.eval_shape(inspect_sites, fixed_key())
        if factors:
            warn(
                f"Draws from the prior ignore the factor {listing(factors)}, as NumPyro's own do. "
                "If it is part of the prior, they are wrong."
            )
        return self.predictor(names, ())

    def predictor(self, names: Sequence[str], latents: Collection[str]) -> Predictor:
        return self.redrawing_predictor(names, Redraws())

    def redrawing_predictor(self, names: Sequence[str], redraws: Redraws) -> Predictor:
        if redraws.given_data:
            self._require_funsor()
        prediction = Prediction(self._function, names, self.names("observed"), redraws)
        return Predictor(prediction.compute, terms=prediction.terms)

    def shared_enumerated_sites(self, latents: Collection[str]) -> list[str]:
        sizes: dict[str, int] = {}

        def predicted_distributions(name: str, value: jax.Array) -> Mapping[str, PyTree]:
            function = handlers.substitute(self._function, {name: value})
            trace = prototype_trace(function, fixed_key(), init_to_uniform, self.call)
            sampled = self.names("observed", "continuous", "discrete")
            sites = {other: trace[other] for other in sampled if other not in latents}
            for other, site in sites.items():
                sizes[other] = jnp.size(site["value"]) // math.prod(site["fn"].event_shape)
            return {other: numbers_in(site["fn"]) for other, site in sites.items()}

        def is_shared(name: str) -> bool:
            value = jnp.zeros(self.sites[name].shape, int)
            affected = names_that_depend(functools.partial(predicted_distributions, name), value)
            return any(sizes[other] > value.size for other in affected)

        return list(filter(is_shared, self.names("enumerated")))

    def observation_error(self, arguments: Arguments, names: Sequence[str]) -> ModelError | None:
        def run(call: Call, key: jax.Array) -> dict[str, Message]:
            return prototype_trace(DefaultKey(self._function), key, init_to_uniform, call)

        return observation_error(self, run, arguments, names)

    def random_terms(self, latents: Values, call: Call, key: jax.Array) -> Values:
        strategy = functools.partial(_start_at, given=latents, otherwise=init_to_uniform)
        trace = prototype_trace(DefaultKey(self._function), key, strategy, call)
        sampled = {name: site for name, site in trace.items() if site["type"] == "sample"}
        with validation_enabled(False):
            return {name: site["fn"].log_prob(site["value"]) for name, site in sampled.items()}

    def has_own_random_numbers(self) -> bool:
        program = jax.make_jaxpr(lambda key: self.random_terms({}, self.call, key))(fixed_key())
        from_the_key = SplitProgram.of(program).random_operations.count("random_bits")
        has_more = list(operation_names(program.eqns)).count("random_bits") > from_the_key
        return has_more or bool(self._params)  # A network's first weights are random.

    def intermediates(self, key: jax.Array, call: Call) -> PyTree:
        found = []
        with validation_enabled(False):
            for site in prototype_trace(self._function, key, init_to_uniform, call).values():
                if site["type"] == "sample":
                    found += [site["fn"], site["scale"]]
                    with contextlib.suppress(NotImplementedError):  # a site that is only predicted
                        found.append(site["fn"].log_prob(site["value"]))
                found.append(site["value"])
        return found

    def outside_support(self, values: Values, call: Call) -> Values:
        sites = trace_at(self._function, values, call, fixed_key())
        found = {n: outside_support(site) for n, site in sites.items() if site["type"] == "sample"}
        return {name: where for name, where in found.items() if where is not None}

    def _log_density_of(self, function: ModelFunction, position: Values, call: Call) -> jax.Array:
        function, has_enumerated = DefaultKey(function), bool(self.names("enumerated"))
        if has_enumerated:
            trace = prototype_trace(self._function, fixed_key(), init_to_uniform, call)
            function = numpyro_private.summing_out(function, trace)
        placed = AtPosition(function, position)
        return numpyro_private.log_joint(placed, call, has_enumerated=has_enumerated)

    def _strategy(self, given: Values) -> PyTree:
        """Return the `init_strategy` that starts at the given values, where there are any."""
        if not given:
            return self._init_strategy
        return functools.partial(_start_at, given=given, otherwise=self._init_strategy)


class KernelWithoutModel(Model):
    """Stands in for the model of a kernel that has at most a `potential_fn`. It has no sites."""

    library = "numpyro"

    def __init__(self, kernel: MCMCKernel, call: Call) -> None:
        super().__init__(call)
        self.potential_fn = kernel_option(kernel, "potential_fn")

    def data(self) -> dict[str, object]:
        return named_arguments(lambda: None, self.call)

    def values(self, position: Values, call: Call, key: jax.Array) -> Values:
        return position

    def log_density_terms(
        self, values: Values, call: Call, names: Sequence[str] | None = None
    ) -> Values:
        return {}

    def check_initial_values(self, given: Mapping[str, ArrayLike]) -> HostValues:
        return {name: initial_array(name, value, None) for name, value in given.items()}


def _start_at(site: Message, given: Values, otherwise: Callable[[Message], object]) -> object:
    """Return a site's given value, or else the one that another `init_strategy` chooses."""
    if site["type"] == "sample" and site["name"] in given:
        return given[site["name"]]
    return otherwise(site)
