"""Turning a model's values into variables that can be stored: names, shapes, dtypes and dims."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tracekit.errors import InputError, ModelError
from tracekit.format.schema import SAMPLE_DIMS
from tracekit.models.arguments import PyTree
from tracekit.models.interface import Model, Shape, Site, Sites, Values
from tracekit.validation import listing, suggestion

Dims = list[str | None]


def named_leaves(tree: PyTree, bare: str = "x") -> Values:
    """Return a tree's arrays under names such as "prior.scale". A lone array is named `bare`."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=".") or bare: leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def shape_of(value: object) -> Shape | None:
    """Return the shape of a value, or None if it is not an array of numbers."""
    if isinstance(value, jax.Array):
        return tuple(value.shape) if isinstance(value.dtype, np.dtype) else None
    try:
        return tuple(jax.eval_shape(lambda: jnp.asarray(value)).shape)
    except (TypeError, ValueError):
        return None


def sites_of(
    shapes: Mapping[str, Shape], derive: Callable[[Values], Values] = lambda _: {}
) -> Sites:
    """Return the sites of a position with these shapes, and of the values derived from it."""
    sites = Sites({name: Site("continuous", shape) for name, shape in shapes.items()})

    def add_derived(position: Values) -> None:
        for name, value in derive(position).items():
            if name in sites:
                raise ModelError(f"{name!r} names two sites in the model. Rename one of them.")
            sites[name] = Site("deterministic", shape_of(value))

    real = jnp.result_type(float)
    jax.eval_shape(add_derived, {n: jax.ShapeDtypeStruct(shapes[n], real) for n in shapes})
    return sites


def nbytes(tree: PyTree) -> int:
    """Return the size in bytes of a tree's arrays, which need only a shape and a dtype."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def storable(value: ArrayLike) -> jax.Array:
    """Widen bfloat16 and smaller dtypes, which no sink can store. That loses nothing."""
    value = jnp.asarray(value)
    if value.dtype.kind == "V" or value.dtype.name.startswith("float8"):
        return value.astype("float32" if jnp.issubdtype(value.dtype, jnp.floating) else "int8")
    return value


def in_present_precision(setting: PyTree) -> PyTree:
    """Widen the floats of a setting such as `init_to_value(...)`, which JAX made in float32."""
    if isinstance(setting, functools.partial):
        keywords = in_present_precision(setting.keywords)
        return functools.partial(setting.func, *setting.args, **keywords)

    def widen(leaf: PyTree) -> PyTree:
        is_narrow = getattr(leaf, "dtype", None) == "float32"
        return np.asarray(leaf, jnp.result_type(float)) if is_narrow else leaf

    return jax.tree.map(widen, setting)


def dimensions(
    model: Model, shapes: Mapping[str, Shape], given: Mapping[str, object]
) -> dict[str, Dims]:
    """Name each value's axes, from the `given` dims or else the model's. None means unnamed."""
    for name in given:
        if name not in shapes and name not in model.sites:
            raise InputError(f"dims has {name!r}, which is not a site. {suggestion(name, shapes)}")
    dims = {name: _given_dims(name, given[name], shapes[name]) for name in given if name in shapes}
    # A name that the user did not choose must not get the run refused, so one that would clash
    # is left out.
    sizes = {dim: n for name in dims for dim, n in zip(dims[name], shapes[name], strict=True)}
    for name, shape in shapes.items():
        own = dims.setdefault(name, [None] * len(shape))
        site = model.sites.get(name)
        # A log likelihood has its site's shape without the event axes.
        if site is None or (site.shape or ())[: len(shape)] != shape:
            continue
        for axis, dim in enumerate(site.dims[: len(shape)]):
            is_free = own[axis] is None and dim not in (*SAMPLE_DIMS, *own) and dim not in shapes
            if is_free and sizes.setdefault(dim, shape[axis]) == shape[axis]:
                own[axis] = dim
    return dims


def _given_dims(name: str, given: PyTree, shape: Shape) -> Dims:
    """Check one entry of the user's `dims`, and pad it to the number of axes."""
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    dims = list(given) if is_several else [given]
    if tuple(dims[:2]) == SAMPLE_DIMS:
        dims = dims[2:]
    if len(dims) > len(shape) or not all(dim is None or isinstance(dim, str) for dim in dims):
        raise InputError(
            f"dims gives {name!r} the dimensions {listing(dims)}, but one draw of it has the "
            f"shape {shape}. Give at most one name for each axis."
        )
    return dims + [None] * (len(shape) - len(dims))
