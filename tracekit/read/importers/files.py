"""Telling which format a target is in. A library is imported only for its own."""

import contextlib
import zipfile
from collections.abc import Iterator

import fsspec

from tracekit.read.importers.nodes import Tree
from tracekit.target import Target

_HDF5 = b"\x89HDF"


@contextlib.contextmanager
def open_tree(target: Target) -> Iterator[Tree]:
    fs, path = fsspec.filesystem("file"), target.location
    if target.scheme:
        fs, path = fsspec.core.url_to_fs(target.location, **target.storage_options)
        fs.invalidate_cache()
    with contextlib.ExitStack() as stack:
        is_file = fs.isfile(path)
        if is_file and fs.cat_file(path, start=0, end=len(_HDF5)) == _HDF5:
            from tracekit.read.importers.netcdf import netcdf_tree

            yield stack.enter_context(netcdf_tree(stack.enter_context(fs.open(path))))
        elif zipfile.is_zipfile(path) if is_file and not target.scheme else fs.isdir(path):
            from tracekit.read.importers.zarr import zarr_tree

            if is_file:
                fs, path = fsspec.filesystem("zip", fo=path), ""
                stack.callback(fs.close)
            yield stack.enter_context(zarr_tree(target, fs, path.rstrip("/")))
        else:
            yield {}
