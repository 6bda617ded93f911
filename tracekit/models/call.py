"""A model with its arguments, for an analysis that runs it here or on a worker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tracekit.executors.remote import pack, unpack


@dataclass(frozen=True, eq=False)
class ModelCall:
    model: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    coords: Mapping[str, Any] = field(default_factory=dict)
    """The labels of new data."""

    def replaying(self, trace: Any) -> Any:
        from tracekit.models.replay import replaying

        return replaying(trace, self.model, self.args, self.kwargs, self.coords)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (pack((self.model, self.args, self.kwargs, self.coords)),)


def _arrive(packed: bytes) -> ModelCall:
    from tracekit.models.replay import in_full_precision

    with in_full_precision():  # or JAX would round its float64 arrays as they are unpickled
        return ModelCall(*unpack(packed))
