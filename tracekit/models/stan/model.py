"""The front end for a `tracekit.StanModel`."""

import hashlib
import itertools
import json
import math
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from tracekit.errors import InputError, ModelError
from tracekit.format.fit import Kind
from tracekit.models.arguments import Call, PyTree
from tracekit.models.interface import Density, Inspector, Model, Site, Sites, Values
from tracekit.models.stan.program import StanProgram
from tracekit.models.stan.r_dump import read_r_dump
from tracekit.read.importers.cmdstan.columns import LOG_LIKELIHOOD, StanVariable, parse_header
from tracekit.target import Target
from tracekit.validation import printable

_UNCONSTRAINED = "_unconstrained__"  # Stan allows no name that ends in two underscores.
_DATA_SEED = 1234
"""For the random numbers of `transformed data`. All chains and all resumes must share them."""


def load_stan(path: Path, data: Mapping[str, object] | str | os.PathLike[str], call: Call) -> Model:
    """Return the `Model` for a Stan program."""
    if call.args or call.kwargs:
        raise InputError(
            "A StanModel holds its own data, so it takes no model_args or model_kwargs."
        )
    try:
        import bridgestan
        import stanio
        import stanli
    except ImportError as error:
        raise InputError("A Stan program needs tracekit's extra `stan`. Install that.") from error
    try:
        text = stanio.dump_stan_json(data if isinstance(data, Mapping) else _read_data(Path(data)))
        if path.suffix.lower() == ".stan":
            code = stanli.stan_to_mir(_read(path), include_paths=path.parent)
            bridge = stanli.bridgestan_model(mir=code, name=path.stem, data=text, seed=_DATA_SEED)
        else:
            bridge = bridgestan.StanModel(path, text, seed=_DATA_SEED, warn=False)
            code = path.read_bytes().hex()
    except (RuntimeError, ValueError, OSError) as error:
        raise ModelError(f"Stan cannot load {printable(os.fspath(path))}: {error}") from None
    density = StanDensity(StanProgram(bridge), Target(os.fspath(path)))
    return Model(
        library="stanli",
        call=call,
        data=json.loads(text),
        density=density,
        own_inspector=Inspector(density, term="the Stan program"),
        position_names=density.position_names,
        own_likelihoods=[LOG_LIKELIHOOD] if LOG_LIKELIHOOD in density.sites else [],
        source_hash=hashlib.sha256(code.encode()).hexdigest()[:32],
    )


def _read(path: Path) -> str:
    return path.expanduser().read_text(encoding="utf-8-sig")


def _read_data(path: Path) -> Mapping[str, object]:
    text = _read(path)
    data: Mapping[str, object] = json.loads(text) if text.lstrip()[:1] == "{" else read_r_dump(text)
    return data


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
        self._program, bridge = program, program.bridge
        names = bridge.param_names(include_tp=True, include_gq=True)
        ends = 0, bridge.param_num(), bridge.param_num(include_tp=True), len(names)
        blocks = [_Block(names[start:stop], source) for start, stop in itertools.pairwise(ends)]
        self._parameters, self._transformed, self._generated = blocks
        self._sizes = Counter(map(_position_name, bridge.param_unc_names()))
        if not self._sizes:
            raise ModelError("The Stan program has no parameters to sample.")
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
            | self._generated.read(constrain(flat, key=key))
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
        return self.position_of(at_random | hint, call)

    def _flat(self, position: Values) -> jax.Array:
        return jnp.concatenate([position[name] for name in self._sizes])


def _position_name(column: str) -> str:
    return re.split("[.:]", column, maxsplit=1)[0] + _UNCONSTRAINED
