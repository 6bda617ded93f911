"""A model with its arguments, for an analysis that runs it here or on a worker.

Importing this file imports no JAX.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from tracekit.executors.remote import pack, unpack
from tracekit.read.trace import Trace

if TYPE_CHECKING:
    from tracekit.models.replay import Replay

T = TypeVar("T")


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

    def replaying(
        self, trace: Trace, build: Callable[["Replay"], T], prior_draws: int = 0
    ) -> AbstractContextManager[T]:
        """Return a context with what `build` makes of the model at a trace's draws, or at none."""
        from tracekit.models.replay import replaying

        return replaying(trace, self, build, prior_draws)

    def digest_unstored(self, trace: Trace) -> Mapping[str, object]:
        """Return checksums of the deterministics that this model's run did not store."""
        from tracekit.models.replay import digest_unstored_of

        return digest_unstored_of(self, trace)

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
