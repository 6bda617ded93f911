"""Evaluating a model at some stored draws, to see whether it gives what the run stored there.

Probes have two positions, and so miss a change that shows only in a part of the posterior.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from tracekit.budget import MIB
from tracekit.format.chunks import tile_of
from tracekit.format.fit import ROUNDING_MARGIN, Checksum, Difference, Topic, checksums_agree
from tracekit.models.arguments import Arguments, Call
from tracekit.models.evaluate import Evaluator
from tracekit.models.interface import HostValues, Model, Values, fixed_key
from tracekit.models.probes import checksum, nudged, subsample
from tracekit.models.variables import storable
from tracekit.read.draws import Draws
from tracekit.read.view import TraceView

EVEN_DRAWS = 256
"""So many draws miss a change to 3% of the posterior once in 2,400 times."""

_MAX_CHAINS = 16
_MAX_PARAMETERS = 64  # whose extremes are looked for
_MAX_VALUES = 4096  # that are compared, of each stored deterministic
_MAX_SEARCHED_DRAWS = 2**16  # of a chain, for its extremes
_BYTES_AT_ONCE = 1 * MIB
_HARMLESS_LP = {"float64": 1e-5, "float32": 1e-2}
"""No result can show so small a change, and a solver inside a model may be no more exact."""


class StoredDraws:
    """Evenly spaced draws of one store, and those at which `lp` or a parameter is extreme."""

    def __init__(
        self, view: TraceView, model: Model, arguments: Arguments, tolerance: float
    ) -> None:
        self._model, self._arguments, self._tolerance = model, arguments, tolerance
        self._posterior = view.variables("posterior")
        self._latents = {name: self._posterior[name] for name in model.latents}
        has_stats = "sample_stats" in view.own_groups
        self._lp = view.variables("sample_stats").get("lp") if has_stats else None
        self.has_lp = self._lp is not None
        self._chosen = self._choose(view.chain_draws)

    @staticmethod
    def can_serve(view: TraceView, model: Model) -> bool:
        """Return whether a trace has any draws of all of a model's latent sites."""
        stored = view.variables("posterior")
        return bool(model.latents and any(view.chain_draws)) and all(
            name in stored and stored[name].shape == model.sites[name].shape
            for name in model.latents
        )

    def density_differences(self) -> Iterator[Difference]:
        """Yield a difference if the model's log density is not the stored `lp`."""
        model, precision = self._model, jnp.result_type(float).name

        def log_density(latents: Values, call: Call, _: jax.Array) -> Values:
            position = model.density.position_of(latents, call)
            again = model.density.values(position, call, fixed_key())
            ours, theirs = (ravel_pytree([v[n] for n in latents])[0] for v in (again, latents))
            # A draw that has lost its position to rounding at an edge cannot serve.
            limits, size = np.finfo(precision), abs(theirs)
            smallest = limits.tiny / limits.eps
            is_lost = ~jnp.isclose(ours, theirs, limits.eps**0.5, 0) & (size > 0)
            is_lost |= (size > 0) & (size < smallest) | (size > 1 / smallest)
            return {
                "lp": jnp.where(is_lost.any(), np.nan, model.density.log_density(position, call))
            }

        if self._lp is None:
            return
        around, parts = self._compile(log_density), []
        for chain, draws, latents in self._read():
            stored = self._lp.take([range(chain, chain + 1), draws])[0]
            parts.append([stored, *(each["lp"] for each in around(latents))])
        stored, now, *nearby = np.concatenate(parts, axis=1, dtype=float)
        with np.errstate(invalid="ignore"):
            rounding = np.abs(nearby - now).max(axis=0)
            # A density of 0 on both sides of a draw is a changed model, and no rounding.
            rounding[np.isneginf([now, *nearby]).all(axis=0)] = 0
            allowed = self._tolerance * (abs(stored) + model.dimension) + _HARMLESS_LP[precision]
            differs = abs(now - stored) > allowed + _margin(rounding)
        if differs.any():
            share = f"{differs.sum()} of {len(differs)} stored draws"
            yield Difference(Topic.DENSITY, "", f"the log density differs at {share}")

    def value_differences(self, names: Sequence[str]) -> Iterator[Difference]:
        """Yield those of these stored deterministics for which the model gives other values."""
        corners = {name: _corner(self._posterior[name], _MAX_VALUES) for name in names}

        def values(latents: Values, call: Call, _: jax.Array) -> Values:
            found = self._model.density.deterministics(names, latents, call, fixed_key())
            parts = {name: tuple(slice(len(axis)) for axis in corners[name]) for name in names}
            return {name: storable(found[name])[parts[name]] for name in names}

        around = self._compile(values)
        rows: dict[str, list[list[float]]] = {name: [] for name in names}
        for chain, draws, latents in self._read(len(names) * _MAX_VALUES):
            computed = around(latents)
            for name, corner in corners.items():
                stored = self._posterior[name].take([range(chain, chain + 1), draws, *corner])[0]
                for was, now, *nearby in zip(
                    stored, *(each[name] for each in computed), strict=True
                ):
                    rounding = max(_distance(now, each) for each in nearby)
                    size = _distance(np.where(np.isfinite(was), was, 0), np.zeros(()))
                    rows[name].append([_distance(now, was), size, rounding])
        for name in names:
            change, size, rounding = np.array(rows[name]).T
            if (differs := change > self._tolerance * size + _margin(rounding)).any():
                share = f"{differs.sum()} of {len(differs)} stored draws"
                yield Difference(Topic.VALUE, name, f"the value of {name!r} differs at {share}")

    def digest_differences(self, stored: Mapping[str, Checksum]) -> Iterator[Difference]:
        """Yield those of these deterministics for which `digests` is no longer the same."""
        for name, (now, nearby, _) in self.digests(list(stored)).items():
            if not checksums_agree(stored[name], now, nearby, self._tolerance, floor=0):
                yield Difference(Topic.VALUE, name, f"the value of {name!r} differs")

    def digests(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Return each deterministic's checksum over all these draws, and those a rounding away."""

        def checksums(latents: Values, call: Call, _: jax.Array) -> Values:
            found = self._model.density.deterministics(names, latents, call, fixed_key())
            return {name: checksum(subsample(found[name])) for name in names}

        around = self._compile(checksums)
        found = [around(latents) for _, _, latents in self._read()]
        weights = np.sin(np.arange(1, sum(map(len, self._chosen.values())) + 1)) + 2

        def combined(name: str) -> np.ndarray:
            parts = [[each[name] for each in part] for part in found]
            sums, norms, not_finite = np.moveaxis(np.concatenate(parts, axis=1, dtype=float), -1, 0)
            return np.stack([sums @ weights, np.hypot.reduce(norms, -1), not_finite.sum(-1)], -1)

        return {name: np.nan_to_num(combined(name)) for name in names}

    def _compile(
        self, function: Callable[[Values, Call, jax.Array], Values]
    ) -> Callable[[HostValues], list[HostValues]]:
        """Return what gives a function's results at draws, and a rounding error to either side."""
        shapes = {n: jax.ShapeDtypeStruct(d.shape, d.dtype) for n, d in self._latents.items()}
        evaluator = Evaluator(self._model, function, shapes, arguments=self._arguments)
        evaluator.compile(draws=3 * EVEN_DRAWS)

        def around(latents: HostValues) -> list[HostValues]:
            nearby = [{n: nudged(v, sign) for n, v in latents.items()} for sign in (1, -1)]
            count = len(next(iter(latents.values())))
            return [evaluator.run(each, count) for each in (latents, *nearby)]

        return around

    def _read(self, other_values: int = 0) -> Iterator[tuple[int, np.ndarray, HostValues]]:
        """Yield a chain, a few of its chosen draws, and the latent values at those."""
        size = sum(draws.size for draws in self._latents.values()) + other_values
        step = max(_BYTES_AT_ONCE // (8 * size + 1), 1)
        for chain, chosen in self._chosen.items():
            for draws in np.split(chosen, range(step, len(chosen), step)):
                values = {
                    name: each.take([range(chain, chain + 1), draws, *map(range, each.shape)])[0]
                    for name, each in self._latents.items()
                }
                yield chain, draws, values

    def _choose(self, counts: Sequence[int]) -> dict[int, np.ndarray]:
        """Return the draws to use, by chain. They depend on nothing but the stored draws."""
        longest = sorted(np.flatnonzero(counts).tolist(), key=lambda chain: -counts[chain])
        enough = int(np.searchsorted(np.cumsum([counts[c] for c in longest]), EVEN_DRAWS)) + 1
        chains = longest[: max(enough, _MAX_CHAINS)]
        every = [self._latents[name] for name in sorted(self._latents)][:_MAX_PARAMETERS]
        searched = [*every, *([self._lp] if self._lp else [])]
        width, total = _MAX_PARAMETERS // len(every), sum(counts[chain] for chain in chains)
        chosen = {}
        for place, chain in enumerate(chains):
            count = counts[chain]
            draws = [np.linspace(0, count - 1, math.ceil(EVEN_DRAWS * count / total)).astype(int)]
            if place < _MAX_CHAINS:
                draws += [_extremes(each, chain, count, width) for each in searched]
            chosen[chain] = np.unique(np.concatenate(draws))
        return chosen


def _extremes(draws: Draws, chain: int, count: int, parameters: int) -> np.ndarray:
    """Return the draws of a chain at which a variable's first parameters are least and greatest."""
    corner, searched = _corner(draws, parameters), range(count)[-_MAX_SEARCHED_DRAWS:]
    if not (size := math.prod(map(len, corner))):
        return np.zeros(0, int)
    step, found = max(_BYTES_AT_ONCE // (8 * size), 1), []
    for start in range(0, len(searched), step):
        span = searched[start : start + step]
        values = draws.take([range(chain, chain + 1), span, *corner]).reshape(len(span), size)
        signed = np.hstack([values, -values.astype(float)])
        found.append((signed.max(axis=0), span.start + signed.argmax(axis=0)))
    peaks, places = map(np.array, zip(*found, strict=True))
    return np.asarray(places[peaks.argmax(axis=0), range(2 * size)])


def _corner(draws: Draws, size: int) -> list[range]:
    """Return the positions of at most so many of a variable's first parameters."""
    return [
        range(min(*sizes)) for sizes in zip(tile_of(draws.shape, size), draws.shape, strict=True)
    ]


def _margin(rounding: np.ndarray) -> np.ndarray:
    """Return what rounding can explain at each draw. At one draw it may happen to show as 0."""
    known = rounding[np.isfinite(rounding)]
    usual = np.quantile(known, 0.9) if known.size else 0
    return np.asarray(ROUNDING_MARGIN * np.maximum(rounding, usual))


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    """Return the largest difference between two arrays. A NaN on one side only is infinite."""
    one, other = map(functools.partial(np.asarray, dtype=complex), (one, other))
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(abs(one - other), nan=np.inf, posinf=np.inf)
    is_same = (one == other) | (np.isnan(one) & np.isnan(other))
    return float(np.where(is_same, 0, gaps).max(initial=0))
