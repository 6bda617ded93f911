"""A model with its arguments, for an analysis that runs it here or on a worker.

Importing this file imports no JAX.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tracekit.executors.remote import pack, unpack


@dataclass(frozen=True, eq=False)
class ModelCall:
    """What the user passed to an analysis as the model and its data. It can be pickled."""

    model: object
    args: Sequence[object]
    kwargs: Mapping[str, object]
    coords: Mapping[str, object] = field(default_factory=dict)
    """The labels of new data."""
    new_groups: bool = False
    """Whether labels that the fit lacked stand for groups that are to be drawn."""
    matmul_precision: str | None = None
    """On a worker, the precision of matrix products where the analysis was called."""

    def __reduce__(self) -> tuple[Callable[[bytes], "ModelCall"], tuple[bytes]]:
        from tracekit.models.arithmetic import Arithmetic

        precision = self.matmul_precision or Arithmetic.current().matmul_precision
        fields = self.model, self.args, self.kwargs, self.coords, self.new_groups, precision
        return _unpickle, (pack(fields),)


def _unpickle(packed: bytes) -> ModelCall:
    """Rebuild a call in float64, or JAX would round its arrays as they are unpickled."""
    import jax

    with jax.enable_x64(True):
        return ModelCall(*unpack(packed))
