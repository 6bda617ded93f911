"""Running a model at a trace's stored draws, for log likelihoods and predictions."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tracekit.checks import listing, suggestion
from tracekit.errors import InputError, ModelError
from tracekit.runner.compiled.compiling import compile_program, preparing
from tracekit.runner.frontends import problem_for
from tracekit.runner.identity.fingerprint import data_digests
from tracekit.runner.model.arguments import Arguments, ways_to_pass
from tracekit.runner.model.contents import dimensions
from tracekit.runner.model.faults import model_errors
from tracekit.runner.model.problem import seed_words, seeded_key
from tracekit.runner.model.values import nbytes, storable
from tracekit.runner.settings import replay_request
from tracekit.schema import Variable
from tracekit.sizes import MIB
from tracekit.trace.trace import Trace

_BLOCK_BYTES = 2 * MIB
_MOST_DRAWS = 1024
_READ_BYTES = 8 * MIB
_NOT_SAMPLED = ("observed", "enumerated")

AtOneDraw = Callable[[Any, Any, Any], dict[str, Any]]
"""From the latent sites' values, the model's arguments and a key, to values by name."""


def in_full_precision() -> Any:
    return jax.enable_x64(True)


@contextlib.contextmanager
def replaying(trace: Trace, model: Any, args: Any, kwargs: Any) -> Iterator["Replay"]:
    """In the precision of the stored draws, whatever JAX's own setting is."""
    stored = trace._variables("posterior").values()
    with jax.enable_x64(any(draws.dtype == "float64" for draws in stored)):
        with preparing(), model_errors("Preparing the model"):
            replay = Replay(trace, model, args, kwargs)
        yield replay


class Replay:
    def __init__(self, trace: Trace, model: Any, args: Any, kwargs: Any) -> None:
        self.trace = trace
        self.problem = problem_for(replay_request(model, args, kwargs), sampled=False)
        if self.problem.model is None:
            raise InputError("This kernel has no model, so no observed sites. Pass the model.")
        self.observed = self.problem.names("observed")
        posterior, sites = trace._variables("posterior"), self.problem.sites
        unobserved = self.problem.latents
        self.latents = {name: posterior[name] for name in unobserved if name in posterior}
        self._unstored = [name for name in unobserved if name not in posterior]
        for name, draws in self.latents.items():
            if draws.shape != sites[name].shape:
                raise ModelError(
                    f"The site {name!r} has the shape {sites[name].shape}, and its stored draws "
                    f"{draws.shape}. Give the sites of any new groups names of their own."
                )
        if not self.latents:
            raise ModelError(
                f"The trace has none of the model's latent sites ({listing(unobserved)}). "
                "Pass the model that was sampled, and store its latent sites."
            )

    def has_stored_data(self) -> bool:
        """Whether every array that the model is given now is what the run was given."""
        was = self.trace._manifest.fingerprint.get("data", {})
        return all(d in (None, was.get(n, d)) for n, d in data_digests(self.problem).items())

    def coords(self, sizes: Mapping[str, int]) -> dict[str, Any]:
        """The labels of these dimensions. New data of the old length need not have the old ones."""
        known = self.trace._coords(sizes) if self.has_stored_data() else {}
        own = self.problem.coords
        return known | {dim: own[dim] for dim in sizes if len(own.get(dim, ())) == sizes[dim] > 0}

    def log_likelihood(self, names: Sequence[str] | None, budget: int) -> "Program":
        self._require_stored(self._unstored)
        chosen = _chosen(names, self.observed, self.observed, "observed site")
        return Program(self, functools.partial(self.problem.log_likelihoods, chosen), budget, 0)

    def predictive(self, names: Sequence[str] | None, budget: int, seed: int) -> "Program":
        """A site that the run observed or did not have is drawn; one that it sampled is needed."""
        sampled = self.trace._manifest.fingerprint.get("sites", {})
        self._require_stored(
            [n for n in self._unstored if not sampled.get(n, "observed").startswith(_NOT_SAMPLED)]
        )
        drawn = [*self.observed, *self._unstored]
        sites = self.problem.sites
        known = [n for n in sites if sites[n].shape is not None and n not in self.problem.hidden]
        chosen = _chosen(names, drawn, known, "site to predict")
        return Program(self, functools.partial(self.problem.predictions, chosen), budget, seed)

    def _require_stored(self, missing: Sequence[str]) -> None:
        if missing:
            raise ModelError(
                f"The trace has no draws of {listing(missing)}. Give the model its data if that "
                "is observed; otherwise sample again with every latent site in var_names."
            )


class GroupOutline(NamedTuple):
    variables: list[Variable]
    coords: dict[str, Any]
    same_data: bool
    host_bytes: int


class Program:
    """Its blocks are sized from the model alone, so the budget changes no bit of a result."""

    def __init__(self, replay: Replay, at_one_draw: AtOneDraw, budget: int, seed: int) -> None:
        self._replay, self._at_one_draw = replay, at_one_draw
        problem = replay.problem
        self._one = {
            name: jax.ShapeDtypeStruct(draws.shape, jax.dtypes.canonicalize_dtype(draws.dtype))
            for name, draws in replay.latents.items()
        }
        with preparing(), model_errors("Preparing the model"), problem.params_held():
            self._key = seeded_key(seed_words(seed))
            *others, last = ways_to_pass(problem.request.args, problem.request.kwargs)
            for arguments in others:
                with contextlib.suppress(Exception):
                    lowered, shapes = self._lower(arguments)
                    break
            else:
                lowered, shapes = self._lower(last)
            self._compiled = compile_program(lowered)
        draw = sum(map(nbytes, self._one.values()))
        self._strip = max(min(_READ_BYTES, budget // 16) // max(draw, 1) // self._block, 1)
        self._strip *= self._block
        memory = self._compiled.memory_analysis()
        on_cpu = problem.key.device.platform == "cpu"
        # Two blocks of results, and a strip of the posterior with the sink's copies of it.
        self.host_bytes = int(
            on_cpu * memory.temp_size_in_bytes
            + 2 * memory.output_size_in_bytes
            + max(draws.reading_bytes for draws in replay.latents.values())
            + 4 * draw * min(self._strip, max(replay.trace.chain_draws))
        )
        dims = dimensions(problem, {n: s.shape for n, s in shapes.items()}, self._dims(shapes))
        self.variables = [Variable(n, s.shape, s.dtype, dims[n]) for n, s in shapes.items()]

    def outline(self) -> GroupOutline:
        sizes = {dim: n for v in self.variables for dim, n in zip(v.dims, v.shape, strict=True)}
        replay = self._replay
        return GroupOutline(
            self.variables, replay.coords(sizes), replay.has_stored_data(), self.host_bytes
        )

    def of_chains(
        self, chains: range, advance: Callable[[int], None]
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        for chain in chains:
            for block in self.blocks(chain, self._replay.trace.chain_draws[chain], advance):
                yield chain, block

    def blocks(
        self, chain: int, count: int, advance: Callable[[int], None] = lambda _: None
    ) -> Iterator[dict[str, Any]]:
        """The values at the first `count` draws of a chain, on the host."""
        view = self._replay.trace.select_chains([chain])._variables("posterior", list(self._one))
        for start in range(0, count, self._strip):
            span = range(start, min(start + self._strip, count))
            strip = {name: draws.read(range(1), span)[0] for name, draws in view.items()}
            for first in range(0, len(span), self._block):
                size = min(self._block, len(span) - first)
                latents = {n: self._padded(n, v[first : first + size]) for n, v in strip.items()}
                numbers = np.uint32(chain), np.uint32(start + first), np.int32(size)
                with model_errors("Running the model"):
                    found = jax.device_get(self._compiled(latents, self._key, *numbers, self._data))
                yield {name: values[:size] for name, values in found.items()}
                advance(sum(values[:size].nbytes for values in found.values()))

    def _padded(self, name: str, values: Any) -> Any:
        block = np.zeros((self._block, math.prod(self._one[name].shape)), self._one[name].dtype)
        block[: len(values)] = values
        return block.reshape(self._block, *self._one[name].shape)

    def _dims(self, shapes: Mapping[str, Any]) -> dict[str, Any]:
        """Those that the run gave a site's data or values, as far as they go."""
        trace, dims = self._replay.trace, {}
        for group, skipped in (("posterior", 2), ("observed_data", 0)):
            for name, variable in trace[group].items() if group in trace.groups else ():
                if (shape := shapes.get(str(name))) is not None:
                    dims[str(name)] = variable.dims[skipped:][: shape.ndim]
        return dims

    def _lower(self, arguments: Arguments) -> tuple[Any, dict[str, Any]]:
        self._data = jax.device_put(arguments.arrays())
        order: list[str] = []

        def at(latents: Any, key: Any, data: Any) -> dict[str, Any]:
            values = self._at_one_draw(latents, arguments.with_arrays(data), key)
            order[:] = values
            return {name: storable(value) for name, value in values.items()}

        shapes = jax.eval_shape(at, self._one, self._key, self._data)
        size = sum(map(nbytes, [*shapes.values(), *self._one.values()]))
        block = self._block = min(max(_BLOCK_BYTES // max(size, 1), 1), _MOST_DRAWS)

        def run(latents: Any, key: Any, chain: Any, first: Any, count: Any, data: Any) -> Any:
            # Draw by draw, so that the model's intermediates do not multiply.
            def one(i: Any, found: Any) -> Any:
                own = jax.random.fold_in(jax.random.fold_in(key, chain), first + i.astype("uint32"))
                values = at(jax.tree.map(lambda leaf: leaf[i], latents), own, data)
                return {name: found[name].at[i].set(values[name]) for name in found}

            empty = {name: jnp.zeros((block, *s.shape), s.dtype) for name, s in shapes.items()}
            return lax.fori_loop(np.int32(0), count, one, empty)

        blocks = {n: jax.ShapeDtypeStruct((block, *s.shape), s.dtype) for n, s in self._one.items()}
        numbers = np.uint32(0), np.uint32(0), np.int32(0)
        lowered = jax.jit(run).lower(blocks, self._key, *numbers, self._data)
        return lowered, {name: shapes[name] for name in order}


def _chosen(
    names: Sequence[str] | None, default: Sequence[str], known: Sequence[str], kind: str
) -> list[str]:
    for name in (name for name in names or () if name not in known):
        raise InputError(f"var_names has {name!r}, which is no {kind}. {suggestion(name, known)}")
    if not (names or default):
        raise ModelError(f"The model has no {kind}. Pass its data in model_args or model_kwargs.")
    return list(dict.fromkeys(names or default))
