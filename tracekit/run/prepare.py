"""All that comes before the first draw. The target is touched only after every check has passed."""

import dataclasses
import gc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tracekit.budget import KIB, Budget
from tracekit.errors import ClusterError, ResumeError, warn
from tracekit.format.checkpoint import load_probes
from tracekit.format.chunks import WritePattern, plan_writes
from tracekit.format.fit import Fit, Probe
from tracekit.format.manifest import Manifest
from tracekit.format.migrate import FIRST_RUNNER_WITH_EXACT_EDGES, Support, was_cut_at_the_edge
from tracekit.format.run_record import (
    UNSTORED_DIMS,
    PrecisionReason,
    RunRecord,
    decode_progress,
    run_of,
)
from tracekit.format.schema import Schema
from tracekit.format.state import encode_state
from tracekit.models.checks import in_float64_if_possible
from tracekit.read.draws import Draws
from tracekit.run.checkpoints import entry_of
from tracekit.run.comparison import Record, environment_changes, run_differences
from tracekit.run.memory import MemoryPlan, plan_memory
from tracekit.run.until import Until
from tracekit.samplers.interface import (
    BatchTooLarge,
    Examiner,
    MemoryNeeds,
    Sampler,
    SamplerFactory,
)
from tracekit.samplers.settings import Request, Settings
from tracekit.trace import Trace, view_of
from tracekit.write.resume import ExistingTrace, largest_shard

ENTRY_SLACK = KIB  # a later probe may name other hardware and library versions
_CHAINS_CHECKED, _VALUES_CHECKED = 4, 2**16  # for draws at an edge
MORE_CHAINS_ADVICE = (
    "To add chains, sample them into another target with warm_start= this one, and join the two "
    "with tracekit.concat."
)


@dataclass(frozen=True)
class RunSpec:
    """What the user asked for: the request that goes to the sampler, and the run's own limits."""

    request: Request
    budget: Budget
    until: Until | None

    def with_settings(self, settings: Settings) -> "RunSpec":
        """Return the same run with other settings."""
        request = dataclasses.replace(self.request, settings=settings)
        return dataclasses.replace(self, request=request)


@dataclass(frozen=True)
class RunPlan:
    """What is known of a run once its sampler is prepared. Unlike a sampler, it can be pickled."""

    settings: Settings
    schema: Schema
    record: Record
    """The settings as they are stored with the trace, and as `Trace.settings` shows them."""
    fit: Fit
    probes: list[Probe]
    """The model at the run's start and, if it is resumed, at the last checkpoint."""
    memory: MemoryPlan
    entry_bytes: int
    """The room that one entry of a new trace's checkpoint needs."""
    block_seconds: float


class PreparedRun(NamedTuple):
    """A sampler that is ready to advance chains in this process, and its plan."""

    sampler: Sampler
    plan: RunPlan


def prepare_run(
    factory: SamplerFactory, spec: RunSpec, existing: ExistingTrace | None, machines: int = 1
) -> PreparedRun | None:
    """Check the run and compile its sampler. Return None if `existing` needs no more draws."""
    settings = spec.request.settings

    def attempt(precision: str) -> PreparedRun | None:
        reason = PrecisionReason.DEFAULT if precision == "float64" else PrecisionReason.MODEL
        chosen = spec.with_settings(settings.with_default_precision(precision, reason))
        return _prepare(factory, chosen, existing, machines)

    if precision := settings.precision or factory.own_precision(spec.request.model):
        return attempt(precision)
    return in_float64_if_possible(attempt)


def _prepare(
    factory: SamplerFactory, spec: RunSpec, existing: ExistingTrace | None, machines: int
) -> PreparedRun | None:
    with factory.prepare(spec.request, machines) as sampler:
        settings = sampler.settings
        record, fit = _record(sampler, spec), sampler.fit()
        manifest = existing.manifest if existing else None
        if existing:
            stored = run_of(existing.manifest)
            remedy = MORE_CHAINS_ADVICE if stored and stored.chains != settings.chains else ""
            existing.refuse(run_differences(existing.manifest, record, fit), remedy)
        schema = sampler.schema(manifest)
        if schema.unstored:
            record = {**record, UNSTORED_DIMS: {v.name: v.dims for v in schema.unstored}}
        if spec.until:
            spec.until.check_names(schema)
        probes: list[Probe] = []
        if existing:
            existing.check_schema(schema, plan_writes(schema, 2**62, WritePattern(1)))
            existing.refuse(sampler.examiner.differences(existing.source()))
            probes = load_probes(existing.manifest, existing.session.read)
            if _is_finished(existing, record, settings.draws):
                return None
            _check_resumable(existing, sampler, record)
        try:
            compiled = sampler.compile(may_shrink=existing is None)
        except BatchTooLarge as too_large:
            smaller = dataclasses.replace(settings, group_size=too_large.size)
            warn(
                f"{settings.batch_size} chains do not fit the device's free memory together, so "
                f"they run in groups of {too_large.size}. To get the same draws in another run, "
                f"pass group_size={too_large.size}."
            )
        else:
            memory = _plan_memory(spec, sampler, schema, compiled.needs, manifest)
            probes, entry_bytes = _check_starts(sampler, manifest, probes)
            plan = RunPlan(
                settings=settings,
                schema=schema,
                record=record,
                # A resumed run keeps its stored record.
                fit=fit if existing else _completed(fit, sampler.examiner),
                probes=probes,
                memory=memory,
                entry_bytes=entry_bytes,
                block_seconds=compiled.block_seconds,
            )
            return PreparedRun(sampler, plan)
    del sampler
    gc.collect()  # Cycles would keep its programs, and its copy of the data, on the device.
    return _prepare(factory, spec.with_settings(smaller), existing, machines=1)


def prepare_to_join(
    factory: SamplerFactory, spec: RunSpec, plan: RunPlan, manifest: Manifest
) -> PreparedRun:
    """Prepare a cluster's worker for a run that another worker has planned."""
    with factory.prepare(spec.with_settings(plan.settings).request, machines=1) as sampler:
        record, schema = _record(sampler, spec), sampler.schema(manifest)
        changes = run_differences(manifest, record, sampler.fit())
        if changes := changes or sampler.examiner.probe_differences(plan.probes):
            raise ClusterError(
                f"On one worker the model is not as on the others: {changes[0]}. "
                "Give them all the same files and packages."
            )
        if changes := environment_changes(plan.record, record):
            warn(
                f"The workers are not alike ({changes[0]}). The draws are valid, but a repeat of "
                "this run may not match them exactly."
            )
        needs = sampler.compile(may_shrink=False).needs
        memory = _plan_memory(spec, sampler, schema, needs, manifest)
    return PreparedRun(sampler, dataclasses.replace(plan, memory=memory))


def _record(sampler: Sampler, spec: RunSpec) -> Record:
    """Return the settings as they are stored with the trace."""
    until = {"until": spec.until.to_record()} if spec.until else {}
    stored = {} if spec.request.contents.deterministics else {"deterministics": False}
    return {**sampler.settings.to_record(), **stored, **until, **sampler.describe()}


def _completed(fit: Fit, examiner: Examiner) -> Fit:
    """Return the record of the fit with the parts that only the examiner knows."""
    return dataclasses.replace(
        fit, landmarks=examiner.landmarks(), prior_only=examiner.prior_only()
    )


def _plan_memory(
    spec: RunSpec, sampler: Sampler, schema: Schema, needs: MemoryNeeds, stored: Manifest | None
) -> MemoryPlan:
    """Plan the run's memory, and get the sampler ready for the devices that the plan uses."""
    memory = plan_memory(
        spec.budget,
        sampler.settings,
        schema,
        needs,
        stored_shard=largest_shard(stored) if stored else 0,
        has_until=spec.until is not None,
    )
    sampler.use_devices(len(set(memory.devices)))
    return memory


def _check_starts(
    sampler: Sampler, stored: Manifest | None, probes: list[Probe]
) -> tuple[list[Probe], int]:
    """Start each new batch once, so that a bad start fails now rather than hours into the run.

    Return the run's probes, and the room that an entry of its checkpoint needs.
    """
    progress, entry_bytes = decode_progress(stored) if stored else None, 0
    for batch in sampler.settings.batches:
        if progress and progress[batch.start].has_started:
            continue
        state = sampler.start(batch)
        if not probes:
            probes = [sampler.examiner.probe(state)]
            for entry in (sampler.state_to_arrays(state), [probes[0], probes[0]]):
                entry_bytes = max(entry_bytes, sum(part.size for part in encode_state(entry)))
    return probes, entry_bytes + ENTRY_SLACK


def _is_finished(existing: ExistingTrace, record: Record, draws: int) -> bool:
    """Return whether a stored run has met the same `until`, or has the draws that are asked for."""
    manifest = existing.manifest
    is_complete = manifest.status == "complete"
    has_converged = is_complete and manifest.progress.get("reason") == "converged"
    if has_converged and manifest.run.get("until") == record.get("until"):
        return True
    done = [chain.draws for chain in decode_progress(manifest)]
    if min(done) < draws < max(done):
        raise ResumeError(
            f"A chain at {existing.destination.target} already has {max(done):,} draws, and none "
            f"is ever dropped. Ask for at least that many, not {draws:,}."
        )
    if draws < max(done):
        warn(f"The trace already has more than draws={draws:,}, and is returned as it is.")
        return True
    return is_complete and min(done) == draws


def _check_resumable(existing: ExistingTrace, sampler: Sampler, record: Record) -> None:
    """Raise unless every stored state loads, and warn if the new draws may not be repeatable."""
    existing.require_checkpoint()
    settings, stored = sampler.settings, existing.manifest.run
    progress = decode_progress(existing.manifest)
    for batch in settings.batches:
        if progress[batch.start].has_started:
            sampler.state_from_arrays(existing.load(entry_of(batch, settings)))
    was, now = (RunRecord.from_json(each).runner_version for each in (stored, record))
    if was < FIRST_RUNNER_WITH_EXACT_EDGES:
        _refuse_draws_cut_at_an_edge(existing, sampler.examiner.exact_supports())
    if changes := environment_changes(stored, record):
        warn(
            f"Resuming with other hardware or libraries ({', '.join(changes)}). The new draws are "
            "valid, but may not match an uninterrupted run exactly."
        )
    if was != now and (settings.adaptation != "stan" or sampler.examiner.exact_supports()):
        warn(
            "Another version of tracekit's sampler began this run. It resumes from the stored "
            "positions, step sizes and metrics. The new draws are valid, but will differ from "
            "those of an unbroken run."
        )


def _refuse_draws_cut_at_an_edge(existing: ExistingTrace, supports: Mapping[str, Support]) -> None:
    """Raise if the draws that an earlier release has stored of these sites are wrong."""
    with Trace(existing.source()) as trace:
        longest = sorted(range(trace.chains), key=trace.chain_draws.__getitem__)[-_CHAINS_CHECKED:]
        chains = [view_of(trace.select_chains([c])).variables("posterior") for c in longest]
        for name in supports.keys() & chains[0].keys():
            values = np.concatenate([_latest_values(chain[name]) for chain in chains])
            if was_cut_at_the_edge(values, supports[name]):
                raise ResumeError(
                    f"This run cannot be resumed. Much of {name!r} lies so near the edge of its "
                    "support that the release which began the run missed it, so the stored draws "
                    "are wrong. Nothing was changed. Start again with overwrite=True (--overwrite) "
                    "in place of resume."
                )


def _latest_values(draws: Draws) -> np.ndarray:
    """Read the last draws of one chain."""
    latest = range(draws.count)[-1 - _VALUES_CHECKED // max(draws.size, 1) :]
    return draws.read(range(1), latest).reshape(len(latest), *draws.shape)
