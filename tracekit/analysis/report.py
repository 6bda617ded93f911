"""`tracekit.report`."""

import bisect
import importlib.util
import itertools
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from tracekit.analysis import findings
from tracekit.analysis.output import output_file
from tracekit.analysis.summary import summarise
from tracekit.errors import TracekitError
from tracekit.read.opening import as_trace
from tracekit.read.trace import Trace, view_of
from tracekit.target import Location
from tracekit.validation import plural
from tracekit.waiting import preserve_interrupts

_PLOTTED = 5
_LISTED = 15
_MOST_CHAINS = 32


@preserve_interrupts()
def report(
    trace: Trace | Location,
    output: Location = "report.html",
    var_names: str | Sequence[str] | None = None,
    *,
    memory_budget: int | str = "256MiB",
    progress: bool = True,
    client: Any = None,
) -> Path:
    """Write one self-contained page that says whether the draws can be trusted, and why."""
    if importlib.util.find_spec("matplotlib") is None:
        raise TracekitError(
            "The report needs matplotlib. Install that, or this project's [plot] extra."
        )
    import jinja2

    trace = as_trace(trace)
    with output_file(output, trace) as (path, file):
        table, odd_chains = summarise(
            trace, var_names, memory_budget, progress=progress, client=client
        )
        template = files(__package__).joinpath("report.html").read_text("utf-8")
        contents = _contents(trace, table, odd_chains, var_names)
        file.write(jinja2.Template(template, autoescape=True).render(contents))
    return path


def _contents(trace: Trace, table: Any, odd_chains: list[str], var_names: Any) -> dict[str, Any]:
    from tracekit.analysis import figures

    stats = trace.sample_stats if "sample_stats" in view_of(trace).own_groups else {}
    energy, diverging = (
        stats[name].values if name in stats and stats[name].ndim == 2 else None
        for name in ("energy", "diverging")
    )
    found, order = findings.transitions(trace), findings.worst_first(table)[:_LISTED]
    rows = findings.formatted(table.iloc[order])
    worst = []
    for row, values in zip(rows, _series(trace, var_names, order[:_PLOTTED]), strict=False):
        cells = dict(zip(table.columns, row[1:], strict=True))
        caption = "R-hat {r_hat}, bulk ESS {ess_bulk}, tail ESS {ess_tail}".format(**cells)
        worst.append((row[0], caption, figures.trace_and_ranks(values, diverging)))
    by_chain = {
        "divergences": found.divergences,
        "at maximum depth": found.saturated,
        "BFMI": found.bfmi,
    }
    by_chain = {name: values.round(2) for name, values in by_chain.items() if values is not None}
    settings = trace.settings
    settings |= settings.pop("versions", {})
    status = {"running": "still running, or killed"}.get(trace.status, trace.status)
    has_stats = energy is not None or diverging is not None
    return {
        "name": str(view_of(trace).source.target).rstrip("/").rpartition("/")[2],
        "size": f"{plural(trace.chains, 'chain')} of {plural(trace.draws, 'draw')}; "
        f"{plural(len(table), 'parameter')}; {status}.",
        "problems": odd_chains
        + findings.convergence_problems(table)
        + findings.sampler_problems(found, trace),
        "passed": [
            f"Every parameter has R-hat of at most {findings.MOST_R_HAT} and ESS of at least "
            f"{findings.LEAST_ESS}.",
            *(["No stored transition diverged."] if diverging is not None else []),
        ],
        "spread": figures.spread(table),
        "colours": figures.COLOURS[: trace.chains],
        "worst": worst,
        "columns": ["", *table.columns],
        "rows": rows,
        "sampler": has_stats and figures.energy_and_divergences(energy, diverging),
        "chain_columns": ["chain", *by_chain],
        "chain_rows": list(zip(range(_MOST_CHAINS), *by_chain.values(), strict=False)),
        "sections": [("Settings", settings), ("Attributes", trace.attrs)],
    }


def _series(trace: Trace, var_names: Any, rows: Any) -> Iterator[Any]:
    """The draws behind some rows of the summary."""
    variables = list(view_of(trace).real_variables("posterior", var_names).values())
    starts = [0, *itertools.accumulate(draws.size for draws in variables)]
    for row in rows:
        place = bisect.bisect_right(starts, row) - 1
        yield variables[place].read_parameter(row - starts[place])
