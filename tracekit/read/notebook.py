"""How a notebook shows a trace. Nothing but the manifest is read."""

import html

from tracekit.read.view import TraceView
from tracekit.validation import plural

_MAX_LISTED_VARIABLES = 20


def as_html(view: TraceView) -> str:
    """Return a line on the run, and a table of its groups with each variable's shape in a draw."""
    targets = dict.fromkeys(str(store.target) for store in view.source.stores)
    size = f"{plural(view.chains, 'chain')} of {plural(view.draws, 'draw')}"
    rows = []
    for group, stored in view.own_groups.items():
        variables = []
        for array in view.manifest.layout.arrays:
            if array.group == stored and array.role not in ("coordinate", "range"):
                shape = array.shape[2:] if array.role == "draws" else array.shape
                variables.append(array.label + (str(list(shape)) if shape else ""))
        if (hidden := len(variables) - _MAX_LISTED_VARIABLES) > 0:
            variables[_MAX_LISTED_VARIABLES:] = [f"and {hidden:,} more"]
        cells = (html.escape(text) for text in (group, ", ".join(variables)))
        rows.append("".join(f'<td style="text-align: left">{cell}</td>' for cell in cells))
    return (
        f"<p><b>tracekit.Trace</b> {html.escape(' + '.join(targets))}: {view.manifest.status}, "
        f"{size}</p><table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
    )
