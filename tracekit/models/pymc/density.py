"""The `Density` of a PyMC model. Chains move in PyMC's own unconstrained space."""

import dataclasses
import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace

from tracekit.errors import InputError, ModelError
from tracekit.models.arguments import Call, PyTree
from tracekit.models.discrete.sites import DiscreteSites
from tracekit.models.interface import (
    Density,
    HostValues,
    Site,
    Sites,
    Values,
    seed_words,
)
from tracekit.models.pymc.discrete import split_terms, support_of
from tracekit.models.pymc.edges import ExactPrior, exact_prior
from tracekit.models.pymc.graphs import JaxFunction, ModelFunction, as_function
from tracekit.models.pymc.labels import Labels
from tracekit.models.pymc.pymc_private import (
    CustomSymbolicDistRV,
    LogTransform,
    make_initial_point_fn,
    replace_rvs_by_values,
)
from tracekit.models.variables import sites_of


class PyMCDensity(Density):
    """Converts PyMC's graphs to JAX as they are needed, and only once, because that is slow.

    A transformed variable has two sites: a hidden continuous one such as "scale_log__", and a
    deterministic one such as "scale".
    """

    def __init__(
        self, model: pm.Model, labels: Labels, masks: HostValues, *, is_sampled: bool
    ) -> None:
        self._masks, self._is_sampled = masks, is_sampled
        self.model, self.free = model, {rv.name: rv for rv in model.free_RVs}
        self.position_names = {n: str(model.rvs_to_values[rv].name) for n, rv in self.free.items()}
        self._value_vars = {value.name: value for value in model.value_vars}
        self._default_point = make_initial_point_fn(model=model)
        self._deterministics = functools.cache(self._convert_deterministics)
        stored = {v.name: v for v in [*model.free_RVs, *model.deterministics]}
        derived = [name for name in stored if name not in self._value_vars]
        graphs = model.replace_rvs_by_values([stored[name] for name in derived])
        self._derive = ModelFunction(
            model, self._value_vars, dict(zip(derived, graphs, strict=True))
        )
        self._shapes = {name: value.shape for name, value in self._default_point(0).items()}
        found = sites_of(self._shapes, self._derive)
        self.discrete = [name for name, rv in self.free.items() if not rv.dtype.startswith("float")]
        found |= {name: Site("discrete", self._shapes[name]) for name in self.discrete}
        sites = Sites({name: found[name] for name in [*stored, *found]})
        for rv in model.observed_RVs:
            data = labels.observed.get(rv.name)
            sites[rv.name] = Site("observed", None if data is None else data.shape, value=data)
        for name, data in labels.constants.items():
            sites[name] = Site("constant", data.shape, value=data)
        for name, site in sites.items():
            sites[name] = dataclasses.replace(site, dims=labels.dims.get(name, ()))
        super().__init__(sites)

    def log_density(self, position: Values, call: Call) -> jax.Array:
        return self.log_density_without(position, left_out=())

    def values(self, position: Values, call: Call, key: jax.Array) -> Values:
        return position | self._derive(position)

    def position_of(self, latents: Values, call: Call) -> Values:
        return self._unconstrain(latents)

    def deterministics(
        self, names: Sequence[str], latents: Values, call: Call, key: jax.Array
    ) -> Values:
        return self._deterministics(tuple(names))(latents)

    def start_hint(self, initial_values: HostValues, seed: int, chain: int) -> PyTree:
        """Return PyMC's initial point, split into what the user gave and what is to be jittered."""
        for name in initial_values.keys() & self.discrete:
            if (initial_values[name] % 1).any():
                raise InputError(f"The initial value of {name!r} must be whole numbers.")
        make_point = self._default_point
        if initial_values:
            make_point = make_initial_point_fn(model=self.model, overrides=initial_values)
        with np.errstate(all="ignore"):
            point = make_point([*map(int, seed_words(seed)), chain])
        hint: dict[str, HostValues] = {"exact": {}, "centre": {}}
        for name, (site, value) in zip(self.free, point.items(), strict=True):
            is_given = name in initial_values or site in initial_values
            if not is_given:
                value = self._without_overflow(name, value)
            if not np.isfinite(value).all():
                raise ModelError(
                    f"The initial value of {name!r} is outside the support of its "
                    "distribution. Give one that is strictly inside."
                )
            part = "exact" if is_given or name in self.discrete else "centre"
            hint[part][site] = np.asarray(value, self._position[site].dtype)
        return hint

    def propose_start(self, key: jax.Array, hint: PyTree, call: Call) -> Values:
        position = dict(hint["exact"])
        for name, shape in self._shapes.items():
            key, own_key = jax.random.split(key)
            if name in hint["centre"]:
                jitter = jax.random.uniform(own_key, shape, minval=-1, maxval=1)
                position[name] = hint["centre"][name] + jitter
        return position

    @functools.cached_property
    def own_terms(self) -> ModelFunction:
        """The function from a position to PyMC's own terms of the density, with none summed."""
        return self._function_of(self._own_graphs[1])

    @functools.cached_property
    def foreign_terms(self) -> list[str]:
        """The terms that JAX cannot compute or differentiate."""
        return self._terms.foreign(self._position)

    @functools.cached_property
    def discrete_sites(self) -> DiscreteSites:
        """What sums out and moves the discrete variables, if the model has any."""
        model = self.model
        supports = {n: support_of(model, model[n], self._shapes[n]) for n in self.discrete}
        terms = functools.partial(self._exact_terms, self._terms, left_out=())
        return DiscreteSites(terms, self._position, supports, self.foreign_terms)

    @functools.cached_property
    def _position(self) -> Values:
        shapes: Values = self.sites.position_shapes()
        return shapes

    @functools.cached_property
    def _terms(self) -> ModelFunction:
        """Like `own_terms`, in the form that is sampled."""
        if not self.discrete:
            return self.own_terms
        inputs, terms = self._own_graphs
        discrete = [inputs[name] for name in self.discrete]
        return self._function_of(split_terms(terms, discrete, check_bounds=self.model.check_bounds))

    def _function_of(self, terms: dict[str, Variable]) -> ModelFunction:
        model, inputs = self.model, self._own_graphs[0]
        return ModelFunction(model, inputs, terms, check_bounds=model.check_bounds, are_terms=True)

    @functools.cached_property
    def _own_graphs(self) -> tuple[dict[str, Variable], dict[str, Variable]]:
        """The inputs of PyMC's terms, and those terms."""
        model = self.model
        # PyMC 5's sample_posterior_predictive adds the observed variables to the model again.
        variables = list(dict.fromkeys([*model.basic_RVs, *model.potentials]))
        terms = {
            prior_term(variable.name) if variable.name in self.free else variable.name: term
            for variable, term in zip(variables, model.logp(variables, sum=False), strict=True)
        }
        terms |= {name: pt.switch(kept, terms[name], 0) for name, kept in self._masks.items()}
        # The density of a scan has shapes that JAX must know, and PyMC leaves its length open.
        shaped = {
            value: pt.tensor(value.name, dtype=value.dtype, shape=self._shapes[value.name])
            for variable, value in model.rvs_to_values.items()
            if variable.name in self.free and isinstance(variable.owner.op, CustomSymbolicDistRV)
        }
        if shaped:
            replaced = graph_replace(list(terms.values()), shaped, strict=False)
            terms = dict(zip(terms, replaced, strict=True))
        inputs = {name: shaped.get(value, value) for name, value in self._value_vars.items()}
        return inputs, terms

    def log_density_without(self, position: Values, left_out: Collection[str]) -> jax.Array:
        """Sum the terms, apart from some priors that are not foreign."""
        terms = functools.partial(self._exact_terms, self._terms.in_jax, left_out=left_out)
        if self.discrete:
            total = self.discrete_sites.log_density(terms, position)
        else:
            total = sum(map(jnp.sum, terms(position).values()), jnp.zeros(()))
        if self.foreign_terms:
            total += self._terms.foreign_sum(self.inside(position), is_sampled=self._is_sampled)
        return total

    def _exact_terms(
        self, own_terms: JaxFunction, position: Values, left_out: Collection[str]
    ) -> Values:
        """Return the terms, with each prior that has an exact density replaced by that."""
        inside = self.inside(position)
        terms, parameters = own_terms(inside), self._exact_parameters(inside)
        for name, prior in self._exact_priors.items():
            own = (parameters[f"{place} {name}"] for place in range(len(prior.parameters)))
            wide = (jnp.asarray(each, float) for each in own)  # PyMC 5 keeps 3 as an int8.
            terms[prior_term(name)] = prior.density(position[self.position_names[name]], *wide)
        return {name: term for name, term in terms.items() if name not in left_out}

    def inside(self, position: Values) -> Values:
        """Return a position at which no variable with an exact prior rounds onto its edge."""
        sites = {self.position_names[name]: prior for name, prior in self._exact_priors.items()}
        return position | {site: prior.inside(position[site]) for site, prior in sites.items()}

    def latent_inputs(self) -> dict[str, Variable]:
        """Return a new input of a graph for each free variable, on that variable's own scale."""
        return {name: rv.type(name) for name, rv in self.free.items()}

    def _without_overflow(self, name: str, start: np.ndarray) -> np.ndarray:
        """Move PyMC's default start to 0 where it is the huge mean of a very vague prior."""
        variable = self.model[name]
        if self.model.rvs_to_initial_values[variable] is not None:
            return start
        is_log = isinstance(self.model.rvs_to_transforms[variable], LogTransform)
        # Half the logarithm of the largest float, so that the value's square is finite too.
        largest = np.log(np.finfo(jnp.result_type(float)).max) / 2 if is_log else np.inf
        return np.where(abs(start) < largest, start, 0)

    @property
    def priors_in_jax(self) -> dict[str, Variable]:
        """The free variables whose priors are not foreign."""
        return {n: rv for n, rv in self.free.items() if prior_term(n) not in self.foreign_terms}

    @functools.cached_property
    def _exact_priors(self) -> dict[str, ExactPrior]:
        found = {name: exact_prior(self.model, rv) for name, rv in self.priors_in_jax.items()}
        return {name: prior for name, prior in found.items() if prior}

    @functools.cached_property
    def _exact_parameters(self) -> JaxFunction:
        graphs = {
            f"{place} {name}": graph
            for name, prior in self._exact_priors.items()
            for place, graph in enumerate(prior.parameters)
        }
        replaced = self.model.replace_rvs_by_values(list(graphs.values())) if graphs else []
        return as_function(self._value_vars, dict(zip(graphs, replaced, strict=True)))

    @functools.cached_property
    def _unconstrain(self) -> JaxFunction:
        constrained = self.latent_inputs()
        graphs = {}
        for name, rv in self.free.items():
            graph, transform = constrained[name], self.model.rvs_to_transforms[rv]
            moved = transform.forward(graph, *rv.owner.inputs) if transform else graph
            graphs[self.position_names[name]] = moved
        values = {self.free[name]: value for name, value in constrained.items()}
        replaced = replace_rvs_by_values(list(graphs.values()), rvs_to_values=values)
        return ModelFunction(self.model, constrained, dict(zip(graphs, replaced, strict=True)))

    def _convert_deterministics(self, names: tuple[str, ...]) -> JaxFunction:
        model = self.model
        constrained = self.latent_inputs()
        values = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        values |= {self.free[name]: value for name, value in constrained.items()}
        graphs = replace_rvs_by_values([model[name] for name in names], rvs_to_values=values)
        return ModelFunction(model, constrained, dict(zip(names, graphs, strict=True)))


def prior_term(name: str) -> str:
    """Return the name of a free variable's term of the density. Probes store it."""
    return f"{name} (prior)"
