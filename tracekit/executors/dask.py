"""Running tasks on a Dask cluster: one on each worker at a time, so each keeps within its budget.

A task is tied to its worker. Otherwise Dask would repeat it elsewhere without telling us, while a
worker that only seemed dead was still running it.
"""

import concurrent.futures
import contextlib
import itertools
import math
import sys
import threading
import time
import uuid
import warnings
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, cast

from tracekit.errors import ClusterError, InputError, TracekitError, warn
from tracekit.executors import dask_private
from tracekit.executors.interface import Opener, Part, Resource, Result
from tracekit.executors.remote import DaskTask, DaskTaskContext, Outcome, RemoteTask, pack
from tracekit.validation import describe

if TYPE_CHECKING:
    from distributed import Client, Future

MAX_RETRIES = 3  # of a task whose worker is lost

# These are in seconds.
_TASK_POLL_INTERVAL = 0.1
_WORKER_POLL_INTERVAL = 0.5  # It grows by this much again for every hundred workers.
_NO_WORKERS_TIMEOUT = 20.0  # after which a warning says that there are none


def check_client(client: object) -> None:
    """Raise unless this is a Dask client that is open and blocking."""
    module = sys.modules.get("distributed")  # Whoever has a client has imported it.
    if module is None or not isinstance(client, module.Client):
        raise InputError(
            f"client must be a dask.distributed.Client, not {type(client).__name__}. "
            "Write client=Client(address), or Client(cluster)."
        )
    if client.asynchronous or client.status != "running":
        raise InputError("The client is closed, or asynchronous. Pass an open, blocking one.")


@dataclass(eq=False)
class TaskHandle:
    """What the client knows of a task that it has started on a worker."""

    number: int
    worker: str
    key: Any
    """The caller's name for the work. Attempts at the same work have the same key."""
    future: "Future"
    fetching: concurrent.futures.Future[object] | None = None
    message: Any = None
    """The last message that the task sent, which arrived at the time `last_heard`."""
    last_heard: float = -math.inf
    is_lost: bool = False
    value: Any = None


class DaskExecutor:
    """The `Executor` whose workers are those of a Dask cluster. Use it in a `with` block.

    Sampling schedules its own tasks, with `idle_workers`, `start` and `ended`.
    """

    is_remote = True

    def __init__(self, client: "Client") -> None:
        check_client(client)
        self._client, self._topic = client, f"tracekit-{uuid.uuid4().hex}"
        self._running: dict[int, TaskHandle] = {}
        self._numbers = itertools.count()
        self._losses = Counter[Hashable]()
        self._warned: set[str] = set()
        self._statuses: dict[str, str] = {}
        self._next_poll, self._last_had_workers = -math.inf, time.monotonic()
        self._task_changed = threading.Event()
        self._request_for_worker: Future | None = None

    def __enter__(self) -> Self:
        with _cluster_errors():
            self._client.subscribe_topic(self._topic, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(Exception):  # The cluster may be what failed.
            if self._running:
                self.tell_to_stop()
            for task in list(self._running.values()):
                self.give_up(task)
            self._client.unsubscribe_topic(self._topic)

    def worker_count(self) -> int:
        """Return how many tasks can run at once, which is at least 1."""
        return max(len(self.workers()), 1)

    def keep_open(self, opener: Opener[Resource]) -> contextlib.nullcontext[Opener[Resource]]:
        """Yield the opener itself, as a worker keeps nothing between tasks."""
        return contextlib.nullcontext(opener)

    def run(
        self,
        task: Callable[[DaskTaskContext], Result],
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> Result:
        """Run a task on any worker. Raise `InterruptedError` once it is no longer wanted."""

        def check_wanted(_: int) -> None:
            if not is_wanted():
                raise InterruptedError

        return next(self.map([None], lambda _: task, check_wanted))[1]

    def run_on_each(self, make_task: Callable[[], DaskTask]) -> None:
        """Run a task on every worker, after waiting for there to be one."""
        while not self.workers():
            time.sleep(_WORKER_POLL_INTERVAL)
        for worker in self.workers():
            self.start(worker, make_task(), key=worker)
        while self._running:
            list(self.ended())

    def map(
        self,
        parts: Sequence[Part],
        make_task: Callable[[Part], Callable[[DaskTaskContext], Result]],
        advance: Callable[[int], None] = lambda _: None,
        on_end: Callable[[Part], None] = lambda _: None,
    ) -> Iterator[tuple[Part, Result]]:
        """Run a task for each part, and yield the parts with their results as they come."""
        waiting, bytes_done, reported = deque(range(len(parts))), [0] * len(parts), 0
        while waiting or self._running:
            for worker in self.idle_workers()[: len(waiting)]:
                index = waiting.popleft()
                self.start(worker, make_task(parts[index]), key=index)
            for task in self.ended():
                on_end(parts[task.key])
                if task.is_lost:
                    waiting.append(task.key)
                else:
                    bytes_done[task.key] = task.message
                    yield parts[task.key], task.value
            for task in self._running.values():
                bytes_done[task.key] = max(task.message or 0, bytes_done[task.key])
            advance(sum(bytes_done) - reported)
            reported = sum(bytes_done)

    def workers(self) -> list[str]:
        """List the addresses of the workers that take tasks. One that is short of memory pauses."""
        if time.monotonic() >= self._next_poll:
            self._poll_workers()
        return [worker for worker, status in self._statuses.items() if status == "running"]

    def idle_workers(self) -> list[str]:
        """List the workers that take tasks, and have none of ours."""
        busy = {task.worker for task in self._running.values()}
        return [worker for worker in self.workers() if worker not in busy]

    def start(self, worker: str, task: DaskTask, key: Hashable) -> TaskHandle:
        """Start a task on this worker. `ended` yields its handle when it is over."""
        number = next(self._numbers)
        with _cluster_errors():
            future = self._submit(task, number, worker)
            future.add_done_callback(lambda _: self._task_changed.set())
        self._running[number] = TaskHandle(number, worker, key, future)
        return self._running[number]

    def broadcast(self, task: DaskTask) -> None:
        """Have every worker run a task in its own time. Nothing waits for it."""
        from distributed import fire_and_forget

        for worker in self.workers():
            fire_and_forget(self._submit(task, next(self._numbers), worker, may_move=True))

    def ended(self) -> Iterator[TaskHandle]:
        """Wait briefly, and yield the tasks that have a value or were lost. Raise any's error."""
        self._task_changed.wait(_TASK_POLL_INTERVAL)
        self._task_changed.clear()
        taking_tasks = set(self.workers())
        for task in list(self._running.values()):
            if task.fetching is None and task.future.done():
                with _cluster_errors():
                    task.fetching = dask_private.fetch_in_background(self._client, task.future)
                task.fetching.add_done_callback(lambda _: self._task_changed.set())
            # A paused worker finishes a task that it has begun, but does not begin one.
            has_begun = task.fetching is not None or task.last_heard > 0
            is_gone = task.worker not in (self._statuses if has_begun else taking_tasks)
            if is_gone or (task.fetching and task.fetching.done()):
                self._finish(task)
                yield task

    def give_up(self, task: TaskHandle) -> None:
        """Stop waiting for a task. Its worker may still be running it."""
        self._running.pop(task.number, None)
        task.future.release()

    def tell_to_stop(self) -> None:
        """Ask all tasks to stop, including any that start later."""
        from distributed import Event

        with _cluster_errors():
            Event(self._topic, self._client).set()

    def _submit(
        self, task: DaskTask, number: int, worker: str, *, may_move: bool = False
    ) -> "Future":
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # It is the model's data.
            return self._client.submit(
                RemoteTask(pack(task), self._topic, number),
                key=f"{self._topic}-{number}",
                workers=[worker],
                allow_other_workers=may_move,
            )

    def _poll_workers(self) -> None:
        """Ask the scheduler which workers there are, and request one if there are none."""
        client, now = self._client, time.monotonic()
        if not dask_private.is_connected(client):
            raise ClusterError("The client has lost its scheduler. What was committed is intact.")
        with _cluster_errors():
            self._statuses = dask_private.worker_statuses(client)
            self._next_poll = now + _WORKER_POLL_INTERVAL * (1 + len(self._statuses) / 100)
            if "running" in self._statuses.values():
                self._last_had_workers, self._request_for_worker = now, None
                return
            # A cluster that scales itself starts a worker only for a task that any could take.
            self._request_for_worker = self._request_for_worker or client.submit(int, pure=False)
        if now > self._last_had_workers + _NO_WORKERS_TIMEOUT:
            self._warn_once("The cluster has no workers, or all have paused. Waiting for one.")

    def _receive(self, event: tuple[float, tuple[int, object]]) -> None:
        """Keep a task's message. Dask calls this on a thread of its own."""
        number, message = event[1]
        if (task := self._running.get(number)) is not None:
            task.message, task.last_heard = message, time.monotonic()

    def _finish(self, task: TaskHandle) -> None:
        """Give a task's handle its value, or mark it as lost, or raise its error."""
        from distributed import KilledWorker

        outcome = None
        if task.fetching and task.fetching.done():
            losses = KilledWorker, concurrent.futures.CancelledError
            with _cluster_errors(), contextlib.suppress(*losses):
                outcome = cast(Outcome, task.fetching.result())
        self.give_up(task)
        if outcome is None:
            task.is_lost, self._next_poll = True, -math.inf
            self._losses[task.key] += 1
            if self._losses[task.key] > MAX_RETRIES:
                raise ClusterError(
                    f"The same work was lost with {MAX_RETRIES + 1} workers in a row. Look in "
                    "their logs: their memory limit must hold the model and memory_budget."
                )
            return
        self._losses.pop(task.key, None)
        for line in outcome.warnings:
            self._warn_once(line)
        if outcome.error is not None:
            raise outcome.error
        task.value, task.message = outcome.value, outcome.bytes_done

    def _warn_once(self, line: str) -> None:
        if line not in self._warned:
            self._warned.add(line)
            warn(line)


@contextlib.contextmanager
def _cluster_errors() -> Iterator[None]:
    """Turn an exception of Dask's into a `ClusterError`."""
    try:
        yield
    except TracekitError:
        raise
    except Exception as error:
        raise ClusterError(
            f"The cluster failed: {describe(error)}. Check that its scheduler is running, and that "
            "its workers have this version of tracekit. What was committed is intact."
        ) from error
