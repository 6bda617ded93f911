"""The TensorStore sink: the Zarr sink's layout, written and read without zarr-python."""

from tracekit import SinkInfo, Target, TraceSink, hookimpl
from tracekit.sinkkit import ZarrLayoutSink

open_with_xarray = ZarrLayoutSink.open_with_xarray


def _open(target: Target, writable: bool) -> TraceSink:
    """Import the sink, which listing it must not do, and open it."""
    from tracekit_tensorstore.sink import TensorStoreSink

    return TensorStoreSink(target, writable)


@hookimpl
def tracekit_sinks() -> list[SinkInfo]:
    """Describe the sink to tracekit."""
    return [
        SinkInfo(
            name="tensorstore",
            open=_open,
            protocol_version=1,
            description="Zarr v3 through TensorStore",
            schemes=("s3", "gs"),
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
