"""All that is known of the forms in which earlier releases stored a trace."""

import ast
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import numpy as np

from tracekit.format.manifest import Manifest
from tracekit.format.stat_names import SATURATED_IN_ARVIZ

Support: TypeAlias = Literal["unit interval", "positive", "simplex"]

FIRST_RUNNER_WITH_EXACT_EDGES = 4

_MAX_SHARE_AT_THE_EDGE = 1e-3
_MIN_VALUES_AT_THE_EDGE = 5
_NARROWING_TOLERANCE = 1e-3  # Up to this, narrowing the user's arrays only rounded the density.

NARROWED_ARRAYS = (
    "tracekit 0.1.0 converted the model's arrays to 32 bits before the model used them, so unless "
    "you have changed the model since, the stored draws are wrong."
)


def upgrade_run(run: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's settings, with those that its release lacked as that release behaved."""
    lacking = {
        "runner_version": 1,
        "precision_reason": "given",  # The first two releases took JAX's setting.
        "max_rank": 0,
        "reparameterize": False,
        "reparameterized": [],
        "joint_centring": False,
        "shortens_warmup": False,
        "seeks_peak": False,
        "superchains": run["chains"],
    }
    return {**lacking, **run}


def upgrade_progress(manifest: Manifest) -> dict[str, Any]:
    """Return the chains' progress in today's form, with what format 1 did not record."""
    lacking = {"rounding": None, "warmup_length": None, "mode_gain": 0.0}
    chains = len(manifest.counts["posterior"])
    return {**{name: [value] * chains for name, value in lacking.items()}, **manifest.progress}


def upgrade_fit(manifest: Manifest) -> Mapping[str, Any]:
    """Return a record of the fit in today's form. Format 1 described each site in a sentence."""
    stored = manifest.fingerprint
    if "library" in stored:
        return stored
    sites, latents = {}, []
    for name, entry in stored["sites"].items():
        kind, _, shape = entry.partition(" of shape ")
        sites[name] = {"kind": kind, "shape": ast.literal_eval(shape)}
        plain = re.sub(r"_[^_]+__$", "", name)  # PyMC samples "scale" as "scale_log__".
        if kind in ("continuous", "discrete"):
            latents.append(plain if plain in stored["sites"] else name)
    is_density = manifest.layout.attrs.get("inference_library") == "jax"
    is_pymc = "pymc" in manifest.run.get("versions", ())
    return {
        "library": "pymc" if is_pymc else "jax" if is_density else "numpyro",
        "sites": sites,
        "latents": latents,
        "renamed": {},
        "data": stored.get("data", {}),
        "labels": stored.get("labels"),
        "masks": None,
        "program": None,
        "landmarks": [],
        "kernel": stored.get("settings", {}),
    }


def upgrade_probe(probe: dict[str, Any]) -> dict[str, Any]:
    """Return a probe in today's form. Format 1 named each of its checksums in a phrase."""
    if "digests" not in probe:
        return probe
    parts: dict[str, dict[str, object]] = {"terms": {}, "values": {}}
    for phrase, checksum in probe["digests"].items():
        quantity, _, name = phrase.partition(" of ")
        part = parts["values" if quantity == "the value" else "terms"]
        part[ast.literal_eval(name) if name else "potential_fn"] = checksum
    kept = {"position": probe["position"], "environment": probe["environment"]}
    return {**kept, **parts, **({} if "runner_version" in probe else {"narrowed": True})}


def upgrade_state(arrays: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    """Return a state of tracekit's NUTS in today's form, and any other state as it is.

    The first release kept directions as columns, and either moments or draws, not both. No
    release counted the leaves of a tree, which were its steps.
    """
    found, prefix = dict(arrays), ".adapt_state."
    if prefix + "troubled" not in found:
        return arrays
    found.setdefault(".num_leaves", found[".num_steps"])
    columns = found.pop(prefix + "metric.directions", None)
    if columns is None:
        return found
    found[prefix + "metric.rows"] = columns.swapaxes(-1, -2)
    if prefix + "memory.samples" in found:
        for name in ("samples", "moved"):
            found[f"{prefix}recent.{name}"] = found.pop(f"{prefix}memory.{name}")
        found[prefix + "diagonal"] = found[prefix + "metric.scale"]
        *chains, size, _ = columns.shape
        zeros = np.zeros((*chains, 2, 2, size), columns.dtype)
        empty = {"count": zeros[..., 0, 0], "mean": zeros, "squares": zeros}
        found |= {f"{prefix}memory.{name}": array for name, array in empty.items()}
    return found


def was_narrowed(probe: Mapping[str, Any]) -> bool:
    """Return whether the first release made a probe, from arrays that it had cut to 32 bits."""
    return bool(probe.get("narrowed"))


def least_tolerance(probe: Mapping[str, Any], *, passes_all_arrays: bool) -> float:
    """Return how far the release that made a probe has itself moved the model's results.

    Narrowing changed nothing for a model that takes all of its arrays as inputs.
    """
    return _NARROWING_TOLERANCE if was_narrowed(probe) and not passes_all_arrays else 0.0


def stores_both_names(manifest: Manifest) -> bool:
    """Return whether a run has the statistic that ArviZ reads. The first release had only ours."""
    return any(array.label == SATURATED_IN_ARVIZ for array in manifest.sampled_arrays())


def is_spare_outdated(spare: Manifest, read_shape: Callable[[str], tuple[int, ...]]) -> bool:
    """Return whether the first release, which kept no spare manifest, has resized a Zarr store."""
    if spare.format_version > 1:
        return False
    (draws,) = (array for array in spare.layout.arrays if array.path == "posterior/draw")
    return read_shape(draws.path) not in (draws.shape, spare.shape_of(draws))


def is_later_in_format_1(spare: Manifest, in_root: Manifest) -> bool:
    """Return whether a Zarr store's spare manifest is later than the root's. Neither has a serial.

    Every writer stored the spare one first, except those of version 0.1.0, which have no name.
    """
    has_more = sum(spare.counts["posterior"]) > sum(in_root.counts["posterior"])
    return has_more or in_root.writer not in ("", spare.writer)


def was_cut_at_the_edge(draws: np.ndarray, support: Support) -> bool:
    """Return whether an earlier runner's draws of a site show that it lost mass at an edge.

    It computed a density from the rounded value, so it missed most of the mass that lies closer
    to an edge than floats can. Whatever it found there is only a small part of what it lost.
    """
    limits = np.finfo(draws.dtype)
    smallest = float(limits.tiny) / float(limits.eps)
    at_edge = (draws < smallest) | (draws > 1 / smallest)
    if support == "unit interval":
        at_edge |= draws >= 1 - limits.eps
    elif support == "simplex":  # It broke a stick, and each break was clipped like a Beta.
        rest = np.cumsum(draws[..., :0:-1], axis=-1, dtype=float)[..., ::-1]
        at_edge[..., :-1] |= np.isclose(rest, limits.eps * draws[..., :-1], rtol=0.01, atol=0)
    return bool(at_edge.sum() > max(_MAX_SHARE_AT_THE_EDGE * draws.size, _MIN_VALUES_AT_THE_EDGE))
