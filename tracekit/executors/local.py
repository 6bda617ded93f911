"""Running tasks in this process, one after another."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tracekit.executors.interface import Opener, Part, Resource, Result, Task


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
