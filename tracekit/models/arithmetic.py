"""The precision in which a model is traced and run, which JAX sets for each thread separately."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax

FULL_PRECISION = "highest"
"""By default a GPU rounds the factors of a matrix product to 10 bits, which NUTS cannot bear."""


class Arithmetic(NamedTuple):
    """JAX's two settings of precision. This can be pickled, and entered in any thread."""

    x64: bool
    matmul_precision: str

    @classmethod
    def current(cls) -> "Arithmetic":
        """Return this thread's settings, with full precision for products unless one is set."""
        chosen = jax.default_matmul_precision.value
        return cls(bool(jax.enable_x64.value), chosen or FULL_PRECISION)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Use these settings in this thread."""
        with jax.enable_x64(self.x64), jax.default_matmul_precision(self.matmul_precision):
            yield
