"""A PyMC model's discrete variables: their bounds, and terms that keep their elements apart."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.scalar.basic import Add
from pytensor.tensor.basic import Alloc, MakeVector, ScalarFromTensor
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import All, Sum
from pytensor.tensor.shape import SpecifyShape

from tracekit.models.discrete.sites import UNBOUNDED, Support
from tracekit.models.interface import Shape
from tracekit.models.pymc.pymc_private import (
    WITHOUT_COMPILING,
    CheckParameterValue,
    distribution_parameters,
)

_COUNTS = (pm.Poisson, pm.NegativeBinomial, pm.Geometric, pm.HyperGeometric, pm.DiscreteWeibull)
_SUCCESSES = (pm.Binomial, pm.BetaBinomial)
_WITH_FIXED_SUM = (pm.Multinomial, pm.DirichletMultinomial)


def support_of(model: pm.Model, variable: Variable, shape: Shape) -> Support:
    """Return bounds that hold whatever the other variables are. Its density rules out the rest."""

    def is_any(*distributions: type[pm.Distribution]) -> bool:
        return any(type(variable.owner.op) is each.rv_type for each in distributions)

    def if_fixed(place: int, otherwise: np.ndarray | int) -> np.ndarray | int:
        graph = distribution_parameters(variable)[place]
        if not set(model.basic_RVs).isdisjoint(ancestors([graph])):
            return otherwise
        return np.asarray(graph.eval(mode=WITHOUT_COMPILING))

    low: np.ndarray | int = 0 if is_any(*_COUNTS, *_SUCCESSES, *_WITH_FIXED_SUM) else -UNBOUNDED
    high: np.ndarray | int = UNBOUNDED
    if is_any(pm.Bernoulli):
        low, high = 0, 1
    elif is_any(pm.Categorical):
        (shares,) = distribution_parameters(variable)
        low, high = (
            0,
            int(shares.type.shape[-1] or shares.shape[-1].eval(mode=WITHOUT_COMPILING)) - 1,
        )
    elif is_any(pm.DiscreteUniform):
        low, high = if_fixed(0, low), if_fixed(1, high)
    elif is_any(*_SUCCESSES):
        high = if_fixed(0, high)
    bounds = (np.broadcast_to(bound, shape).astype(int) for bound in (low, high))
    return Support(next(bounds), next(bounds), keeps_sum=is_any(*_WITH_FIXED_SUM))


def split_terms(
    terms: Mapping[str, Variable], discrete: Collection[Variable], *, check_bounds: bool
) -> dict[str, Variable]:
    """Return terms with the same sum, in which discrete elements are not needlessly joined.

    One invalid parameter rules out all of a term's elements in PyMC, so that each would depend on
    all. Here each such check is a term of its own.
    """
    found = {}
    for name, term in terms.items():
        checks: list[Variable] = []
        if not set(discrete).isdisjoint(ancestors([term])):
            term = _without_checks(term, checks)
            while term.owner and isinstance(term.owner.op, Sum):
                term = term.owner.inputs[0]
        found[name] = term
        for number, check in enumerate(checks if check_bounds else ()):
            found[f"{name} (check {number})"] = pt.switch(check, 0, -np.inf).astype(term.dtype)
    return found


def _without_checks(term: Variable, checks: list[Variable]) -> Variable:
    """Move to `checks` the conditions whose failure makes the sum of a term minus infinity."""
    if not (node := term.owner):
        return term
    first, *others = node.inputs
    if isinstance(node.op, CheckParameterValue):
        checks += [each for check in others for each in _conditions(check)]
        return _without_checks(first, checks)
    if isinstance(node.op, Elemwise) and isinstance(node.op.scalar_op, Add):
        return pt.add(*(_without_checks(each, checks) for each in node.inputs))
    if isinstance(node.op, Alloc | DimShuffle | SpecifyShape | Sum):
        return node.op(_without_checks(first, checks), *others)
    return term


def _conditions(check: Variable) -> Iterator[Variable]:
    """Yield arrays that are all true just if the check is."""
    if check.owner and isinstance(check.owner.op, All | MakeVector | ScalarFromTensor):
        for part in check.owner.inputs:
            yield from _conditions(part)
    else:
        yield pt.as_tensor(check)
