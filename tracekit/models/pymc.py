"""A PyMC model as a problem. Chains move in PyMC's own unconstrained space."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pymc.initial_point import make_initial_point_fn
from pymc.logprob.basic import transformed_conditional_logp

from tracekit.errors import InputError, ModelError, warn
from tracekit.models.arguments import Call
from tracekit.models.flat import with_flat_model
from tracekit.models.numpyro import Draw, Problem
from tracekit.models.pymc_graphs import as_function
from tracekit.models.pymc_labels import Labels
from tracekit.models.pymc_simulation import Simulator
from tracekit.models.sites import Site
from tracekit.samplers.settings import Request
from tracekit.validation import listing


class PyMCProblem(Problem):
    library = "pymc"

    def __init__(self, request: Request, *, sampled: bool) -> None:
        self._pymc = model = request.model
        if request.args or request.kwargs:
            raise InputError(
                "A PyMC model holds its own data, so it takes no model_args or model_kwargs. "
                "Change them with pm.set_data."
            )
        self._free = {rv.name: rv for rv in model.free_RVs}
        self._values = {value.name: value for value in model.value_vars}
        if sampled:
            self._refuse_discrete()
        self._labels = Labels.of(model)
        self._default_point = make_initial_point_fn(model=model)
        self._points: dict[int, dict[str, Any]] = {}
        self._functions: dict[Any, Any] = {}
        shapes = {name: value.shape for name, value in self._default_point(0).items()}
        stored = [*model.free_RVs, *model.deterministics]
        needed = [v for v in stored if v.name not in self._values]
        derived = dict(
            zip((v.name for v in needed), model.replace_rvs_by_values(needed), strict=True)
        )
        terms = as_function(
            self._values, self._terms() if sampled else {}, check_bounds=model.check_bounds
        )
        flat = with_flat_model(request, shapes, terms, as_function(self._values, derived))
        super().__init__(flat, sampled=False)
        self.hidden = self._values.keys() - self._free.keys()
        self.coords = self._labels.coords
        self.sites = {v.name: self.sites[v.name] for v in stored} | self.sites
        for rv in model.observed_RVs:
            data = self._labels.observed.get(rv.name)
            self.sites[rv.name] = Site("observed", None if data is None else data.shape, (), data)
        for name, data in self._labels.constants.items():
            self.sites[name] = Site("constant", data.shape, (), data)
        for name, site in self.sites.items():
            self.sites[name] = dataclasses.replace(site, dims=self._labels.dims.get(name, ()))
        if sampled:
            self._check_initial_values()

    @property
    def latents(self) -> list[str]:
        return list(self._free)

    def data(self) -> dict[str, Any]:
        return {**self._labels.constants, **self._labels.observed}

    def starting_point(self, chain: int) -> dict[str, Any]:
        if chain not in self._points:
            given, make = self.initial_values(chain), self._default_point
            if given:
                make = make_initial_point_fn(model=self._pymc, overrides=given)
            with np.errstate(all="ignore"):
                point = make([*map(int, self.seed), chain])
            for name, value in zip(self._free, point.values(), strict=True):
                if not np.isfinite(value).all():
                    raise ModelError(
                        f"The initial value of {name!r} is outside the support of its "
                        "distribution. Give one that is strictly inside."
                    )
            self._points[chain] = {
                n: np.asarray(v, jnp.result_type(float)) for n, v in point.items()
            }
        return self._points[chain]

    def strategy(self, given: Mapping[str, Any]) -> Any:
        """As PyMC does, start near its initial point; but exactly at any `initial_values`."""
        exact = {self._pymc.rvs_to_values[self._free[n]].name for n in self.initial_values(0)}
        return functools.partial(_near, centre=given, exact=exact)

    def log_likelihoods(
        self, names: Sequence[str], latents: Mapping[str, Any], call: Call, key: Any
    ) -> dict[str, Any]:
        if (which := ("log likelihoods", *names)) not in self._functions:
            model, inputs = self._pymc, self._inputs(self._free)
            values = model.rvs_to_values | {self._free[name]: v for name, v in inputs.items()}
            terms = transformed_conditional_logp(
                [model[name] for name in names], rvs_to_values=values, rvs_to_transforms={}
            )
            outputs = dict(zip(names, terms, strict=True))
            self._functions[which] = as_function(inputs, outputs, check_bounds=model.check_bounds)
        return dict(self._functions[which](latents))

    def predictions(
        self, names: Sequence[str], latents: Mapping[str, Any], call: Call, key: Any
    ) -> dict[str, Any]:
        """Return the distributions' parameters, from which `simulator` draws."""
        return self._simulator(names, latents).parameters(latents)

    def simulator(self, names: Sequence[str], latents: Collection[str]) -> Draw:
        if potentials := [potential.name for potential in self._pymc.potentials]:
            warn(
                f"Predictions ignore the Potential {listing(potentials)}, as PyMC's own do. If it "
                "changes the distribution of a predicted variable, they are wrong."
            )
        return self._simulator(names, latents).draw

    def run_without_drawing(self, latents: Mapping[str, Any], call: Call) -> None:
        super().run_without_drawing({}, call)
        if latents:  # the model is then not sampled, so its flat form has no likelihood
            self._simulator(self.names("observed"), latents).parameters(latents)

    def observed_densities(
        self, names: Sequence[str], position: Mapping[str, Any], call: Call
    ) -> dict[str, Any]:
        terms = self.log_likelihoods(names, self._constrained(position, call), call, self.key)
        return {name: term.sum() for name, term in terms.items()}

    def _simulator(self, names: Sequence[str], latents: Collection[str]) -> Simulator:
        if (which := ("simulator", tuple(names), frozenset(latents))) not in self._functions:
            outputs = {name: self._pymc[name] for name in names}
            known = {name: rv for name, rv in self._free.items() if name in latents}
            self._functions[which] = Simulator(outputs, known)
        simulator: Simulator = self._functions[which]
        return simulator

    def _inputs(self, names: Mapping[str, Any]) -> dict[str, Any]:
        """For the constrained values of these variables."""
        return {name: self._free[name].type(name) for name in names}

    def _terms(self) -> dict[str, Any]:
        model = self._pymc
        variables = [*model.basic_RVs, *model.potentials]
        names = [f"{v.name} (prior)" if v.name in self._free else v.name for v in variables]
        terms = model.logp(variables, sum=False)
        return {name: term.sum() for name, term in zip(names, terms, strict=True)}

    def _refuse_discrete(self) -> None:
        if not self._free:
            raise ModelError("The model has no free variable to sample. Add one without observed=.")
        for name in (n for n, rv in self._free.items() if not rv.dtype.startswith("float")):
            raise ModelError(
                f"The variable {name!r} is discrete, and NUTS moves only continuous ones. Use "
                "PyMC's own samplers: pm.sample(trace=tracekit.pymc_backend(target))."
            )


def _near(site: Mapping[str, Any], centre: Mapping[str, Any], exact: set[str]) -> Any:
    if site["type"] != "sample" or site["name"] not in centre:
        return None
    value = centre[site["name"]]
    if site["name"] in exact:
        return value
    return value + jax.random.uniform(site["kwargs"]["rng_key"], value.shape, minval=-1, maxval=1)
