"""The HTML report on a trace. Its layout is in report.html, and its plots are in figures.py."""

from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tracekit.analysis import findings
from tracekit.analysis.output import output_file, require_page_or_nothing
from tracekit.analysis.summary import summarise
from tracekit.format.labels import with_labels_of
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
    """
    require_package("matplotlib", "The report needs matplotlib", extra="plot")
    import jinja2

    view = as_view(trace)
    with output_file(output, view) as (path, file):
        require_page_or_nothing(output)
        table, odd_chains = summarise(
            view, var_names, memory_budget, progress=progress, client=client
        )
        template = files(__package__).joinpath("report.html").read_text("utf-8")
        contents = _page_contents(view, table, odd_chains, var_names)
        file.write(jinja2.Template(template, autoescape=True).render(contents))
    return path


def _page_contents(
    view: TraceView,
    table: "pd.DataFrame",
    odd_chains: list[str],
    var_names: str | Sequence[str] | None,
) -> dict[str, object]:
    """Return the variables of the template."""
    from tracekit.analysis import figures

    energy, diverging = _read_statistic(view, "energy"), _read_statistic(view, "diverging")
    by_chain, sampler_problems = _check_sampler(view, energy, diverging)
    order = findings.worst_first(table)[:_MAX_LISTED_PARAMETERS]
    rows = findings.formatted(table.iloc[order])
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
        "name": str(view.source.target).rstrip("/").rpartition("/")[2],
        "size": f"{plural(view.chains, 'chain')} of {plural(view.draws, 'draw')}; "
        f"{plural(len(table), 'parameter')}; {status}.",
        "problems": odd_chains + findings.convergence_problems(table, view) + sampler_problems,
        "passed": [
            f"Every parameter has R-hat of at most {findings.MAX_R_HAT} and ESS of at least "
            f"{findings.MIN_ESS}.",
            *(["No stored transition diverged."] if diverging is not None else []),
        ],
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


def _check_sampler(
    view: TraceView, energy: np.ndarray | None, diverging: np.ndarray | None
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return the columns of the table of chains, and a sentence for each problem in them."""
    from tracekit.diagnostics.sampler_stats import MIN_BFMI, estimate_bfmi
    from tracekit.diagnostics.wording import name_chains

    columns, problems = {}, []
    transitions = f"of {view.chains * view.draws:,} stored transitions"
    if diverging is not None:
        columns["divergences"] = np.count_nonzero(diverging, axis=1)
        if count := np.count_nonzero(diverging):
            problems.append(
                f"{count:,} {transitions} diverged, so the draws may be biased. "
                "Raise target_accept, or reparameterise the model."
            )
    if (too_deep := _read_statistic(view, "reached_max_tree_depth")) is not None:
        columns["at maximum depth"] = np.count_nonzero(too_deep, axis=1)
        if count := np.count_nonzero(too_deep):
            problems.append(
                f"{count:,} {transitions} reached the maximum tree depth, so chains may mix slowly."
            )
    if energy is not None:
        bfmi = np.array([estimate_bfmi(chain) if len(chain) > 1 else np.nan for chain in energy])
        columns["BFMI"] = bfmi.round(2)
        if len(low := np.flatnonzero(bfmi < MIN_BFMI)):
            problems.append(
                f"The energy's BFMI is below {MIN_BFMI} in {name_chains(view, low)}, "
                "which may miss the posterior's tails."
            )
    return columns, problems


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
