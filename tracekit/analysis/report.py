"""The HTML report on a trace. Its layout is in report.html, and its plots are in figures.py."""

from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tracekit.analysis.context import analysis_context
from tracekit.analysis.output import output_file, require_page_or_nothing
from tracekit.analysis.rows import formatted, worst_first
from tracekit.analysis.summary import summarise
from tracekit.budget import Budget
from tracekit.errors import InputError
from tracekit.format.labels import with_labels_of
from tracekit.format.verdict import Verdict, as_line, headline
from tracekit.read.draws import Draws
from tracekit.read.view import TraceView
from tracekit.target import Location
from tracekit.trace import TraceLike, as_view
from tracekit.validation import plural, require_package
from tracekit.waiting import preserve_interrupts

if TYPE_CHECKING:
    import pandas as pd
    from distributed import Client

_MAX_PLOTTED_PARAMETERS = 5
_MAX_LISTED_PARAMETERS = 15
_MAX_LISTED_CHAINS = 32


@preserve_interrupts()
def report(
    trace: TraceLike,
    output: Location = "report.html",
    var_names: str | Sequence[str] | None = None,
    *,
    memory_budget: int | str = "256MiB",
    progress: bool = True,
    client: "Client | None" = None,
) -> Path:
    """Write one self-contained page that says whether the draws can be trusted, and why.

    It returns the page's path, and needs matplotlib. The other arguments are those of `summary`.

    The page also checks the model with whichever of these groups the trace has: `prior_predictive`,
    `posterior_predictive`, `log_likelihood` and `log_prior`. With `var_names` it shows no data.
    """
    require_package("matplotlib", "The report needs matplotlib", extra="plot")
    import jinja2

    from tracekit.analysis.checks import check_of_prior, checks_of_data

    view, contents = as_view(trace), dict[str, object]()
    with output_file(output, view) as (path, file):
        require_page_or_nothing(output)
        if "posterior" in view.own_groups:
            table, verdict = summarise(
                view, var_names, memory_budget, progress=progress, client=client
            )
            assert verdict is not None
            contents = _page_contents(
                view, table.as_frame(view.dataset("posterior")), verdict, var_names
            )
            del table
        with analysis_context(view, Budget.parse(memory_budget), progress, client) as context:
            checks = list(checks_of_data(view, context)) if var_names is None else []
            if "log_prior" in view.own_groups:
                checks.append(check_of_prior(view, var_names, context, client))
        if not contents and not checks:
            raise InputError(
                "The trace has only a prior, and no data to hold it against. Use summary."
            )
        name = str(view.source.target).rstrip("/").rpartition("/")[2]
        template = files(__package__).joinpath("report.html").read_text("utf-8")
        page = jinja2.Template(template, autoescape=True)
        file.write(page.render(contents, name=name, checks=checks))
    return path


def _page_contents(
    view: TraceView,
    table: "pd.DataFrame",
    verdict: Verdict,
    var_names: str | Sequence[str] | None,
) -> dict[str, object]:
    """Return the variables of the template."""
    from tracekit.analysis import figures

    energy, diverging = _read_statistic(view, "energy"), _read_statistic(view, "diverging")
    by_chain = _chain_columns(view, energy, diverging)
    order = worst_first(table)[:_MAX_LISTED_PARAMETERS]
    rows = formatted(table.iloc[order])
    variables = view.real_variables("posterior", var_names)
    worst = []
    for (label, *cells), position in zip(rows, order[:_MAX_PLOTTED_PARAMETERS], strict=False):
        image = figures.trace_and_ranks(_read_parameter(variables.values(), position), diverging)
        worst.append((label, dict(zip(table.columns, cells, strict=True)), image))
    settings = dict(view.manifest.run)
    settings |= settings.pop("versions", {})
    status = view.manifest.status.replace("running", "still running, or killed")
    has_stats = energy is not None or diverging is not None
    attrs = with_labels_of(view.own_attrs | view.added_attrs, ())
    return {
        "size": f"{plural(view.chains, 'chain')} of {plural(view.draws, 'draw')}; "
        f"{plural(len(table), 'parameter')}; {status}.",
        "verdict": verdict,
        "headline": headline(verdict),
        "findings": map(as_line, verdict.findings),
        "divergent": _plot_divergences(view, verdict, diverging),
        "histograms": figures.r_hat_and_ess(table),
        "colours": figures.COLOURS[: view.chains],
        "worst": worst,
        "columns": ["", *table.columns],
        "rows": rows,
        "sampler": figures.energy_and_divergences(energy, diverging) if has_stats else None,
        "chain_columns": ["chain", *by_chain],
        "chain_rows": list(zip(range(_MAX_LISTED_CHAINS), *by_chain.values(), strict=False)),
        "sections": [("Settings", settings), ("Attributes", attrs)],
    }


def _chain_columns(
    view: TraceView, energy: np.ndarray | None, diverging: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Return the columns of the table of chains."""
    from tracekit.diagnostics.sampler_stats import estimate_bfmi

    columns = {}
    if diverging is not None:
        columns["divergences"] = np.count_nonzero(diverging, axis=1)
    if (too_deep := _read_statistic(view, "reached_max_tree_depth")) is not None:
        columns["at maximum depth"] = np.count_nonzero(too_deep, axis=1)
    if energy is not None:
        bfmi = np.array([estimate_bfmi(chain) if len(chain) > 1 else np.nan for chain in energy])
        columns["BFMI"] = bfmi.round(2)
    return columns


def _plot_divergences(
    view: TraceView, verdict: Verdict, diverging: np.ndarray | None
) -> tuple[list[str], str] | None:
    """Return the names of up to two parameters that set the divergent draws apart, and a plot."""
    from tracekit.analysis import figures

    found = next((each for each in verdict.findings if each.kind == "divergences"), None)
    if found is None or not found.variables or diverging is None:
        return None
    labels, values = [], []
    for name, index in zip(found.variables[:2], found.indices, strict=False):
        draws = view.variables("posterior")[name]
        labels.append(name + (str(index) if index else ""))
        values.append(draws.read_parameter(int(np.ravel_multi_index(index, draws.shape))))
    return labels, figures.divergent_region(values, diverging > 0)


def _read_statistic(view: TraceView, name: str) -> np.ndarray | None:
    """Read one of the sampler's statistics as (chain, draw), if the trace has it in that shape."""
    stats = view.dataset("sample_stats") if "sample_stats" in view.own_groups else {}
    return stats[name].values if name in stats and stats[name].ndim == 2 else None


def _read_parameter(variables: Iterable[Draws], row: int) -> np.ndarray:
    """Read the draws behind one row of the summary, as (chain, draw)."""
    for draws in variables:
        if row < draws.size:
            break
        row -= draws.size
    return draws.read_parameter(row)
