"""The formula behind `Trace.with_model`: the deterministics that a trace does not store."""

import dataclasses
import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tracekit.budget import MIB
from tracekit.errors import warn
from tracekit.format.fit import DATA_AND_LATENTS, Topic
from tracekit.models.block_program import BlockProgram
from tracekit.models.call import ModelCall
from tracekit.models.checks import model_errors
from tracekit.models.comparison import refuse
from tracekit.models.compiling import preparing
from tracekit.models.replay import Replay, fitted_arithmetic
from tracekit.models.variables import nbytes
from tracekit.read.trace import Trace, view_of
from tracekit.read.views.computing import Block, Output, with_formula
from tracekit.schema import Variable
from tracekit.validation import listing

_LARGE_BYTES = MIB // 16
"""A larger deterministic has a program of its own, so that reading another does not compute it."""
_INPUT_COPIES = 3  # as they are read, arranged, and passed to the program
_ADVICE = (
    "Pass the model and the data that were sampled. For new data use "
    "tracekit.posterior_predictive, and for a new quantity trace.derive."
)


def with_deterministics(
    trace: Trace,
    model: object,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    *,
    check_fit: bool,
) -> Trace:
    """Return the view. Without `check_fit`, the model is known to be the one that was fitted."""
    source = view_of(trace).source
    formula = Deterministics(Trace(source), ModelCall(model, args, kwargs), check_fit=check_fit)
    return Trace(with_formula(source, formula))


class Deterministics:
    """A `Formula` that runs the model. A copy that was pickled traces it again on first use."""

    def __init__(self, trace: Trace, call: ModelCall, *, check_fit: bool) -> None:
        self._arithmetic = fitted_arithmetic(trace, call)
        precision = self._arithmetic.matmul_precision
        self._trace, self._call = trace, dataclasses.replace(call, matmul_precision=precision)
        self._lock = threading.Lock()
        with self._arithmetic.active(), preparing(), model_errors("Preparing the model"):
            replay = self._open()
            model, stored = replay.model, view_of(trace).variables("posterior")
            names = [
                name
                for name in model.names("deterministic")
                if name not in stored and model.sites[name].shape is not None
            ]
            whole = _program_for(replay, names)
            if check_fit:
                refuse(replay.differences(set(Topic) - {Topic.EXTRA}), _ADVICE)
            if random := whole.random_names:
                warn(f"{listing(random)} depends on a site that is summed out, so it is left out.")
            shapes = {name: whole.shapes[name] for name in names if name not in random}
            small = [name for name in shapes if nbytes(shapes[name]) <= _LARGE_BYTES]
            self._sets = [[name] for name in shapes if name not in small]
            if small:
                self._sets.append(small)
            programs = self._compile(replay, whole)
        self._ready: tuple[Replay, dict[str, BlockProgram]] | None = replay, programs
        self.inputs = list(replay.latents)
        variables = _with_fitting_dims(replay.variables(shapes), trace)
        sizes = {dim: n for v in variables for dim, n in zip(v.dims, v.shape, strict=True)}
        own = {dim: c for dim, c in model.coords.items() if 0 < len(c) == sizes.get(dim)}
        self.coords: dict[str, object] = {**own, **view_of(trace).coords(sizes)}
        input_bytes = sum(draws.size * draws.dtype.itemsize for draws in replay.latents.values())
        self.outputs = [
            Output(
                variable,
                working_bytes=nbytes(programs[variable.name].shapes) + _INPUT_COPIES * input_bytes,
                scratch_bytes=programs[variable.name].scratch_bytes,
            )
            for variable in variables
        ]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ready": None, "_lock": None}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def compute(self, name: str, block: Block) -> np.ndarray:
        """Return one deterministic at a block, as (chain, draw, ...)."""
        (replay, programs), lead = self._prepared(), (len(block.chains), len(block.draws))
        program, rows = programs[name], lead[0] * lead[1]
        latents = {n: replay.arrange(n, block.read(n).reshape(rows, -1)) for n in self.inputs}
        parts = []
        with self._arithmetic.active():
            for first in range(0, rows, program.block):
                count = min(program.block, rows - first)
                part = {n: values[first : first + count] for n, values in latents.items()}
                parts.append(program.run(part, count)[name])
        values = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return values.reshape(*lead, *values.shape[1:])

    def _prepared(self) -> tuple[Replay, dict[str, BlockProgram]]:
        with self._lock:
            if self._ready is None:
                with self._arithmetic.active(), preparing(), model_errors("Preparing the model"):
                    replay = self._open()
                    refuse(replay.differences(DATA_AND_LATENTS), _ADVICE)
                    self._ready = replay, self._compile(replay, None)
            return self._ready

    def _open(self) -> Replay:
        """Load the model, and match its latent sites to the trace."""
        replay = Replay(self._trace, self._call)
        if replay.unstored:
            refuse(replay.differences(DATA_AND_LATENTS), _ADVICE)
        replay.require_stored(replay.unstored)
        return replay

    def _compile(self, replay: Replay, whole: BlockProgram | None) -> dict[str, BlockProgram]:
        """Return the program of each deterministic. `whole` is reused if it is the only one."""
        programs: dict[str, BlockProgram] = {}
        for names in self._sets:
            is_whole = whole is not None and list(whole.shapes) == names
            program = whole if whole and is_whole else _program_for(replay, names)
            program.compile()
            programs |= dict.fromkeys(names, program)
        return programs


def _program_for(replay: Replay, names: Sequence[str]) -> BlockProgram:
    """Trace the program that computes some deterministics from the latent sites."""
    model = replay.model
    one_draw = {
        name: jax.ShapeDtypeStruct(model.sites[name].shape or (), draws.dtype)
        for name, draws in replay.latents.items()
    }
    return BlockProgram(model, functools.partial(model.deterministics, names), one_draw)


def _with_fitting_dims(variables: Sequence[Variable], trace: Trace) -> list[Variable]:
    """Leave an axis unnamed if the posterior has its name for a variable or another length."""
    arrays = (a for a in view_of(trace).manifest.layout.arrays if a.group == "posterior")
    sizes = {array.label: array.shape if array.dims == (array.name,) else None for array in arrays}
    return [
        Variable(
            each.name,
            each.shape,
            each.dtype,
            [
                d if sizes.get(d, (n,)) == (n,) else None
                for d, n in zip(each.dims, each.shape, strict=True)
            ],
        )
        for each in variables
    ]
