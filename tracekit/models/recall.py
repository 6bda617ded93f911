"""Finding a compiled program again without tracing it, which takes longer than a small run.

JAX's cache goes by a program's own text. Here a program goes by all that it is made from: another
program that calls the model in the same ways, some settings, and the code that puts them together.
"""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import jax
import jaxlib
import numpyro

from tracekit.machine import all_cores
from tracekit.models.arguments import is_sharded
from tracekit.models.hoisting import DistinctArrays, constant_data
from tracekit.models.identity import hash_into
from tracekit.models.jax_private import plain_program


def _digest_of_source() -> str:
    hashed, package = hashlib.sha256(), Path(__file__).parents[1]
    for folder in ("models", "samplers"):
        for path in sorted((package / folder).rglob("*.py")):
            hashed.update(path.read_bytes())
    return hashed.hexdigest()


_SOURCE = _digest_of_source()  # The files may change later, and the code that is running would not.


@dataclass(frozen=True)
class Origin:
    """What a program is made from. Data are no part of the digest, as they are inputs."""

    digest: str
    data: DistinctArrays
    """The arrays that the model closes over. The digest tells only which of them are equal."""

    @classmethod
    def of(cls, traced: jax.stages.Traced) -> "Origin | None":
        """Return the origin of a traced program, or None if it runs on several devices."""
        program = plain_program(traced)
        if any(map(is_sharded, (constants := constant_data(program)).values())):
            return None
        data = DistinctArrays()
        numbers = {key: data.add(array) for key, array in constants.items()}
        versions = [library.__version__ for library in (jax, jaxlib, numpyro)]
        hashed = hashlib.sha256(f"{_SOURCE} {versions} {traced.out_tree}".encode())
        hash_into(hashed.update, program, numbers)
        return cls(hashed.hexdigest(), data)

    def and_also(self, *facts: object) -> "Origin":
        """Return the origin of a program that these decide too. Their `repr` must be complete."""
        return Origin(hashlib.sha256(repr((self.digest, facts)).encode()).hexdigest(), self.data)

    def compiled_here(self, *facts: object) -> str:
        """Return the digest of the program as this thread would compile it."""
        machine = all_cores(), jax.devices()[0].client.platform_version, os.environ.get("XLA_FLAGS")
        return self.and_also(machine, sorted(jax.config.values.items()), facts).digest


@dataclass(frozen=True)
class Recipe:
    """A program that is traced only if it has to be."""

    name: str
    trace: Callable[[], jax.stages.Traced]
    origin: Origin | None
    """None if it is not known, so that the program is always traced."""

    @cached_property
    def traced(self) -> jax.stages.Traced:
        """The traced program."""
        return self.trace()
