"""`tracekit loo`, `tracekit compare` and `tracekit predict`."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

import tracekit
from tracekit.analysis.compare import rank, require_same_observations
from tracekit.analysis.rows import formatted
from tracekit.cli import options
from tracekit.cli.analysis import summary_file
from tracekit.cli.models import load_model, pickle_model_by_value, precision_on_import
from tracekit.cli.options import print_table
from tracekit.errors import InputError, TracekitError, held_warnings, warn
from tracekit.tables.arguments import ModelData, read_new_data
from tracekit.tables.coords import fitted_codings, prediction_coords
from tracekit.tables.model_uses import naming_whole_floats
from tracekit.trace import Trace, view_of
from tracekit.validation import listing, mapping, plural, printable, without_credentials

_VarName = Annotated[
    str | None, Option(metavar="NAME", help="The observed site, if there are several.")
]
_FOR_LIKELIHOOD = "For a trace without a log_likelihood group."


def loo(
    target: options.TraceArguments,
    model: Annotated[str | None, Option(metavar="MODEL.py[:name]", help=_FOR_LIKELIHOOD)] = None,
    data: options.DataFiles = None,
    var_name: _VarName = None,
    as_json: options.AsJson = False,
    chains: options.Chains = None,
    sink: options.SinkName = None,
    storage_options: options.StorageOptions = None,
    memory_budget: options.MemoryBudget = "256MiB",
    progress: options.Progress = True,
    scheduler: options.Scheduler = None,
) -> None:
    """Estimate the predictive accuracy (elpd) by leave-one-out cross-validation."""
    with (
        tracekit.open(target, sink, storage_options) as trace,
        options.dask_client(scheduler) as client,
    ):
        settings = {"memory_budget": memory_budget, "progress": progress, "client": client}
        result = _loo(options.chosen_chains(trace, chains), model, data, var_name, settings)
    pareto_k = result.pareto_k.values
    facts = {
        "elpd": result.elpd,
        "se": result.se,
        "p": result.p,
        "observations": int(result.n_data_points),
        "draws": int(result.n_samples),
        "good_k": result.good_k,
        "high_k": int((pareto_k > result.good_k).sum()),
        "warning": bool(result.warning),
    }
    if as_json:
        print(json.dumps(_finite(facts), indent=2))
        return
    rows = [["elpd", f"{result.elpd:,.2f}", f"{result.se:,.2f}"], ["p", f"{result.p:,.2f}", ""]]
    print_table(["", "estimate", "se"], rows, numbers=True)
    print(
        f"\nFrom {plural(facts['observations'], 'observation')} and {facts['draws']:,} draws. "
        f"Pareto k is above {result.good_k:.2f} for {plural(facts['high_k'], 'observation')}."
    )


def compare(
    targets: Annotated[
        list[str],
        Argument(metavar="TARGET...", help="Two or more. Quote a pattern of Stan's files."),
    ],
    model: Annotated[
        list[str] | None,
        Option(metavar="MODEL.py[:name]", help=f"{_FOR_LIKELIHOOD} One for each, in their order."),
    ] = None,
    data: options.DataFiles = None,
    var_name: _VarName = None,
    as_json: options.AsJson = False,
    sink: options.SinkName = None,
    storage_options: options.StorageOptions = None,
    memory_budget: options.MemoryBudget = "256MiB",
    progress: options.Progress = True,
    scheduler: options.Scheduler = None,
) -> None:
    """Rank fits to the same observations by elpd, with the errors of their differences."""
    names = [printable(without_credentials(target)) for target in targets]
    if len(set(names)) < max(len(names), 2):
        raise InputError("compare takes two or more traces, each of them once.")
    if model and len(model) != len(targets):
        raise InputError(
            f"Give --model once for each of the {len(targets)} traces, in their order."
        )
    with contextlib.ExitStack() as stack:
        traces = [stack.enter_context(tracekit.open(t, sink, storage_options)) for t in targets]
        observed = (_observed_values(trace, var_name) for trace in traces)
        require_same_observations(dict(zip(names, observed, strict=True)))
        client = stack.enter_context(options.dask_client(scheduler))
        settings = {"memory_budget": memory_budget, "progress": progress, "client": client}
        results = {}
        for i, name in enumerate(names):
            with _messages_about(name):
                results[name] = _loo(
                    traces[i], model[i] if model else None, data, var_name, settings
                )
    table = rank(results)
    if as_json:
        rows = [{"trace": name, **_finite(row)} for name, row in table.to_dict("index").items()]
        print(json.dumps(rows, indent=2))
        return
    numbers = table.drop(columns="warning").map("{:,.2f}".format)
    marks = ["unreliable" if flag else "" for flag in table["warning"]]
    cells = zip(table.index, numbers.to_numpy(), marks, strict=True)
    print_table(
        ["", *numbers.columns, ""], [[n, *row, mark] for n, row, mark in cells], numbers=True
    )
    print("\nThe best is first. A difference is unclear if it is below 4, or twice its se_diff.")


def predict(
    model: options.ModelArgument,
    target: Annotated[str, Argument(metavar="TARGET", help="The trace, which gets a new group.")],
    data: options.DataFiles = None,
    new_groups: Annotated[
        bool, Option("--new-groups", help="Draw the effects of labels that the fit lacked.")
    ] = False,
    infer_discrete: Annotated[
        bool, Option("--infer-discrete", help="Draw enumerated sites given the observations.")
    ] = False,
    group: Annotated[str, Option(metavar="NAME", help="The group to store.")] = "predictions",
    var_names: options.VarNames = None,
    coords: Annotated[options.JsonObject, options.json_flag("Labels for the new data.")] = None,
    seed: Annotated[int, Option(metavar="N", help="The random seed.")] = 0,
    output: options.SummaryOutput = None,
    rows: Annotated[int, Option(min=0, metavar="N", help="How many predictions to show.")] = 20,
    sink: options.SinkName = None,
    storage_options: options.StorageOptions = None,
    memory_budget: options.MemoryBudget = "256MiB",
    progress: options.Progress = True,
    scheduler: options.Scheduler = None,
) -> None:
    """Store a prediction at every draw, for old or new data, and show their intervals."""
    with (
        tracekit.open(target, sink, storage_options) as trace,
        summary_file(
            output, trace, [model, model.rpartition(":")[0], *(data or ())]
        ) as write_summary,
        options.dask_client(scheduler) as client,
    ):
        settings: dict[str, Any] = {
            "memory_budget": memory_budget,
            "progress": progress,
            "client": client,
        }
        function, given = _model_and_data(trace, model, data, settings, new_groups=new_groups)
        with naming_whole_floats(function, given.kwargs):
            tracekit.posterior_predictive(
                trace,
                function,
                model_kwargs=given.kwargs,
                seed=seed,
                var_names=var_names,
                group=group,
                coords=prediction_coords(function, given, trace) | mapping("--coords", coords),
                new_groups=new_groups,
                infer_discrete=infer_discrete,
                **settings,
            )
        if rows or output:
            table = tracekit.summary(trace, group=group, **settings).iloc[:, :4]
            write_summary(table)
    if rows:
        print_table(["", *table.columns], formatted(table[:rows]), numbers=True)
        print(
            f"\nThe first {rows:,} of {len(table):,} rows. " if rows < len(table) else "\n", end=""
        )
    print(f"The draws are in the group {printable(group)} of {view_of(trace).source.target}.")


def _loo(
    trace: Trace,
    model: str | None,
    files: Sequence[str] | None,
    var_name: str | None,
    settings: Mapping[str, Any],
) -> Any:
    """Return the result of `tracekit.loo`, from the model if one is named."""
    if model is not None:
        function, data = _model_and_data(trace, model, files, settings)
        with naming_whole_floats(function, data.kwargs):
            return tracekit.loo(trace, function, (), data.kwargs, var_name=var_name, **settings)
    if files:
        raise InputError("--data is for the model, so give --model too.")
    if "log_likelihood" not in trace.groups:
        raise InputError(
            "The trace has no log likelihood. Give --model and --data, or sample with "
            "--log-likelihood. In Stan, generate a quantity named log_lik."
        )
    return tracekit.loo(trace, var_name=var_name, **settings)


def _model_and_data(
    trace: Trace,
    reference: str,
    files: Sequence[str] | None,
    settings: Mapping[str, Any],
    *,
    new_groups: bool = False,
) -> tuple[object, ModelData]:
    """Load a model as the fit did, and its data with the fit's codes."""
    model = load_model(reference, precision_on_import(trace))
    if settings["client"] is not None:
        pickle_model_by_value()
    return model, read_new_data(model, files or (), fitted_codings(trace), new_groups=new_groups)


def _observed_values(trace: Trace, var_name: str | None) -> np.ndarray | None:
    """Return the stored values of the site that LOO will be about, if the trace has them."""
    if "observed_data" not in trace.groups:
        return None
    observed = trace.observed_data
    names = list(trace.log_likelihood if "log_likelihood" in trace.groups else observed)
    if var_name is None and len(names) > 1:
        raise InputError(f"The observed sites are {listing(names)}. Choose one with --var-name.")
    name = var_name or next(iter(names), None)
    if name not in observed and len(observed) == 1:  # Another library may call it log_lik.
        (name,) = observed
    return observed[name].values if name in observed else None


@contextlib.contextmanager
def _messages_about(name: str) -> Iterator[None]:
    """Say which of several traces a warning or an error is about."""
    held: list[str] = []
    token = held_warnings.set(held)
    try:
        yield
    except TracekitError as error:
        error.args = (f"{name}: {error}",)
        raise
    finally:
        held_warnings.reset(token)
        for message in held:
            warn(f"{name}: {message}")


def _finite(facts: Mapping[Any, Any]) -> dict[str, object]:
    """Return values for JSON, in which a number that is not finite is null."""
    return {name: value if math.isfinite(value) else None for name, value in facts.items()}
