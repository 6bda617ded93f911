"""The front end for a `tracekit.StanModel`."""

import contextlib
import json
import math
import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np

from tracekit.errors import Failure, InputError, ModelError, warn
from tracekit.format.fit import Kind
from tracekit.models.arguments import Call, PyTree
from tracekit.models.interface import Density, Inspector, Model, Site, Sites, Values
from tracekit.models.stan.program import StanProgram
from tracekit.models.stan.source import StanSource
from tracekit.read.importers.cmdstan.columns import LOG_LIKELIHOOD, StanVariable, parse_header
from tracekit.target import Target

_UNCONSTRAINED = "_unconstrained__"  # Stan allows no name that ends in two underscores.


def load_stan(source: StanSource, call: Call, *, sampled: bool) -> Model:
    """Return the `Model` for a Stan program."""
    if call.args or call.kwargs:
        raise InputError(
            "A StanModel holds its own data, so it takes no model_args or model_kwargs."
        )
    if jnp.result_type(float) != "float64":
        raise InputError("Stan computes in float64. Leave out precision, or pass 'float64'.")
    program = StanProgram(source.load(), source.is_fatal)
    if sampled and not program.has_threads:
        warn(
            "The library was compiled without STAN_THREADS=true, so the chains take turns on one "
            "core. Add that to make_args."
        )
    density = StanDensity(program, Target(str(source.path)))
    return Model(
        library="bridgestan" if source.is_compiled else "stanli",
        call=call,
        data={name: _numbers(value) for name, value in json.loads(source.data).items()},
        density=density,
        own_inspector=_StanInspector(density, program),
        needs_cpu=True,
        can_reject=True,
        position_names=density.position_names,
        own_likelihoods=[LOG_LIKELIHOOD] if LOG_LIKELIHOOD in density.sites else [],
        source_hash=source.hash,
    )


def _numbers(value: object) -> np.ndarray | None:
    """Return the numbers of an entry of Stan's JSON in one row, or None if it is text."""
    with contextlib.suppress(ValueError):
        return np.array(jax.tree.leaves(value), float)
    return None


class _StanInspector(Inspector):
    """Sees the density as one term, and has Stan's messages."""

    def __init__(self, density: Density, program: StanProgram) -> None:
        super().__init__(density, term="the Stan program")
        self._program = program

    def take_failures(self) -> Counter[Failure]:
        return self._program.take_failures()


class _Block:
    """The variables of one block of a program, which Stan lists together in a flat vector."""

    def __init__(self, names: list[str], source: Target) -> None:
        self.size = len(names)
        self.variables: dict[str, StanVariable] = {}
        self._order = np.zeros(0, int)
        if names:
            self.variables, self._order = parse_header(",".join(names).encode(), source)

    def read(self, flat: jax.Array) -> Values:
        """Return the variables, from a vector that ends with this block."""
        ordered, values = flat[flat.size - self.size + self._order], {}
        for name, (shape, is_complex, first) in self.variables.items():
            own = ordered[first : first + math.prod(shape) * (1 + is_complex)]
            values[name] = (own[::2] + 1j * own[1::2] if is_complex else own).reshape(shape)
        return values

    def write(self, values: Values) -> jax.Array:
        """Undo `read`."""
        parts = [
            jnp.stack([values[name].real, values[name].imag], -1) if is_complex else values[name]
            for name, (_, is_complex, _) in self.variables.items()
        ]
        return jnp.concatenate([jnp.ravel(part) for part in parts])[self._order.argsort()]


class StanDensity(Density):
    """A position has a flat vector for each parameter that the program declares."""

    def __init__(self, program: StanProgram, source: Target) -> None:
        self._program = program
        blocks = [_Block(names, source) for names in program.columns()]
        self._parameters, self._transformed, self._generated = blocks
        self._sizes = Counter(map(_position_name, program.bridge.param_unc_names()))
        if not self._sizes:
            raise ModelError(
                "The Stan program has no parameters. To simulate, run it with CmdStan."
            )
        self.position_names = {name: _position_name(name) for name in self._parameters.variables}
        sites = Sites({name: Site("continuous", (size,)) for name, size in self._sizes.items()})
        kinds: list[Kind] = ["deterministic", "deterministic", "generated"]
        for block, kind in zip(blocks, kinds, strict=True):
            sites |= {name: Site(kind, each.shape) for name, each in block.variables.items()}
        super().__init__(sites)

    def log_density(self, position: Values, call: Call) -> jax.Array:
        density: jax.Array = self._program.log_density(self._flat(position))
        return density

    def values(self, position: Values, call: Call, key: jax.Array) -> Values:
        # A block that fails gives NaN for all, so each is asked for apart.
        constrain, flat = self._program.constrain, self._flat(position)
        return (
            position
            | self._parameters.read(constrain(flat))
            | self._transformed.read(constrain(flat, transformed=True))
            | self._generated.read(self._program.generate(flat, key))
        )

    def position_of(self, latents: Values, call: Call) -> Values:
        flat = self._program.unconstrain(self._parameters.write(latents))
        parts = jnp.split(flat, np.cumsum(list(self._sizes.values()))[:-1])
        return dict(zip(self._sizes, parts, strict=True))

    def propose_start(self, key: jax.Array, hint: PyTree, call: Call) -> Values:
        position = super().propose_start(key, {}, call)
        if not hint:
            return position
        at_random = self._parameters.read(self._program.constrain(self._flat(position)))
        unconstrained = {name: hint[name] for name in hint if name in position}
        return self.position_of(at_random | hint, call) | unconstrained

    def _flat(self, position: Values) -> jax.Array:
        return jnp.concatenate([position[name] for name in self._sizes])


def _position_name(column: str) -> str:
    return re.split("[.:]", column, maxsplit=1)[0] + _UNCONSTRAINED
