"""`tracekit.sample`. It checks its arguments before JAX is imported, so mistakes show at once."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from tracekit.budget import Budget
from tracekit.errors import InputError, ModelError, warn
from tracekit.executors import executor_for
from tracekit.executors.dask import check_client
from tracekit.format.run_record import run_of
from tracekit.models.frontends import ModelCall
from tracekit.progress import choose_display
from tracekit.protocol import SinkInfo
from tracekit.registry import choose_sink
from tracekit.run.prepare import RunSpec
from tracekit.run.resuming import resume_or_start
from tracekit.run.stopping import StopSignal
from tracekit.run.until import Until
from tracekit.run.warm_start import with_warm_start
from tracekit.samplers.interface import SamplerFactory
from tracekit.samplers.settings import OPEN_WARMUPS, Contents, Nuts, Request, Settings
from tracekit.target import Location, resolve_target
from tracekit.trace import Trace, TraceLike, view_of
from tracekit.validation import mapping, seconds
from tracekit.waiting import preserve_interrupts
from tracekit.write.destination import Destination
from tracekit.write.guests import require_concurrent
from tracekit.write.replacing import check_target
from tracekit.write.resume import ExistingTrace

if TYPE_CHECKING:
    from distributed import Client


@preserve_interrupts()
def sample(
    model: object,
    target: Location,
    model_args: Sequence[object] = (),
    model_kwargs: Mapping[str, object] | None = None,
    *,
    draws: int = 1000,
    warmup: int | None = None,
    chains: int = 4,
    seed: int = 0,
    sink: str | SinkInfo | None = None,
    storage_options: Mapping[str, object] | None = None,
    sink_options: Mapping[str, object] | None = None,
    memory_budget: int | str = "256MiB",
    var_names: str | Sequence[str] | None = None,
    deterministics: bool = True,
    thin: int = 1,
    save_warmup: bool = False,
    log_likelihood: bool = False,
    coords: Mapping[str, object] | None = None,
    dims: Mapping[str, Sequence[str | None]] | None = None,
    attrs: Mapping[str, object] | None = None,
    target_accept: float = 0.8,
    max_tree_depth: int | tuple[int, int] = 10,
    max_step_halvings: int = 8,
    step_size: float = 1.0,
    adapt_step_size: bool = True,
    adapt_mass_matrix: bool = True,
    dense_mass: bool | list[tuple[str, ...]] = False,
    inverse_mass_matrix: object = None,
    init_strategy: Callable[..., object] | None = None,
    initial_values: Mapping[str, object] | Sequence[Mapping[str, object]] | None = None,
    warm_start: "TraceLike | None" = None,
    adaptation: str = "auto",
    pool_adaptation: bool = False,
    reparameterize: str | bool = "auto",
    chain_method: str = "auto",
    group_size: int | None = None,
    superchains: int | None = None,
    precision: str | None = None,
    reproducible: bool = True,
    resume: bool = False,
    overwrite: bool = False,
    commit_interval: float = 30.0,
    until: Mapping[str, object] | None = None,
    max_time: float | None = None,
    callback: Callable[[Trace], object] | None = None,
    progress: bool = True,
    client: "Client | None" = None,
) -> Trace:
    """Sample `model` into `target` within `memory_budget`, and return the lazy trace.

    Args:
        model: A NumPyro model, a PyMC model, a `StanModel` or a `LogDensity`, sampled with NUTS; or
            a ready `MCMCKernel`.
        target: Where to store the trace. Its ending, such as ".zarr", selects the sink.
        model_args, model_kwargs: What the model is called with.
        draws, warmup: Iterations for each chain, after and during warmup. If `warmup` is not given,
            a chain ends it after 300, 550 or 1,000 iterations, as soon as it has settled.
        seed: With the device, the chain method and the library versions, it fixes the draws.
        sink, storage_options, sink_options: A sink by name, and what to pass on to it.
        memory_budget: The most memory to use beyond that of a run with a handful of draws.
        var_names: The latent and deterministic sites to store; by default, all.
        deterministics: False stores only the latent sites, and any others that `var_names` has.
            The trace that is returned computes the rest on read, as `Trace.with_model` does.
        thin: Store iterations `thin`, `2 * thin`, and so on. Saved warmup is thinned too.
        save_warmup: Store warmup too, in the `warmup_*` groups.
        log_likelihood: Store each observation's log likelihood too.
        coords: Labels for each dimension: numbers, text, dates, periods or a pandas `MultiIndex`.
        dims: Names for each site's axes. One with none, or with None, takes its plate's name, or
            else `{site}_dim_{axis}`.
        attrs: Any metadata. It comes back with its types.
        target_accept, max_tree_depth, step_size, adapt_step_size, adapt_mass_matrix, dense_mass,
            inverse_mass_matrix, init_strategy: As for NumPyro's `NUTS`. The depth may be a pair,
            for warmup and after.
        max_step_halvings: How often a step after warmup may be halved where the energy error is
            large. NumPyro's NUTS, which the adaptation "stan" runs, halves none.
        initial_values: Where some or all latent sites start, on their own (constrained) scale:
            one dict for all chains, or a list with one for each.
        warm_start: A trace or its location. The chains start from its last draws, with its step
            size, metric and centring, so a warmup of about 100 is enough.
        adaptation: How warmup learns the metric: "stan" is NumPyro's way, "fisher" a diagonal one
            from draws and gradients, "low_rank" adds correlations to that, and "auto" chooses.
        pool_adaptation: Give vectorized chains one step size, metric and centring.
        reparameterize: "auto" learns in warmup how far to centre each hierarchical site, and False
            samples the model as it is written. What is stored refers to the model as written.
        chain_method: "parallel", "sequential", "vectorized", or "auto" to choose.
        group_size: How many vectorized chains advance together; by default, a device's share.
        superchains: Start this many equal groups of chains at one point each, so that nested R-hat
            can judge very short chains. The default is about 16 for 64 or more pooled chains.
        precision: "float32" or "float64", for this call only. The default is float64, unless the
            model runs only in float32, or the run resumes or warm starts from one in float32.
        reproducible: False lets a GPU choose kernels by timing them, so that two runs may differ.
        resume: Continue the run at `target`, or extend it; start afresh if there is none.
        overwrite: Replace the trace at `target`, once the new run is complete. Nothing but a trace
            is ever replaced. With `resume` too, the same fit is resumed, and any other is replaced,
            with a warning that says what has changed.
        commit_interval: The most seconds between commits.
        until: Targets such as {"ess": 400, "r_hat": 1.01}: end once every parameter meets them,
            or at `draws`. `trace.reason` is then "converged" or "unconverged".
        callback: Called with the trace after each commit. Returning True stops the run.
        max_time: After this many seconds, commit and return the trace as "stopped".
        progress: Show progress and a verdict. Without it, problems come as warnings.
        client: A `dask.distributed.Client`, whose workers then run the chains, each in the budget.

    Ctrl-C commits and raises `KeyboardInterrupt`; SIGTERM and SIGUSR1, `SystemExit(75)`.
    """
    stop = StopSignal(None if max_time is None else seconds("max_time", max_time))
    settings = Settings(
        draws=draws,
        warmup=OPEN_WARMUPS[-1] if warmup is None else warmup,
        shortens_warmup=warmup is None,
        chains=chains,
        seed=seed,
        thin=thin,
        save_warmup=save_warmup,
        adaptation=adaptation,
        chain_method=chain_method,
        precision=precision,
        log_likelihood=log_likelihood,
        pool_adaptation=pool_adaptation,
        group_size=group_size,
        reparameterize=reparameterize,
        reproducible=reproducible,
        superchains=superchains,
    )
    nuts = Nuts(
        target_accept=target_accept,
        max_tree_depth=max_tree_depth,
        max_step_halvings=max_step_halvings,
        step_size=step_size,
        adapt_step_size=adapt_step_size,
        adapt_mass_matrix=adapt_mass_matrix,
        dense_mass=dense_mass,
        inverse_mass_matrix=inverse_mass_matrix,
        init_strategy=init_strategy,
    )
    contents = Contents(
        var_names,
        mapping("coords", coords),
        mapping("dims", dims),
        mapping("attrs", attrs),
        deterministics=bool(deterministics),
    )
    kwargs = mapping("model_kwargs", model_kwargs)
    request = Request(model, model_args, kwargs, initial_values, settings, nuts, contents)
    targets = None if until is None else Until.parse(until)
    spec = RunSpec(request, Budget.parse(memory_budget), targets)
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function of the trace, not {callback!r}.")
    where = resolve_target(target, storage_options, sink_options)
    interval = seconds("commit_interval", commit_interval)
    info = choose_sink(where, sink)
    if client is not None:
        check_client(client)
        require_concurrent(info)

    def run(destination: Destination, existing: ExistingTrace | None) -> Trace:
        own = spec
        if existing is None:
            check_target(destination)
        elif stored := run_of(existing.manifest):
            own = spec.with_settings(settings.with_stored_choices(stored))
        own = with_warm_start(own, warm_start, existing)
        from tracekit.run.run import Runner  # which imports SciPy

        factory = _choose_sampler(model, own.request.settings.precision)
        with executor_for(client) as executor:
            display = choose_display(progress)
            runner = Runner(factory, own, destination, executor, display, stop, callback)
            return runner.execute(existing)

    with stop.listening():
        destination = Destination(info, where, overwrite, interval)
        trace = resume_or_start(run, destination) if resume else run(destination, None)
    return trace if deterministics else _with_deterministics(trace, request)


def _with_deterministics(trace: Trace, request: Request) -> Trace:
    """Return the view that computes what was not stored. A failure here must not lose the run."""
    if not (view := view_of(trace)).unstored("posterior"):
        return trace
    from tracekit.models.deterministics import with_deterministics

    try:
        call = ModelCall(request.model, request.args, request.kwargs)
        return Trace(with_deterministics(view.source, call, check_fit=False))
    except ModelError as error:
        warn(f"The latent sites are stored, but the deterministics cannot be computed. {error}")
        return trace


def _choose_sampler(model: object, precision: str | None) -> SamplerFactory:
    """Return the factory of the model's sampler. Nothing imports JAX before this."""
    if isinstance(model, SamplerFactory):
        return model
    from tracekit.samplers.jax_sampler import JaxSamplerFactory

    return JaxSamplerFactory(precision)
