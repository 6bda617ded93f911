"""Reading the trace that `warm_start` names, before the new run touches its own target."""

import dataclasses
import functools
import hashlib
import math

import numpy as np

from tracekit.errors import InputError, warn
from tracekit.format.checkpoint import load_state
from tracekit.format.fit import fit_of
from tracekit.format.learnt import Learnt, decode_learnt
from tracekit.format.run_record import (
    FIRST_BATCH_ENTRY,
    PrecisionReason,
    decode_progress,
    precision_of,
    run_of,
)
from tracekit.read.source import StoredSource
from tracekit.run.prepare import RunSpec
from tracekit.samplers.interface import Arrays
from tracekit.samplers.settings import WarmChain, WarmStart
from tracekit.trace import Trace, TraceLike, as_trace, view_of
from tracekit.write.resume import ExistingTrace


def with_warm_start(
    spec: RunSpec, given: "TraceLike | None", existing: ExistingTrace | None
) -> RunSpec:
    """Return the run with its warm start. A resumed run needs that only for chains yet to start."""
    settings = spec.request.settings
    if existing:
        was_warm = settings.warm_start is not None
        if given is not None and not was_warm:
            existing.refuse(["it was started without warm_start"])
        if not was_warm or all(chain.has_started for chain in decode_progress(existing.manifest)):
            return spec
        if given is None:
            existing.refuse(["it had a warm_start, which some of its chains still need"])
    if given is None:
        return spec
    with as_trace(given) as trace:
        warm, source = _read(trace, settings.chains), view_of(trace).source.stores[0].manifest
    if precision_of(source) == "float32":  # The two traces can then be joined.
        is_the_models = (run := run_of(source)) and run.precision_reason == PrecisionReason.MODEL
        reason = PrecisionReason.MODEL if is_the_models else PrecisionReason.WARM_START
        settings = settings.with_default_precision("float32", reason)
    if settings.warm_start not in (None, digest := _digest(warm)):
        warn(
            "The trace that warm_start names has changed since this run began. The new draws are "
            "valid, but will differ from those of an unbroken run."
        )
    settings = dataclasses.replace(settings, warm_start=settings.warm_start or digest)
    request = dataclasses.replace(spec.request, settings=settings, warm_start=warm)
    return dataclasses.replace(spec, request=request)


def _read(trace: Trace, max_chains: int) -> WarmStart:
    """Read the last draw and the state of each chain that has begun, up to so many chains."""
    view, found = view_of(trace), list[WarmChain]()
    variables, fit = view.real_variables("posterior"), fit_of(view.manifest)
    latents = list(fit.latents) if fit else []
    # A deterministic may be a latent of the new model, unless it is far larger than the old ones.
    largest = sum(variables[name].size for name in latents if name in variables) or math.inf
    variables = {name: draws for name, draws in variables.items() if draws.size <= largest}
    latest, batch_state = functools.cache(_latest_commit), functools.lru_cache(1)(_batch_state)
    progress = functools.cache(lambda store: decode_progress(store.manifest))
    for place, (store, chain) in enumerate(view.source.chain_origins):
        last, store = range(trace.chain_draws[place])[-1:], latest(store)
        values = {
            name: draws.read(range(place, place + 1), last).reshape(draws.shape)
            for name, draws in (variables.items() if last else ())
        }
        learnt, warmup, run = None, 0.0, run_of(store.manifest)
        if run and (state := batch_state(store, chain // run.group_size)):
            is_vectorized = run.chain_method == "vectorized"
            learnt = _learnt_by(state, chain % run.group_size if is_vectorized else None)
            if not (own := progress(store)[chain]).warmup_left(run.warmup):
                warmup = math.inf if run.keeps_metric else own.warmup
        if values or learnt:
            found.append(WarmChain(values, learnt, warmup))
        if len(found) == max_chains:
            break
    if not found:
        raise InputError(
            f"No chain of {view.source.target} has begun, so warm_start has nothing to start from."
        )
    return WarmStart(found, latents)


def _latest_commit(store: StoredSource) -> StoredSource:
    """Return the store as it is now, since a run that goes on reuses its checkpoint's slots."""
    store.check_unchanged()
    return StoredSource(store.info, store.target) if store.has_newer_commit() else store


def _batch_state(store: StoredSource, batch: int) -> Arrays | None:
    """Return the stored state of a batch of chains, if the trace has it."""
    state: Arrays | None = load_state(store.manifest, FIRST_BATCH_ENTRY + batch, store.read_region)
    return state


def _learnt_by(state: Arrays, row: int | None) -> Learnt | None:
    """Return what a chain has learnt. `row` is its place in a batch of vectorized chains."""
    return decode_learnt(state if row is None else {key: a[row] for key, a in state.items()})


def _digest(warm: WarmStart) -> str:
    """Hash the starting points, in 64 bits."""
    hashed = hashlib.sha256()
    for chain in warm.chains:
        for _, value in sorted((chain.learnt.position if chain.learnt else chain.values).items()):
            hashed.update(np.asarray(value, "<f8").tobytes())
    return hashed.hexdigest()[:16]
