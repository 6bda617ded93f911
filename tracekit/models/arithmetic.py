"""The precision in which a model is traced and run, which JAX sets for each thread separately."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax

from tracekit.models.compiling import runs_on_cpu

FULL_PRECISION = "highest"


class Arithmetic(NamedTuple):
    """JAX's two settings of precision. This can be pickled, and entered in any thread."""

    x64: bool
    matmul_precision: str | None
    """The user's own setting, if there is one."""

    @classmethod
    def current(cls) -> "Arithmetic":
        """Return this thread's settings."""
        return cls(bool(jax.enable_x64.value), jax.default_matmul_precision.value)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Use these settings in this thread."""
        products = self.matmul_precision or full_precision()
        with jax.enable_x64(self.x64), jax.default_matmul_precision(products):
            yield


def full_precision() -> str | None:
    """Return the `precision` at which this device multiplies matrices without rounding them.

    By default a GPU rounds the factors to 10 bits, which NUTS cannot bear. A CPU never does, and
    asking it for "highest" selects a kernel that is several times slower.
    """
    return None if runs_on_cpu() else FULL_PRECISION
