"""Grouping the columns of Stan's CSV into variables.

A column's name has the indexes of its value, from 1, as in "table.2.3". A tuple's element follows
a colon, as in "pair:2.1", and a complex value has two columns that end in ".real" and ".imag".
"""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tracekit.errors import TargetError
from tracekit.target import Target

LOG_LIKELIHOOD = "log_lik"
"""By convention, this variable has each observation's log likelihood."""

_COMPLEX_PARTS = {"real": "1", "imag": "2"}


class StanVariable(NamedTuple):
    """A variable, and where its numbers are in a row that has been put in `Columns.order`."""

    shape: tuple[int, ...]
    is_complex: bool
    first: int


class Columns(NamedTuple):
    """The variables of a header. The element 2 of a tuple "pair" is the variable "pair.2"."""

    variables: dict[str, StanVariable]
    order: np.ndarray
    """The columns of one variable after another, in row-major order. Stan's is column-major."""


def parse_header(header: bytes, source: Target) -> Columns:
    """Find the variables. Raise unless each has exactly one column for each of its values."""
    indexes: dict[tuple[str, bool], list[str]] = defaultdict(list)
    columns: dict[tuple[str, bool], list[int]] = defaultdict(list)
    for column, label in enumerate(header.decode().split(",")):
        path, index = [], []
        for part in label.split(":"):
            name, *own_index = part.split(".")
            path.append(name)
            index += own_index
        if is_complex := bool(index) and index[-1] in _COMPLEX_PARTS:
            index[-1] = _COMPLEX_PARTS[index[-1]]
        key = ".".join(path), is_complex
        indexes[key] += index
        columns[key].append(column)
    variables: dict[str, StanVariable] = {}
    order: list[np.ndarray] = []
    first = 0
    for (name, is_complex), own in columns.items():
        arranged = _arrange(own, indexes[name, is_complex])
        if arranged is None or name in variables or (is_complex and arranged.shape[-1] != 2):
            raise TargetError(
                f"The columns of {name!r} in {source} do not make a whole array. "
                "Use the file as Stan wrote it."
            )
        shape = arranged.shape[:-1] if is_complex else arranged.shape
        variables[name] = StanVariable(shape, is_complex, first)
        order.append(arranged.ravel())
        first += arranged.size
    return Columns(variables, np.concatenate(order))


def _arrange(columns: list[int], indexes: list[str]) -> np.ndarray | None:
    """Return an array that has each column at its indexes, or None if they do not fill one."""
    if not all(index.isdecimal() and len(index) < 10 for index in indexes):
        return None
    if len(indexes) % len(columns):
        return None
    positions = np.array(indexes, np.intp).reshape(len(columns), len(indexes) // len(columns)) - 1
    shape = tuple(int(size) for size in positions.max(axis=0) + 1)
    if math.prod(shape) != len(columns) or (positions < 0).any():
        return None
    arranged = np.full(shape, -1)
    arranged[tuple(positions.T)] = columns if shape else columns[0]
    return arranged if (arranged >= 0).all() else None
