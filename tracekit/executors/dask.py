"""The workers of a cluster, each with at most one errand, so that each keeps within its budget.

An errand is tied to its worker. Dask would otherwise repeat it elsewhere without our knowing, while
a worker that only seems dead went on with it.
"""

import asyncio
import contextlib
import itertools
import math
import sys
import threading
import time
import uuid
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any, Self

from tracekit.errors import ClusterError, InputError, TracekitError, warn
from tracekit.executors.interface import Opener, Resource
from tracekit.executors.remote import Outcome, RemoteTask, Work, pack
from tracekit.validation import describe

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
    fetching: futures.Future[Outcome] | None = None
    message: Any = None
    """The last that it sent, at the time `heard`."""
    heard: float = -math.inf
    lost: bool = False
    value: Any = None


class DaskExecutor:
    is_remote = True

    def __init__(self, client: Any) -> None:
        check_client(client)
        self._client, self._topic = client, f"tracekit-{uuid.uuid4().hex}"
        self.running: dict[int, Task] = {}
        self._numbers, self._losses, self._said = itertools.count(), Counter[Any](), set[str]()
        self._statuses: dict[str, str] = {}
        self._next_look, self._last_seen = -math.inf, time.monotonic()
        self._news = threading.Event()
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
        """Those that take work: one that is short of memory pauses."""
        if time.monotonic() >= self._next_look:
            self._call_the_roll()
        return [worker for worker, status in self._statuses.items() if status == "running"]

    def worker_count(self) -> int:
        return max(len(self.workers()), 1)

    def keep_open(self, opener: Opener[Resource]) -> contextlib.nullcontext[Opener[Resource]]:
        """Yield the opener itself, as a worker keeps nothing between tasks."""
        return contextlib.nullcontext(opener)

    def idle(self) -> list[str]:
        busy = {task.worker for task in self.running.values()}
        return [worker for worker in self.workers() if worker not in busy]

    def start(self, worker: str, work: Work, about: Any) -> Task:
        errand = RemoteTask(pack(work), self._topic, number := next(self._numbers))
        with _cluster_errors(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # the model's data
            future = self._client.submit(errand, key=f"{self._topic}-{number}", workers=[worker])
            future.add_done_callback(lambda _: self._news.set())
        self.running[number] = Task(worker, about, future)
        return self.running[number]

    def ended(self) -> Iterator[Task]:
        """After a short wait: tasks that have a value, or were lost. One's error is raised."""
        self._news.wait(0.1)
        self._news.clear()
        taking_work = set(self.workers())
        for task in list(self.running.values()):
            if task.fetching is None and task.future.done():
                self._fetch(task)
            present = self._statuses if task.fetching or task.heard > 0 else taking_work
            if (task.fetching and task.fetching.done()) or task.worker not in present:
                self._settle(task)
                yield task

    def give_up(self, task: Task) -> None:
        self.running = {number: t for number, t in self.running.items() if t is not task}
        task.future.release()

    def tell_to_stop(self) -> None:
        from distributed import Event

        with _cluster_errors():
            Event(self._topic, self._client).set()

    def leave_with(self, work: Work) -> None:
        """Have every worker do this in its own time."""
        from distributed import fire_and_forget

        errand = RemoteTask(pack(work), self._topic, -1)
        for worker in self.workers():
            key = f"{self._topic}-{next(self._numbers)}"
            fire_and_forget(
                self._client.submit(errand, key=key, workers=[worker], allow_other_workers=True)
            )

    def map(
        self,
        parts: Sequence[Any],
        make_task: Callable[[Any], Work],
        advance: Callable[[int], None] = lambda _: None,
        on_end: Callable[[Any], None] = lambda _: None,
    ) -> Iterator[tuple[Any, Any]]:
        """Each part with its result, as they come. `on_end` hears of every attempt's part."""
        waiting, done, shown = deque(range(len(parts))), [0] * len(parts), 0
        while waiting or self.running:
            for worker in self.idle()[: len(waiting)]:
                self.start(worker, make_task(parts[waiting[0]]), waiting.popleft())
            for task in self.ended():
                on_end(parts[task.about])
                if task.lost:
                    waiting.append(task.about)
                else:
                    done[task.about] = task.message
                    yield parts[task.about], task.value
            for task in self.running.values():
                done[task.about] = max(task.message or 0, done[task.about])
            advance(sum(done) - shown)
            shown = sum(done)

    def run(self, task: Work, is_wanted: Callable[[], bool] = lambda: True) -> Any:
        """What one worker makes of it. Raises `InterruptedError` once that is no longer wanted."""

        def check(_: int) -> None:
            if not is_wanted():
                raise InterruptedError

        return next(self.map([task], lambda same: same, check))[1]

    def run_on_each(self, make_task: Callable[[], Work]) -> None:
        """Have every present worker do this, once there is one."""
        while not self.workers():
            time.sleep(_ROLL_CALL)
        for worker in self.workers():
            self.start(worker, make_task(), worker)
        while self.running:
            list(self.ended())

    def _call_the_roll(self) -> None:
        client, now = self._client, time.monotonic()
        if client.scheduler is None:
            raise ClusterError("The client has lost its scheduler. What was committed is intact.")
        with _cluster_errors():
            found = client.sync(client.scheduler.identity, n_workers=-1, callback_timeout=120)
            self._statuses = {address: w["status"] for address, w in found["workers"].items()}
            self._next_look = now + _ROLL_CALL * (1 + len(self._statuses) / 100)
            if "running" in self._statuses.values():
                self._last_seen, self._demand = now, None
                return
            # A cluster that scales itself starts a worker only for a task that any could take.
            self._demand = self._demand or client.submit(int, pure=False)
        if now > self._last_seen + _PATIENCE:
            self._warn("The cluster has no workers, or all have paused. Waiting for one.")

    def _fetch(self, task: Task) -> None:
        """In the background: if its worker is lost just now, that would wait for ever."""
        with _cluster_errors():
            gathering = self._client.gather(task.future, asynchronous=True)
            task.fetching = asyncio.run_coroutine_threadsafe(
                gathering, self._client.loop.asyncio_loop
            )
        task.fetching.add_done_callback(lambda _: self._news.set())

    def _hear(self, event: tuple[float, tuple[int, Any]]) -> None:
        number, message = event[1]
        if (task := self.running.get(number)) is not None:
            task.message, task.heard = message, time.monotonic()

    def _settle(self, task: Task) -> None:
        from distributed import KilledWorker

        outcome = None
        if task.fetching and task.fetching.done():
            with _cluster_errors(), contextlib.suppress(KilledWorker, futures.CancelledError):
                outcome = task.fetching.result()
        self.give_up(task)
        if outcome is None:
            task.lost, self._next_look = True, -math.inf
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
