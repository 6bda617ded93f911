"""What the run loop needs from a sampler. Nothing here imports JAX.

A sampler is used in two stages. While it is being *prepared*, `tracekit.run.prepare` asks what it
will store and how much memory it needs. After that, the block loop starts batches of chains and
advances them, from several threads at once.
"""

import abc
import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tracekit.errors import Failure, TracekitError
from tracekit.format.fit import Checksums, Fit, Probe
from tracekit.format.manifest import Manifest
from tracekit.format.migrate import Support
from tracekit.format.schema import Schema
from tracekit.read.source import StoredSource
from tracekit.read.view import TraceView
from tracekit.samplers.settings import Request, Settings

BLOCK_SECONDS = 0.2
"""A block this long keeps signals and commits prompt, and costs next to nothing to start."""

State: TypeAlias = object
"""The state of one batch of chains. Only its sampler looks inside. It is never changed in place."""

Arrays: TypeAlias = dict[str, NDArray[Any]]
"""NumPy arrays by name."""


class BlockLimits(NamedTuple):
    """Where the next block starts, and when it must end. A sampler may end it sooner."""

    warmup: bool
    """Whether the block is part of warmup. The two phases each count their iterations from 0."""
    first: int
    stop: int
    keep_every: int
    """Iteration `i` is kept if `i + 1` is a multiple of this."""
    max_work: int
    """The block ends once it has done this much work, which bounds the time that it takes."""


class WarmupReport(NamedTuple):
    """What the warmup of a batch has decided so far."""

    length: int | None = None
    """The iteration at which it ends, unless it is made longer. None stands for the run's."""
    gains: NDArray[np.floating[Any]] | None = None
    """The log density that each chain has gained by being moved out of a poor mode."""


class BlockResult(Protocol):
    """What a batch of chains did in one block. Each array has an entry for every chain."""

    @property
    def iterations(self) -> int:
        """The number of iterations that are now done in this phase."""

    @property
    def kept(self) -> int:
        """How many of this block's iterations are kept as draws."""

    @property
    def work(self) -> int:
        """The block's cost in the units of `max_work`, such as gradient evaluations."""

    @property
    def divergences(self) -> NDArray[np.integer[Any]]:
        """How many of the block's transitions diverged."""

    @property
    def saturated(self) -> NDArray[np.integer[Any]]:
        """How many of the block's transitions reached the maximum tree depth."""

    @property
    def step_size(self) -> NDArray[np.floating[Any]]:
        """The last step size, or NaN for a sampler that has none."""

    @property
    def warmup(self) -> WarmupReport:
        """What warmup has decided, if the block is part of it."""

    def draws(self, chains: range, skip: int) -> Iterator[dict[str, Arrays]]:
        """Yield the kept draws after the first `skip`, in parts that fit `MemoryNeeds`.

        Each part is `{group: {name: array}}`, with exactly the schema's variables of draws. Arrays
        lead with (chain, draw). The last batch may have spare chains, which the loop drops.
        """


class MemoryNeeds(NamedTuple):
    """What a compiled sampler needs of the host's memory, and the devices that it can use."""

    thread_bytes: int
    """What one thread needs in order to advance a batch and to read its draws."""
    state_bytes: int
    """The size of one batch's state."""
    devices: int
    on_cpu: bool
    floor_bytes: int = 0
    """A part of `thread_bytes` that even the shortest run uses, so no budget is refused for it."""


class Compiled(NamedTuple):
    """What a sampler knows of itself once it has been compiled."""

    needs: MemoryNeeds
    block_seconds: float = BLOCK_SECONDS
    """How long a block should take."""


class BatchTooLarge(TracekitError):
    """A batch of chains does not fit the device. A batch of `size` chains should."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.size = size


class RepeatBlock(TracekitError):
    """The device ran out of memory. The sampler now makes smaller blocks, so try again."""


class Examiner(Protocol):
    """Evaluates a run's model, to show that it is exact enough and has not changed."""

    def measure_rounding(self, state: State) -> float:
        """Return how far rounding moves the log density where warmup has taken a batch.

        If that matters, raise `ModelError`, unless the user has asked for this precision.
        """

    def probe(self, state: State) -> Probe:
        """Evaluate the model at the position of the batch's first chain."""

    def probe_differences(self, probes: Sequence[Probe]) -> list[str]:
        """Describe how the model differs from the one that another worker has probed."""

    def landmarks(self) -> Sequence[Checksums]:
        """Return `Fit.landmarks`."""

    def prior_only(self) -> Sequence[str]:
        """Return `Fit.prior_only`."""

    def differences(self, store: StoredSource) -> list[str]:
        """Describe how the model differs from that of a run with the same data and sites."""

    def exact_supports(self) -> Mapping[str, Support]:
        """Return the supports of the sites whose exact density replaces one that was clipped."""


class Sampler(Protocol):
    """An MCMC algorithm together with its model and data."""

    @property
    def settings(self) -> Settings:
        """The run's settings, with every "auto" replaced by a choice."""

    def describe(self) -> dict[str, Any]:
        """Return the sampler's own entries for `Trace.settings`.

        They include "kernel", "precision", "device", "processor" and "versions".
        """

    def fit(self) -> Fit:
        """Return the record of the fit, without its landmarks."""

    def schema(self, stored: Manifest | None) -> Schema:
        """Check the model, and describe all that the run stores.

        `stored` is the trace that is being resumed, if any. The methods below are called only
        after this one.
        """

    @property
    def examiner(self) -> Examiner:
        """What evaluates the model for the run's checks."""

    def compile(self, *, may_shrink: bool) -> Compiled:
        """Get ready to run on the first device.

        If a batch does not fit there and `may_shrink` is true, it may raise `BatchTooLarge`.
        """

    def use_devices(self, count: int) -> None:
        """Get ready to run on the first `count` devices."""

    def start(self, chains: range) -> State:
        """Return a batch's first state, or raise `ModelError` if it has no valid start.

        A chain's draws depend on the seed and its own number, never on how many chains there are.
        """

    def advance(
        self, state: State, limits: BlockLimits, device: int, spare: BlockResult | None
    ) -> tuple[State, BlockResult]:
        """Advance a batch by one block, of at least one iteration.

        The draws must not depend on where blocks end. `spare` is an earlier result from this device
        that is no longer needed, so its memory may be reused. This and `BlockResult.draws` may
        raise `RepeatBlock`.
        """

    def take_failures(self) -> Counter[Failure]:
        """Return how often the model has given NaN since the last call, by its own reason."""

    def state_to_arrays(self, state: State) -> Arrays:
        """Return a state as the named arrays that a checkpoint stores."""

    def state_from_arrays(self, arrays: Mapping[str, NDArray[Any]]) -> State:
        """Rebuild a state from a checkpoint, or raise `ResumeError` if it is another kind."""


class SamplerFactory(abc.ABC):
    """Makes a run's sampler, in this process or on a cluster's workers. It must pickle."""

    @abc.abstractmethod
    def prepare(
        self, request: Request, machines: int
    ) -> contextlib.AbstractContextManager[Sampler]:
        """Make the sampler, for a run that `machines` share.

        It is prepared inside the `with` block, and is advanced after that.
        """

    def digester(self, request: Request) -> Callable[[TraceView], Mapping[str, object]]:
        """Return what makes a run's `UNSTORED_DIGESTS` from its trace. It must pickle."""
        return lambda _: {}

    def own_precision(self, model: object) -> str | None:
        """Return the precision that a model is built in, if it has one."""
        return None

    def activate(self) -> contextlib.AbstractContextManager[object]:
        """Return the context, such as JAX's precision, in which a worker loads the model."""
        return contextlib.nullcontext()
