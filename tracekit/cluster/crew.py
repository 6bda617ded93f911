"""The workers of a cluster, each with at most one errand, so that each keeps within its budget.

An errand is tied to its worker. Dask would otherwise repeat it elsewhere without our knowing, while
a worker that only seems dead went on with it.
"""

import asyncio
import contextlib
import itertools
import math
import sys
import time
import uuid
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any, Self

from tracekit.checks import describe
from tracekit.cluster.errand import Errand, Outcome, Work, pack
from tracekit.errors import ClusterError, InputError, TracekitError, warn

_MOST_LOSSES = 3
_ROLL_CALL = 0.5  # seconds between looks at which workers there are
_PATIENCE = 20.0  # with no workers, before saying so


def check_client(client: Any) -> None:
    module = sys.modules.get("distributed")  # whoever has a client has imported it
    if module is None or not isinstance(client, module.Client):
        raise InputError(
            f"client must be a dask.distributed.Client, not {type(client).__name__}. "
            "Write client=Client(address), or Client(cluster)."
        )
    if client.asynchronous or client.status != "running":
        raise InputError("The client is closed, or asynchronous. Pass an open, blocking one.")


@dataclass(eq=False)
class Task:
    worker: str
    about: Any
    """Whatever the caller wants to know it by."""
    future: Any
    gathered: futures.Future[Outcome]
    message: Any = None
    """The last that it sent."""
    lost: bool = False
    value: Any = None


class Crew:
    def __init__(self, client: Any) -> None:
        check_client(client)
        self._client, self._topic = client, f"tracekit-{uuid.uuid4().hex}"
        self.running: dict[int, Task] = {}
        self._numbers, self._losses, self._said = itertools.count(), Counter[Any](), set[str]()
        self._workers: list[str] = []
        self._looked, self._last_seen = -math.inf, time.monotonic()
        self._demand: Any = None

    def __enter__(self) -> Self:
        with _cluster_errors():
            self._client.subscribe_topic(self._topic, self._hear)
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(Exception):  # the cluster may be what failed
            if self.running:
                self.tell_to_stop()
            for task in list(self.running.values()):
                self.give_up(task)
            self._client.unsubscribe_topic(self._topic)

    def workers(self) -> list[str]:
        if time.monotonic() >= self._looked + _ROLL_CALL:
            with _cluster_errors():
                self._workers = list(
                    self._client.sync(self._client.scheduler.ncores, callback_timeout=120)
                )
                # A cluster that scales itself starts workers only for tasks that any could take.
                self._demand = (
                    None if self._workers else self._demand or self._client.submit(int, pure=False)
                )
            self._looked = time.monotonic()
            if self._workers:
                self._last_seen = self._looked
            elif self._looked > self._last_seen + _PATIENCE:
                self._warn("The cluster has no workers. Waiting for one.")
        return self._workers

    def idle(self) -> list[str]:
        busy = {task.worker for task in self.running.values()}
        return [worker for worker in self.workers() if worker not in busy]

    def start(self, worker: str, work: Work, about: Any) -> Task:
        errand = Errand(pack(work), self._topic, number := next(self._numbers))
        with _cluster_errors(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # the model's data
            future = self._client.submit(errand, key=f"{self._topic}-{number}", workers=[worker])
            gathering = self._client.gather(future, asynchronous=True)
        gathered = asyncio.run_coroutine_threadsafe(gathering, self._client.loop.asyncio_loop)
        self.running[number] = Task(worker, about, future, gathered)
        return self.running[number]

    def ended(self, timeout: float = 0.1) -> Iterator[Task]:
        """Tasks that have a value, or were lost with their worker. One's error is raised."""
        pending = [task.gathered for task in self.running.values()]
        if pending:
            futures.wait(pending, timeout, futures.FIRST_COMPLETED)
        else:
            time.sleep(timeout)
        workers = set(self.workers())
        for task in list(self.running.values()):
            if task.gathered.done() or task.worker not in workers:
                self._settle(task)
                yield task

    def give_up(self, task: Task) -> None:
        self.running = {number: t for number, t in self.running.items() if t is not task}
        task.gathered.cancel()
        task.future.release()

    def tell_to_stop(self) -> None:
        from distributed import Event

        with _cluster_errors():
            Event(self._topic, self._client).set()

    def leave_with(self, work: Work) -> None:
        """Have every worker do this in its own time."""
        from distributed import fire_and_forget

        errand = Errand(pack(work), self._topic, -1)
        for worker in self.workers():
            key = f"{self._topic}-{next(self._numbers)}"
            fire_and_forget(self._client.submit(errand, key=key, workers=[worker]))

    def share_out(
        self,
        parts: Sequence[Any],
        work_for: Callable[[Any], Work],
        advance: Callable[[int], None] = lambda _: None,
        on_end: Callable[[Any], None] = lambda _: None,
    ) -> Iterator[tuple[Any, Any]]:
        """Each part with its result, as they come. `on_end` hears of every attempt's part."""
        waiting, done, shown = deque(range(len(parts))), [0] * len(parts), 0
        while waiting or self.running:
            for worker in self.idle()[: len(waiting)]:
                self.start(worker, work_for(parts[waiting[0]]), waiting.popleft())
            for task in self.ended():
                on_end(parts[task.about])
                if task.lost:
                    waiting.append(task.about)
                else:
                    done[task.about] = task.message
                    yield parts[task.about], task.value
            for task in self.running.values():
                done[task.about] = max(task.message or 0, done[task.about])
            advance(-shown + (shown := sum(done)))

    def ask(self, work: Work, meanwhile: Callable[[], None] = lambda: None) -> Any:
        """What one worker makes of it."""
        ((_, value),) = self.share_out([work], lambda same: same, lambda _: meanwhile())
        return value

    def ask_each(self, work_for_one: Callable[[], Work]) -> None:
        """Have every present worker do this, once there is one."""
        while not self.workers():
            time.sleep(_ROLL_CALL)
        for worker in self.workers():
            self.start(worker, work_for_one(), worker)
        while self.running:
            list(self.ended())

    def _hear(self, event: tuple[float, tuple[int, Any]]) -> None:
        number, message = event[1]
        if (task := self.running.get(number)) is not None:
            task.message = message

    def _settle(self, task: Task) -> None:
        from distributed import KilledWorker

        outcome = None
        if task.gathered.done():
            with _cluster_errors(), contextlib.suppress(KilledWorker, futures.CancelledError):
                outcome = task.gathered.result()
        self.give_up(task)
        if outcome is None:
            task.lost, self._looked = True, -math.inf
            self._losses[task.about] += 1
            if self._losses[task.about] > _MOST_LOSSES:
                raise ClusterError(
                    f"The same work was lost with {_MOST_LOSSES + 1} workers in a row. Look in "
                    "their logs: their memory limit must hold the model and memory_budget."
                )
            return
        self._losses.pop(task.about, None)
        for line in outcome.warnings:
            self._warn(line)
        if outcome.error is not None:
            raise outcome.error
        task.value, task.message = outcome.value, outcome.done

    def _warn(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            warn(line)


@contextlib.contextmanager
def _cluster_errors() -> Iterator[None]:
    try:
        yield
    except TracekitError:
        raise
    except Exception as error:
        raise ClusterError(
            f"The cluster failed: {describe(error)}. Check that its scheduler is running, and that "
            "its workers have this version of tracekit. What was committed is intact."
        ) from error
