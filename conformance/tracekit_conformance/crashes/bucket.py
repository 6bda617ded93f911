"""Searching on an S3 server. The log is the list of requests, as a relay on loopback sees them."""

import contextlib
import errno
import http.client
import http.server
import itertools
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any
from urllib.parse import unquote, urlsplit

import fsspec

from tracekit import TracekitWarning
from tracekit_conformance.crashes.search import Fault, Finding, Run, Search, failure_without_crash
from tracekit_conformance.crashes.states import ROOT, Change, Log, Name, Operation, Sectors, State
from tracekit_conformance.crashes.workloads import (
    Inspection,
    Progress,
    Workload,
    inspect,
    perform,
    workloads_for,
)
from tracekit_conformance.harness import Harness

_REFUSAL = b"<Error><Code>AccessDenied</Code><Message>Refused by the suite.</Message></Error>"

Answer = tuple[int, list[tuple[str, str]], bytes]
"""An HTTP status, headers and a body."""


def search_all(harness: Harness, method: str) -> list[Finding]:
    """Search each workload under a prefix of its own."""
    options: dict[str, Any] = harness.storage_options
    endpoint = urlsplit(options.get("endpoint_url") or "")
    if harness.target.scheme != "s3" or endpoint.scheme != "http":
        reason = "requests are recorded only for S3, with an http:// endpoint_url in its options"
        return [Finding(not_checked=reason)]

    def search(numbered: tuple[int, Workload]) -> Finding:
        number, work = numbered
        with contextlib.closing(BucketSite(harness, work, str(number), endpoint.netloc)) as site:
            return site.set_up() or Search(site, work).find(method)

    with warnings.catch_warnings(), ThreadPoolExecutor(os.cpu_count()) as threads:
        warnings.simplefilter("ignore", TracekitWarning)  # A sink may warn of the faults made here.
        workloads = workloads_for(concurrent_writers=harness.info.concurrent_writers)
        return list(threads.map(search, enumerate(workloads)))


class BucketSite:
    """A workload under a prefix. Only its runs go through the relay."""

    errors: tuple[int, ...] = (errno.EACCES,)  # Clients repeat a request after most others.
    has_atomic_writes = True

    def __init__(self, harness: Harness, work: Workload, name: str, server: str) -> None:
        self._harness, self._location = replace(harness), f"{harness.location}-{name}"
        self._fs, self._root = fsspec.core.url_to_fs(self._location, **harness.storage_options)
        self._numbers = itertools.count()
        self._work, self._start = work, State()
        self._contents: dict[str, bytes] = {}  # by ETag
        self._exit = contextlib.ExitStack()
        self._on_change: Callable[[str, Callable[[], Answer]], Answer] = lambda _, send: send()
        url = self._exit.enter_context(_relay(server, lambda *given: self._on_change(*given)))
        options = {**harness.storage_options, "endpoint_url": url}
        self._relayed = replace(harness, storage_options=options)
        self._restore({})

    def close(self) -> None:
        """Stop the relay, and remove all that is under the prefix."""
        with self._exit:
            self._restore({})

    def set_up(self) -> Finding | None:
        """Write the trace that the workload starts from. Return the reason if that fails."""
        if error := perform(self._harness, self._work.set_up, Progress()):
            return failure_without_crash(f"while writing a small trace, the sink raised {error}")
        self._start = self.state()
        if self.inspect(self._start).commit not in self._work.allowed[0]:
            return Finding(not_checked="a copy of the objects does not hold the whole trace")
        return None

    def run(self, fault: Fault | None = None, *, with_changes: bool = True) -> Run:
        """Run the workload through the relay, and list the prefix after each change."""
        self._restore(held := dict(self._start))
        progress, nodes = Progress(), itertools.count(ROOT + 1)

        def changes_to(old: State, new: State) -> tuple[Change, ...]:
            changes: list[Change] = [Name(ROOT, key, None) for key in old.keys() - new.keys()]
            for key, content in new.items():
                if isinstance(content, bytes) and content != old.get(key):
                    changes += [Sectors(node := next(nodes), 0, content), Name(ROOT, key, node)]
            return tuple(changes)

        def on_change(request: str, send: Callable[[], Answer]) -> Answer:
            nonlocal held
            is_refused = fault is not None and fault.position == len(log.operations)
            progress.has_met_fault |= is_refused
            answer = (403, [], _REFUSAL) if is_refused else send()
            before, held = held, self.state() if with_changes else held
            text = request.replace(f"/{self._root}/", "")
            log.operations.append(
                Operation(text, "write", progress.moment, changes_to(before, held))
            )
            return answer

        log, self._on_change = Log(changes_to({}, held)), on_change
        error = perform(self._relayed, self._work.calls, progress)
        is_whole = not with_changes or held == self.state()
        return Run(
            log, progress.moment, error, unseen=None if is_whole else "it ignores endpoint_url"
        )

    def state(self) -> State:
        """Return the objects under the prefix."""
        tags = self._listing()
        for key, tag in tags.items():
            if tag not in self._contents:
                self._contents[tag] = self._fs.cat_file(f"{self._root}/{key}")
        return {key: self._contents[tag] for key, tag in tags.items()}

    def inspect(self, state: State) -> Inspection:
        """Put a state under the prefix, and inspect it."""
        self._restore(state)
        return inspect(self._harness, self._work)

    def _restore(self, state: State) -> None:
        """Move to a new prefix with this state. Some servers keep the folders of an emptied one."""
        if held := [f"{self._root}/{key}" for key in self._listing()]:
            self._fs.rm(held)
        prefix = f"{self._location}-{next(self._numbers)}"
        self._root = prefix.removeprefix("s3://")
        for harness in (self._harness, self._relayed):
            harness.location = f"{prefix}/run{harness.suffix}"
        if state:
            self._fs.pipe({f"{self._root}/{key}": content for key, content in state.items()})

    def _listing(self) -> dict[str, str]:
        """Return the ETag of each object under the prefix."""
        self._fs.invalidate_cache()
        found = self._fs.find(f"{self._root}/", detail=True).items()
        self._fs.invalidate_cache()
        return {p.removeprefix(f"{self._root}/"): f["ETag"] for p, f in found if "ETag" in f}


@contextlib.contextmanager
def _relay(server: str, on_change: Callable[[str, Callable[[], Answer]], Answer]) -> Iterator[str]:
    """Yield a URL that passes requests on to a server: those that change it, one at a time."""
    one_at_a_time = threading.Lock()

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def pass_on(self) -> None:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))

            def send() -> Answer:
                # The header Host stays the relay's, since the request's signature covers it.
                with contextlib.closing(http.client.HTTPConnection(server)) as connection:
                    connection.request(self.command, self.path, body, dict(self.headers))
                    answer = connection.getresponse()
                    return answer.status, answer.getheaders(), answer.read()

            if self.command in ("GET", "HEAD"):
                status, headers, data = send()
            else:
                with one_at_a_time:
                    path = unquote(urlsplit(self.path).path)
                    status, headers, data = on_change(f"{self.command} {path}", send)
            self.send_response_only(status)
            kept = {name.title(): value for name, value in headers}
            kept.pop("Transfer-Encoding", None)
            for name, value in {"Content-Length": str(len(data)), **kept}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = pass_on

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{relay.server_port}"
        finally:
            relay.shutdown()
