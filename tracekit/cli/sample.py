"""`tracekit sample`."""

import os
from typing import Annotated, Any

import typer

import tracekit
from tracekit.cli.data import json_option, model_kwargs, read_data
from tracekit.cli.models import load_model, send_model_whole
from tracekit.cli.options import (
    Budget,
    Overwrite,
    SinkName,
    SinkOptions,
    StorageOptions,
    VarNames,
    split_names,
)
from tracekit.cli.scheduler import Scheduler, client_of
from tracekit.run.stopping import STOPPED, StopSignal


def _option(text: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar=metavar)


def sample(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL.py[:name]",
            help="A file, and the model or kernel in it. The name defaults to `model`.",
        ),
    ],
    target: Annotated[str, typer.Argument(metavar="TARGET", help="Where to store, e.g. run.zarr.")],
    data: Annotated[str | None, _option("JSON or NPZ: the model's arguments.", "FILE")] = None,
    draws: Annotated[int, _option("Iterations after warmup, for each chain.", "N")] = 1000,
    warmup: Annotated[int, _option("Warmup iterations, for each chain.", "N")] = 1000,
    chains: Annotated[int, _option("The number of chains.", "N")] = 4,
    seed: Annotated[int, _option("The random seed.", "N")] = 0,
    sink: SinkName = None,
    storage_options: StorageOptions = None,
    sink_options: SinkOptions = None,
    memory_budget: Budget = "256MiB",
    var_names: VarNames = None,
    thin: Annotated[int, _option("Store every N-th iteration.", "N")] = 1,
    save_warmup: Annotated[bool, _option("Store warmup too.", None, "--save-warmup")] = False,
    log_likelihood: Annotated[
        bool, _option("Store each observation's log likelihood.", None, "--log-likelihood")
    ] = False,
    coords: Annotated[str | None, _option("Labels for each dimension.", "JSON")] = None,
    dims: Annotated[str | None, _option("Dimension names for each site.", "JSON")] = None,
    attrs: Annotated[str | None, _option("Metadata to store.", "JSON")] = None,
    target_accept: Annotated[float, _option("The acceptance rate to aim at.", "P")] = 0.8,
    max_tree_depth: Annotated[int, _option("The deepest NUTS tree.", "N")] = 10,
    step_size: Annotated[float, _option("The first step size.", "X")] = 1.0,
    adapt_step_size: Annotated[bool, _option("Tune the step size in warmup.")] = True,
    adapt_mass_matrix: Annotated[bool, _option("Tune the mass matrix in warmup.")] = True,
    dense_mass: Annotated[bool, _option("Use a dense mass matrix.", None, "--dense-mass")] = False,
    initial_values: Annotated[
        str | None, _option("Starting values: an object, or one for each chain.", "JSON")
    ] = None,
    adaptation: Annotated[str, _option("auto, stan, fisher or low_rank.", "METHOD")] = "auto",
    pool_adaptation: Annotated[
        bool, _option("One step size and metric for all chains.", None, "--pool-adaptation")
    ] = False,
    chain_method: Annotated[
        str, _option("auto, parallel, sequential or vectorized.", "METHOD")
    ] = "auto",
    group_size: Annotated[int | None, _option("Vectorized chains in a group.", "N")] = None,
    precision: Annotated[str | None, _option("By default, JAX's.", "float32|float64")] = None,
    resume: Annotated[
        bool, _option("Go on with the run at TARGET, if there is one.", None, "--resume")
    ] = False,
    overwrite: Overwrite = False,
    commit_interval: Annotated[float, _option("The longest between commits.", "SECONDS")] = 30.0,
    until: Annotated[
        str | None, _option('End early at targets, such as {"ess": 400, "r_hat": 1.01}.', "JSON")
    ] = None,
    max_time: Annotated[
        float | None, _option("Commit and stop after this long.", "SECONDS")
    ] = None,
    progress: Annotated[bool, _option("Show progress and a verdict.")] = True,
    scheduler: Scheduler = None,
) -> None:
    """Sample a NumPyro or PyMC model, or a LogDensity, into TARGET, in fixed memory.

    A JSON option takes either JSON text or the name of a file that holds it.
    The exit code is 75 if the run was stopped and can be resumed.
    """
    options = dict(locals())
    for name in (
        "storage_options",
        "sink_options",
        "coords",
        "dims",
        "attrs",
        "initial_values",
        "until",
    ):
        options[name] = json_option("--" + name.replace("_", "-"), options[name])
    options["var_names"] = split_names(var_names)
    if precision == "float64":
        # Arrays that the model's file makes on import must not be rounded to float32.
        os.environ["JAX_ENABLE_X64"] = "1"
    del options["data"], options["scheduler"]
    try:
        with StopSignal().listening():
            values = {} if data is None else read_data(data)
            options["model"] = load_model(model)
        options["model_kwargs"] = model_kwargs(options["model"], values)
        with client_of(scheduler) as client:
            if client is not None:
                send_model_whole()
            trace = tracekit.sample(**options, client=client)
    except KeyboardInterrupt as interrupt:
        if not interrupt.args:  # the second Ctrl-C: do not wait for XLA to finish its call
            os._exit(130)
        raise typer.Exit(STOPPED) from None
    if trace.status != "complete" and trace.settings["draws"] <= draws:
        # With more planned, the trace was returned because it has all that was asked for.
        raise typer.Exit(STOPPED)
