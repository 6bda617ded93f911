"""`tracekit.sample`. It checks what it can before JAX is imported, so mistakes show at once."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tracekit.budget import parse_budget
from tracekit.executors.dask import check_client
from tracekit.protocol import SinkInfo
from tracekit.read.trace import Trace
from tracekit.registry import choose_sink
from tracekit.run.stopping import Stop
from tracekit.run.until import Until
from tracekit.samplers.settings import Contents, Nuts, Request, Settings
from tracekit.target import Location, resolve_target
from tracekit.validation import mapping, seconds
from tracekit.waiting import preserve_interrupts
from tracekit.write.destination import Destination, check_destination
from tracekit.write.guests import require_concurrent
from tracekit.write.resume import ExistingTrace


@preserve_interrupts()
def sample(
    model: Any,
    target: Location,
    model_args: Sequence[Any] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    *,
    draws: int = 1000,
    warmup: int = 1000,
    chains: int = 4,
    seed: int = 0,
    sink: str | SinkInfo | None = None,
    storage_options: Mapping[str, Any] | None = None,
    sink_options: Mapping[str, Any] | None = None,
    memory_budget: int | str = "256MiB",
    var_names: str | Sequence[str] | None = None,
    thin: int = 1,
    save_warmup: bool = False,
    log_likelihood: bool = False,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str | None]] | None = None,
    attrs: Mapping[str, Any] | None = None,
    target_accept: float = 0.8,
    max_tree_depth: int | tuple[int, int] = 10,
    step_size: float = 1.0,
    adapt_step_size: bool = True,
    adapt_mass_matrix: bool = True,
    dense_mass: bool | list[tuple[str, ...]] = False,
    inverse_mass_matrix: Any = None,
    init_strategy: Callable[..., Any] | None = None,
    initial_values: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    adaptation: str = "auto",
    pool_adaptation: bool = False,
    chain_method: str = "auto",
    group_size: int | None = None,
    precision: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    commit_interval: float = 30.0,
    until: Mapping[str, Any] | None = None,
    max_time: float | None = None,
    callback: Callable[[Trace], Any] | None = None,
    progress: bool = True,
    client: Any = None,
) -> Trace:
    """Sample `model` into `target` within `memory_budget`, and return the lazy trace.

    Args:
        model: A NumPyro model, a PyMC model or a `LogDensity`, sampled with NUTS; or a ready
            `MCMCKernel`.
        target: Where to store the trace. Its ending, such as ".zarr", selects the sink.
        model_args, model_kwargs: What the model is called with.
        draws, warmup: Iterations for each chain, after and during warmup.
        seed: With the device, the chain method and the library versions, it fixes the draws.
        sink, storage_options, sink_options: A sink by name, and what to pass on to it.
        memory_budget: The most memory to use beyond that of a run with a handful of draws.
        var_names: The latent and deterministic sites to store; by default, all.
        thin: Store every `thin`-th iteration.
        save_warmup: Store warmup too, in the `warmup_*` groups.
        log_likelihood: Store each observation's log likelihood too.
        coords, dims, attrs: Labels for dimensions, dimensions for sites, and any metadata.
        target_accept, max_tree_depth, step_size, adapt_step_size, adapt_mass_matrix, dense_mass,
            inverse_mass_matrix, init_strategy: As for NumPyro's `NUTS`.
        initial_values: Where some or all latent sites start, on their own (constrained) scale:
            one dict for all chains, or a list with one for each.
        adaptation: How warmup learns the metric: "stan" is NumPyro's way, "fisher" a diagonal one
            from draws and gradients, "low_rank" adds correlations to that, and "auto" chooses.
        pool_adaptation: Give vectorized chains one step size and metric.
        chain_method: "parallel", "sequential", "vectorized", or "auto" to choose.
        group_size: How many vectorized chains advance together; by default, a device's share.
        precision: "float32" or "float64" for this call; by default, as JAX is configured.
        resume: Go on with the run at `target`, or extend it; start afresh if there is none.
        overwrite: Replace the trace at `target`. Nothing but a trace is ever replaced.
        commit_interval: The most seconds between commits.
        until: Targets such as {"ess": 400, "r_hat": 1.01}: end once every parameter meets them,
            or at `draws`. `trace.reason` is then "converged" or "unconverged".
        callback: Called with the trace after each commit. Returning True stops the run.
        max_time: After this many seconds, commit and return the trace as "stopped".
        progress: Show progress and a verdict. Without it, problems come as warnings.
        client: A `dask.distributed.Client`, whose workers then run the chains, each in the budget.

    Ctrl-C commits and raises `KeyboardInterrupt`; SIGTERM and SIGUSR1, `SystemExit(75)`.
    """
    stop = Stop(None if max_time is None else seconds("max_time", max_time))
    settings = Settings(
        draws,
        warmup,
        chains,
        seed,
        thin,
        save_warmup,
        adaptation,
        chain_method,
        precision,
        log_likelihood,
        pool_adaptation,
        group_size,
    )
    request = Request(
        model=model,
        args=model_args,
        kwargs=mapping("model_kwargs", model_kwargs),
        initial_values=initial_values,
        settings=settings,
        nuts=Nuts(
            target_accept,
            max_tree_depth,
            step_size,
            adapt_step_size,
            adapt_mass_matrix,
            dense_mass,
            inverse_mass_matrix,
            init_strategy,
        ),
        contents=Contents(
            var_names, mapping("coords", coords), mapping("dims", dims), mapping("attrs", attrs)
        ),
        budget=parse_budget(memory_budget),
        until=Until.parse(until),
        callback=callback,
    )
    where = resolve_target(target, storage_options, sink_options)
    interval = seconds("commit_interval", commit_interval)
    destination = Destination(choose_sink(where, sink), where, overwrite, interval, resume)
    if client is not None:
        check_client(client)
        require_concurrent(destination.info)
    with stop.listening(), ExistingTrace.find(destination) as stored:
        if stored is None:
            check_destination(destination)
        else:
            request = dataclasses.replace(request, settings=settings.as_chosen(stored.manifest.run))

        from tracekit.run.run import run

        return run(request, destination, stored, stop, progress, client)
