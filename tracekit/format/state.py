"""A sampler's state as bytes: a JSON header that gives its structure, then its arrays."""

import contextlib
import io
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracekit.errors import InputError
from tracekit.format.arrays import NUMERIC_DTYPES

Bytes = NDArray[np.uint8]

_PREFIX_BYTES = 8  # the header's length comes first, as a little-endian integer


def encode_state(state: object) -> list[Bytes]:
    """Return a state as parts to be laid end to end, without copying its arrays if possible."""
    parts: list[Bytes] = []
    header = json.dumps(_describe(state, parts)).encode()
    return [np.frombuffer(len(header).to_bytes(_PREFIX_BYTES, "little") + header, np.uint8), *parts]


def decode_state(data: Bytes) -> Any:
    """Return the state that `encode_state` was given."""
    stream = io.BytesIO(data.data)
    del data
    header = stream.read(int.from_bytes(stream.read(_PREFIX_BYTES), "little"))
    return _rebuild(json.loads(header), stream)


# These are not closures, as one that calls itself is a reference cycle that keeps the state alive.


def _describe(node: object, parts: list[Bytes]) -> object:
    """Return the header's entry for a node, and add the bytes of its arrays to `parts`."""
    if node is None or type(node) in (str, bool, int, float):
        return node
    if isinstance(node, Mapping) and all(isinstance(key, str) for key in node):
        return {"dict": {key: _describe(value, parts) for key, value in node.items()}}
    if isinstance(node, list | tuple):
        return {"list" if isinstance(node, list) else "tuple": [_describe(n, parts) for n in node]}
    array = _as_array(node)
    little = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    parts.append(little.reshape(-1).view(np.uint8))
    return {"array": [array.dtype.name, None if np.isscalar(node) else array.shape]}


def _rebuild(node: object, stream: io.BytesIO) -> object:
    """Return the node for an entry of the header, reading its arrays from `stream`."""
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind == "dict":
        return {key: _rebuild(value, stream) for key, value in content.items()}
    if kind != "array":
        items = [_rebuild(item, stream) for item in content]
        return items if kind == "list" else tuple(items)
    dtype, shape = np.dtype(content[0]), content[1]
    raw = stream.read(math.prod(shape or ()) * dtype.itemsize)
    array = np.frombuffer(raw, dtype.newbyteorder("<")).astype(dtype)
    return array[0] if shape is None else array.reshape(shape)


def _as_array(node: object) -> np.ndarray:
    """Return a leaf as a numeric array, or raise an `InputError`."""
    with contextlib.suppress(TypeError):  # as JAX raises for a typed random key
        if hasattr(node, "__array__") and (array := np.asarray(node)).dtype.name in NUMERIC_DTYPES:
            return array
    raise InputError(
        f"The state holds a {type(node).__name__} that cannot be stored. Use numbers, text, "
        "numeric arrays, lists, and dicts with text keys: for random numbers, "
        "rng.bit_generator.state or jax.random.key_data(key)."
    )
