"""How the model that is given for a log likelihood differs from the one that was fitted."""

from collections.abc import Sequence

import jax
import numpy as np

from tracekit.format.checkpoint import load_state
from tracekit.format.run_record import PROBES_ENTRY, sampled_sites
from tracekit.models.arguments import Arguments
from tracekit.models.compiling import compile_program
from tracekit.models.fingerprint import changed_data
from tracekit.models.numpyro import Problem
from tracekit.read.trace import Trace, view_of
from tracekit.samplers.checksum import digest, is_alike_elsewhere
from tracekit.validation import listing


def lacking_latents(trace: Trace, problem: Problem) -> list[str]:
    """Describe the sites that the run sampled and the model does not."""
    lacking = [
        name for name in sampled_sites(view_of(trace).manifest) if name not in problem.latents
    ]
    return [f"it lacks the latent {listing(lacking)}"] if lacking else []


def other_data(trace: Trace, problem: Problem, names: Sequence[str]) -> list[str]:
    """Describe the arguments, or else the observations of these sites, that are not the fit's."""
    if changed := changed_data(view_of(trace).manifest, problem):
        return [f"the data in {listing(changed)} differ"]
    stored = trace.observed_data if "observed_data" in view_of(trace).own_groups else {}
    changed = [
        name
        for name in names
        if name in stored
        and (given := problem.sites[name].value) is not None
        and not _same_observations(stored[name].values, np.asarray(given))
    ]
    return [f"the data observed at {listing(changed)} differ"] if changed else []


def other_likelihoods(
    trace: Trace, problem: Problem, arguments: Arguments, names: Sequence[str]
) -> list[str]:
    """Describe the sites whose density is not what the run recorded at its probed positions."""
    manifest = view_of(trace).manifest
    if problem.library not in manifest.run.get("versions", ()):
        return []
    fitted = manifest.fingerprint.get("sites", {})
    if new := [name for name in names if not fitted.get(name, "").startswith("observed")]:
        return [f"the fit did not observe {listing(new)}"]
    # A checkpoint names a position's arrays by their paths, such as "['scale']".
    paths = {name: f"[{name!r}]" for name in problem.names("continuous", "discrete")}
    probes = load_state(manifest, PROBES_ENTRY, view_of(trace).source.read_region) or []
    if not probes or probes[0]["position"].keys() != set(paths.values()):
        return []  # such as after HMCECS, whose positions include a subsample

    def digests(position: dict[str, jax.Array], arrays: list[jax.Array]) -> dict[str, jax.Array]:
        densities = problem.observed_densities(names, position, arguments.with_arrays(arrays))
        return {name: digest(densities[name]) for name in names}

    positions = [{name: p["position"][path] for name, path in paths.items()} for p in probes]
    arrays = arguments.arrays()
    program = compile_program(jax.jit(digests).lower(positions[0], arrays), runs_once=True)
    changed = {
        name
        for probe, position in zip(probes, positions, strict=True)
        for name, now in jax.device_get(program(position, arrays)).items()
        if (was := probe["digests"].get(f"the density of {name!r}")) is not None
        and not is_alike_elsewhere(was, now)
    }
    return [f"the likelihood of {listing(sorted(changed))} differs"] if changed else []


def _same_observations(stored: np.ndarray, given: np.ndarray) -> bool:
    """Another library may have stored a scalar with an axis, or the values in float32."""
    if stored.size != given.size:
        return False
    return bool(np.allclose(stored.ravel(), given.ravel(), rtol=1e-5, atol=0, equal_nan=True))
