"""What a NumPyro model holds, found by tracing it once without computing it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np
import numpyro
from numpyro import distributions, handlers
from numpyro.infer import init_to_uniform

from tracekit.errors import ModelError

Kind = Literal[
    "continuous", "discrete", "enumerated", "deterministic", "observed", "constant", "param"
]


@dataclass(frozen=True)
class Site:
    kind: Kind
    shape: tuple[int, ...] | None
    """None if the value is not an array of numbers."""
    dims: tuple[str | None, ...]
    """For each axis, the plate or event dimension that it belongs to, where that is known."""
    value: Any = None
    """Data, or the value at which a `param` is held."""


class _DistinctNames(handlers.trace):  # type: ignore[misc]
    """NumPyro lets a plate silently replace an earlier site that has its name."""

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        earlier = self.trace.get(msg.get("name"))
        types = {earlier["type"], msg["type"]} if earlier else set()
        if types & {"sample", "deterministic"}:
            both = "a site and a plate" if "plate" in types else "two sites"
            raise ModelError(f"{msg['name']!r} names {both} in the model. Rename one of them.")
        super().postprocess_message(msg)


def prototype_trace(
    model: Callable[..., Any], key: Any, strategy: Any, args: Sequence[Any], kwargs: Any
) -> dict[str, Any]:
    """One pass through the model, with its latent sites where `strategy` puts them."""
    started = handlers.substitute(handlers.seed(model, key), substitute_fn=strategy)
    with numpyro.validation_enabled(False):  # a bad value gets a better message later
        return dict(_DistinctNames(started).get_trace(*args, **kwargs))


def find_sites(
    model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], key: Any
) -> dict[str, Site]:
    """The sites in the model's order, without factors."""
    sites: dict[str, Site] = {}

    def computed_values(key: Any) -> dict[str, Any]:
        computed = {}
        for name, message in prototype_trace(model, key, init_to_uniform, args, kwargs).items():
            if (kind := _kind(message)) is None:
                continue
            value = message["value"] if kind in ("observed", "param") else None
            if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
                computed[name], value = value, None
            shape = _shape(message["value"])
            sites[name] = Site(kind, shape, _dims(message, shape or ()), value)
        return computed

    program = jax.jit(computed_values)
    if not jax.eval_shape(program, key):
        return sites
    one, another = jax.device_get([program(key), program(jax.random.fold_in(key, 1))])
    for name, value in one.items():
        site = sites[name]
        # An "observation" that changes with the latent sites, such as a residual, is not data.
        if site.kind == "param" or np.array_equal(value, another[name], equal_nan=True):
            sites[name] = Site(site.kind, site.shape, site.dims, value)
    return sites


def _kind(message: Mapping[str, Any]) -> Kind | None:
    if message["type"] in ("param", "mutable"):
        return "param"
    if message["type"] == "deterministic":
        return "deterministic"
    if message["type"] != "sample" or _is_factor(message["fn"]):
        return None
    if message["is_observed"]:
        return "observed"
    if not message["fn"].support.is_discrete:
        return "continuous"
    return "enumerated" if message["infer"].get("enumerate") == "parallel" else "discrete"


def _is_factor(distribution: Any) -> bool:
    while hasattr(distribution, "base_dist"):  # plates and masks wrap it
        distribution = distribution.base_dist
    return isinstance(distribution, distributions.Unit)


def _shape(value: Any) -> tuple[int, ...] | None:
    if isinstance(value, jax.Array):
        return tuple(value.shape) if isinstance(value.dtype, np.dtype) else None
    try:
        return tuple(jax.eval_shape(lambda: jax.numpy.asarray(value)).shape)
    except (TypeError, ValueError):
        return None


def _dims(message: Mapping[str, Any], shape: tuple[int, ...]) -> tuple[str | None, ...]:
    dims: list[str | None] = [None] * len(shape)
    plates = [frame for frame in message.get("cond_indep_stack", ()) if frame.dim is not None]
    # A deterministic does not say how many of its axes are event axes. Like ArviZ, give the
    # plates the leading ones, if they fit there.
    sampled = message["type"] == "sample"
    for events in [message["fn"].event_dim] if sampled else range(len(shape), -1, -1):
        axes = {len(shape) - events + plate.dim: plate for plate in plates}
        fitting = {a: p.name for a, p in axes.items() if a >= 0 and shape[a] == p.size}
        if sampled or len(fitting) == len(plates):
            dims = [fitting.get(axis) for axis in range(len(shape))]
            break
    named = list(message.get("infer", {}).get("event_dims", ()))
    if 0 < len(named) <= len(dims):
        dims[-len(named) :] = named
    return tuple(dims)
