"""A NumPyro model run again at given values of its latent sites."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax, random
from numpyro import handlers, validation_enabled
from numpyro.primitives import Messenger

from tracekit.errors import warn
from tracekit.models.arguments import Call


def log_likelihoods(
    model: Any, names: Sequence[str], latents: Mapping[str, Any], call: Call, key: Any
) -> dict[str, Any]:
    """As NumPyro's `log_likelihood`: masked observations count 0, and `scale` is not applied."""
    sites = _sites(DefaultKey(AllRows(model)), latents, call, key)
    return {name: sites[name]["fn"].log_prob(sites[name]["value"]) for name in names}


def values_of(
    model: Any, names: Sequence[str], latents: Mapping[str, Any], call: Call, key: Any
) -> dict[str, Any]:
    sites = _sites(model, latents, call, key)
    return {name: sites[name]["value"] for name in names}


def run_without_drawing(model: Any, latents: Mapping[str, Any], call: Call, key: Any) -> None:
    """Run the model's own code, but none of its distributions' samplers or densities."""

    def any_value(site: dict[str, Any]) -> Any:
        if site["type"] != "sample" or site["is_observed"] or site["value"] is not None:
            return None
        support, shape = site["fn"].support, site["fn"].shape(site["kwargs"]["sample_shape"])
        return support.feasible_like(jnp.zeros(shape, int if support.is_discrete else float))

    given = handlers.seed(handlers.substitute(model, data=dict(latents)), key)
    with validation_enabled(False):
        handlers.substitute(given, substitute_fn=any_value)(*call[0], **call[1])


class AllRows(Messenger):  # type: ignore[misc]
    """Gives a subsampled plate all of its rows, in order."""

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "plate" and msg["args"][1] is not None:
            size = msg["args"][0]
            msg.update(args=(size, None), value=jnp.arange(size))


class DefaultKey(Messenger):  # type: ignore[misc]
    """Gives `numpyro.prng_key()` the key that NumPyro gives it inside the density."""

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "prng_key" and msg["value"] is None:
            msg["value"] = random.key(0)


class Unobserved(Messenger):  # type: ignore[misc]
    """Has observed sites drawn afresh, in the shape of their data even if no plate says so."""

    def __init__(self, fn: Any, names: Sequence[str]) -> None:
        super().__init__(fn)
        self._names = names

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["name"] in self._names and msg["value"] is not None:
            if msg.get("_control_flow_done"):  # the loop has run, with the data in its carry
                warn(
                    f"{msg['name']!r} is observed inside a scan, so it is predicted one step ahead "
                    "of its data. To simulate whole series, pass None for its observations."
                )
            shape, fn = jnp.shape(msg["value"]), msg["fn"]
            batch = lax.broadcast_shapes(shape[: max(len(shape) - fn.event_dim, 0)], fn.batch_shape)
            msg.update(fn=fn.expand(batch), value=None, is_observed=False)


def _sites(model: Any, latents: Mapping[str, Any], call: Call, key: Any) -> Any:
    seeded = handlers.seed(handlers.substitute(model, data=dict(latents)), key)
    return handlers.trace(seeded).get_trace(*call[0], **call[1])
