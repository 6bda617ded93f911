"""The HDF5 sink: one netCDF-4 file, built with h5py."""

from typing import TYPE_CHECKING

from tracekit import SinkInfo, Target, TraceSink, hookimpl

if TYPE_CHECKING:
    import xarray as xr


def _open(target: Target, writable: bool) -> TraceSink:
    """Import the sink, which listing it must not do, and open it."""
    from tracekit_hdf5.remote import StagedSink
    from tracekit_hdf5.sink import HDF5Sink

    return StagedSink(target, writable) if target.scheme else HDF5Sink(target, writable)


def _open_with_xarray(target: Target) -> "xr.DataTree":
    """Load a trace with xarray alone."""
    import fsspec
    import xarray as xr

    with (
        fsspec.open(target.location, expand=False, **target.storage_options) as file,
        xr.open_datatree(file, engine="h5netcdf") as tree,
    ):
        return tree.load()


@hookimpl
def tracekit_sinks() -> list[SinkInfo]:
    """Describe the sink to tracekit."""
    return [
        SinkInfo(
            name="hdf5",
            open=_open,
            protocol_version=1,
            description="netCDF-4 through h5py",
            suffixes=(".nc", ".h5", ".hdf5"),
            schemes=("*",),
            stages_remote=True,
            plain_reader=_open_with_xarray,
            detects_damage=True,
            detects_takeover=True,
            swaps=True,
            keeps_additions=True,
            finalize_copies=True,
        )
    ]
