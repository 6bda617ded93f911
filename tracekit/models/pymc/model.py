"""The `Model` for a PyMC model. Chains move in PyMC's own unconstrained space."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pymc as pm
from jax.typing import ArrayLike
from pytensor.graph.basic import Variable

from tracekit.errors import InputError, ModelError, warn
from tracekit.models.arguments import Arguments
from tracekit.models.interface import (
    Call,
    HostValues,
    Model,
    Predictor,
    PyTree,
    Site,
    Values,
    initial_array,
    seed_words,
)
from tracekit.models.jax_private import names_that_depend
from tracekit.models.priors import Place, Prior
from tracekit.models.pymc.edges import ExactPrior, exact_prior
from tracekit.models.pymc.graphs import JaxFunction, Simulator, as_function
from tracekit.models.pymc.labels import Labels
from tracekit.models.pymc.observations import observation_error, refuse_minibatches
from tracekit.models.pymc.priors import parents_first, prior_function
from tracekit.models.pymc.pymc_private import (
    LogTransform,
    make_initial_point_fn,
    replace_rvs_by_values,
    transformed_conditional_logp,
)
from tracekit.models.pymc.renaming import renamed_in
from tracekit.models.variables import sites_of
from tracekit.validation import listing


class PyMCModel(Model):
    """Converts PyMC's graphs to JAX as they are needed. `Model` documents the methods.

    A transformed variable has two sites: a hidden continuous one such as "scale_log__", and a
    deterministic one such as "scale".
    """

    library = "pymc"

    def __init__(self, model: pm.Model, call: Call, *, sampled: bool) -> None:
        super().__init__(call)
        if call.args or call.kwargs:
            raise InputError(
                "A PyMC model holds its own data, so it takes no model_args or model_kwargs. "
                "Change them with pm.set_data."
            )
        self._model, self._sampled, self.renamed = model, sampled, renamed_in(model)
        self._free = {rv.name: rv for rv in model.free_RVs}
        self._value_vars = {value.name: value for value in model.value_vars}
        if sampled:
            self._check_free_variables()
        refuse_minibatches(model)
        self._labels = Labels.of(model)
        # PyTensor's own errors would come before the other checks of the data, and say less.
        if sampled and (error := self._observation_error(list(self._labels.observed))):
            raise error
        self.coords, self.hidden = self._labels.coords, self._value_vars.keys() - self._free.keys()
        self._default_point = make_initial_point_fn(model=model)
        # Converting a graph is slow, and JAX traces each several times.
        self._terms = functools.cache(self._convert_terms)
        self._log_likelihoods = functools.cache(self._convert_log_likelihoods)
        self._deterministics = functools.cache(self._convert_deterministics)
        self._simulator = functools.cache(self._convert_simulator)
        stored = {v.name: v for v in [*model.free_RVs, *model.deterministics]}
        derived = [name for name in stored if name not in self._value_vars]
        graphs = model.replace_rvs_by_values([stored[name] for name in derived])
        self._derive = as_function(self._value_vars, dict(zip(derived, graphs, strict=True)))
        self._shapes = {name: value.shape for name, value in self._default_point(0).items()}
        sites = sites_of(self._shapes, self._derive)
        sites = {name: sites[name] for name in [*stored, *sites]}
        for rv in model.observed_RVs:
            data = self._labels.observed.get(rv.name)
            sites[rv.name] = Site("observed", None if data is None else data.shape, value=data)
        for name, data in self._labels.constants.items():
            sites[name] = Site("constant", data.shape, value=data)
        for name, site in sites.items():
            self.sites[name] = dataclasses.replace(site, dims=self._labels.dims.get(name, ()))

    @property
    def latents(self) -> list[str]:
        return list(self._free)

    def position_name(self, latent: str) -> str:
        return str(self._model.rvs_to_values[self._free[latent]].name)

    def data(self) -> dict[str, object]:
        return {**self._labels.constants, **self._labels.observed}

    def values(self, position: Values, call: Call, key: jax.Array) -> Values:
        return position | self._derive(position)

    def position_of(self, latents: Values, call: Call) -> Values:
        return self._unconstrain(latents)

    def log_density_terms(
        self, values: Values, call: Call, names: Sequence[str] | None = None
    ) -> Values:
        return {name: jnp.sum(term) for name, term in self._own_terms(values, names).items()}

    def elementwise_terms(self, values: Values, call: Call) -> Values:
        return self._own_terms(values, None)

    def log_density(self, position: Values, call: Call) -> jax.Array:
        return self._log_density_without(position, left_out=())

    @functools.cached_property
    def hierarchical_sites(self) -> dict[str, str]:
        def prior_parameters(position: Values) -> dict[str, PyTree]:
            return {name: prior(position).parameters() for name, prior in self._priors.items()}

        names = names_that_depend(prior_parameters, self._zero_position())
        return {name: self.position_name(name) for name in self._priors if name in names}

    def log_density_without_priors(
        self, position: Values, call: Call, names: Collection[str], place: Place
    ) -> jax.Array:
        position, left_out = dict(position), set()
        for name, prior_at in self._priors.items():
            if (site := self.position_name(name)) in names:
                position[site] = place(site, prior_at(self._inside(position)))
                left_out.add(_prior_term(name))
        return self._log_density_without(position, left_out)

    def check_initial_values(self, given: Mapping[str, ArrayLike]) -> HostValues:
        """As in PyMC, a name such as "scale_log__" gives a value on the sampler's scale."""
        for name in self._free.keys() & given.keys():
            if (site := self.position_name(name)) != name and site in given:
                raise InputError(f"initial_values has both {name!r} and {site!r}. Keep one.")
        plain = super().check_initial_values({n: given[n] for n in given if n not in self.hidden})
        return plain | {
            n: initial_array(n, given[n], self._shapes[n]) for n in given if n in self.hidden
        }

    def start_hint(self, initial_values: HostValues, seed: int, chain: int) -> PyTree:
        """Return PyMC's initial point, split into what the user gave and what is to be jittered."""
        make_point = self._default_point
        if initial_values:
            make_point = make_initial_point_fn(model=self._model, overrides=initial_values)
        with np.errstate(all="ignore"):
            point = make_point([*map(int, seed_words(seed)), chain])
        hint: dict[str, HostValues] = {"exact": {}, "centre": {}}
        for name, (site, value) in zip(self._free, point.items(), strict=True):
            is_given = name in initial_values or site in initial_values
            if not is_given:
                value = self._without_overflow(name, value)
            if not np.isfinite(value).all():
                raise ModelError(
                    f"The initial value of {name!r} is outside the support of its "
                    "distribution. Give one that is strictly inside."
                )
            part = "exact" if is_given else "centre"
            hint[part][site] = np.asarray(value, jnp.result_type(float))
        return hint

    def propose_start(self, key: jax.Array, hint: PyTree, call: Call) -> Values:
        position = dict(hint["exact"])
        for name, shape in self._shapes.items():
            key, own_key = jax.random.split(key)
            if name in hint["centre"]:
                jitter = jax.random.uniform(own_key, shape, minval=-1, maxval=1)
                position[name] = hint["centre"][name] + jitter
        return position

    def log_likelihoods(self, names: Sequence[str], latents: Values, call: Call) -> Values:
        return self._log_likelihoods(tuple(names))(latents)

    def deterministics(
        self, names: Sequence[str], latents: Values, call: Call, key: jax.Array
    ) -> Values:
        return self._deterministics(tuple(names))(latents)

    def require_priors(self) -> None:
        """Every free variable has a distribution."""

    def predictor(self, names: Sequence[str], latents: Collection[str]) -> Predictor:
        if potentials := [potential.name for potential in self._model.potentials]:
            warn(
                f"Predictions ignore the Potential {listing(potentials)}, as PyMC's own do. If it "
                "changes the distribution of a predicted variable, they are wrong."
            )
        simulator = self._simulator(tuple(names), frozenset(latents))
        return Predictor(simulator.parameters, simulator.draw, simulator.parameters_by_site)

    def observation_error(self, arguments: Arguments, names: Sequence[str]) -> ModelError | None:
        return None if self._sampled else self._observation_error(names)

    def _observation_error(self, names: Sequence[str]) -> ModelError | None:
        model, labels = self._model, self._labels
        errors = (
            observation_error(model, model[name], labels.observed[name], labels.constants)
            for name in names
            if name in labels.observed
        )
        return next(filter(None, errors), None)

    def _without_overflow(self, name: str, start: np.ndarray) -> np.ndarray:
        """Move PyMC's default start to 0 where it is the huge mean of a very vague prior."""
        variable = self._model[name]
        if self._model.rvs_to_initial_values[variable] is not None:
            return start
        is_log = isinstance(self._model.rvs_to_transforms[variable], LogTransform)
        # Half the logarithm of the largest float, so that the value's square is finite too.
        largest = np.log(np.finfo(jnp.result_type(float)).max) / 2 if is_log else np.inf
        return np.where(abs(start) < largest, start, 0)

    def _own_terms(self, position: Values, names: Sequence[str] | None) -> Values:
        """Return PyMC's own terms, with none summed."""
        return self._terms(tuple(names or ()))(position)

    def _log_density_without(self, position: Values, left_out: Collection[str]) -> jax.Array:
        """Sum the terms, with each prior that has an exact density replaced by that."""
        inside = self._inside(position)
        terms, parameters = self._own_terms(inside, None), self._exact_parameters(inside)
        for name, prior in self._exact_priors.items():
            own = (parameters[f"{place} {name}"] for place in range(len(prior.parameters)))
            wide = (jnp.asarray(each, float) for each in own)  # PyMC 5 keeps 3 as an int8.
            terms[_prior_term(name)] = prior.density(position[self.position_name(name)], *wide)
        return sum((jnp.sum(terms[name]) for name in terms if name not in left_out), jnp.zeros(()))

    def _inside(self, position: Values) -> Values:
        """Return a position at which no variable with an exact prior rounds onto its edge."""
        sites = {self.position_name(name): prior for name, prior in self._exact_priors.items()}
        return position | {site: prior.inside(position[site]) for site, prior in sites.items()}

    @functools.cached_property
    def _exact_priors(self) -> dict[str, ExactPrior]:
        found = {name: exact_prior(self._model, rv) for name, rv in self._free.items()}
        return {name: prior for name, prior in found.items() if prior}

    @functools.cached_property
    def _exact_parameters(self) -> JaxFunction:
        graphs = {
            f"{place} {name}": graph
            for name, prior in self._exact_priors.items()
            for place, graph in enumerate(prior.parameters)
        }
        replaced = self._model.replace_rvs_by_values(list(graphs.values())) if graphs else []
        return as_function(self._value_vars, dict(zip(graphs, replaced, strict=True)))

    @functools.cached_property
    def _priors(self) -> dict[str, Callable[[Values], Prior]]:
        """The functions that give the priors whose centring could be learnt, parents first."""
        found = {name: prior_function(self._model, rv) for name, rv in self._free.items()}
        order = parents_first({name: self._free[name] for name in found if found[name]})
        return {name: function for name in order if (function := found[name])}

    @functools.cached_property
    def _unconstrain(self) -> JaxFunction:
        constrained = self._latent_inputs()
        graphs = {}
        for name, rv in self._free.items():
            graph, transform = constrained[name], self._model.rvs_to_transforms[rv]
            moved = transform.forward(graph, *rv.owner.inputs) if transform else graph
            graphs[self.position_name(name)] = moved
        values = {self._free[name]: value for name, value in constrained.items()}
        replaced = replace_rvs_by_values(list(graphs.values()), rvs_to_values=values)
        return as_function(constrained, dict(zip(graphs, replaced, strict=True)))

    def _latent_inputs(self) -> dict[str, Variable]:
        """Return a new input of a graph for each free variable, on that variable's own scale."""
        return {name: rv.type(name) for name, rv in self._free.items()}

    def _convert_terms(self, names: tuple[str, ...]) -> JaxFunction:
        """Convert these variables' terms of the log density, or all terms if there are no names."""
        model = self._model
        # PyMC 5's sample_posterior_predictive adds the observed variables to the model again.
        each_once = dict.fromkeys([*model.basic_RVs, *model.potentials])
        variables = [model[name] for name in names] or list(each_once)
        terms = {
            _prior_term(variable.name) if variable.name in self._free else variable.name: term
            for variable, term in zip(variables, model.logp(variables, sum=False), strict=True)
        }
        return as_function(self._value_vars, terms, check_bounds=model.check_bounds)

    def _convert_log_likelihoods(self, names: tuple[str, ...]) -> JaxFunction:
        model = self._model
        constrained = self._latent_inputs()
        values = model.rvs_to_values | {self._free[n]: value for n, value in constrained.items()}
        terms = transformed_conditional_logp(
            [model[name] for name in names], rvs_to_values=values, rvs_to_transforms={}
        )
        outputs = dict(zip(names, terms, strict=True))
        return as_function(constrained, outputs, check_bounds=model.check_bounds)

    def _convert_deterministics(self, names: tuple[str, ...]) -> JaxFunction:
        model = self._model
        constrained = self._latent_inputs()
        values = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        values |= {self._free[name]: value for name, value in constrained.items()}
        graphs = replace_rvs_by_values([model[name] for name in names], rvs_to_values=values)
        return as_function(constrained, dict(zip(names, graphs, strict=True)))

    def _convert_simulator(self, names: tuple[str, ...], latents: frozenset[str]) -> Simulator:
        known = {name: rv for name, rv in self._free.items() if name in latents}
        return Simulator({name: self._model[name] for name in names}, known)

    def _check_free_variables(self) -> None:
        if not self._free:
            raise ModelError("The model has no free variable to sample. Add one without observed=.")
        for name, rv in self._free.items():
            if not rv.dtype.startswith("float"):
                raise ModelError(
                    f"The variable {name!r} is discrete, and NUTS moves only continuous ones. Use "
                    "PyMC's own samplers: pm.sample(trace=tracekit.pymc_backend(target))."
                )


def _prior_term(name: str) -> str:
    """Return the name of a free variable's term of the density. Probes store it."""
    return f"{name} (prior)"
