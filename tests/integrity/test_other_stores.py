"""Habits of stores that cannot run here, imitated in memory; and S3's variants, on loopback."""

import itertools
import time

import fsspec
import pytest
import s3fs
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry
from fsspec.spec import AbstractBufferedFile

import tracekit
from support import SINKS, assert_holds_its_draws, draws, schema, write
from tracekit import TracekitWarning, TraceWriter


@pytest.fixture
def imitate(monkeypatch, tmp_path):
    """Make a scheme name an empty store in memory, of a class with these habits."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))

    def register(scheme, habits):
        def strip(cls, path):
            return "/" + path.removeprefix(f"{scheme}://").strip("/")

        members = {"protocol": scheme, "store": {}, "pseudo_dirs": [""], "cachable": False}
        kind = type("Imitation", (habits,), {**members, "_strip_protocol": classmethod(strip)})
        monkeypatch.setitem(_registry, scheme, kind)
        return kind()

    return register


class Azure(MemoryFileSystem):
    """It reads from no negative offset, and publishes a file when that is closed."""

    fails = False

    def cat_file(self, path, start=None, end=None, **options):
        if (start or 0) < 0:
            raise ValueError("the range is not valid")
        return super().cat_file(path, start, end, **options)

    def _open(self, path, mode="rb", **options):
        if mode == "rb" or options.get("autocommit", True):
            return super()._open(path, mode, **options)
        return AzureUpload(self, path, mode, block_size=2**16)


class AzureUpload(AbstractBufferedFile):
    staged, tries = b"", 0

    def _upload_chunk(self, final=False):
        self.tries += 1
        if self.fs.fails and self.tries == 1:
            raise OSError("the connection was lost")
        self.staged += self.buffer.getvalue()
        if final:
            self.fs.pipe_file(self.path, self.staged)


class Google(MemoryFileSystem):
    """It lists a folder's marker among its files, and takes one write a second to an object."""

    written = {}  # noqa: RUF012

    def ls(self, path, detail=True, **options):
        if not path.endswith(".zarr"):
            return super().ls(path, detail, **options)
        marker = {"name": self._strip_protocol(path), "size": 0, "type": "file"}
        found = super().ls(path, True, **options) if self.isdir(path) else []
        return [entry if detail else entry["name"] for entry in (marker, *found)]

    def pipe_file(self, path, value, **options):
        if time.monotonic() < self.written.get(path, 0):
            raise PermissionError("429: too many writes to one object")
        self.written[path] = time.monotonic() + 0.1
        super().pipe_file(path, value, **options)


@pytest.mark.parametrize("ending", [".zarr", ".nc"])
def test_a_trace_on_azure_can_be_read(imitate, ending):
    imitate("az", Azure)
    assert_holds_its_draws(write(f"az://container/run{ending}"))


def test_a_failed_upload_to_azure_publishes_nothing(imitate, monkeypatch):
    monkeypatch.setattr("tracekit.sinkkit.remote.RETRY_PAUSES", ())
    imitate("az", Azure)
    write(url := "az://container/run.nc", 5, 20_000)
    monkeypatch.setattr(Azure, "fails", True)
    with pytest.raises(tracekit.SinkError, match="upload failed"):
        TraceWriter(url, schema(2, 9, 20_000), resume=True).finalize()
    assert tracekit.verify(url, progress=False).status == "complete"


def test_googles_folder_markers_and_its_limit_on_rewrites_do_no_harm(imitate, monkeypatch):
    monkeypatch.setattr("tracekit.sinkkit.remote.GCS_REWRITE_INTERVAL", 0.1)
    imitate("gs", Google)
    with TraceWriter("gs://bucket/run.zarr", schema(1, 3)) as writer:
        for draw in range(3):
            writer.append(**draws(0, draw, draw + 1))
            writer.flush()
    assert_holds_its_draws(writer.finalize())


def test_tensorstore_takes_the_endpoint_that_is_set_for_s3_alone(s3, relay, monkeypatch):
    relay.refuses = lambda *_: True
    monkeypatch.setenv("AWS_ENDPOINT_URL", relay.options["endpoint_url"])
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", s3.options["endpoint_url"])
    options = {name: value for name, value in s3.options.items() if name != "endpoint_url"}
    assert write(f"{s3.prefix}/run.zarr", sink="tensorstore", storage_options=options).draws == 20
    assert not relay.refused


@pytest.mark.parametrize("habit", ["drops", "refuses"])
def test_s3_without_conditional_writes_works_with_a_warning(s3, monkeypatch, habit):
    monkeypatch.setattr("tracekit.sinkkit.remote.RETRY_PAUSES", ())
    call = s3fs.S3FileSystem._call_s3

    async def without_conditions(self, method, *arguments, **options):
        if method == "put_object" and options.pop("IfMatch", None) and habit == "refuses":
            raise OSError("501: not implemented")
        return await call(self, method, *arguments, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "call_s3", fsspec.asyn.sync_wrapper(without_conditions))
    with pytest.warns(TracekitWarning, match="cannot be made conditional"):
        assert_holds_its_draws(write(f"{s3.prefix}/run.zarr", storage_options=s3.options))


@pytest.mark.filterwarnings("error::tracekit.TracekitWarning")
@pytest.mark.parametrize("sink", ["zarr", "tensorstore"])
def test_on_s3_a_write_that_is_under_way_replaces_nothing_of_a_new_writers(s3, relay, sink):
    url, puts = f"{s3.prefix}/run.zarr", itertools.count()

    def overtaken_on_the_way(method, path):
        if method == "PUT" and "/posterior/x/c." in path and next(puts) == 0:
            write(url, chains=1, sink=sink, storage_options=s3.options, overwrite=True)
        return False

    first = TraceWriter(url, schema(1), sink, storage_options=relay.options)
    relay.refuses = overtaken_on_the_way
    with pytest.raises(tracekit.SinkError, match="Another writer"), first:
        first.append(**draws(0, 100, 120))
    assert_holds_its_draws(tracekit.verify(url, sink, s3.options, progress=False))


@pytest.mark.slow
def test_a_put_whose_body_never_arrives_replaces_nothing(s3, relay, sink):
    url = f"{s3.prefix}/run{SINKS[sink]}"
    with TraceWriter(url, schema(1), sink, storage_options=s3.options) as writer:
        writer.append(**draws(0, 0, 5))
    writer = TraceWriter(url, schema(1), sink, storage_options=relay.options, resume=True)
    relay.cuts = lambda method, path: method == "PUT" and path.endswith((".nc", "/x/c.0.0.0"))
    with pytest.raises(tracekit.SinkError), writer:
        writer.append(**draws(0, 5, 9))
    assert tracekit.verify(url, sink, s3.options, progress=False).draws == 5
