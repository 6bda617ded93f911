"""The front end for a PyMC model, and that model's log likelihood and predictions."""

import functools
from collections.abc import Collection, Sequence

import pymc as pm

from tracekit.errors import InputError, ModelError, warn
from tracekit.models.arguments import Call
from tracekit.models.interface import (
    HostValues,
    Model,
    Predictor,
    Redraws,
    Values,
)
from tracekit.models.pymc.density import PyMCDensity
from tracekit.models.pymc.graphs import JaxFunction, ModelFunction, Simulator
from tracekit.models.pymc.hierarchy import PyMCHierarchy
from tracekit.models.pymc.inspector import (
    PyMCInspector,
    first_observation_error,
    refuse_minibatches,
)
from tracekit.models.pymc.labels import Labels
from tracekit.models.pymc.pymc_private import (
    transformed_conditional_logp,
)
from tracekit.models.pymc.renaming import renamed_in
from tracekit.validation import listing


def load_pymc(
    model: pm.Model, call: Call, *, sampled: bool, masks: HostValues | None = None
) -> Model:
    """Return the `Model` for a PyMC model. `masks` say which terms of some variables to keep."""
    if call.args or call.kwargs:
        raise InputError(
            "A PyMC model holds its own data, so it takes no model_args or model_kwargs. "
            "Change them with pm.set_data."
        )
    if sampled and not model.free_RVs:
        raise ModelError("The model has no free variable to sample. Add one without observed=.")
    refuse_minibatches(model)
    labels = Labels.of(model)
    # PyTensor's own errors would come before the other checks of the data, and say less.
    if sampled and (error := first_observation_error(model, labels, list(labels.observed))):
        raise error
    density = PyMCDensity(model, labels, masks or {}, is_sampled=sampled)
    return Model(
        library="pymc",
        call=call,
        data={**labels.constants, **labels.observed},
        density=density,
        own_inspector=PyMCInspector(density, unchecked=None if sampled else labels),
        replayer=PyMCReplayer(density),
        hierarchy=PyMCHierarchy(density),
        discrete=density.discrete_sites if sampled and density.discrete else None,
        needs_cpu=sampled and bool(density.foreign_terms),
        coords=labels.coords,
        renamed=renamed_in(model),
        position_names=density.position_names,
    )


class PyMCReplayer:
    """Implements `Replayer`, which documents the methods."""

    def __init__(self, density: PyMCDensity) -> None:
        self._density, self._model = density, density.model
        # Converting a graph is slow, and JAX traces each several times.
        self._log_likelihoods = functools.cache(self._convert_log_likelihoods)

    def log_likelihoods(self, names: Sequence[str], latents: Values, call: Call) -> Values:
        return self._log_likelihoods(tuple(names))(latents)

    def predictor(
        self, names: Sequence[str], latents: Collection[str], redraws: Redraws
    ) -> Predictor:
        if redraws.is_stored:
            raise ModelError(
                "new_groups needs a NumPyro model. Give the new groups a variable of their own."
            )
        if potentials := [potential.name for potential in self._model.potentials]:
            warn(
                f"Predictions ignore the Potential {listing(potentials)}, as PyMC's own do. If it "
                "changes the distribution of a predicted variable, they are wrong."
            )
        known = {name: rv for name, rv in self._density.free.items() if name in latents}
        simulator = Simulator(self._model, names, known)
        return Predictor(simulator.parameters, simulator.draw, simulator.parameters_by_site)

    def shared_enumerated_sites(self, latents: Collection[str]) -> list[str]:
        return []

    def _convert_log_likelihoods(self, names: tuple[str, ...]) -> JaxFunction:
        model, free = self._model, self._density.free
        constrained = self._density.latent_inputs()
        values = model.rvs_to_values | {free[n]: value for n, value in constrained.items()}
        terms = transformed_conditional_logp(
            [model[name] for name in names], rvs_to_values=values, rvs_to_transforms={}
        )
        outputs = dict(zip(names, terms, strict=True))
        return ModelFunction(model, constrained, outputs, check_bounds=model.check_bounds)
