"""The Zarr v3 sink, through zarr-python."""

from tracekit import SinkInfo, Target, TraceSink, hookimpl


def _open(target: Target, writable: bool) -> TraceSink:
    from tracekit_zarr.sink import ZarrSink

    return ZarrSink(target, writable)


@hookimpl
def tracekit_sinks() -> list[SinkInfo]:
    return [
        SinkInfo(
            name="zarr",
            open=_open,
            protocol_version=1,
            description="Zarr v3 through zarr-python",
            suffixes=(".zarr",),
            plain_readers_see_commits=True,
        )
    ]
