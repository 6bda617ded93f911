"""`tracekit sample`."""

import contextlib
import os
from collections.abc import Sequence
from typing import Annotated, Any

import typer

import tracekit
from tracekit.cli import options
from tracekit.cli.models import (
    load_model,
    load_stan_model,
    pickle_model_by_value,
    precision_on_import,
    print_codings,
)
from tracekit.cli.options import JsonObject, json_flag
from tracekit.errors import TracekitError
from tracekit.models.stan.source import STAN_ENDINGS
from tracekit.run.stopping import STOPPED, StopSignal
from tracekit.tables.arguments import read_fit_data
from tracekit.tables.codings import Coding
from tracekit.tables.coords import fit_labels, fitted_codings
from tracekit.tables.model_uses import naming_whole_floats


def _option(help_text: str, metavar: str | None = None) -> object:
    """Declare an option. This is only shorter than `typer.Option`, for the long list below."""
    return typer.Option(help=help_text, metavar=metavar)


def sample(
    model: options.ModelArgument,
    target: Annotated[str, typer.Argument(metavar="TARGET", help="Where to store, e.g. run.zarr.")],
    data: options.DataFiles = None,
    missing: options.Missing = "refuse",
    draws: Annotated[int, _option("Iterations after warmup, for each chain.", "N")] = 1000,
    warmup: Annotated[
        int | None, _option("Warmup iterations, for each chain. By default, 300 to 1,000.", "N")
    ] = None,
    chains: Annotated[int, _option("The number of chains.", "N")] = 4,
    seed: Annotated[int, _option("The random seed.", "N")] = 0,
    sink: options.SinkName = None,
    storage_options: options.StorageOptions = None,
    sink_options: options.SinkOptions = None,
    memory_budget: options.MemoryBudget = "256MiB",
    var_names: options.VarNames = None,
    deterministics: Annotated[bool, _option("Store the deterministic sites.")] = True,
    thin: Annotated[int, _option("Store every N-th iteration.", "N")] = 1,
    save_warmup: Annotated[bool, typer.Option("--save-warmup", help="Store warmup too.")] = False,
    log_likelihood: Annotated[
        bool, typer.Option("--log-likelihood", help="Store each observation's log likelihood.")
    ] = False,
    coords: Annotated[JsonObject, json_flag("Labels for each dimension.")] = None,
    dims: Annotated[JsonObject, json_flag("Dimension names for each site.")] = None,
    attrs: Annotated[JsonObject, json_flag("Metadata to store.")] = None,
    target_accept: Annotated[float, _option("The acceptance rate to aim at.", "P")] = 0.8,
    max_tree_depth: Annotated[int, _option("The deepest NUTS tree.", "N")] = 10,
    max_step_halvings: Annotated[int, _option("How often a step may be halved.", "N")] = 8,
    step_size: Annotated[float, _option("The first step size.", "X")] = 1.0,
    adapt_step_size: Annotated[bool, _option("Tune the step size in warmup.")] = True,
    adapt_mass_matrix: Annotated[bool, _option("Tune the mass matrix in warmup.")] = True,
    dense_mass: Annotated[
        bool, typer.Option("--dense-mass", help="Use a dense mass matrix.")
    ] = False,
    initial_values: Annotated[
        object, json_flag("Starting values: an object, or one for each chain.")
    ] = None,
    warm_start: Annotated[
        str | None, _option("Start from this trace's positions and adaptation.", "TRACE")
    ] = None,
    adaptation: Annotated[str, _option("auto, stan, fisher or low_rank.", "METHOD")] = "auto",
    pool_adaptation: Annotated[
        bool, typer.Option("--pool-adaptation", help="One step size and metric for all chains.")
    ] = False,
    reparameterize: Annotated[
        bool, _option("Learn the centring of hierarchical sites in warmup.")
    ] = True,
    chain_method: Annotated[
        str, _option("auto, parallel, sequential or vectorized.", "METHOD")
    ] = "auto",
    group_size: Annotated[int | None, _option("Vectorized chains in a group.", "N")] = None,
    superchains: Annotated[int | None, _option("Groups of chains that share a start.", "N")] = None,
    precision: Annotated[str | None, _option("By default, float64.", "float32|float64")] = None,
    reproducible: Annotated[bool, _option("On a GPU, use only deterministic kernels.")] = True,
    resume: Annotated[
        bool, typer.Option("--resume", help="Resume the run at TARGET, if there is one.")
    ] = False,
    overwrite: options.Overwrite = False,
    commit_interval: Annotated[float, _option("The time between commits.", "SECONDS")] = 30.0,
    until: Annotated[
        JsonObject, json_flag('End early at targets, such as {"ess": 400, "r_hat": 1.01}.')
    ] = None,
    max_time: Annotated[
        float | None, _option("Commit and stop after this long.", "SECONDS")
    ] = None,
    progress: Annotated[bool, _option("Show progress and a verdict.")] = True,
    scheduler: options.Scheduler = None,
) -> None:
    """Sample a NumPyro, PyMC or Stan model, or a LogDensity, into TARGET, in fixed memory.

    A JSON option takes either JSON text or the name of a file that holds it.
    The exit code is 75 if the run was stopped and can be resumed.
    """
    # The flags are the arguments of `tracekit.sample`, apart from these three.
    arguments = dict(locals())
    del arguments["data"], arguments["missing"], arguments["scheduler"]
    try:
        with StopSignal().listening():
            function: object
            if model.lower().endswith(STAN_ENDINGS):
                arguments["model"] = function = load_stan_model(model, data or ())
            else:
                function = _add_model_and_data(arguments, data or (), missing == "drop")
        given = arguments.get("model_kwargs", {})
        with options.dask_client(scheduler) as client, naming_whole_floats(function, given):
            if client is not None and not isinstance(function, tracekit.StanModel):
                pickle_model_by_value()
            trace = tracekit.sample(**arguments, client=client)
    except KeyboardInterrupt as interrupt:
        if not interrupt.args:  # the second Ctrl-C: do not wait for XLA to finish its call
            os._exit(130)
        raise typer.Exit(STOPPED) from None
    if trace.status != "complete" and trace.settings["draws"] <= draws:
        # With more planned, the trace was returned because it has all that was asked for.
        raise typer.Exit(STOPPED)


def _add_model_and_data(arguments: dict[str, Any], files: Sequence[str], drops: bool) -> object:
    """Import the model's file and read its data, into the arguments of `sample`. Return it."""
    place = arguments["target"], arguments["sink"], arguments["storage_options"]
    # A fit that may replace the stored one takes nothing over from it.
    must_be_the_same = arguments["resume"] and not arguments["overwrite"]
    stored, codings = _earlier_run(*place) if must_be_the_same else (None, {})
    if arguments["warm_start"] and not stored:
        stored, _ = _earlier_run(arguments["warm_start"])
    function = load_model(arguments["model"], arguments["precision"] or stored or "float64")
    given = read_fit_data(function, files, codings, drops_missing=drops)
    arguments |= fit_labels(function, given, arguments)
    arguments |= {"model": function, "model_kwargs": given.kwargs}
    print_codings(given, arguments["progress"])
    return function


def _earlier_run(
    target: str, sink: str | None = None, storage_options: JsonObject = None
) -> tuple[str | None, dict[str, Coding]]:
    """Return the precision in which a stored run imported its model, and its labels' codes."""
    # `tracekit.sample` says what is wrong with a target, if anything is.
    with contextlib.suppress(TracekitError), tracekit.open(target, sink, storage_options) as trace:
        return precision_on_import(trace), fitted_codings(trace)
    return None, {}
