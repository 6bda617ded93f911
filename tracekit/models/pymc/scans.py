"""Taking apart a `CustomDist` that is a scan, so that its steps can be centred one by one."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.scalar.basic import Add
from pytensor.scan.op import Scan
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomGeneratorType
from pytensor.tensor.subtensor import Subtensor

from tracekit.models.pymc.pymc_private import CustomSymbolicDistRV, inner_results


class Recursion(NamedTuple):
    """A series in which each state is `shift + innovation`, and both depend on earlier states."""

    innovation: Variable
    shift: Variable
    lags: Mapping[Variable, int]
    """The inputs of a step that are earlier states. The latest has the lag -1."""
    first_states: Variable
    """The states before the first step, the earliest first."""
    series: Mapping[Variable, Variable]
    """The inputs of a step that take one row each of a graph outside."""
    constants: Mapping[Variable, Variable]
    """The inputs of a step that are a whole graph outside."""


def recursion_of(variable: Variable) -> Recursion | None:
    """Return a variable as a recursion, if it is all the states of a scan that has just one."""
    custom = variable.owner.op
    if not isinstance(custom, CustomSymbolicDistRV):
        return None
    result = inner_results(custom, variable.owner.inputs)[variable.index]
    if not _is_tail(result) or not (node := result.owner.inputs[0].owner):
        return None
    if not isinstance(scan := node.op, Scan) or scan.info.as_while or scan.info.n_mit_mot:
        return None
    inner, outer = [each.type() for each in scan.inner_inputs], node.inputs
    outputs = inner_results(scan, inner)
    buffers = [*scan.outer_mitsot(outer), *scan.outer_sitsot(outer)]
    if len(buffers) != 1 or result.owner.inputs[0] is not node.outputs[0]:
        return None
    taps = (scan.info.mit_sot_in_slices + scan.info.sit_sot_in_slices)[0]
    earlier = [*scan.inner_mitsot(inner), *scan.inner_sitsot(inner)]
    series = dict(zip(scan.inner_seqs(inner), scan.outer_seqs(outer), strict=True))
    constants = dict(zip(scan.inner_non_seqs(inner), scan.outer_non_seqs(outer), strict=True))
    known = {*earlier, *series, *constants}
    if any(not isinstance(each.type, RandomGeneratorType) for each in set(inner) - known):
        return None
    terms = _terms(outputs[0])
    random = [term for term in terms if _is_random(term)]
    if len(random) != 1 or len([a for a in ancestors(outputs[:1]) if _is_drawn(a)]) != 1:
        return None
    if not _is_drawn(random[0]) or random[0].type.ndim != outputs[0].type.ndim:
        return None
    return Recursion(
        innovation=random[0],
        shift=sum((term for term in terms if term is not random[0]), pt.zeros(())),
        lags=dict(zip(earlier, taps, strict=True)),
        first_states=buffers[0][: -min(taps)],
        series=series,
        constants={
            inside: outside
            for inside, outside in constants.items()
            if not isinstance(inside.type, RandomGeneratorType)
        },
    )


def _is_tail(graph: Variable) -> bool:
    """Return whether a graph is `array[start:]`, which is how a scan drops its first states."""
    if not graph.owner or not isinstance(graph.owner.op, Subtensor):
        return False
    index, *others = graph.owner.op.idx_list
    return isinstance(index, slice) and index.stop is None and index.step is None and not others


def _terms(graph: Variable) -> Sequence[Variable]:
    if graph.owner and isinstance(getattr(graph.owner.op, "scalar_op", None), Add):
        return [term for each in graph.owner.inputs for term in _terms(each)]
    return [graph]


def _is_drawn(graph: Variable) -> bool:
    is_draw = graph.owner and isinstance(graph.owner.op, RandomVariable | pm.SymbolicRandomVariable)
    return bool(is_draw) and not isinstance(graph.type, RandomGeneratorType)


def _is_random(graph: Variable) -> bool:
    return any(map(_is_drawn, ancestors([graph])))
