"""Interpreting a flat file, which has its draws at the root and no posterior group."""

from tracekit.format.schema import SAMPLE_DIMS
from tracekit.read.importers.interface import Interpretation, Place, Tree


def interpret(tree: Tree) -> Interpretation | None:
    """Take the variables with a chain and a draw as the posterior, and the others as data."""
    if "posterior" in tree:
        return None
    groups: dict[str, dict[str, Place]] = {"posterior": {}, "constant_data": {}}
    coords = {}
    for name, array in tree[""].arrays.items():
        dims = array.dims if array else ()
        if dims[:1] == (name,):
            coords[name] = Place("", name)
        else:
            is_drawn = set(SAMPLE_DIMS) <= set(dims)
            groups["posterior" if is_drawn else "constant_data"][name] = Place("", name)
    return Interpretation(
        "Another program", {group: own | coords for group, own in groups.items() if own}
    )
