"""All that comes before the first draw. The target is touched only after every check has passed."""

import dataclasses
import json
import math
from dataclasses import dataclass
from typing import Any

import jax

from tracekit.errors import ClusterError, InputError, ModelError, ResumeError, warn
from tracekit.format.chunks import WritePattern, plan_writes
from tracekit.format.manifest import Manifest
from tracekit.models.faults import bad_site, check_start
from tracekit.models.fingerprint import (
    RUNNER_VERSION,
    describe_run,
    differences,
    environment,
    fingerprint,
    moves,
    runner_version,
)
from tracekit.models.frontends import problem_for
from tracekit.models.indexes import warn_of_bad_indexes
from tracekit.models.narrowing import warn_of_wrapped_integers
from tracekit.models.numpyro import Problem
from tracekit.run.ledger import PROBES
from tracekit.run.memory import MemoryPlan, plan_memory
from tracekit.run.outline import Outline
from tracekit.run.tally import ChainTally, from_progress
from tracekit.samplers.checksum import Behaviour
from tracekit.samplers.choices import choose, devices
from tracekit.samplers.contents import build_schema
from tracekit.samplers.engines import Engines, free_memory, is_out_of_memory
from tracekit.samplers.programs import Programs, trace_programs
from tracekit.samplers.settings import Request, Settings
from tracekit.samplers.states import tree_of
from tracekit.samplers.values import nbytes
from tracekit.schema import Schema
from tracekit.validation import suggestion
from tracekit.write.resume import ExistingTrace, largest_shard

_USABLE = 0.8  # of a device's free memory; its allocator fragments the rest
_HEADER_BYTES = 128  # for each array in a checkpoint, besides its name


@dataclass(frozen=True)
class Prepared:
    outline: Outline
    programs: Programs
    engines: Engines
    plan: MemoryPlan
    behaviour: Behaviour


def prepare(asked: Request, stored: ExistingTrace | None, machines: int = 1) -> Prepared | None:
    """None if the stored run is this one, and already has all that was asked for."""
    problem = problem_for(asked)
    problem.settle(settings := choose(problem, machines))
    record, marks = describe_run(problem), fingerprint(problem)
    if stored:
        stored.refuse(differences(stored.manifest, record, marks))
    programs, schema, behaviour = _trace(problem, record, stored.manifest if stored else None)
    warn_of_wrapped_integers(problem)
    warn_of_bad_indexes(problem, programs.arguments, latents={})
    probes: list[Any] = []
    tallies = [ChainTally()] * settings.chains
    if stored:
        stored.check_schema(schema, plan_writes(schema, 2**62, WritePattern(1)))
        probes, changes = behaviour.repeat(stored.load(PROBES) or ())
        stored.refuse(changes)
        tallies = from_progress(stored.manifest.progress, settings.chains)
        if _has_converged(stored, record) or _is_enough(stored, tallies, settings.draws):
            return None
        _check_states(stored, settings, programs, tallies)
        if moved := moves(stored.manifest.run, record):
            warn(f"The run goes on, but its bits may differ: {', '.join(moved)}.")
        if runner_version(stored.manifest.run) != RUNNER_VERSION and settings.adaptation != "stan":
            warn(
                "Another version of tracekit's sampler began this run. It resumes from the stored "
                "positions, step sizes and metrics. The new draws are valid, but will differ from "
                "those of an unbroken run."
            )
    engines, narrower = _compile(programs, schema)
    if narrower and not stored:
        settings = dataclasses.replace(settings, group_size=narrower)
        return prepare(dataclasses.replace(asked, settings=settings), stored)
    engines, plan = _plan(programs, engines, schema, stored.shard_bytes if stored else 0)
    for chains in settings.chain_groups:
        if tallies[chains.start] == ChainTally():
            check_start(problem, state := engines.start(chains), chains)
            probes = probes or [behaviour.probe(programs.first_position(state))]
    probed = [programs.position, *(probe["digests"] for probe in probes[:1])]
    outline = Outline(
        settings=settings,
        schema=schema,
        record=record,
        fingerprint=marks,
        probes=probes,
        writes=plan.writes,
        checks=plan.checks,
        state_bytes=max(_entry_bytes(programs.state), 2 * _entry_bytes(probed)),
        depth_limits=programs.depth_limits,
        devices=len(set(plan.workers)),
        threads=len(plan.workers),
    )
    return Prepared(outline, programs, engines, plan, behaviour)


def prepare_to_join(asked: Request, outline: Outline, manifest: Manifest) -> Prepared:
    """For a worker that takes up a run which another has prepared."""
    problem = problem_for(dataclasses.replace(asked, settings=outline.settings))
    record = describe_run(problem)
    programs, schema, behaviour = _trace(problem, record, manifest)
    probes, changes = behaviour.repeat(outline.probes)
    if changes := differences(manifest, record, fingerprint(problem)) + changes:
        raise ClusterError(
            f"On one worker the model is not as on the others: {changes[0]}. "
            "Give them all the same files and packages."
        )
    if moved := moves(outline.record, record):
        warn(f"The workers are not alike, so the bits may depend on which ran a chain: {moved[0]}.")
    engines, plan = _plan(programs, _compile(programs, schema)[0], schema, largest_shard(manifest))
    outline = dataclasses.replace(outline, probes=probes, threads=len(plan.workers))
    return Prepared(outline, programs, engines, plan, behaviour)


def _trace(
    problem: Problem, record: dict[str, Any], stored: Manifest | None
) -> tuple[Programs, Schema, Behaviour]:
    try:
        programs = trace_programs(problem)
    except (ValueError, RuntimeError) as error:
        # NumPyro refuses an invalid constant without saying at which site.
        if fault := bad_site(problem, chain=0):
            raise fault from error
        raise
    schema, until = build_schema(problem, programs, stored), problem.request.until
    names = _stored_names(schema)
    for name in (until and until.var_names) or ():
        if name not in names and name.removeprefix("~") not in names:
            raise InputError(
                f"until names {name!r}, which is not stored. {suggestion(name, names)}"
            )
    return programs, schema, Behaviour(problem, programs, names, environment(record))


def _stored_names(schema: Schema) -> list[str]:
    return [variable.name for variable in schema.variables if variable.group == "posterior"]


def _entry_bytes(tree: Any) -> int:
    leaves = jax.tree.leaves_with_path(tree)
    return sum(_HEADER_BYTES + len(json.dumps(str(path))) + nbytes(leaf) for path, leaf in leaves)


def _plan(
    programs: Programs, engines: Engines | None, schema: Schema, stored_shard: int
) -> tuple[Engines, MemoryPlan]:
    if engines is None:
        raise ModelError(
            "The device has too little free memory for this run's chains. Free some, or lower "
            "max_tree_depth."
        )
    sizes = engines.first.host_bytes(), programs.state_bytes, stored_shard
    plan = plan_memory(programs.problem.request, schema, devices(), *sizes)
    for device in dict.fromkeys(plan.workers).keys() - {engines.first.device}:
        engines.add(device)
    return engines, plan


def _compile(programs: Programs, schema: Schema) -> tuple[Engines | None, int]:
    """And, if its group of chains does not fit the device, the size of one that should."""
    device, width, chains = devices()[0], programs.width, programs.problem.request.settings.chains
    try:
        engines = Engines(programs, _stored_names(schema), device)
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


def _has_converged(stored: ExistingTrace, record: dict[str, Any]) -> bool:
    manifest = stored.manifest
    ended = manifest.status == "complete" and manifest.progress.get("reason") == "converged"
    return ended and manifest.run.get("until") == record.get("until")


def _is_enough(stored: ExistingTrace, tallies: list[ChainTally], draws: int) -> bool:
    least, most = min(t.draws for t in tallies), max(t.draws for t in tallies)
    if least < draws < most:
        raise ResumeError(
            f"A chain at {stored.destination.target} already has {most:,} draws, and none is ever "
            f"dropped. Ask for at least that many, not {draws:,}."
        )
    if draws < most:
        warn(f"The trace already has more than draws={draws:,}, and is returned as it is.")
    return draws < most or (least == draws and stored.manifest.status == "complete")


def _check_states(
    stored: ExistingTrace, settings: Settings, programs: Programs, tallies: list[ChainTally]
) -> None:
    stored.require_checkpoint()
    for entry, chains in enumerate(settings.chain_groups, PROBES + 1):
        if tallies[chains.start] != ChainTally():
            tree_of(stored.load(entry), programs.state)
