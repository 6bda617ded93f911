"""Pausing a process before each of its operations in turn, while another acts on the same trace."""

import contextlib
import itertools
from collections.abc import Callable, Generator
from typing import Any

from tracekit_conformance.crashes import tracer
from tracekit_conformance.crashes.folder import TIMEOUT, FolderSite, get_ready
from tracekit_conformance.crashes.forks import Died, Server
from tracekit_conformance.crashes.search import Finding, Search
from tracekit_conformance.crashes.workloads import Progress, Workload, perform, sample
from tracekit_conformance.driver import ModelledSink
from tracekit_conformance.harness import Harness, report
from tracekit_conformance.model import TraceModel
from tracekit_conformance.rules import explain

_WAIT = 2  # seconds after which the other process is taken to be waiting for the paused one's lock


def read_between_operations(harness: Harness) -> None:
    """Have a reader come and go before each of a writer's operations. Report a finding."""

    def search(site: FolderSite) -> Finding:
        def read(_: None) -> None:
            site.settle_in()
            with contextlib.suppress(Exception), site.harness.open_sink(writable=False) as reader:
                if (index := site.work.find(reader.manifest())) is not None:
                    site.work.commits[index].require_values(reader)

        readers, visits, locked_at = Server(read, _WAIT), 0, None
        progress, work = Progress.shared(), site.work

        def around(call: tracer.SystemCall) -> Generator[None, None, None]:
            nonlocal readers, visits, locked_at
            try:
                if progress.moment != locked_at:
                    readers.ask(None)
                    visits += 1
            except Died:  # The writer locks readers out, presumably for the rest of this call.
                readers, locked_at = Server(read, _WAIT), progress.moment
            yield

        site.restart()
        error = site.trace(lambda: perform(site.harness, work.calls, progress), around)
        readers.close()
        last_moment = len(work.allowed) - 1
        if harm := error or Search(site, work).loss(site.inspect(site.state()), last_moment):
            return Finding(
                problem=f"a reader came before each of a writer's operations, and then {harm}",
                hint="Change nothing in a reader: what looks left over may be a live writer's.",
            )
        return Finding(visits, not_checked="" if visits else "no reader was done in time")

    _report_on(harness, search)


def revoke_between_operations(harness: Harness) -> None:
    """Revoke a guest before each operation of its append in turn. Report a finding."""

    def search(site: FolderSite) -> Finding:
        for position in itertools.count():
            site.restart()
            paused_at, harm = _revoke_at(site, position)
            if harm:
                problem = f"a guest was paused before `{paused_at}`, revoked and woken. Then {harm}"
                return Finding(problem=problem)
            if not paused_at:
                break
        return Finding(position)

    _report_on(harness, search)


def _revoke_at(site: FolderSite, position: int) -> tuple[str, str]:
    """Return the operation at which the guest was paused, if it got that far, and the harm done."""
    models: list[ModelledSink] = []
    start = site.work.commits[min(site.work.allowed[0])]

    def as_writer(step: str) -> str:
        site.settle_in()
        try:
            if step == "admit":
                models.append(ModelledSink(site.harness, seed=1, compact=True))
                models[0].resume(start)
                models[0].call("admit", "guest")
            elif step == "revoke":
                models[0].call("revoke", "guest")
                models[0].append(0, 3)
            else:
                models[0].commit()
                models[0].check()
        except Exception as error:
            return explain(error)
        return ""

    def as_guest() -> None:
        with contextlib.suppress(Exception), site.harness.join_as_guest("guest") as guest:

            def only_draws(method: str, *arguments: Any) -> None:
                if method == "append" and arguments[0][0].array.role == "draws":
                    guest.append(*arguments)

            model = TraceModel(only_draws, seed=2, compact=True)
            model.resume(start)
            model.append(0, 3)
            guest.sync()

    calls: list[str] = []

    def around(call: tracer.SystemCall) -> Generator[None, None, None]:
        calls.append(call.text)
        if len(calls) == position + 1:
            writer.send("revoke", wait=_WAIT)
        yield

    with contextlib.closing(Server(as_writer, TIMEOUT)) as writer:
        if harm := writer.ask("admit"):
            return "join", harm
        site.trace(as_guest, around)
        if len(calls) <= position:
            return "", ""
        return calls[position], writer.receive() or writer.ask("commit")


def _report_on(harness: Harness, search: Callable[[FolderSite], Finding]) -> None:
    """Report what a search finds at a trace that is being sampled."""
    work = Workload("sampling", sample)
    if (finding := get_ready(harness, work)) is None:
        with contextlib.closing(FolderSite(harness, work, "paused")) as site:
            finding = site.set_up() or search(site)
    report([finding])
