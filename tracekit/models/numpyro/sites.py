"""Finding the sites of a NumPyro model, and the handlers under which tracekit runs it."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions, handlers, validation_enabled
from numpyro.distributions.transforms import biject_to
from numpyro.infer import init_to_uniform
from numpyro.primitives import Message, Messenger

from tracekit.errors import ModelError, warn
from tracekit.format.fit import Kind
from tracekit.models.arguments import Call, PyTree
from tracekit.models.compiling import compile_program
from tracekit.models.interface import Shape, Site, Sites, Values, fixed_key
from tracekit.models.numpyro.numpyro_private import ModelFunction, is_after_scan, mask_of
from tracekit.models.variables import shape_of

_WRAPPERS = (
    distributions.Independent,
    distributions.ExpandedDistribution,
    distributions.MaskedDistribution,
)
"""These change how a distribution's values are counted, and not how they are drawn."""


def unwrap(distribution: distributions.Distribution) -> tuple[distributions.Distribution, PyTree]:
    """Return the distribution inside any plates, masks and `to_event`, and its elements' mask.

    The mask is True, False, or an array that broadcasts against that distribution's batch.
    """
    masks = []
    while type(distribution) in _WRAPPERS:
        if type(distribution) is distributions.MaskedDistribution:
            masks.append((mask_of(distribution), distribution.event_dim))
        distribution = distribution.base_dist
    if any(mask is False for mask, _ in masks):
        return distribution, False
    arrays = (
        jnp.reshape(mask, jnp.shape(mask) + (1,) * (event_dim - distribution.event_dim)) != 0
        for mask, event_dim in masks
        if mask is not True
    )
    return distribution, functools.reduce(operator.and_, arrays, True)


def masked_terms(site: Message) -> jax.Array | None:
    """Return which terms of a site's log likelihood its mask leaves out, if it has one."""
    base, mask = unwrap(site["fn"])
    if mask is True:
        return None
    shape = jnp.broadcast_shapes(jnp.shape(site["value"]), site["fn"].shape())
    elements = jnp.broadcast_to(mask, shape[: len(shape) - base.event_dim])
    return ~elements.any(tuple(range(len(shape) - site["fn"].event_dim, elements.ndim)))


class AllRows(Messenger):  # type: ignore[misc]
    """Gives a subsampled plate all of its rows, in order."""

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "plate" and msg["args"][1] is not None:
            size = msg["args"][0]
            msg.update(args=(size, None), value=jnp.arange(size))


class Masking(Messenger):  # type: ignore[misc]
    """Keeps only some terms of the likelihood of some sites."""

    def __init__(self, fn: ModelFunction, is_kept: Mapping[str, np.ndarray]) -> None:
        super().__init__(fn)
        self._is_kept = is_kept

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and msg["name"] in self._is_kept:
            msg["fn"] = msg["fn"].mask(self._is_kept[msg["name"]])


class DefaultKey(Messenger):  # type: ignore[misc]
    """Gives `numpyro.prng_key()` the key that NumPyro gives it inside the density."""

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "prng_key" and msg["value"] is None:
            msg["value"] = jax.random.key(0)


class Unobserved(Messenger):  # type: ignore[misc]
    """Has observed sites drawn afresh, in the shape of their data even if no plate says so."""

    def __init__(self, fn: ModelFunction, names: Sequence[str]) -> None:
        super().__init__(fn)
        self._names = names

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and msg["name"] in self._names and msg["value"] is not None:
            if is_after_scan(msg):  # The loop has already run, with the data in its carry.
                warn(
                    f"{msg['name']!r} is observed inside a scan, so it is predicted one step ahead "
                    "of its data. To simulate whole series, pass None for its observations."
                )
            shape, fn = jnp.shape(msg["value"]), msg["fn"]
            batch = jnp.broadcast_shapes(shape[: max(len(shape) - fn.event_dim, 0)], fn.batch_shape)
            msg.update(fn=fn.expand(batch), value=None, is_observed=False)


class NewGroups(Messenger):  # type: ignore[misc]
    """Draws some sites from their priors, and keeps the stored values of the groups that have any.

    That is the new groups' distribution given the old ones only if the groups are independent.
    """

    def __init__(
        self, fn: ModelFunction, latents: Values, is_stored: Mapping[str, np.ndarray]
    ) -> None:
        super().__init__(fn)
        self._latents, self._is_stored = latents, is_stored

    def process_message(self, msg: Message) -> None:
        if msg["type"] != "sample" or (name := msg["name"]) not in self._is_stored:
            return
        (prior, _), is_stored = unwrap(msg["fn"]), self._is_stored[name]
        joint = tuple(range(is_stored.ndim - prior.event_dim, is_stored.ndim))
        splits_an_event = (is_stored.any(joint) != is_stored.all(joint)).any()
        if splits_an_event or is_after_scan(msg) or is_improper(prior):
            raise ModelError(
                f"New groups cannot be drawn for {name!r}, whose prior is improper or ties the "
                "groups together. Give them a site of their own."
            )
        drawn = msg["fn"].sample(msg["kwargs"]["rng_key"], msg["kwargs"]["sample_shape"])
        msg["value"] = jnp.where(is_stored, self._latents[name], drawn)


class _DistinctNames(handlers.trace):  # type: ignore[misc]
    """A trace that refuses a repeated name. NumPyro lets a plate replace an earlier site."""

    def postprocess_message(self, msg: Message) -> None:
        earlier = self.trace.get(msg.get("name"))
        types = {earlier["type"], msg["type"]} if earlier else set()
        if types & {"sample", "deterministic"}:
            both = "a site and a plate" if "plate" in types else "two sites"
            raise ModelError(f"{msg['name']!r} names {both} in the model. Rename one of them.")
        super().postprocess_message(msg)


def prototype_trace(
    function: ModelFunction, key: jax.Array, strategy: Callable[..., object], call: Call
) -> dict[str, Message]:
    """Run a model once, with its latent sites where the `init_strategy` puts them."""
    started = handlers.substitute(handlers.seed(function, key), substitute_fn=strategy)
    with validation_enabled(False):  # A bad value gets a better message later.
        return dict(_DistinctNames(started).get_trace(*call.args, **call.kwargs))


def trace_at(
    function: ModelFunction, latents: Values, call: Call, key: jax.Array
) -> dict[str, Message]:
    """Run a model at the given latent values, and return its sites. `key` draws the others."""
    seeded = handlers.seed(handlers.substitute(function, latents), key)
    return dict(handlers.trace(seeded).get_trace(*call.args, **call.kwargs))


def find_sites(function: ModelFunction, call: Call) -> Sites:
    """Return a model's sites in order, without its factors.

    The model is traced. It is run only if it computes its own data or params.
    """
    sites = Sites()

    def computed_values(key: jax.Array) -> dict[str, object]:
        computed: dict[str, object] = {}
        for name, message in prototype_trace(function, key, init_to_uniform, call).items():
            if (kind := _kind(message)) is None:
                continue
            value = message["value"] if kind in ("observed", "param") else None
            if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
                computed[name], value = value, None
            shape = shape_of(message["value"])
            free_shape = None
            if kind == "continuous":
                free_shape = tuple(biject_to(message["fn"].support).inverse_shape(shape))
            sites[name] = Site(kind, shape, _dims(message, shape or ()), value, free_shape)
        return computed

    traced = jax.jit(computed_values).trace(key := fixed_key())
    if not traced.out_info:
        return sites
    program = compile_program(traced)
    one, another = jax.device_get([program(key), program(jax.random.fold_in(key, 1))])
    for name, value in one.items():
        # An "observation" that changes with the latent sites, such as a residual, is not data.
        if sites[name].kind == "param" or np.array_equal(value, another[name], equal_nan=True):
            sites[name] = dataclasses.replace(sites[name], value=value)
    return sites


def _kind(message: Message) -> Kind | None:
    """Return the kind of site that a message is, or None for a plate or a factor."""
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


def is_improper(distribution: distributions.Distribution) -> bool:
    """Return whether this is a flat prior, from which nothing can be drawn."""
    return isinstance(_innermost(distribution), distributions.ImproperUniform)


def _is_factor(distribution: distributions.Distribution) -> bool:
    """Return whether this is the distribution of a `numpyro.factor`."""
    return isinstance(_innermost(distribution), distributions.Unit)


def _innermost(distribution: distributions.Distribution) -> distributions.Distribution:
    """Return the distribution inside any plates, masks or transforms."""
    while hasattr(distribution, "base_dist"):
        distribution = distribution.base_dist
    return distribution


def _dims(message: Message, shape: Shape) -> tuple[str | None, ...]:
    """Return the plate or the event dimension that each axis of a site belongs to."""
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
