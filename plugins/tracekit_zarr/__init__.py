"""The Zarr v3 sink.

Only `store` imports zarr-python; the TensorStore sink shares the other modules.
"""

from typing import Any

from tracekit import SinkInfo, Target, TraceSink, hookimpl


def _open(target: Target, writable: bool) -> TraceSink:
    from tracekit_zarr.sink import ZarrSink

    return ZarrSink(target, writable)


def open_with_xarray(target: Target) -> Any:
    import xarray

    options = dict(target.storage_options) or None
    return xarray.open_datatree(target.location, engine="zarr", storage_options=options)


@hookimpl
def tracekit_sinks() -> list[SinkInfo]:
    return [
        SinkInfo(
            name="zarr",
            open=_open,
            protocol_version=1,
            description="Zarr v3",
            suffixes=(".zarr",),
            schemes=("*",),
            concurrent_writers=True,
            plain_readers_see_commits=True,
            plain_reader=open_with_xarray,
            detects_damage=True,
            detects_takeover=True,
            swaps=True,
            keeps_additions=True,
            file_per_shard=True,
        )
    ]
