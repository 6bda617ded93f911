"""What a sampler is going to write: its variables, their dimensions, and how many draws."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tracekit.errors import InputError
from tracekit.format.arrays import MAX_DIMENSIONS, NUMERIC_DTYPES
from tracekit.format.attrs import encode_attrs
from tracekit.validation import mapping, whole_number

if TYPE_CHECKING:
    from tracekit.format.coords import Labels

SAMPLE_DIMS = ("chain", "draw")
WARMUP_PREFIX = "warmup_"
FOR_NEW_DATA = "for_new_data"
"""The attribute of an added variable that was computed with other data than the fit's."""
MAX_CHAINS = 2**20  # every commit stores several numbers for each

# A group of draws is a keyword of `TraceWriter.append`, so it cannot share a name with another.
_GROUP = re.compile(r"(?!warmup|tracekit|(?:chain|draw|timeout|self)$)[a-z][a-z0-9_]{0,63}")


@dataclass(frozen=True, init=False, eq=False)
class Variable:
    """One quantity in a trace. `shape` and `dims` describe a single draw.

    The dtype is any of NumPy's bool, integer, float or complex types, and the group is by default
    "posterior".

    With `value`, it is a constant that is stored once, such as observed data. It then takes
    its shape and dtype from the value, and its group defaults to "observed_data".
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    dims: tuple[str, ...]
    group: str
    value: np.ndarray | None = field(repr=False)

    def __init__(
        self,
        name: str,
        shape: int | Sequence[int] = (),
        dtype: DTypeLike = "float64",
        dims: str | Sequence[str | None] | None = None,
        group: str | None = None,
        *,
        value: ArrayLike | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise InputError(f"A variable's name must be some text, not {name!r}.")
        if value is not None:
            value = np.asarray(value)
            shape, dtype = value.shape, value.dtype
        if group is None:
            group = "posterior" if value is None else "observed_data"
        if not isinstance(group, str) or not _GROUP.fullmatch(group):
            raise InputError(
                f"{group!r} cannot be the group of {name!r}. Use a lower-case name such as "
                "'posterior' or 'sample_stats'; warmup groups come from Schema(warmup=...)."
            )
        sizes = shape if isinstance(shape, Iterable) else [shape]
        shape = tuple(whole_number(f"Each size in the shape of {name!r}", n, 0) for n in sizes)
        most = MAX_DIMENSIONS - len(SAMPLE_DIMS) if value is None else MAX_DIMENSIONS
        if len(shape) > most:
            raise InputError(f"{name!r} has {len(shape)} axes, and at most {most} can be stored.")
        dims = _checked_dims(name, dims, shape)
        vars(self).update(  # the class is frozen
            name=name,
            shape=shape,
            dtype=_checked_dtype(name, dtype),
            dims=dims,
            group=group,
            value=value,
        )

    @property
    def nbytes(self) -> int:
        """The size of one draw, or of the constant."""
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, kw_only=True, eq=False)
class Schema:
    """A description of a whole trace. `draws` and `warmup` count what is stored for each chain.

    `unstored` are variables of the posterior that can be computed from the others. Only the labels
    of their dimensions are stored.
    """

    chains: int
    draws: int
    variables: Sequence[Variable]
    warmup: int = 0
    coords: Mapping[str, object] | None = None
    attrs: Mapping[str, object] | None = None
    unstored: Sequence[Variable] = ()

    _labels: dict[str, dict[str, "Labels"]] = field(init=False, repr=False)
    _tagged_attrs: dict[str, object] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        variables = tuple(self.variables) if isinstance(self.variables, Iterable) else (None,)
        if not all(isinstance(variable, Variable) for variable in variables):
            raise InputError("variables must be a list of tracekit.Variable.")
        vars(self).update(
            chains=whole_number("chains", self.chains, 1, MAX_CHAINS),
            draws=whole_number("draws", self.draws, 1),
            warmup=whole_number("warmup", self.warmup, 0),
            variables=variables,
            _tagged_attrs=encode_attrs(mapping("attrs", self.attrs)),
        )
        vars(self)["_labels"] = _encode_coords(self)
        for group in dict.fromkeys(variable.group for variable in self.variables):
            _check_group(self, group)
        if not any(v.group == "posterior" and v.value is None for v in self.variables):
            raise InputError("A schema needs at least one variable of draws in 'posterior'.")

    @property
    def nbytes(self) -> int:
        """The size of the finished trace's values."""
        stored = self.chains * (self.draws + self.warmup)
        return sum(v.nbytes * (stored if v.value is None else 1) for v in self.variables)


def is_prior(group: str) -> bool:
    """Return whether a group's draws come from the prior, and so are not the posterior's."""
    return group.startswith("prior") or (group.endswith("_prior") and group != "log_prior")


def tagged_attrs(schema: Schema) -> Mapping[str, object]:
    """Return the schema's attributes as the manifest stores them."""
    return schema._tagged_attrs


def dim_labels(schema: Schema, dim: str) -> Mapping[str, "Labels"]:
    """Return the stored labels of a dimension: none, its own, or those of each of its levels."""
    return schema._labels.get(dim, {})


def dim_sizes(schema: Schema, group: str) -> dict[str, int]:
    """Return the length of each dimension of a group's variables, apart from chain and draw."""
    found: dict[str, tuple[int, str]] = {}
    for variable in (v for v in (*schema.variables, *schema.unstored) if v.group == group):
        for dim, size in zip(variable.dims, variable.shape, strict=True):
            known, owner = found.setdefault(dim, (size, variable.name))
            if known != size:
                raise InputError(
                    f"The dimension {dim!r} has length {known} in {owner!r} but {size} in "
                    f"{variable.name!r}. Give one of them another name in dims."
                )
    used = {dim for v in schema.variables if v.group == group for dim in v.dims}
    return {dim: n for dim, (n, _) in found.items() if dim in used or dim_labels(schema, dim)}


def _checked_dtype(name: str, dtype: DTypeLike) -> np.dtype:
    """Return a variable's dtype in native byte order, or raise if it cannot be stored."""
    try:
        found = np.dtype(dtype).name
    except (TypeError, ValueError):
        found = str(dtype)
    if found not in NUMERIC_DTYPES:
        raise InputError(
            f"{name!r} has the dtype {found}, which cannot be stored. "
            "Use a bool, integer, float or complex type of NumPy's, such as float32."
        )
    return np.dtype(found)


def _checked_dims(
    name: str, dims: str | Sequence[str | None] | None, shape: tuple[int, ...]
) -> tuple[str, ...]:
    """Return a name for each axis of a variable, making up those that were not given."""
    if dims is None:
        dims = [None] * len(shape)
    given = list(dims) if isinstance(dims, Iterable) and not isinstance(dims, str) else [dims]
    if len(given) != len(shape):
        raise InputError(
            f"{name!r} has the shape {shape} but the dims {given}. "
            "Give one name for each axis of a single draw."
        )
    names = tuple(f"{name}_dim_{i}" if dim is None else dim for i, dim in enumerate(given))
    for dim in names:
        if not isinstance(dim, str) or not dim or dim in SAMPLE_DIMS:
            raise InputError(f"{dim!r} cannot be a dimension of {name!r}. Give it another name.")
        if names.count(dim) > 1:
            raise InputError(
                f"{name!r} has the dimension {dim!r} twice. Give the second another name, "
                f"such as {dim + '_2'!r}, with the same labels in coords."
            )
    return names


def _encode_coords(schema: Schema) -> dict[str, dict[str, "Labels"]]:
    """Return the labels of each dimension that some variable has, ready to store."""
    coords = mapping("coords", schema.coords)
    if "draw" in coords:
        raise InputError("Draws are always numbered from 0. Leave 'draw' out of coords.")
    used = {"chain", *(dim for v in (*schema.variables, *schema.unstored) for dim in v.dims)}
    if not used & coords.keys():
        return {}
    from tracekit.format.coords import encode_coord  # pandas is slow to import

    return {dim: encode_coord(dim, labels) for dim, labels in coords.items() if dim in used}


def _check_group(schema: Schema, group: str) -> None:
    """Raise if a group mixes draws with constants, has ill-fitting labels, or repeats a name."""
    variables = [variable for variable in schema.variables if variable.group == group]
    constants = [variable.name for variable in variables if variable.value is not None]
    if 0 < len(constants) < len(variables):
        raise InputError(
            f"The group {group!r} mixes draws with the constant {constants[0]!r}. "
            "Put constants in a group of their own, such as 'observed_data'."
        )
    sizes = dim_sizes(schema, group) | ({} if constants else {"chain": schema.chains})
    taken = dict.fromkeys([*sizes, *(() if constants else SAMPLE_DIMS)], "a dimension")
    claims = [(variable.name, "a variable") for variable in variables]
    for dim, size in sizes.items():
        for name, labels in dim_labels(schema, dim).items():
            if len(labels.values) != size:
                raise InputError(
                    f"The coordinate {dim!r} has {len(labels.values)} labels, but the dimension "
                    f"has length {size}. Give one label for each position."
                )
            if name != dim:
                claims.append((name, f"a level of the coordinate {dim!r}"))
    for name, kind in claims:
        if name in taken:
            clash = "two variables" if kind == taken[name] else f"both {kind} and {taken[name]}"
            raise InputError(f"{name!r} names {clash} in {group!r}. Rename one of them.")
        taken[name] = kind
