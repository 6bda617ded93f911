"""`tracekit predict`."""

from typing import Annotated, Any

from typer import Argument, Option

import tracekit
from tracekit.analysis.summary import summarise
from tracekit.cli import options
from tracekit.cli.models import load_for_fit
from tracekit.cli.options import print_table
from tracekit.cli.table_files import summary_columns, table_file
from tracekit.tables.coords import prediction_coords, row_axes
from tracekit.tables.model_uses import naming_whole_floats
from tracekit.tables.results import figures_by_row, input_columns
from tracekit.trace import view_of
from tracekit.validation import mapping, printable

_FIGURES = 4  # the mean, the sd, and the ends of the interval


def predict(
    model: options.ModelArgument,
    target: Annotated[str, Argument(metavar="TARGET", help="The trace, which gets a new group.")],
    data: options.DataFiles = None,
    missing: options.Missing = "refuse",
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
    inputs = [model, model.rpartition(":")[0], *(data or ())]
    with (
        tracekit.open(target, sink, storage_options) as trace,
        table_file(output, trace, inputs) as write_table,
        options.dask_client(scheduler) as client,
    ):
        settings: dict[str, Any] = {"progress": progress, "client": client}
        observed = trace.observed_data if "observed_data" in trace.groups else ()
        function, given = load_for_fit(
            trace,
            model,
            data or (),
            client,
            drops=missing == "drop",
            new_groups=new_groups,
            outcomes=() if infer_discrete else list(map(str, observed)),
        )
        columns = input_columns(given) if rows or output else {}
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
                memory_budget=memory_budget,
                **settings,
            )
        if rows or output:
            view = view_of(trace)
            figures, _ = summarise(view, None, memory_budget, group=group, **settings)
            labelled = figures.as_dataset(view.dataset(group)).isel(summary=slice(_FIGURES))
            beside = figures_by_row(labelled, row_axes(function, given), given, columns)
            if beside:
                table: dict[str, Any] = columns | beside
            else:
                table = summary_columns(figures.as_frame(view.dataset(group)).iloc[:, :_FIGURES])
            write_table(table)
    if rows:
        shown = zip(*(map(_as_shown, cells[:rows]) for cells in table.values()), strict=True)
        print_table(list(table), shown, numbers=True)
        total = len(next(iter(table.values())))
        print(f"\nThe first {rows:,} of {total:,} rows. " if rows < total else "\n", end="")
    print(f"The draws are in the group {printable(group)} of {view_of(trace).source.target}.")


def _as_shown(cell: object) -> object:
    if cell is None or cell != cell:
        return ""
    return f"{cell:.5g}" if isinstance(cell, float) else cell
