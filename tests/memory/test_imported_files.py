"""The memory promise for Stan's files and for netCDF-3, as the peak RSS of processes, in MiB."""

import shutil
import sys

import numpy as np
import pytest
import xarray as xr

from cmdstan import SHAPES, in_own_process, make_files
from support import python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="peaks are read from /proc"),
]


@pytest.mark.parametrize(("kind", "draws"), [("long", 150_000), ("wide", 75)])
def test_converting_several_times_the_budget_stays_within_it(tmp_path, kind, draws):
    peaks = []
    for count in (2, draws):  # 240 MiB of numbers
        make_files(tmp_path / kind, SHAPES[kind], count)
        peaks.append(in_own_process("convert", tmp_path / kind, "64MiB")["peak"])
        shutil.rmtree(tmp_path / kind)
    assert peaks[1] <= peaks[0] + 64


def test_a_netcdf_3_file_is_not_kept_mapped(tmp_path):
    code = """
        import sys, memory, tracekit
        tracekit.convert(*sys.argv[1:], memory_budget="32MiB", overwrite=True, progress=False)
        print(memory.peak())
    """
    peaks, path = [], tmp_path / "flat.nc"
    for draws in (2, 1000):  # 150 MiB, with the scalar's values spread through all of it
        x = ("draw", "chain", "k"), np.ones((draws, 2, 10_000))
        flat = xr.Dataset({"x": x, "scalar": (("draw", "chain"), np.ones((draws, 2)))})
        flat.to_netcdf(path, engine="scipy", unlimited_dims=["draw"])
        peaks.append(python(code, path, tmp_path / "run.zarr"))
    assert peaks[1] <= peaks[0] + 32
