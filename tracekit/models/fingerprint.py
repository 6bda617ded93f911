"""What makes a run the same run: its settings, sites and data. `behaviour` adds the model."""

import functools
import hashlib
import inspect
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.mcmc import MCMCKernel

from tracekit.format.manifest import Manifest
from tracekit.models.compile_cache import processor
from tracekit.models.numpyro import Problem

_AS_IN_SAMPLE = {"target_accept_prob": "target_accept"}
_HASHED_AT_ONCE = 2**16

RUNNER_VERSION = 2
"""It rises when the same call would give other draws. The first release stored none, and is 1."""


def describe_run(problem: Problem) -> dict[str, Any]:
    """The settings that are stored with the trace, and that `Trace.settings` shows."""
    request = problem.request
    libraries = dict.fromkeys((problem.library, "numpyro", "jax", "jaxlib"))
    record = {
        **vars(request.settings),
        "precision": jnp.result_type(float).name,
        "kernel": type(problem.kernel).__name__,
        "device": problem.key.device.device_kind,
        "processor": processor(),
        "versions": {name: version(name) for name in libraries},
        "runner_version": RUNNER_VERSION,
    }
    if problem.kernel is not request.model:
        nuts = vars(request.nuts)
        plain = [name for name in nuts if name not in ("inverse_mass_matrix", "init_strategy")]
        record |= {name: nuts[name] for name in plain}
    return record


def fingerprint(problem: Problem) -> dict[str, Any]:
    given = problem.request.initial_values
    starts = [problem.initial_values(chain) for chain in range(len(given or ()))]
    return {
        "settings": {**_kernel_settings(problem.kernel), "initial_values": _digest(starts)},
        "sites": {
            name: f"{site.kind} of shape {site.shape}" for name, site in problem.sites.items()
        },
        "data": data_digests(problem),
        "labels": label_digests(problem),
    }


def data_digests(problem: Problem) -> dict[str, str | None]:
    return {name: _digest(value) for name, value in problem.data().items()}


def label_digests(problem: Problem) -> dict[str, str]:
    """Digest the labels that the model itself holds, which `sample(coords=...)` may override."""
    return {
        dim: hashlib.sha256(repr(list(map(str, labels))).encode()).hexdigest()[:16]
        for dim, labels in problem.coords.items()
    }


def changed_data(stored: Manifest, problem: Problem) -> list[str]:
    """Name the arrays that the model is given now, and that the run was given other values of."""
    was = stored.fingerprint.get("data", {})
    return [n for n, now in data_digests(problem).items() if now not in (None, was.get(n, now))]


def _kernel_settings(kernel: Any) -> dict[str, Any]:
    """What its constructor was given, as far as it keeps that under the same names."""
    settings: dict[str, Any] = {}
    for name in inspect.signature(type(kernel).__init__).parameters:
        value = vars(kernel).get(f"_{name}", vars(kernel).get(name))
        if isinstance(value, MCMCKernel):
            settings |= {name: type(value).__name__, **_kernel_settings(value)}
        elif name == "init_strategy":
            settings[name] = _strategy(value)
        elif not callable(value):
            settings[_AS_IN_SAMPLE.get(name, name)] = str(_setting(value))
    return settings


def _setting(value: Any) -> Any:
    """In a form that is the same in every process."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, MCMCKernel):
        return [type(value).__name__, _kernel_settings(value)]
    if isinstance(value, list | tuple):
        return [_setting(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if value is None or isinstance(value, int | float | str) else _digest(value)


def _strategy(strategy: Any) -> str:
    if not isinstance(strategy, functools.partial):
        return str(getattr(strategy, "__name__", type(strategy).__name__))
    # init_to_median and init_to_median() are one strategy.
    defaults = inspect.signature(strategy.func).parameters
    given = {
        name: value
        for name, value in strategy.keywords.items()
        if name not in defaults or _digest(value) != _digest(defaults[name].default)
    }
    return _strategy(strategy.func) + (_digest(given) or "")


def _digest(value: Any) -> str | None:
    """Of the numbers in `value`, as the run sees them. Text may be a path, so it does not count."""
    digest, empty = hashlib.sha256(), True
    for array in _arrays(value):
        empty = False
        digest.update(repr(array.shape).encode())
        seen = jax.dtypes.canonicalize_dtype(array.dtype) if array.dtype.kind in "fc" else None
        for start in range(0, array.size, _HASHED_AT_ONCE):
            with np.errstate(over="ignore"):
                part = array.flat[start : start + _HASHED_AT_ONCE].astype(seen or array.dtype)
            digest.update(part.astype("<c16" if array.dtype.kind == "c" else "<f8").tobytes())
    return None if empty else "#" + digest.hexdigest()[:16]


def _arrays(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | int | float | complex) or hasattr(value, "__array__"):
        try:
            if (array := np.asarray(value)).dtype.kind in "biufc":
                yield array
                return
        except (TypeError, ValueError):
            pass
    if isinstance(value, Mapping) or hasattr(value, "columns"):
        for key in sorted(value if isinstance(value, Mapping) else value.columns, key=str):
            yield from _arrays(value[key])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _arrays(item)
