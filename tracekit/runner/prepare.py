"""All that comes before the first draw. The target is touched only after every check has passed."""

import dataclasses
import math
import warnings
from dataclasses import dataclass
from typing import Any

import jax

from tracekit.checks import suggestion
from tracekit.errors import InputError, ModelError, ResumeError, TracekitWarning
from tracekit.layout.chunks import Arrival, plan_writes
from tracekit.runner.behaviour import Behaviour
from tracekit.runner.checkpoints import PROBES
from tracekit.runner.choices import choose, devices
from tracekit.runner.contents import build_schema
from tracekit.runner.engines import Engines, free_memory, is_out_of_memory
from tracekit.runner.faults import bad_site, check_start
from tracekit.runner.fingerprint import describe_run, differences, environment, fingerprint, moves
from tracekit.runner.frontends import problem_for
from tracekit.runner.memory import MemoryPlan, plan_memory
from tracekit.runner.problem import Problem
from tracekit.runner.programs import Programs, trace_programs
from tracekit.runner.settings import Request
from tracekit.runner.states import tree_of
from tracekit.runner.tally import ChainTally, from_progress
from tracekit.runner.values import nbytes
from tracekit.schema import Schema
from tracekit.writer.resume import Stored

_USABLE = 0.8  # of a device's free memory; its allocator fragments the rest


@dataclass(frozen=True)
class Prepared:
    request: Request
    programs: Programs
    engines: Engines
    schema: Schema
    plan: MemoryPlan
    behaviour: Behaviour
    probes: list[Any]
    record: dict[str, Any]
    fingerprint: dict[str, Any]


def prepare(asked: Request, stored: Stored | None) -> Prepared | None:
    """None if the stored run is this one, and already has all that was asked for."""
    problem = problem_for(asked)
    problem.settle(settings := choose(problem))
    request = problem.request
    record, marks = describe_run(problem), fingerprint(problem)
    if stored:
        stored.refuse(differences(stored.manifest, record, marks))
    programs = _trace(problem)
    schema = build_schema(problem, programs)
    names = [variable.name for variable in schema.variables if variable.group == "posterior"]
    for name in (request.until and request.until.var_names) or ():
        if name not in names and name.removeprefix("~") not in names:
            raise InputError(
                f"until names {name!r}, which is not stored. {suggestion(name, names)}"
            )
    behaviour = Behaviour(problem, programs, names, environment(record))
    probes, tallies = [], [ChainTally()] * settings.chains
    if stored:
        moved = moves(stored.manifest, record)
        probes = _check_same_model(stored, schema, behaviour)
        tallies = from_progress(stored.manifest.progress, settings.chains)
        if _has_converged(stored, record) or _is_enough(stored, tallies, settings.draws):
            return None
        _check_states(stored, request, programs, tallies)
        if moved:
            _warn(f"The run goes on, but its bits may differ: {', '.join(moved)}.")
    engines, narrower = _compile(programs, names)
    if narrower and not stored:
        settings = dataclasses.replace(settings, group_size=narrower)
        return prepare(dataclasses.replace(asked, settings=settings), stored)
    if engines is None:
        raise ModelError(
            "The device has too little free memory for this run's chains. Free some, or lower "
            "max_tree_depth."
        )
    sizes = engines.first.host_bytes(), programs.state_bytes, stored.shard_bytes if stored else 0
    plan = plan_memory(request, schema, devices(), *sizes)
    for device in dict.fromkeys(plan.workers).keys() - {engines.first.device}:
        engines.add(device)
    for chains in settings.chain_groups:
        if tallies[chains.start] == ChainTally():
            check_start(problem, state := engines.start(chains), chains)
            probes = probes or [behaviour.probe(programs.first_position(state))]
    return Prepared(request, programs, engines, schema, plan, behaviour, probes, record, marks)


def _compile(programs: Programs, names: list[str]) -> tuple[Engines | None, int]:
    """And, if its group of chains does not fit the device, the size of one that should."""
    device, width, chains = devices()[0], programs.width, programs.problem.request.settings.chains
    try:
        engines = Engines(programs, names, device)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return None, width // 2
    free = free_memory(device)
    # A second buffer of positions, as one stride is stored while the next is computed.
    spare = sum(map(nbytes, jax.tree.leaves(programs.positions(programs.capacity))))
    needed = engines.first.device_bytes() + spare
    if free is None or needed <= _USABLE * free or width == 1:
        return engines, 0
    fitting = max(int(width * _USABLE * free / needed), 1)
    return engines, math.ceil(chains / math.ceil(chains / fitting))  # equal groups


def _trace(problem: Problem) -> Programs:
    try:
        return trace_programs(problem)
    except (ValueError, RuntimeError) as error:
        # NumPyro refuses an invalid constant without saying at which site.
        if fault := bad_site(problem, chain=0):
            raise fault from error
        raise


def _check_same_model(stored: Stored, schema: Schema, behaviour: Behaviour) -> list[Any]:
    """Returns the stored probes, as they come out here."""
    stored.check_schema(schema, plan_writes(schema, 2**62, Arrival(1)))
    found, probes = [], []
    for probe in stored.load(PROBES) or ():
        probes.append(behaviour.repeat(probe))
        found += behaviour.differences(probe, probes[-1])
    stored.refuse(list(dict.fromkeys(found)))
    return probes


def _has_converged(stored: Stored, record: dict[str, Any]) -> bool:
    manifest = stored.manifest
    ended = manifest.status == "complete" and manifest.progress.get("reason") == "converged"
    return ended and manifest.run.get("until") == record.get("until")


def _is_enough(stored: Stored, tallies: list[ChainTally], draws: int) -> bool:
    least, most = min(t.draws for t in tallies), max(t.draws for t in tallies)
    if least < draws < most:
        raise ResumeError(
            f"A chain at {stored.destination.target} already has {most:,} draws, and none is ever "
            f"dropped. Ask for at least that many, not {draws:,}."
        )
    if draws < most:
        _warn(f"The trace already has more than draws={draws:,}, and is returned as it is.")
    return draws < most or (least == draws and stored.manifest.status == "complete")


def _check_states(
    stored: Stored, request: Request, programs: Programs, tallies: list[ChainTally]
) -> None:
    stored.require_checkpoint()
    for entry, chains in enumerate(request.settings.chain_groups, PROBES + 1):
        if tallies[chains.start] != ChainTally():
            tree_of(stored.load(entry), programs.state)


def _warn(message: str) -> None:
    warnings.warn(message, TracekitWarning, stacklevel=2)
