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
from tracekit.format.schema import Variable
from tracekit.models.checks import model_errors
from tracekit.models.comparison import refuse
from tracekit.models.evaluate import Evaluator
from tracekit.models.frontends import ModelCall
from tracekit.models.matching import MatchedModel, fitted_arithmetic
from tracekit.models.preparation import preparing
from tracekit.models.variables import nbytes
from tracekit.read.source import Source
from tracekit.read.view import TraceView
from tracekit.read.views.computing import Block, Output, with_formula
from tracekit.validation import listing

_LARGE_BYTES = MIB // 16
"""A larger deterministic has a program of its own, so that reading another does not compute it."""
_INPUT_COPIES = 3  # as they are read, arranged, and passed to the program
_ADVICE = (
    "Pass the model and the data that were sampled. For new data use "
    "tracekit.posterior_predictive, and for a new quantity trace.derive."
)


def with_deterministics(source: Source, call: ModelCall, *, check_fit: bool) -> Source:
    """Return the view. Without `check_fit`, the model is known to be the one that was fitted."""
    return with_formula(source, Deterministics(TraceView(source), call, check_fit=check_fit))


class Deterministics:
    """A `Formula` that runs the model. A copy that was pickled traces it again on first use."""

    def __init__(self, view: TraceView, call: ModelCall, *, check_fit: bool) -> None:
        self._arithmetic = fitted_arithmetic(view, call)
        precision = self._arithmetic.matmul_precision
        self._view, self._call = view, dataclasses.replace(call, matmul_precision=precision)
        self._lock = threading.Lock()
        with self._arithmetic.active(), preparing(), model_errors("Preparing the model"):
            matched = self._open()
            model, stored = matched.model, view.variables("posterior")
            names = [
                name
                for name in model.names("deterministic")
                if name not in stored and model.sites[name].shape is not None
            ]
            whole = _program_for(matched, names)
            if check_fit:
                refuse(matched.differences(set(Topic) - {Topic.EXTRA}), _ADVICE)
            if random := whole.random_names:
                warn(f"{listing(random)} depends on a site that is summed out, so it is left out.")
            shapes = {name: whole.shapes[name] for name in names if name not in random}
            small = [name for name in shapes if nbytes(shapes[name]) <= _LARGE_BYTES]
            self._sets = [[name] for name in shapes if name not in small]
            if small:
                self._sets.append(small)
            programs = self._compile(matched, whole)
        self._ready: tuple[MatchedModel, dict[str, Evaluator]] | None = matched, programs
        self.inputs = list(matched.latents)
        variables = _with_fitting_dims(matched.variables(shapes), view)
        sizes = {dim: n for v in variables for dim, n in zip(v.dims, v.shape, strict=True)}
        own = {dim: c for dim, c in model.coords.items() if 0 < len(c) == sizes.get(dim)}
        self.coords: dict[str, object] = {**own, **view.coords(sizes)}
        input_bytes = sum(draws.size * draws.dtype.itemsize for draws in matched.latents.values())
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
        (matched, programs), lead = self._prepared(), (len(block.chains), len(block.draws))
        rows = lead[0] * lead[1]
        latents = {n: matched.arrange(n, block.read(n).reshape(rows, -1)) for n in self.inputs}
        with self._arithmetic.active():
            values = programs[name].run(latents, rows)[name]
        return values.reshape(*lead, *values.shape[1:])

    def _prepared(self) -> tuple[MatchedModel, dict[str, Evaluator]]:
        with self._lock:
            if self._ready is None:
                with self._arithmetic.active(), preparing(), model_errors("Preparing the model"):
                    matched = self._open()
                    refuse(matched.differences(DATA_AND_LATENTS), _ADVICE)
                    self._ready = matched, self._compile(matched, None)
            return self._ready

    def _open(self) -> MatchedModel:
        """Load the model, and match its latent sites to the trace."""
        matched = MatchedModel(self._view, self._call)
        if matched.unstored:
            refuse(matched.differences(DATA_AND_LATENTS), _ADVICE)
        matched.require_stored(matched.unstored)
        return matched

    def _compile(self, matched: MatchedModel, whole: Evaluator | None) -> dict[str, Evaluator]:
        """Return the program of each deterministic. `whole` is reused if it is the only one."""
        programs: dict[str, Evaluator] = {}
        for names in self._sets:
            is_whole = whole is not None and list(whole.shapes) == names
            program = whole if whole and is_whole else _program_for(matched, names)
            program.compile()
            programs |= dict.fromkeys(names, program)
        return programs


def _program_for(matched: MatchedModel, names: Sequence[str]) -> Evaluator:
    """Trace the program that computes some deterministics from the latent sites."""
    model = matched.model
    one_draw = {
        name: jax.ShapeDtypeStruct(model.sites[name].shape or (), draws.dtype)
        for name, draws in matched.latents.items()
    }
    return Evaluator(model, functools.partial(model.density.deterministics, names), one_draw)


def _with_fitting_dims(variables: Sequence[Variable], view: TraceView) -> list[Variable]:
    """Leave an axis unnamed if the posterior has its name for a variable or another length."""
    arrays = (a for a in view.manifest.layout.arrays if a.group == "posterior")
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
