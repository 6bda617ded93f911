"""`tracekit check`, `tracekit loo` and `tracekit compare`."""

import contextlib
import json
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from typer import Argument, Option

import tracekit
from tracekit.analysis.comparison import messages_about, require_same_observations
from tracekit.cli import options
from tracekit.cli.models import load_for_fit, load_model, print_codings
from tracekit.cli.options import print_table
from tracekit.errors import InputError, NoTraceError
from tracekit.tables.arguments import labels_in_column, read_fit_data
from tracekit.tables.coords import fit_labels
from tracekit.tables.model_uses import naming_whole_floats
from tracekit.tables.rows import DROPPED_ATTRIBUTE
from tracekit.trace import Trace, view_of
from tracekit.validation import plural, printable, without_credentials

_Groups = Annotated[
    str | None, Option(metavar="COLUMN", help="Leave out each label of this column of --data.")
]
_Refit = Annotated[
    bool, Option("--refit", help="Fit again where Pareto k is too high. It needs --model.")
]
_VarName = Annotated[
    str | None, Option(metavar="NAME", help="The observed site, if there are several.")
]
_FOR_LIKELIHOOD = "For a trace without a log_likelihood group."


def check(
    model: options.ModelArgument,
    target: Annotated[str, Argument(metavar="TARGET", help="A fit, or a new place for a prior.")],
    data: options.DataFiles = None,
    missing: options.Missing = "refuse",
    output: options.ReportOutput = "report.html",
    seed: Annotated[int, Option(metavar="N", help="The random seed.")] = 0,
    sink: options.SinkName = None,
    storage_options: options.StorageOptions = None,
    memory_budget: options.MemoryBudget = "256MiB",
    progress: options.Progress = True,
) -> None:
    """Write a report that checks a fit against its data or, where there is no fit, the prior."""
    settings: dict[str, Any] = {"memory_budget": memory_budget, "progress": progress}
    with contextlib.ExitStack() as stack:
        try:
            trace = stack.enter_context(tracekit.open(target, sink, storage_options))
        except NoTraceError:
            trace = None
        if trace is not None and "posterior" in trace.groups:
            function, given = load_for_fit(
                trace, model, data or (), drops=missing == "drop" or None
            )
            call = trace, function, (), given.kwargs
            with naming_whole_floats(function, given.kwargs):
                tracekit.log_likelihood(*call, **settings)
                tracekit.log_prior(*call, **settings)
                tracekit.posterior_predictive(*call, seed=seed, **settings)
        else:
            stack.close()
            function = load_model(model)
            given = read_fit_data(function, data or (), drops_missing=missing == "drop")
            print_codings(given, progress)
            labels = fit_labels(function, given, dict.fromkeys(["coords", "dims", "attrs"]))
            with naming_whole_floats(function, given.kwargs):
                trace = tracekit.prior_predictive(
                    target,
                    function,
                    model_kwargs=given.kwargs,
                    seed=seed,
                    coords=labels["coords"],
                    dims=labels["dims"],
                    sink=sink,
                    storage_options=storage_options,
                    **settings,
                )
            stack.enter_context(trace)
        what = "fit" if "posterior" in trace.groups else "prior"
        path = tracekit.report(trace, output, **settings)
    print(f"Wrote the checks of the {what} to {printable(path)}.")


def loo(
    target: options.TraceArguments,
    model: Annotated[str | None, Option(metavar="MODEL.py[:name]", help=_FOR_LIKELIHOOD)] = None,
    data: options.DataFiles = None,
    var_name: _VarName = None,
    groups: _Groups = None,
    refit: _Refit = False,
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
        settings |= {"var_name": var_name, "refit": refit}
        result = _loo(options.chosen_chains(trace, chains), model, data or (), groups, settings)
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
    noun = "group" if groups else "observation"
    print(
        f"\nFrom {plural(facts['observations'], noun)} and {facts['draws']:,} draws. "
        f"Pareto k is above {result.good_k:.2f} for {plural(facts['high_k'], noun)}."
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
    groups: _Groups = None,
    refit: _Refit = False,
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
        require_same_observations(dict(zip(names, map(view_of, traces), strict=True)), var_name)
        client = stack.enter_context(options.dask_client(scheduler))
        settings = {"memory_budget": memory_budget, "progress": progress, "client": client}
        settings |= {"var_name": var_name, "refit": refit}
        results = {}
        for i, name in enumerate(names):
            with messages_about(name):
                results[name] = _loo(
                    traces[i], model[i] if model else None, data or (), groups, settings
                )
    table = tracekit.compare(results)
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


def _loo(
    trace: Trace,
    model: str | None,
    files: Sequence[str],
    groups: str | None,
    settings: Mapping[str, Any],
) -> Any:
    """Return the result of `tracekit.loo`, from the model if one is named."""
    if model is not None:
        function, data = load_for_fit(trace, model, files, settings["client"])
        labels = None if groups is None else labels_in_column(files, groups, data.rows)
        with naming_whole_floats(function, data.kwargs):
            return tracekit.loo(trace, function, (), data.kwargs, groups=labels, **settings)
    if settings["refit"] or (groups and DROPPED_ATTRIBUTE in trace.attrs):
        reason = "to fit it again" if settings["refit"] else "to find the rows that it dropped"
        raise InputError(f"Give --model and --data, {reason}.")
    if files and not groups:
        raise InputError("--data is for the model, so give --model too.")
    if "log_likelihood" not in trace.groups:
        raise InputError(
            "The trace has no log likelihood. Give --model and --data, or sample with "
            "--log-likelihood. In Stan, generate a quantity named log_lik."
        )
    labels = None if groups is None else labels_in_column(files, groups, None)
    return tracekit.loo(trace, groups=labels, **settings)


def _finite(facts: Mapping[Any, Any]) -> dict[str, object]:
    """Return values for JSON, in which a number that is not finite is null."""
    return {name: value if math.isfinite(value) else None for name, value in facts.items()}
