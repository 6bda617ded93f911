"""A run from end to end. The target is touched only after every check has passed."""

import contextlib
import dataclasses
from importlib.metadata import version
from typing import Any

import jax
import jax.numpy as jnp

from tracekit.runner.contents import build_schema
from tracekit.runner.faults import bad_site, check_start, model_errors
from tracekit.runner.loop import BlockLoop
from tracekit.runner.memory import plan_memory
from tracekit.runner.problem import Problem
from tracekit.runner.programs import Programs, trace_programs
from tracekit.runner.progress import Display, choose_display
from tracekit.runner.settings import Request
from tracekit.runner.tally import Tally, plural
from tracekit.schema import Schema
from tracekit.sizes import format_size
from tracekit.trace.trace import Trace
from tracekit.writer.create import Destination, create_trace
from tracekit.writer.writer import close_after, finished_trace


def run(request: Request, destination: Destination, progress: bool) -> Trace:
    precision = request.settings.precision
    with jax.enable_x64(precision == "float64") if precision else contextlib.nullcontext():
        return _run(request, destination, choose_display(progress))


def _run(request: Request, destination: Destination, display: Display) -> Trace:
    settings = request.settings
    with display.preparing(), model_errors("Preparing the model"):
        problem = Problem(request)
        programs = _trace(problem)
        schema = build_schema(problem, programs)
        programs.compile([v.name for v in schema.variables if v.group == "posterior"])
        plan = plan_memory(request, programs, schema)
        for chains in settings.chain_groups:
            check_start(problem, programs.start(chains), chains)
    record = _record(problem)
    pipeline = create_trace(destination, schema, plan.writes, record)
    tally = Tally(settings, pipeline, _draws_size(schema))
    loop = BlockLoop(
        programs,
        pipeline,
        settings,
        tally,
        lambda: display.update(tally),
        destination.commit_interval,
    )
    try:
        _announce(display, request, record, destination, schema)
        with display.following(tally), model_errors("Sampling"):
            for groups in plan.rounds:
                loop.run(groups)
            pipeline.close("complete")
    except BaseException as error:
        close_after(error, pipeline)
        display.say(tally.outcome())
        raise
    display.say(tally.outcome())
    problems = tally.problems(programs.depth_limits and programs.depth_limits[1])
    for line in problems:
        display.warn(line)
    if not problems and programs.depth_limits:
        display.say("No divergences, and no tree reached the maximum depth.")
    return finished_trace(pipeline, destination)


def _trace(problem: Problem) -> Programs:
    try:
        return trace_programs(problem)
    except (ValueError, RuntimeError) as error:
        # NumPyro refuses an invalid constant without saying at which site.
        if fault := bad_site(problem, chain=0):
            raise fault from error
        raise


def _draws_size(schema: Schema) -> int:
    return schema.nbytes - sum(v.nbytes for v in schema.variables if v.value is not None)


def _announce(
    display: Display, request: Request, record: Any, destination: Destination, schema: Schema
) -> None:
    settings = request.settings
    kind = "vectorized chain" if settings.vectorized else "chain"
    display.say(
        f"Sampling {plural(settings.chains, kind)} of "
        f"{settings.warmup:,} warmup + {settings.draws:,} draws with {record['kernel']}, "
        f"in {record['precision']} on {record['device']}."
    )
    display.say(
        f"The trace will take {format_size(schema.nbytes)} at {destination.target} "
        f"(memory budget {format_size(request.budget)})."
    )


def _record(problem: Problem) -> dict[str, Any]:
    """The settings that are stored with the trace."""
    request = problem.request
    record = {
        **dataclasses.asdict(request.settings),
        "precision": jnp.result_type(float).name,
        "kernel": type(problem.kernel).__name__,
        "device": problem.key.device.device_kind,
        "versions": {name: version(name) for name in ("numpyro", "jax", "jaxlib")},
    }
    if problem.kernel is not request.model:
        nuts = vars(request.nuts)
        plain = [name for name in nuts if name not in ("inverse_mass_matrix", "init_strategy")]
        record |= {name: nuts[name] for name in plain}
    return record
