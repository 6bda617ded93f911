"""The place in which the tasks of sampling and the analyses run, and the local one."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, TypeAlias, TypeVar

Part = TypeVar("Part")
Result = TypeVar("Result")
Resource = TypeVar("Resource")


class TaskContext(Protocol):
    """What a running task uses to keep in touch with its caller."""

    def advance(self, size: int) -> None:
        """Report that `size` more bytes are done. This raises if the caller has stopped waiting."""

    def should_stop(self) -> bool:
        """Return whether the caller no longer wants the result."""


Task: TypeAlias = Callable[[TaskContext], Result]
"""A function to run on a worker. For a cluster, it and its result must pickle.

It may be a generator. Its items then come one by one in this process, and together from a cluster.
"""

Opener: TypeAlias = Callable[[], AbstractContextManager[Resource]]
"""A function that opens something expensive which does not pickle, such as a compiled model."""


class Executor(Protocol):
    """Runs tasks, at most one on each worker at a time, so that each keeps within the budget."""

    @property
    def is_remote(self) -> bool:
        """Whether tasks run in other processes."""

    def worker_count(self) -> int:
        """Return how many tasks can run at once, which is at least 1."""

    def keep_open(self, opener: Opener[Resource]) -> AbstractContextManager[Opener[Resource]]:
        """Yield an opener for tasks to use in place of this one.

        In this process, all tasks get what was opened once. On a cluster, each opens its own.
        """

    def run(self, task: Task[Result], is_wanted: Callable[[], bool] = ...) -> Result:
        """Run one task, and return its result.

        Once `is_wanted()` is false, the task is told to stop and this may raise `InterruptedError`.
        """

    def run_on_each(self, make_task: Callable[[], Task[object]]) -> None:
        """Run a task on every worker."""

    def map(
        self,
        parts: Sequence[Part],
        make_task: Callable[[Part], Task[Result]],
        advance: Callable[[int], None] = ...,
        on_end: Callable[[Part], None] = ...,
    ) -> Iterator[tuple[Part, Result]]:
        """Run a task for each part, and yield the parts with their results as they come.

        A task whose worker is lost is made and run again. `advance` is told the bytes that the
        tasks report, and `on_end` the part of each attempt that ends.
        """


@dataclass(frozen=True)
class _LocalTaskContext:
    """The `TaskContext` of a task that runs on its caller's thread."""

    advance: Callable[[int], None]
    should_stop: Callable[[], bool]


class LocalExecutor:
    """The `Executor` whose only worker is the calling thread."""

    is_remote = False

    def worker_count(self) -> int:
        """Return 1."""
        return 1

    @contextlib.contextmanager
    def keep_open(self, opener: Opener[Resource]) -> Iterator[Opener[Resource]]:
        """Open the resource now, and yield an opener that hands it out."""
        with opener() as resource:
            yield lambda: contextlib.nullcontext(resource)

    def run(self, task: Task[Result], is_wanted: Callable[[], bool] = lambda: True) -> Result:
        """Run one task, and return its result."""
        return task(_LocalTaskContext(lambda _: None, lambda: not is_wanted()))

    def run_on_each(self, make_task: Callable[[], Task[object]]) -> None:
        """Run the task once."""
        self.run(make_task())

    def map(
        self,
        parts: Sequence[Part],
        make_task: Callable[[Part], Task[Result]],
        advance: Callable[[int], None] = lambda _: None,
        on_end: Callable[[Part], None] = lambda _: None,
    ) -> Iterator[tuple[Part, Result]]:
        """Run a task for each part in turn, and yield the parts with their results."""
        for part in parts:
            result = make_task(part)(_LocalTaskContext(advance, lambda: False))
            on_end(part)
            yield part, result
