"""Probes: checksums of what a model computes at a position, to be compared with it later."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version

import jax
import jax.numpy as jnp
import numpy as np

from tracekit.format.fit import (
    Checksums,
    Difference,
    Probe,
    checksum_differences,
    relative_tolerance,
)
from tracekit.format.migrate import least_tolerance
from tracekit.models.arguments import Arguments, Data, PyTree
from tracekit.models.cache import processor
from tracekit.models.compiling import compile_for_few_runs, local_devices
from tracekit.models.interface import Model, Values, fixed_key
from tracekit.models.jax_private import inputs_of_results, operation_names
from tracekit.models.variables import storable

_MAX_PROBED_VALUES = 2**16
_LANDMARKS = 3
_NUDGE = 4  # in units of the last place


class Prober:
    """Makes and repeats the probes of one model."""

    def __init__(
        self,
        model: Model,
        arguments: Arguments,
        data: Data,
        position: PyTree,
        names: Iterable[str],
        potential_fn: Callable[[PyTree], jax.Array] | None = None,
    ) -> None:
        """Only the shapes of `position` are needed. `names` are the values to probe.

        `potential_fn` is that of a kernel that has no model.
        """

        def _checksums(position: PyTree, data: Data) -> dict[str, Values]:
            values = model.density.values(
                position, call := arguments.with_arrays(data), fixed_key()
            )
            # Every continuous site has a term. It is 0 where the model has none.
            terms = dict.fromkeys(model.names("continuous"), jnp.zeros(()))
            if model.sites:
                terms |= model.inspector.terms(values, call)
            if potential_fn:
                terms["potential_fn"] = potential_fn(position)
            return {
                "terms": {name: checksum(term) for name, term in terms.items()},
                "values": {name: checksum(subsample(values[name])) for name in names},
            }

        traced = jax.jit(_checksums).trace(position, data)
        self._program, self._data, self._shapes = compile_for_few_runs(traced), data, position
        self._model, self._inputs_of_terms = model, inputs_of_results(traced)["terms"]
        self._passes_all = arguments.passes_all
        self._environment = describe_machine(model)
        self._precision = jnp.result_type(float).name
        self._is_safe_anywhere = not any(
            name == "while" or "callback" in name for name in operation_names(traced.jaxpr.eqns)
        )

    def probe(self, position: PyTree, stored_position: object) -> Probe:
        """Evaluate the model at one chain's position, which is kept in its stored form."""
        found = {"position": stored_position, "environment": self._environment}
        return {**found, **self._at(position)}

    def differences(self, probe: Probe) -> Iterator[Difference]:
        """Yield what the model now computes differently at a probe's position."""
        leaves = probe["position"]
        position = jax.tree.map_with_path(
            lambda path, like: np.asarray(leaves[jax.tree_util.keystr(path)], like.dtype),
            self._shapes,
        )
        is_same = probe["environment"] == self._environment
        tolerance = max(
            relative_tolerance(self._precision, same_machine=is_same),
            least_tolerance(probe, passes_all_arrays=self._passes_all),
        )
        nearby = self._at(jax.tree.map(nudged, position))
        return checksum_differences(probe, self._at(position), tolerance, nearby)

    def fits(self, probe: Probe) -> bool:
        """Return whether a probe's position has the form that this takes."""
        own = jax.tree.leaves_with_path(self._shapes)
        shapes = {name: np.shape(leaf) for name, leaf in probe["position"].items()}
        return shapes == {jax.tree_util.keystr(path): leaf.shape for path, leaf in own}

    def landmarks(self) -> list[Checksums]:
        """Return the checksums, as JSON, at positions that depend only on the sites' names.

        A model with a loop or a callback has none, as it may hang or fail far from its posterior.
        """

        def leaf_of(number: int, path: PyTree, like: jax.ShapeDtypeStruct) -> np.ndarray:
            seed = [number, zlib.crc32(jax.tree_util.keystr(path).encode())]
            # NumPy never changes the stream of this generator.
            return np.asarray(np.random.RandomState(seed).uniform(-1, 1, like.shape), like.dtype)

        def at(number: int) -> Checksums:
            position = jax.tree.map_with_path(lambda *leaf: leaf_of(number, *leaf), self._shapes)
            return {
                part: {name: np.nan_to_num(each).tolist() for name, each in found.items()}
                for part, found in self._at(position).items()
            }

        return list(map(at, range(_LANDMARKS))) if self._is_safe_anywhere else []

    def prior_only(self) -> list[str]:
        """Return the latents on which no data depend, directly or through other latents' priors.

        A factor counts as data. This follows the traced program, and so evaluates nothing.
        """
        model, priors = self._model, self._model.inspector.prior_terms()
        not_data = {*priors.values(), *model.names("continuous", "discrete", "enumerated")}
        waiting = [term for term in self._inputs_of_terms if term not in not_data]
        places = {path: i for i, (path, _) in enumerate(jax.tree.leaves_with_path(self._shapes))}
        paths = {name: (jax.tree_util.DictKey(model.position_name(name)),) for name in priors}
        if not waiting or any(path not in places for path in paths.values()):
            return []  # There are no data, or the user's kernel has positions of its own form.
        unreached = {name: places[path] for name, path in paths.items()}
        while waiting:
            inputs = self._inputs_of_terms[waiting.pop()]
            waiting += [priors[name] for name, place in unreached.items() if place in inputs]
            unreached = {name: place for name, place in unreached.items() if place not in inputs}
        return [name for name in unreached if not _is_imputed(name, model)]

    def _at(self, position: PyTree) -> Checksums:
        found: Checksums = jax.device_get(self._program(position, self._data))
        return found


def _is_imputed(name: str, model: Model) -> bool:
    """Return whether a latent holds the missing values of some data, as both libraries name it."""
    stem = name.removesuffix("_unobserved")
    return stem != name and f"{stem}_observed" in model.names("observed")


def describe_machine(model: Model) -> dict[str, str]:
    """Return the hardware and the library versions that decide how a model's results round."""
    libraries = (model.library, "numpyro", "jax", "jaxlib")
    place = {"device": local_devices()[0].device_kind, "processor": processor()}
    return place | {name: version(name) for name in libraries}


def nudged(values: np.ndarray, sign: int = 1) -> np.ndarray:
    """Return floats that have each moved up or down by about a rounding error."""
    if values.dtype.kind != "f":
        return values
    signs = np.random.default_rng(0).integers(2, size=values.shape, dtype=np.int8) * 2 - 1
    return np.asarray(
        values * (1 + sign * _NUDGE * np.finfo(values.dtype).eps * signs), values.dtype
    )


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


def subsample(values: jax.Array) -> jax.Array:
    """Take some of a large deterministic, so that it is never computed whole just for a probe."""
    values = storable(values)
    return jnp.ravel(values)[:: values.size // _MAX_PROBED_VALUES | 1]
