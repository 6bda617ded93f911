"""The Zarr v3 sink, for a local folder or any fsspec URL. `tracekit.sinkkit` has the layout."""

from tracekit import SinkInfo, Target, TraceSink, hookimpl
from tracekit.sinkkit import ZarrLayoutSink

open_with_xarray = ZarrLayoutSink.open_with_xarray


def _open(target: Target, writable: bool) -> TraceSink:
    """Import the sink, which listing it must not do, and open it."""
    from tracekit_zarr.sink import ZarrSink

    return ZarrSink(target, writable)


@hookimpl
def tracekit_sinks() -> list[SinkInfo]:
    """Describe the sink to tracekit."""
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
