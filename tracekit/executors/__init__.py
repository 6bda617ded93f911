"""Running tasks in this process, or on the workers of a Dask cluster.

`interface.py` has `Executor` and the local one. `dask.py` runs in the client's process, and
`remote.py` is its counterpart on a worker.
"""

import contextlib
from typing import TYPE_CHECKING

from tracekit.executors.dask import DaskExecutor
from tracekit.executors.interface import Executor, LocalExecutor

if TYPE_CHECKING:
    from distributed import Client


def executor_for(client: "Client | None") -> contextlib.AbstractContextManager[Executor]:
    """Return an executor on a Dask client's workers or, without a client, in this process."""
    return contextlib.nullcontext(LocalExecutor()) if client is None else DaskExecutor(client)
