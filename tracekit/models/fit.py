"""Comparing the model that an analysis is given with the one that was fitted."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from tracekit.errors import ModelError, warn
from tracekit.format.checkpoint import load_state
from tracekit.format.coords import as_stored
from tracekit.format.fingerprint import digest_key, parse_digest_key, position_key, site_kind
from tracekit.format.run_record import PROBES_ENTRY, sampled_sites
from tracekit.models.arguments import Arguments, Data
from tracekit.models.cache import processor
from tracekit.models.compiling import compile_for_few_runs, local_devices
from tracekit.models.fingerprint import (
    changed_data,
    checksum,
    checksums_agree,
    describe_digest,
    label_digests,
    model_fingerprint,
    probe_checksums,
    tolerances,
)
from tracekit.models.interface import Call, HostValues, Model, Values, fixed_key
from tracekit.read.trace import Trace, view_of
from tracekit.validation import listing


def fitted_kinds(trace: Trace) -> dict[str, str]:
    """Return the kind that each site had in the run. It is empty for another library's trace."""
    sites = view_of(trace).manifest.fingerprint.get("sites", {})
    return {name: site_kind(entry) for name, entry in sites.items()}


def differences_from_fit(
    trace: Trace, model: Model, arguments: Arguments, names: Sequence[str], *, held_out: bool
) -> list[str]:
    """Describe how these observed sites are not those of the fit. `held_out` data may differ."""
    lacking = [
        name
        for name in sampled_sites(view_of(trace).manifest.fingerprint)
        if name not in model.latents
    ]
    found = [f"it lacks the latent {listing(lacking)}"] if lacking else []
    if other_data := _other_data(trace, model, names):
        return found if held_out else found + other_data
    return found or _other_likelihoods(trace, model, arguments, names)


def _other_data(trace: Trace, model: Model, names: Sequence[str]) -> list[str]:
    """Describe the arguments, or else the observations of these sites, that are not the fit's."""
    if changed := changed_data(view_of(trace).manifest, model):
        return [f"the data in {listing(changed)} differ"]
    stored = trace.observed_data if "observed_data" in view_of(trace).own_groups else {}
    for name in names:
        if name not in stored or model.sites[name].value is None:
            continue
        # Another library may have stored a scalar with an axis, or the values in float32.
        was, now = stored[name].values.ravel(), np.ravel(model.sites[name].value)
        if was.size != now.size or not np.allclose(was, now, rtol=1e-5, atol=0, equal_nan=True):
            changed.append(name)
    return [f"the data observed at {listing(changed)} differ"] if changed else []


def _other_likelihoods(
    trace: Trace, model: Model, arguments: Arguments, names: Sequence[str]
) -> list[str]:
    """Describe the sites whose density is not what the run recorded at its probed positions."""
    manifest, kinds = view_of(trace).manifest, fitted_kinds(trace)
    if model.library not in manifest.run.get("versions", ()):
        return []
    if new := [name for name in names if kinds.get(name) != "observed"]:
        return [f"the fit did not observe {listing(new)}"]

    def checksums(values: Values, call: Call) -> Values:
        terms = model.log_density_terms(values, call, names)
        return {name: checksum(terms[name]) for name in names}

    changed = set()
    for probe, found in _repeat_probes(trace, model, arguments, checksums):
        for name, now in found.items():
            was = probe["digests"].get(digest_key("density", name))
            if was is not None and not checksums_agree(was, now, tolerances().other_cores, floor=1):
                changed.add(name)
    return [f"the likelihood of {listing(sorted(changed))} differs"] if changed else []


def differences_in_sites(trace: Trace, model: Model) -> list[str]:
    """Describe how a model's data, or its latent and observed sites, are not those of the fit."""
    manifest = view_of(trace).manifest
    if other_data := _other_data(trace, model, model.names("observed")):
        return other_data
    if model.library not in manifest.run.get("versions", ()):
        return []
    was, now = manifest.fingerprint["sites"], model_fingerprint(model)["sites"]
    return [
        f"the site {name!r} was {was.get(name, 'absent')} and is now {now.get(name, 'absent')}"
        for name in {**was, **now}
        if was.get(name) != now.get(name)
        and {site_kind(str(sites[name])) for sites in (was, now) if name in sites}
        != {"deterministic"}
    ]


def differences_in_model(
    trace: Trace, model: Model, arguments: Arguments, *, with_values: bool
) -> list[str]:
    """Describe any way in which a model is not the fitted one. It may have more deterministics.

    `with_values` compares the fit's deterministics too, and not only its density.
    """
    if found := differences_in_sites(trace, model):
        return found
    names = [name for name in model.names("deterministic") if model.sites[name].shape is not None]

    def checksums(values: Values, call: Call) -> Values:
        return probe_checksums(model, values, call, names if with_values else ())

    latents = {digest_key("value", name) for name in model.latents}
    here = {
        "device": local_devices()[0].device_kind,
        "processor": processor(),
        "jax": jax.__version__,
    }
    for probe, now in _repeat_probes(trace, model, arguments, checksums):
        is_same_machine = here.items() <= probe["environment"].items()
        tolerance = tolerances().other_cores if is_same_machine else tolerances().other_machine
        was = probe["digests"]
        for key in {**was, **now}:
            is_density = parse_digest_key(key)[0] == "density"
            if key in was and key in now:
                if not checksums_agree(was[key], now[key], tolerance, floor=1):
                    found.append(f"{describe_digest(key)} differs")
            elif is_density or (with_values and key in was and key not in latents):
                found.append(f"{describe_digest(key)} is {'new' if key in now else 'missing'}")
    return list(dict.fromkeys(found))


def _repeat_probes(
    trace: Trace, model: Model, arguments: Arguments, checksums: Callable[[Values, Call], Values]
) -> Iterator[tuple[Mapping[str, Any], HostValues]]:
    """Yield each stored probe, with checksums of the model's values at its position."""
    keys = {name: position_key(name) for name in model.names("continuous", "discrete")}
    probes = [
        probe
        for store in view_of(trace).source.stores
        if model.library in store.manifest.run.get("versions", ())
        for probe in load_state(store.manifest, PROBES_ENTRY, store.read_region) or ()
        if probe["position"].keys() == set(keys.values())  # Those of HMCECS include a subsample.
    ]
    if not probes:
        return

    def at(position: Values, data: Data) -> Values:
        call = arguments.with_arrays(data)
        return checksums(model.values(position, call, fixed_key()), call)

    positions = [{name: probe["position"][key] for name, key in keys.items()} for probe in probes]
    data = arguments.arrays()
    program = compile_for_few_runs(jax.jit(at).trace(positions[0], data))
    for probe, position in zip(probes, positions, strict=True):
        yield probe, jax.device_get(program(position, data))


class LabelMatcher:
    """Matches a latent site's stored draws to the model by label, where its labels have changed.

    The labels are the model's own, or else the caller's `coords`.
    """

    def __init__(
        self,
        trace: Trace,
        model: Model,
        coords: Mapping[str, object],
        *,
        same_data: bool,
        new_groups: bool,
    ) -> None:
        self._trace, self._model, self._coords = trace, model, coords
        self._new_groups = new_groups
        fingerprint = view_of(trace).manifest.fingerprint
        fitted = fingerprint.get("labels", {})
        self._unchanged = {d for d, now in label_digests(model).items() if fitted.get(d) == now}
        # The first release did not record the model's labels, so it may have stored others.
        self._may_be_renamed = bool(fingerprint) and "labels" not in fingerprint and same_data

    def flat_indexes(self, name: str) -> np.ndarray | None:
        """Return where each of a site's values lies in a stored draw, or None for as stored.

        A new group's values are at -1.
        """
        stored = self._trace.posterior[name]
        shape = stored.shape[2:]
        own_dims = [*self._model.sites[name].dims, *[None] * len(shape)]
        axes = [
            self._indexes(name, str(dim), own)
            for dim, own in zip(stored.dims[2:], own_dims, strict=False)
        ]
        if all(axis is None for axis in axes):
            return None
        every = [np.arange(n) if at is None else at for at, n in zip(axes, shape, strict=True)]
        grid = np.ix_(*every)
        is_new = functools.reduce(np.logical_or, [axis < 0 for axis in grid])
        return np.where(is_new, -1, np.ravel_multi_index(grid, shape, mode="clip"))

    def _indexes(self, name: str, dim: str, own_dim: str | None) -> np.ndarray | None:
        is_models = own_dim in self._model.coords
        if own_dim in self._unchanged or not (is_models or dim in self._coords):
            return None
        given = self._model.coords[str(own_dim)] if is_models else self._coords[dim]
        labels, stored = as_stored(dim, given), self._trace.posterior.indexes[dim]
        if stored.tolist() == labels.tolist():
            return None
        if stored.is_unique:
            indexes: np.ndarray = stored.get_indexer(labels)
            is_unlabelled = isinstance(stored, pd.RangeIndex) and labels.dtype.kind not in "iu"
            if (indexes >= 0).all() or (self._new_groups and not is_unlabelled):
                return indexes
            if isinstance(stored, pd.RangeIndex):  # The fit had no labels to go by.
                return None
            fault = f"has no draws for {listing(labels[indexes < 0].tolist())} of {dim!r}"
            is_fatal = is_models and not (self._may_be_renamed and (indexes < 0).all())
        else:
            fault, is_fatal = f"has repeated labels of {dim!r}", is_models
        advice = "Use the labels of the fit, and give any new groups a site of their own."
        if is_fatal:
            raise ModelError(f"The stored site {name!r} {fault}. {advice}")
        warn(
            f"The stored site {name!r} {fault}, so its draws are taken in their stored order. "
            f"{advice}"
        )
        return None
