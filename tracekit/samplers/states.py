"""A kernel's state as plain arrays, by their paths in it, and back."""

import numbers
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from tracekit.errors import ModelError, ResumeError
from tracekit.format.arrays import NUMERIC_DTYPES


def leaves_of(tree: Any) -> dict[str, Any]:
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        array = np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        plain = array.dtype.name in NUMERIC_DTYPES
        leaves[jax.tree_util.keystr(path)] = array if plain else array.view(f"u{array.itemsize}")
    return leaves


def named_leaves(tree: Any, bare: str = "x") -> dict[str, Any]:
    """Under names such as "prior.scale", for storing as variables."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=".") or bare: leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def tree_of(leaves: Mapping[str, Any], like: Any) -> Any:
    """On the device, with the structure, shapes and dtypes of `like`."""

    def restore(path: Any, wanted: Any) -> Any:
        leaf = leaves.get(jax.tree_util.keystr(path))
        if leaf is not None and _is_key(wanted):
            leaf = jax.random.wrap_key_data(leaf, impl=wanted.dtype._impl)
        elif leaf is not None and wanted.dtype.name not in NUMERIC_DTYPES:
            leaf = leaf.view(wanted.dtype)
        if leaf is None or (leaf.shape, leaf.dtype) != (wanted.shape, wanted.dtype):
            raise ResumeError(
                f"The stored state does not fit this kernel at {jax.tree_util.keystr(path)}. "
                "Resume with the kernel and the library versions that `tracekit info` shows."
            )
        return jax.device_put(leaf)

    return jax.tree.map_with_path(restore, like)


def check_is_arrays(kernel: Any, state: Any) -> None:
    for path, leaf in jax.tree.leaves_with_path(state):
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | numbers.Number):
            raise ModelError(
                f"The state of {type(kernel).__name__} holds a {type(leaf).__name__} at "
                f"state{jax.tree_util.keystr(path)}, so it can be neither compiled nor resumed. "
                "Keep only arrays in it, or store the draws through tracekit.TraceWriter."
            )


def _is_key(leaf: Any) -> bool:
    return bool(jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key))
