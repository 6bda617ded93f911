"""What identifies a model: digests of its data and labels, and a hash of its traced program."""

import hashlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType

import jax
import jax.numpy as jnp
import numpy as np

from tracekit.format.fit import Fit, SiteRecord
from tracekit.models.arguments import PyTree
from tracekit.models.checks import may_fail
from tracekit.models.interface import Model, Values, fixed_key
from tracekit.models.jax_private import ClosedJaxpr, Jaxpr, Literal, operation_names, plain_program

_HASHED_AT_ONCE = 2**16


def describe_model(model: Model) -> Fit:
    """Return as much of a record of the fit as is known without running the model."""
    return Fit(
        library=model.library,
        sites={name: SiteRecord(site.kind, site.shape) for name, site in model.sites.items()},
        latents=model.latents,
        renamed=model.renamed,
        data={name: digest(value) for name, value in model.data.items()},
        labels=label_digests(model),
    )


def label_digests(model: Model) -> dict[str, str]:
    """Digest the labels that the model itself holds, which `sample(coords=...)` may override."""
    return {
        dim: hashlib.sha256(repr(list(map(str, labels))).encode()).hexdigest()[:16]
        for dim, labels in model.coords.items()
    }


def digest(value: object) -> str | None:
    """Hash the numbers in a value, in JAX's precision. Return None if it has no numbers.

    Text does not count, because it may be the path of a file that has moved.
    """
    hashed, is_empty = hashlib.sha256(), True
    for array in _arrays_in(value):
        is_empty = False
        hashed.update(repr(array.shape).encode())
        seen = jax.dtypes.canonicalize_dtype(array.dtype) if array.dtype.kind in "fc" else None
        for start in range(0, array.size, _HASHED_AT_ONCE):
            with np.errstate(over="ignore"):
                part = array.flat[start : start + _HASHED_AT_ONCE].astype(seen or array.dtype)
            hashed.update(part.astype("<c16" if array.dtype.kind == "c" else "<f8").tobytes())
    return None if is_empty else "#" + hashed.hexdigest()[:16]


def program_hash(model: Model) -> str | None:
    """Hash all that a model computes from a position, with its constants.

    Return None if that is not all in the traced program, as with a callback into Python.
    """

    def run(position: Values, key: jax.Array) -> tuple[Values, Values]:
        values = model.density.values(position, model.call, key)
        terms = model.inspector.terms(values, model.call)
        return terms, {n: v for n, v in values.items() if model.sites[n].shape is not None}

    if model.source_hash or not model.sites:
        return model.source_hash
    with may_fail("Hashing the model"), warnings.catch_warnings(action="ignore"):
        traced = jax.jit(run).trace(model.sites.position_shapes(), fixed_key())
        program = plain_program(traced)
        if not any("callback" in op for op in operation_names(program.eqns)):
            hashed = hashlib.sha256(f"{traced.in_tree} {traced.out_tree}".encode())
            hash_into(hashed.update, program, {})
            return hashed.hexdigest()[:32]
    return None


def hash_into(update: Callable[[bytes], None], part: PyTree, inputs: Mapping[int, int]) -> None:
    """Feed a program, or any part of one, to a hash. Printing it would shorten its arrays.

    `inputs` numbers, by their ids, those of its constants whose values are not to count.
    """
    if id(part) in inputs:
        update(f"input {inputs[id(part)]};".encode())
    elif isinstance(part, Jaxpr | ClosedJaxpr):
        _hash_program(update, part, inputs)
    elif isinstance(part, tuple | list):
        update(f"({len(part)}".encode())
        for item in part:
            hash_into(update, item, inputs)
    elif isinstance(getattr(part, "shape", None), tuple) and hasattr(part, "__array__"):
        is_key = jnp.issubdtype(part.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(part) if is_key else part)
        update(f"{array.dtype}{array.shape}".encode())
        for start in range(0, array.size, _HASHED_AT_ONCE):
            update(array.flat[start : start + _HASHED_AT_ONCE].tobytes())
    elif not isinstance(part, FunctionType):  # Outside a callback, that gives only a derivative.
        update(f"{part!r};".encode())


def _hash_program(
    update: Callable[[bytes], None], program: PyTree, inputs: Mapping[int, int]
) -> None:
    jaxpr: PyTree = getattr(program, "jaxpr", program)
    numbers: dict[object, int] = {}

    def named(var: PyTree) -> object:
        is_literal = isinstance(var, Literal)
        return str(var.aval), var.val if is_literal else numbers.setdefault(var, len(numbers))

    given = [*jaxpr.constvars, *jaxpr.invars]
    hash_into(update, [list(getattr(program, "consts", ())), list(map(named, given))], inputs)
    for equation in jaxpr.eqns:
        operands = [list(map(named, each)) for each in (equation.invars, equation.outvars)]
        hash_into(
            update, [equation.primitive.name, sorted(equation.params.items()), operands], inputs
        )
    hash_into(update, list(map(named, jaxpr.outvars)), inputs)


def _arrays_in(value: PyTree) -> Iterator[np.ndarray]:
    """Yield the numeric arrays in a value, looking inside dicts, tables, lists and tuples."""
    if isinstance(value, list | tuple | int | float | complex) or hasattr(value, "__array__"):
        try:
            if (array := np.asarray(value)).dtype.kind in "biufc":
                yield array
                return
        except (TypeError, ValueError):
            pass
    if isinstance(value, Mapping) or hasattr(value, "columns"):
        for key in sorted(value if isinstance(value, Mapping) else value.columns, key=str):
            yield from _arrays_in(value[key])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _arrays_in(item)
