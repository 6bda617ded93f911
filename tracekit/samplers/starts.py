"""Where each chain starts: its random keys, the user's initial values, and any warm start."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tracekit.errors import InputError
from tracekit.models.arguments import Call, PyTree
from tracekit.models.interface import HostValues, Model, Shape, Start, seeded_key
from tracekit.samplers.settings import Request
from tracekit.samplers.warm_start import WarmHint, match_warm_start, move_to
from tracekit.validation import describe, suggestion


class ChainStart(NamedTuple):
    """What a kernel is given to start one chain."""

    key: jax.Array
    """The chain's own key, from which all its transitions follow."""
    search_key: jax.Array
    """The key with which to look for a position. The chains of a superchain share it."""
    hint: PyTree
    warm: WarmHint | None

    def find(self, model: Model, call: Call, *, as_library: bool = False) -> Start:
        """Return the position to start at, with the potential and its gradient there."""
        found = model.density.find_start(self.search_key, self.hint, call, as_library=as_library)
        return move_to(self.warm, found, model, call) if self.warm else found


class Starts:
    """Makes each chain's `ChainStart`, in two steps, of which JAX can trace the second."""

    def __init__(self, model: Model, request: Request) -> None:
        self._model, self._settings = model, request.settings
        self.initial_values = [check_initial_values(model, v) for v in request.initial_values or ()]
        self._warm = match_warm_start(model, request)
        self.hint = functools.cache(self._hint)  # PyMC compiles a function for each.

    def inputs(self, chain: int) -> tuple[np.uint32, PyTree, WarmHint | None]:
        """Return the arrays from which `of_chain` makes this chain's start."""
        warm = self._warm.hint(chain, self._settings) if self._warm else None
        return np.uint32(chain), self.hint(chain), warm

    def of_chain(
        self, seed: PyTree, chain: PyTree, hint: PyTree, warm: WarmHint | None
    ) -> ChainStart:
        """Return a chain's start, given the run's `seed_words` and the chain's `inputs`."""
        own, shared = (
            jax.random.split(jax.random.fold_in(seeded_key(seed), number))
            for number in (chain, chain - chain % self._settings.chains_per_start)
        )
        return ChainStart(own[0], shared[1], hint, warm)

    def _hint(self, chain: int) -> PyTree:
        model, settings = self._model, self._settings
        chain -= chain % settings.chains_per_start
        values = {}
        if self._warm:
            values = check_initial_values(model, self._warm.last_draws(chain, settings))
        # The spare chains that fill a short batch start like the last real one.
        if given := self.initial_values[: chain + 1]:
            values |= given[-1]
        return model.density.start_hint(values, settings.seed, chain)


def check_initial_values(model: Model, given: Mapping[str, ArrayLike]) -> HostValues:
    """Return one chain's `initial_values` in their sites' shapes, or raise `InputError`.

    As in PyMC, a hidden name such as "scale_log__" gives a value on the sampler's scale.
    """
    if not model.sites:
        return {name: _initial_array(name, value, None) for name, value in given.items()}
    if model.names("discrete") and not model.discrete:
        raise InputError(
            "initial_values cannot be used with discrete latent sites. "
            "Give the inner kernel init_strategy=init_to_value(values=...) instead."
        )
    for name in (name for name in given if name not in model.hidden):
        if name not in model.latents:
            raise InputError(
                f"initial_values names {name!r}, which is not a latent site. "
                f"{suggestion(name, model.latents)}"
            )
        if (hidden := model.position_name(name)) != name and hidden in given:
            raise InputError(f"initial_values has both {name!r} and {hidden!r}. Keep one.")
    return {name: _initial_array(name, given[name], model.sites[name].shape) for name in given}


def _initial_array(name: str, value: ArrayLike, shape: Shape | None) -> np.ndarray:
    """Return an initial value as floats, broadcast to `shape` if that is given."""
    try:
        array = np.asarray(value, jnp.result_type(float))
        return array if shape is None else np.broadcast_to(array, shape)
    except (TypeError, ValueError) as error:
        wanted = "numbers" if shape is None else f"numbers in the shape {shape}"
        raise InputError(
            f"The initial value of {name!r} must be {wanted} ({describe(error)})."
        ) from error
