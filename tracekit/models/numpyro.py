"""A kernel with its model and data: where a chain starts, and what a position means."""

import contextlib
import dataclasses
import functools
import importlib.util
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.infer import HMC, SA, BarkerMH

from tracekit.errors import InputError, ModelError
from tracekit.models import rerun
from tracekit.models.arguments import Call
from tracekit.models.numpyro_private import compute_log_probs, constrain_fn, initialize_model
from tracekit.models.sites import Kind, Site, find_sites
from tracekit.samplers.kernels import init_strategy, make_kernel
from tracekit.samplers.settings import Request, Settings
from tracekit.validation import describe, listing, suggestion

Draw = Callable[[Mapping[str, Any], np.random.SeedSequence], dict[str, Any]]
"""Makes one draw of some sites with NumPy, from their distributions' parameters and a seed."""


class Problem:
    """For NumPyro's models and kernels. Those in `frontends` extend it to others."""

    library = "numpyro"

    def __init__(self, request: Request, *, sampled: bool = True) -> None:
        """Unless it is to be `sampled`, any kind of site will do."""
        self.request = request
        self.kernel = make_kernel(request.model, request.nuts)
        self.model: Any = getattr(self.kernel, "model", None)
        self.seed = seed_words(request.settings.seed)
        # For all but the chains themselves, so that no compiled program depends on the seed.
        self.key: Any = jax.random.key(0)
        self.sites: dict[str, Site] = {}
        self.hidden: Collection[str] = ()
        """Sites that the user never named, and that are not stored."""
        self.coords: Mapping[str, Any] = {}
        """The labels that the model itself holds."""
        if self.model is not None:
            if not sampled:
                self.model = rerun.AllRows(self.model)
            self.sites = find_sites(self.model, request.args, request.kwargs, self.key)
            if sampled:
                self._check_latents()
        if sampled:
            self._check_initial_values()

    def settle(self, settings: Settings) -> None:
        self.request = dataclasses.replace(self.request, settings=settings)

    def names(self, *kinds: Kind) -> list[str]:
        return [name for name, site in self.sites.items() if site.kind in kinds]

    @property
    def latents(self) -> list[str]:
        """The stored values that all others follow from."""
        return self.names("continuous", "discrete")

    def data(self) -> dict[str, Any]:
        return named_arguments(
            getattr(self.kernel, "model", None), self.request.args, self.request.kwargs
        )

    def log_likelihoods(
        self, names: Sequence[str], latents: Mapping[str, Any], call: Call, key: Any
    ) -> dict[str, Any]:
        if summed := self.names("enumerated"):
            raise ModelError(
                f"The site {summed[0]!r} is summed out, so the trace has no values of it for a log "
                "likelihood. Write the mixture as one distribution, such as MixtureSameFamily."
            )
        return rerun.log_likelihoods(self.model, names, latents, call, key)

    def predictions(
        self, names: Sequence[str], latents: Mapping[str, Any], call: Call, key: Any
    ) -> dict[str, Any]:
        model = rerun.Unobserved(self.model, self.names("observed"))
        return rerun.values_of(model, names, latents, call, key)

    def simulator(self, names: Sequence[str], latents: Collection[str]) -> Draw | None:
        """Return what draws from the result of `predictions`, if that is not yet the draws."""
        return None

    def run_without_drawing(self, latents: Mapping[str, Any], call: Call) -> None:
        """Run the model's own code once, so that its operations can be checked."""
        rerun.run_without_drawing(self.model, latents, call, self.key)

    def observed_densities(
        self, names: Sequence[str], position: Mapping[str, Any], call: Call
    ) -> dict[str, Any]:
        """Return these sites' terms of the log density, at a position of the sampler's."""
        model = handlers.seed(rerun.DefaultKey(self.model), self.key)
        latents = self._constrained(position, call)
        terms, _ = compute_log_probs(model, *call, latents, sum_log_prob=False)
        return {name: terms[name] for name in names}

    @contextlib.contextmanager
    def params_held(self) -> Iterator[None]:
        """MCMC leaves `numpyro.param` sites as they start. Every program must see one value."""
        held = {name: self.sites[name].value for name in self.names("param")}
        with handlers.substitute(data=held) if held else contextlib.nullcontext():
            yield

    def initial_values(self, chain: int) -> dict[str, Any]:
        if self.request.initial_values is None:
            return {}
        given = self.request.initial_values[min(chain, self.request.settings.chains - 1)]
        return {name: self._initial_value(name, value) for name, value in given.items()}

    def starting_point(self, chain: int) -> dict[str, Any]:
        """What `strategy` and `start` are given for this chain."""
        return self.initial_values(chain)

    def strategy(self, given: Mapping[str, Any]) -> Any:
        return functools.partial(_start_at, given=given, otherwise=init_strategy(self.kernel))

    def start(
        self, kernel: Any, seed: Any, chain: Any, given: Mapping[str, Any], call: Call
    ) -> Any:
        """A chain's first state. Its key depends on its number, not on how many there are."""
        key, search_key = jax.random.split(jax.random.fold_in(seeded_key(seed), chain))
        position = dict(given) or None
        if given and self.model is not None:
            position = initialize_model(
                search_key,
                self.model,
                init_strategy=self.strategy(given),
                model_args=call[0],
                model_kwargs=call[1],
                forward_mode_differentiation=getattr(
                    kernel, "_forward_mode_differentiation", False
                ),
            ).param_info.z
        return kernel.init(key, self.request.settings.warmup, position, *call)

    def _constrained(self, position: Mapping[str, Any], call: Call) -> dict[str, Any]:
        discrete = {name: position[name] for name in self.names("discrete")}
        continuous = {name: position[name] for name in self.names("continuous")}
        model = rerun.DefaultKey(handlers.substitute(self.model, data=discrete))
        values = discrete | constrain_fn(model, *call, continuous, return_deterministic=True)
        return {name: values[name] for name in self.latents}

    def _check_latents(self) -> None:
        discrete = self.names("discrete")
        if discrete and isinstance(self.kernel, HMC | BarkerMH | SA):
            raise ModelError(
                f"The latent site {discrete[0]!r} is discrete, and {type(self.kernel).__name__} "
                "moves only continuous ones. Sum it out by marking it "
                "infer={'enumerate': 'parallel'} (needs funsor), pass the kernel "
                "DiscreteHMCGibbs(NUTS(model)), or give it obs= if it is data."
            )
        if not self.names("continuous", "discrete"):
            raise ModelError(
                "The model has no latent site to sample. Its sites are: "
                f"{listing(self.sites)}. "
                "Add a numpyro.sample of a continuous distribution without obs=."
            )
        if (summed := self.names("enumerated")) and not importlib.util.find_spec("funsor"):
            raise ModelError(f"Summing out {summed[0]!r} needs funsor. Install that package.")

    def _check_initial_values(self) -> None:
        given = self.request.initial_values
        if given is None:
            if self.model is None and isinstance(self.kernel, HMC | BarkerMH | SA):
                raise InputError(
                    "A kernel built from a potential_fn needs initial_values: a dict of arrays."
                )
            return
        if self.names("discrete"):
            raise InputError(
                "initial_values cannot be used with discrete latent sites. "
                "Give the inner kernel init_strategy=init_to_value(values=...) instead."
            )
        for chain in range(len(given)):
            self.initial_values(chain)

    def _initial_value(self, name: str, value: Any) -> Any:
        latent = self.latents
        if self.model is not None and name not in latent:
            raise InputError(
                f"initial_values names {name!r}, which is not a latent site. "
                f"{suggestion(name, latent)}"
            )
        shape = self.sites[name].shape if self.model is not None else None
        try:
            array = np.asarray(value, jnp.result_type(float))
            return array if shape is None else np.broadcast_to(array, shape)
        except (TypeError, ValueError) as error:
            wanted = "numbers" if shape is None else f"numbers in the shape {shape}"
            raise InputError(
                f"The initial value of {name!r} must be {wanted} ({describe(error)})."
            ) from error


def named_arguments(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """By name, whether they are passed by position or by keyword."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        parameters = {}.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"argument {i + 1}" for i in range(len(names), len(args))]
    return {**dict(zip(names, args, strict=False)), **kwargs}


def seed_words(seed: int) -> Any:
    return np.array([seed % 2**32, seed >> 32], np.uint32)


def seeded_key(seed: Any) -> Any:
    return jax.random.fold_in(jax.random.key(seed[0]), seed[1])


def _start_at(site: Mapping[str, Any], given: Mapping[str, Any], otherwise: Any) -> Any:
    if site["type"] == "sample" and site["name"] in given:
        return given[site["name"]]
    return otherwise(site)
