"""Digests of a model's data, labels and results, which show whether it has changed since a run."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tracekit.format.fingerprint import digest_key, parse_digest_key, site_entry
from tracekit.format.manifest import Manifest
from tracekit.models.interface import Call, Model, PyTree, Values
from tracekit.models.variables import storable

_HASHED_AT_ONCE = 2**16
_MAX_PROBED_VALUES = 2**16


class Tolerances(NamedTuple):
    """How far two checksums of the same values may differ, relative to the values' norm."""

    same_program: float
    other_cores: float
    """On an accelerator, or with other cores or another program, which may reorder a sum."""
    other_machine: float
    """With other hardware or libraries."""


def tolerances() -> Tolerances:
    """Return the tolerances for JAX's present precision."""
    if jnp.result_type(float) == "float64":
        return Tolerances(1e-12, 1e-9, 1e-6)
    return Tolerances(1e-6, 1e-4, 1e-2)


def model_fingerprint(model: Model) -> dict[str, Mapping[str, str | None]]:
    """Return the entries of a run's fingerprint that describe its model."""
    return {
        "sites": {name: site_entry(site.kind, site.shape) for name, site in model.sites.items()},
        "data": {name: digest(value) for name, value in model.data().items()},
        "labels": label_digests(model),
    }


def label_digests(model: Model) -> dict[str, str]:
    """Digest the labels that the model itself holds, which `sample(coords=...)` may override."""
    return {
        dim: hashlib.sha256(repr(list(map(str, labels))).encode()).hexdigest()[:16]
        for dim, labels in model.coords.items()
    }


def changed_data(stored: Manifest, model: Model) -> list[str]:
    """Return the names of the model's arrays that had other values in the stored run."""
    was, now = stored.fingerprint.get("data", {}), model_fingerprint(model)["data"]
    return [name for name in now if now[name] is not None and was.get(name, now[name]) != now[name]]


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


def probe_checksums(model: Model, values: Values, call: Call, names: Iterable[str]) -> Values:
    """Return a probe's digests: of the values with these names, and of each term of the density."""
    found = {digest_key("value", name): _subsample(storable(values[name])) for name in names}
    # The format has a term for every continuous site. It is 0 where the model has none.
    terms = dict.fromkeys(model.names("continuous"), jnp.zeros(()))
    terms |= model.log_density_terms(values, call)
    found |= {digest_key("density", name): term for name, term in terms.items()}
    return {key: checksum(array) for key, array in found.items()}


def describe_digest(key: str) -> str:
    """Say what the probe's digest with this key is of."""
    quantity, name = parse_digest_key(key)
    return f"the {quantity} of {name}" if name else f"the {quantity}"


def checksum(values: jax.Array) -> jax.Array:
    """Reduce values to a sum with scrambled signs, their norm, and how many are not finite.

    Unlike a digest, it survives rounding. In a plain sum, one changed datum among a million would
    be lost.
    """
    values = jnp.ravel(values)
    values = (values.real + values.imag if jnp.iscomplexobj(values) else values).astype(float)
    finite = jnp.isfinite(values)
    values = jnp.where(finite, values, 0)
    scrambled = jnp.arange(values.size, dtype="uint32") * np.uint32(2654435761)
    scrambled = (scrambled ^ (scrambled >> 15)) * np.uint32(2246822519) >> 24
    weights = (1 + (scrambled >> 1) / 128) * (1 - 2 * (scrambled & 1).astype(float))
    return jnp.stack([(weights * values).sum(), jnp.sqrt((values**2).sum()), (~finite).sum()])


def checksums_agree(old: np.ndarray, new: np.ndarray, tolerance: float, floor: float) -> bool:
    """Return whether two checksums differ by at most `tolerance` times the norm plus `floor`."""
    (_, old_norm, old_not_finite), (_, new_norm, new_not_finite) = old, new
    if old_not_finite != new_not_finite:
        return False
    if not math.isfinite(old_norm):  # The norm overflowed, which leaves nothing to compare.
        return not math.isfinite(new_norm)
    return bool(np.abs(old[:2] - new[:2]).max() <= tolerance * (old_norm + floor))


def _subsample(values: jax.Array) -> jax.Array:
    """Take some of a large deterministic, so that it is never computed whole just for a probe."""
    return jnp.ravel(values)[:: values.size // _MAX_PROBED_VALUES | 1]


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
