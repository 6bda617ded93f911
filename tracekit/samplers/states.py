"""A kernel's state as a tree of arrays: branching on it, and storing it in a checkpoint.

An array's name there is its path in the state, such as ".adapt_state.step_size".
"""

import numbers
from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import GetAttrKey, keystr

from tracekit.errors import ModelError, ResumeError
from tracekit.format.arrays import NUMERIC_DTYPES
from tracekit.models.arguments import PyTree

StateClass = TypeVar("StateClass", bound=type)


T = TypeVar("T")


def stored_as(**keys: str) -> Callable[[StateClass], StateClass]:
    """Give each field of a state class the key that it has in a checkpoint.

    The keys are part of the stored format, so they stay the same when a field is renamed.
    """

    def register(state_class: StateClass) -> StateClass:
        jax.tree_util.register_pytree_with_keys(
            state_class,
            lambda state: ([(GetAttrKey(keys[f]), getattr(state, f)) for f in keys], None),
            lambda _, values: state_class(**dict(zip(keys, values, strict=True))),
        )
        return state_class

    return register


def leaves_of(tree: PyTree) -> dict[str, np.ndarray]:
    """Return a tree's arrays by their paths. Dtypes that a sink lacks become raw integers."""
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        array = np.asarray(jax.random.key_data(leaf) if _is_random_key(leaf) else leaf)
        is_storable = array.dtype.name in NUMERIC_DTYPES
        leaves[keystr(path)] = array if is_storable else array.view(f"u{array.itemsize}")
    return leaves


def tree_of(leaves: Mapping[str, np.ndarray], like: PyTree) -> PyTree:
    """Undo `leaves_of`: return a tree on the device, with the shapes and dtypes of `like`."""

    def restore(path: tuple[object, ...], wanted: jax.ShapeDtypeStruct) -> jax.Array:
        stored = leaves.get(keystr(path))
        leaf: np.ndarray | jax.Array | None = stored
        if stored is not None and _is_random_key(wanted):
            leaf = jax.random.wrap_key_data(jax.numpy.asarray(stored), dtype=wanted.dtype)
        elif stored is not None and wanted.dtype.name not in NUMERIC_DTYPES:
            leaf = stored.view(wanted.dtype)
        if leaf is None or (leaf.shape, leaf.dtype) != (wanted.shape, wanted.dtype):
            raise ResumeError(
                f"The stored state does not fit this kernel at {keystr(path)}. "
                "Resume with the kernel and the library versions that `tracekit info` shows."
            )
        restored: jax.Array = jax.device_put(leaf)
        return restored

    return jax.tree.map_with_path(restore, like)


def check_is_arrays(kernel: str, state: PyTree) -> None:
    """Refuse a kernel whose state holds anything but arrays and numbers."""
    for path, leaf in jax.tree.leaves_with_path(state):
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | numbers.Number):
            raise ModelError(
                f"The state of {kernel} holds a {type(leaf).__name__} at "
                f"state{keystr(path)}, so it can be neither compiled nor resumed. "
                "Keep only arrays in it, or store the draws through tracekit.TraceWriter."
            )


def _is_random_key(leaf: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return bool(jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def choose(condition: jax.Array | bool, if_true: T, if_false: T) -> T:
    """Choose between two trees of arrays."""
    chosen: T = jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
    return chosen


class OnlyIf(Protocol):
    """A way to change a state on a condition: `when` or `select`."""

    def __call__(self, condition: jax.Array, change: Callable[[T], T], state: T) -> T:
        """Return `change(state)` if the condition holds, and otherwise the state."""


def select(condition: jax.Array, change: Callable[[T], T], state: T) -> T:
    """Like `when`, but with no branch, as vectorized chains need it. The change is always made."""
    return choose(condition, change(state), state)


def when(condition: jax.Array, change: Callable[[T], T], state: T) -> T:
    """Return `change(state)` if the condition holds, and otherwise the state.

    This is a loop that runs at most once. `lax.cond` would copy the state even to leave it alone.
    XLA also copies each array that the change closes over, if that is later changed in place. So
    make such an array part of the state. The barrier keeps it there.
    """
    return lax.while_loop(
        lambda carry: carry[0],
        lambda carry: (jnp.zeros_like(condition), lax.optimization_barrier(change(carry[1]))),
        (condition, state),
    )[1]


def copy_if(only_if: OnlyIf, condition: jax.Array, source: T, target: T) -> tuple[T, T]:
    """Return the source, to be used from here on, and the target or a copy of the source."""
    return only_if(condition, lambda both: (both[0], both[0]), (source, target))
