"""The one answer to the question of whether a model is the one that was fitted."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import jax
import numpy as np

from tracekit.errors import ModelError
from tracekit.format.checkpoint import load_probes
from tracekit.format.fit import (
    DATA_AND_LATENTS,
    Difference,
    Fit,
    Probe,
    Topic,
    fit_of,
    record_differences,
    relative_tolerance,
    same_values,
)
from tracekit.format.migrate import least_tolerance
from tracekit.format.run_record import UNSTORED_DIGESTS, precision_of, unstored_dims
from tracekit.models.arguments import Arguments
from tracekit.models.checks import may_fail
from tracekit.models.identity import describe_model, program_hash
from tracekit.models.interface import Model
from tracekit.models.passing import with_most_passed
from tracekit.models.probes import Prober
from tracekit.models.stored_draws import StoredDraws
from tracekit.read.source import StoredSource
from tracekit.read.view import TraceView

_MAX_SHOWN = 4
_KERNELS_THAT_STORE_THE_DENSITY = ("NUTS", "HMC")


def differences_from_fit(
    store: StoredSource,
    model: Model,
    topics: Collection[Topic] = Topic,
    prober: Prober | None = None,
) -> list[Difference]:
    """Return how a model differs from the one that a store was sampled with, on these topics.

    The cheap evidence comes first: the data and the sites, and then the hash of the program. Only
    if that differs is the model evaluated, at the run's probes and then at stored draws.

    Call it in the precision of the fit. A sampler passes the `prober` that takes its positions.
    """
    fit = fit_of(store.manifest)
    found = list(record_differences(fit, describe_model(model))) if fit else []
    if not _has(found, {Topic.DATA}):
        found += _in_observations(store, model)
    if (
        fit is not None
        and fit.library == model.library
        and (fit.sites or prober)
        and not _has(found, DATA_AND_LATENTS)
        and not {Topic.TERM, Topic.DENSITY, Topic.VALUE}.isdisjoint(topics)
        and (fit.program is None or fit.program != program_hash(model))
    ):
        found += _by_evaluating(store, fit, model, topics, prober)
    each_once = {(each.topic, each.name): each for each in reversed(found)}
    return [each for each in reversed(each_once.values()) if each.topic in topics]


def refuse(differences: Iterable[Difference], advice: str) -> None:
    """Raise if there are any differences."""
    if messages := [difference.message for difference in differences]:
        shown = "; ".join(list(dict.fromkeys(messages))[:_MAX_SHOWN])
        raise ModelError(f"This is not the model that was fitted: {shown}. {advice}")


def require_draws_as_sampled(view: TraceView, model: Model) -> None:
    """Refuse what Bambi's `fit` has returned, unless its draws give its `lp` in this model.

    Bambi moves the intercept and drops some latent sites, and its result does not say which.
    """
    if view.manifest.fingerprint or view.own_attrs.get("modeling_interface") != "bambi":
        return
    if StoredDraws.can_serve(view, model):
        tolerance = relative_tolerance(precision_of(view.manifest), same_machine=True)
        draws = StoredDraws(view, model, _arguments_of(model), tolerance)
        if draws.has_lp and not any(draws.density_differences()):
            return
    raise ModelError(
        "This is a result of Bambi's, which changes the draws after sampling, so they are not "
        "those of its PyMC model. Pass the result as a DataTree with Bambi's own model, or use the "
        "trace at the target of pymc_sampler."
    )


def digest_unstored(view: TraceView, model: Model) -> dict[str, list[float]]:
    """Return what a run keeps of the deterministics that it did not store, to compare later."""
    names = list(unstored_dims(view.manifest))
    if not StoredDraws.can_serve(view, model):
        return {}
    draws = StoredDraws(view, model, _arguments_of(model), tolerance=0)
    return {name: found[0].tolist() for name, found in draws.digests(names).items()}


def _has(differences: Iterable[Difference], topics: Collection[Topic]) -> bool:
    return any(difference.topic in topics for difference in differences)


def _arguments_of(model: Model) -> Arguments:
    return with_most_passed(model, lambda arguments: arguments)


def _in_observations(store: StoredSource, model: Model) -> Iterator[Difference]:
    """Compare the observed values, which any trace may have, even one without a record."""
    observed = {name: model.sites[name].value for name in model.names("observed")}
    for array in (a for a in store.manifest.layout.arrays if a.group == "observed_data"):
        name, value = array.label, observed.get(array.label)
        if value is not None and not same_values(store.read_all(array), np.asarray(value)):
            yield Difference(Topic.DATA, name, f"the data observed at {name!r} differ")


def _by_evaluating(
    store: StoredSource, fit: Fit, model: Model, topics: Collection[Topic], prober: Prober | None
) -> list[Difference]:
    """Return what the model computes differently from the run."""
    view, manifest, arguments = TraceView(store), store.manifest, _arguments_of(model)
    lp_is_density = view.run is not None and view.run.kernel in _KERNELS_THAT_STORE_THE_DENSITY
    deterministics = fit.deterministics if Topic.VALUE in topics else []
    shared = [
        name
        for name in deterministics
        if name in model.sites and model.sites[name].shape == fit.sites[name].shape
    ]
    probes = load_probes(manifest, store.read_region)
    if prober:
        found = [difference for probe in probes for difference in prober.differences(probe)]
    else:
        found = _at_probes(probes, model, arguments, shared, is_unconstrained=lp_is_density)
    if _has(found, {Topic.TERM}) or not StoredDraws.can_serve(view, model):
        return found
    tolerance = relative_tolerance(precision_of(manifest), same_machine=True)
    for probe in probes:
        tolerance = max(tolerance, least_tolerance(probe, passes_all_arrays=arguments.passes_all))
    draws = StoredDraws(view, model, arguments, tolerance)
    stored = view.variables("posterior")
    if lp_is_density:
        with may_fail("Finding the positions of stored draws"):  # A transform may have no inverse.
            found += draws.density_differences()
    if names := [name for name in shared if name in stored]:
        found += draws.value_differences(names)
    digests = manifest.progress.get(UNSTORED_DIGESTS, {})
    if digests := {name: digests[name] for name in shared if name in digests}:
        found += draws.digest_differences(digests)
    return found


def _at_probes(
    probes: Sequence[Probe],
    model: Model,
    arguments: Arguments,
    deterministics: Sequence[str],
    *,
    is_unconstrained: bool,
) -> list[Difference]:
    """Repeat a run's probes without its kernel."""
    if not probes:
        return []
    names = [name for name in (*model.latents, *deterministics) if name in probes[0]["values"]]
    data = jax.device_put(arguments.arrays())
    prober = Prober(model, arguments, data, model.sites.position_shapes(), names)
    # The position of HMCECS includes a subsample.
    found = [each for probe in filter(prober.fits, probes) for each in prober.differences(probe)]
    latents = [each for each in found if each.topic is Topic.VALUE and each.name in model.latents]
    if latents and not is_unconstrained:  # A Gibbs kernel keeps some sites on their own scale.
        return []
    return found
