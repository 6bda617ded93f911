"""Matching another trace's positions and adaptation to a model, site by site.

If the posterior is the same, the metric and the centring are kept, and warmup tunes only the step
size. Otherwise they are warmup's first guess.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro.infer.mcmc import MCMCKernel

from tracekit.errors import InputError, warn
from tracekit.format.learnt import Learnt
from tracekit.models.arguments import Call, PyTree
from tracekit.models.compiling import compile_for_few_runs
from tracekit.models.interface import HostValues, Model, Shape, Start, is_finite, start_at
from tracekit.samplers.settings import Nuts, Request, Settings, WarmChain, WarmStart
from tracekit.samplers.states import choose
from tracekit.validation import listing

_SAME_DENSITY = 1e-5
"""Two log densities are the same within this share of their size. It allows for float32."""
_NOTHING = Learnt({}, math.nan, math.nan, {}, None, {})


class WarmHint(NamedTuple):
    """What one chain starts with. NaN stands wherever the other trace says nothing."""

    position: HostValues
    step_size: np.ndarray
    diagonal: np.ndarray
    """The scale of a metric with no directions, over the flat position."""
    scale: np.ndarray
    directions: np.ndarray
    stretches: np.ndarray
    centrings: dict[str, tuple[np.ndarray, ...]]


def known_or(known: ArrayLike, default: ArrayLike) -> jax.Array:
    """Return a hint's values where it has any, and elsewhere the default."""
    return jnp.where(jnp.isnan(known), default, known).astype(jnp.result_type(float))


def move_to(hint: WarmHint, start: Start, model: Model, call: Call) -> Start:
    """Move a start to the hint's position, if the density and its gradient are finite there."""
    known = {name: known_or(each, start.position[name]) for name, each in hint.position.items()}
    moved = start_at(model.density, start.position | known, call)
    chosen: Start = choose(is_finite(moved), moved, start)
    return chosen


def first_step_size(nuts: Nuts, hint: WarmHint | None) -> ArrayLike:
    """Return the user's step size, or else that of a warm start."""
    if hint is None or "step_size" in nuts.changed():
        return nuts.step_size
    return known_or(hint.step_size, nuts.step_size)


def match_warm_start(model: Model, request: Request) -> "WarmMatch | None":
    """Return the request's warm start beside the model, if it has one."""
    if request.warm_start is None:
        return None
    given = request.initial_values[0] if request.initial_values else {}
    takes_state = not isinstance(request.model, MCMCKernel)
    return WarmMatch(request.warm_start, model, given, takes_state=takes_state)


class WarmMatch:
    """A `WarmStart` beside the model that it is to start.

    Args:
        given: The latent sites that have `initial_values`, which take precedence.
        takes_state: False for a kernel that can be given nothing but initial values.
    """

    def __init__(
        self, warm: WarmStart, model: Model, given: Mapping[str, object], *, takes_state: bool
    ) -> None:
        self._warm, self._model, self._takes_state = warm, model, takes_state
        self._given = set(given)
        self._shapes = {n: model.sites[n].position_shape for n in sorted(model.names("continuous"))}
        # The chains' programs take the same inputs, so a site is matched in all or in none.
        wanted = [name for name in model.latents if name not in self._given]
        self._from_state = [name for name in wanted if self._is_in_states(name)]
        self._from_draws = [
            name
            for name in wanted
            if name not in self._from_state
            and all(_has(chain.values, name, model.sites[name].shape) for chain in warm.chains)
        ]
        self._unmatched = [n for n in wanted if n not in self._from_state + self._from_draws]

    def report(self) -> None:
        """Warn of what could not be taken from the other trace, and raise if nothing could."""
        model, chains = self._model, self._warm.chains
        if (model.names("discrete") and not model.discrete) or not model.sites:
            raise InputError(
                "warm_start needs a model whose latent sites are all continuous. Give the kernel "
                "its starting point instead, with init_strategy or initial_values."
            )
        if self._unmatched and not self._from_state and not self._from_draws:
            raise InputError(
                f"warm_start has none of the model's latent sites ({listing(self._unmatched)}) "
                f"with the same shape. It has {listing(self._warm.latents or chains[0].values)}."
            )
        if self._unmatched:
            reasons = "; ".join(map(self._describe_mismatch, self._unmatched[:8]))
            warn(
                f"warm_start did not match {listing(self._unmatched)}: {reasons}. "
                "Such a site starts afresh, and may need a longer warmup."
            )
        if unused := [name for name in self._warm.latents if name not in model.sites]:
            warn(f"warm_start has {listing(unused)}, which this model does not.")
        if not self._takes_state or not all(chain.learnt for chain in chains):
            why = (
                "The trace has no state of NUTS"
                if self._takes_state
                else "A ready kernel adapts by itself"
            )
            warn(
                f"{why}, so warm_start gives only positions, and no step size or metric. "
                "A short warmup may not be enough."
            )

    @property
    def has_directions(self) -> bool:
        """Whether the other trace's metric is more than a diagonal."""
        return any(chain.learnt and chain.learnt.low_rank for chain in self._warm.chains)

    def can_keep_metric(self, settings: Settings) -> bool:
        """Return whether the other trace learnt this very posterior, and in a longer warmup."""
        if self._model.discrete and self._model.discrete.changes_density:
            return False
        for chain in self._warm.chains:
            learnt = chain.learnt
            if not learnt or not self._fits_wholly(learnt, settings):
                return False
            if chain.warmup <= settings.warmup:
                return False
        model, first = self._model, self._warm.chains[0].learnt
        assert first
        position = {
            name: np.asarray(at, jnp.result_type(float)) for name, at in first.position.items()
        }
        traced = jax.jit(lambda at: model.density.log_density(at, model.call)).trace(position)
        density = float(compile_for_few_runs(traced)(position))
        return abs(density + first.potential) <= _SAME_DENSITY * (abs(density) + model.dimension)

    def last_draws(self, chain: int, settings: Settings) -> HostValues:
        """Return a chain's last draws of the sites that its state does not give."""
        values = self._chain(chain, settings).values
        return {name: values[name] for name in self._from_draws}

    def hint(self, chain: int, settings: Settings) -> WarmHint:
        """Return a chain's position and adaptation. Pooled chains all adapt as the first did."""
        own = self._chain(chain, settings).learnt or _NOTHING
        learnt = (self._warm.chains[0].learnt or _NOTHING) if settings.pool_adaptation else own
        placed = set(map(self._model.position_name, self._from_state))
        unknown = {name: np.full(shape, np.nan) for name, shape in self._shapes.items()}
        diagonal = np.concatenate(
            [
                (learnt.scales if self._has_scale(learnt, name, settings) else unknown)[
                    name
                ].ravel()
                for name in self._shapes
            ]
        )
        rank = min(settings.max_rank, diagonal.size)
        scale, directions, stretches = diagonal, np.zeros((rank, diagonal.size)), np.ones(rank)
        found = learnt.low_rank
        if found and len(found.stretches) <= rank and self._fits_wholly(learnt, settings):
            scale, used = found.scale, len(found.stretches)
            directions[:used], stretches[:used] = found.directions, found.stretches
        centrings = {}
        for name in self._centred(settings):
            has_centring = name in learnt.centrings and _has(
                learnt.position, name, self._shapes[name]
            )
            parts = learnt.centrings[name] if has_centring else [np.nan] * 3
            centrings[name] = tuple(np.broadcast_to(part, self._shapes[name]) for part in parts)
        hint = WarmHint(
            position={n: own.position[n] if n in placed else unknown[n] for n in self._shapes},
            step_size=np.array(learnt.step_size),
            diagonal=diagonal,
            scale=scale,
            directions=directions,
            stretches=stretches,
            centrings=centrings,
        )
        real: PyTree = jax.tree.map(lambda array: np.asarray(array, jnp.result_type(float)), hint)
        return WarmHint(*real)

    def _chain(self, chain: int, settings: Settings) -> WarmChain:
        """Return the chain to start from. The other trace's chains are taken in turn."""
        return self._warm.chains[chain // settings.chains_per_start % len(self._warm.chains)]

    def _is_in_states(self, latent: str) -> bool:
        name = self._model.position_name(latent)
        return self._takes_state and all(
            chain.learnt and _has(chain.learnt.position, name, self._shapes.get(name))
            for chain in self._warm.chains
        )

    def _centred(self, settings: Settings) -> list[str]:
        """Return the sites of a position whose centring this run uses."""
        return list(map(self._model.position_name, settings.reparameterized or ()))

    def _has_scale(self, learnt: Learnt, name: str, settings: Settings) -> bool:
        """Return whether a site's scale was learnt in the coordinates that this run moves in."""
        is_alike = (name in learnt.centrings) == (name in self._centred(settings))
        return is_alike and _has(learnt.scales, name, self._shapes[name])

    def _fits_wholly(self, learnt: Learnt, settings: Settings) -> bool:
        return learnt.position.keys() == self._shapes.keys() and all(
            self._has_scale(learnt, name, settings) for name in self._shapes
        )

    def _describe_mismatch(self, name: str) -> str:
        if (was := self._warm.chains[0].values.get(name)) is None:
            return f"{name!r} is not in that trace"
        return f"{name!r} had the shape {was.shape}, and now has {self._model.sites[name].shape}"


def _has(arrays: Mapping[str, np.ndarray], name: str, shape: Shape | None) -> bool:
    """Return whether there is a finite array of this name and shape."""
    return name in arrays and arrays[name].shape == shape and bool(np.isfinite(arrays[name]).all())
