"""Choosing the executor for a call's `client` argument."""

import contextlib

from tracekit.executors.dask import DaskExecutor
from tracekit.executors.interface import Executor
from tracekit.executors.local import LocalExecutor


def executor_for(client: object | None) -> contextlib.AbstractContextManager[Executor]:
    """Return an executor on a Dask client's workers or, without a client, in this process."""
    if client is None:
        return contextlib.nullcontext(LocalExecutor())
    return DaskExecutor(client)
