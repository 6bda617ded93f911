"""Another program's files may be rewritten or deleted while a trace of them is open."""

import shutil

import numpy as np
import pytest
import xarray as xr

import tracekit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save(path, value):
    posterior = xr.Dataset({"x": (("chain", "draw"), np.full((2, 10), value))})
    if path.suffix == ".zarr":
        encoding = {"/posterior": {"x": {"chunks": (1, 5)}}}
        xr.DataTree.from_dict({"posterior": posterior}).to_zarr(path, mode="w", encoding=encoding)
    elif path.stem == "flat":
        posterior.to_netcdf(path, engine="scipy")
    else:
        xr.DataTree.from_dict({"posterior": posterior}).to_netcdf(path, engine="h5netcdf")


@pytest.mark.parametrize("name", ["run.zarr", "run.nc", "flat.nc"])
@pytest.mark.parametrize("change", ["rewrite", "delete"])
@pytest.mark.parametrize("was_read", [False, True])
def test_a_read_is_then_an_error(tmp_path, name, change, was_read):
    save(path := tmp_path / name, 1.0)
    trace = tracekit.open(path)
    if was_read:
        assert (trace.posterior["x"].values == 1).all()
    if change == "rewrite":
        save(path, 2.0)
    else:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(tracekit.TargetError, match="after it was opened"):
        trace.posterior["x"].load()


def test_in_zarr_only_the_chunk_that_is_gone_fails(tmp_path):
    save(path := tmp_path / "run.zarr", 1.0)
    trace = tracekit.open(path)
    (path / "posterior/x/c/1/1").unlink()
    (path / "posterior/x/c/0/0").chmod(0o600)
    assert (trace.posterior["x"][0].values == 1).all()
    with pytest.raises(tracekit.TargetError, match="after it was opened"):
        trace.posterior["x"][1].load()


def test_a_store_in_a_bucket_is_read_until_it_changes(tmp_path, s3):
    import s3fs

    bucket, url = s3fs.S3FileSystem(**s3.options), f"{s3.prefix}/run.zarr"
    save(path := tmp_path / "run.zarr", 1.0)
    bucket.put(str(path), url, recursive=True)
    trace = tracekit.open(url, storage_options=s3.options)
    assert (trace.posterior["x"].values == 1).all()
    bucket.rm(f"{url}/posterior/x/c/1/1")
    with pytest.raises(tracekit.TargetError, match="after it was opened"):
        trace.posterior["x"].load()
