"""Finding an index past the end of an array, which JAX clamps or drops without an error."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import jax
from jax.experimental import checkify

from tracekit.errors import warn
from tracekit.models.arguments import Arguments
from tracekit.models.compiling import compile_program
from tracekit.models.narrowing import operation_names
from tracekit.models.numpyro import Problem

_INDEXING = ("gather", "scatter", "dynamic_slice", "dynamic_update_slice")
# These functions of JAX work by writing past the end of an array. `tril_indices` uses `nonzero`.
_DROPPING = ("nonzero", "_repeat")


def warn_of_bad_indexes(problem: Problem, arguments: Arguments, latents: Mapping[str, Any]) -> None:
    """Run the model once with its indexes checked. Sites that `latents` lacks get any value."""
    if problem.model is None:
        return
    try:
        fault = _first_fault(problem, arguments, latents)
    except Exception:  # a model that checkify cannot transform may still be sampled
        logging.getLogger(__name__).debug("The indexes could not be checked.", exc_info=True)
        return
    if fault is None:
        return
    found = re.search(r"index (-?\d+) is out of bounds for axis (\d+) with size (\d+)", fault)
    if found:
        index, axis, size = map(int, found.groups())
        index -= size if index < 0 else 0  # JAX has added the size to a negative index
        fault = f"index {index} is out of bounds for axis {axis} with size {size}"
    warn(
        f"In the model, {fault}. JAX raises no error for that: it takes the nearest entry or drops "
        "the value, so the results are probably wrong. Indexes start at 0, so subtract 1 from any "
        "that start at 1. A group that the fit did not have needs a site of its own."
    )


def _first_fault(problem: Problem, arguments: Arguments, latents: Mapping[str, Any]) -> str | None:
    def run(latents: Mapping[str, Any], arrays: Any) -> None:
        problem.run_without_drawing(latents, arguments.with_arrays(arrays))

    inputs = dict(latents), arguments.arrays()
    names = operation_names(jax.make_jaxpr(run)(*inputs).jaxpr)
    if not any(name.startswith(_INDEXING) for name in names):
        return None
    checked = jax.jit(checkify.checkify(run, checkify.index_checks))
    error, _ = compile_program(checked.lower(*inputs), runs_once=True)(*inputs)
    fault = error.get_exception()
    if fault is None or any(map(_drops_on_purpose, fault.traceback_info.frames)):
        return None
    return str(fault)


def _drops_on_purpose(frame: Any) -> bool:
    return frame.function_name in _DROPPING and frame.file_name.startswith(jax.__path__[0])
