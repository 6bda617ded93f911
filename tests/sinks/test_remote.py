import itertools
import json
import os
import traceback

import pytest
import s3fs

import tracekit
from support import SINKS, assert_holds_its_draws, draws, schema, write
from tracekit.cli import main


@pytest.fixture
def url(s3, sink):
    return f"{s3.prefix}/run{SINKS[sink]}"


def objects(s3):
    fs = s3fs.S3FileSystem(**s3.options)
    fs.invalidate_cache()
    return {path: fs.cat_file(path) for path in fs.find(s3.prefix)}


def test_a_trace_on_s3_opens_and_holds_no_credentials(s3, url, sink):
    options = {"sink": sink, "storage_options": s3.options}
    write(url, 9, **options)
    with pytest.raises(tracekit.TargetError, match="already holds"):
        write(url, **options)
    assert_holds_its_draws(write(url, 30, 5, overwrite=True, **options), 5)
    assert tracekit.verify(url, **options).draws == 30
    stored = objects(s3)
    assert stored
    assert not any(b"dummy-" in content for content in stored.values())


def test_wrong_keys_are_refused_before_the_run_and_not_repeated(s3, url, sink):
    options = {**s3.options, "key": "wrong-access-key", "secret": "wrong-secret-key"}
    with pytest.raises(tracekit.SinkError) as caught:
        tracekit.TraceWriter(url, schema(), sink, storage_options=options)
    assert "-key" not in "".join(traceback.format_exception(caught.value)).replace("_key", "")


def test_transient_errors_are_retried(s3, url, sink, relay):
    requests = itertools.count()
    relay.refuses = lambda *_: next(requests) % 9 == 2
    write(url, sink=sink, storage_options=relay.options)
    assert relay.refused
    assert_holds_its_draws(tracekit.open(url, sink, s3.options))


@pytest.mark.parametrize("sink", ["zarr", "tensorstore"])
def test_a_lost_server_ends_the_run_and_keeps_the_last_commit(s3, url, sink, relay):
    writer = tracekit.TraceWriter(url, schema(1), sink, storage_options=relay.options)
    writer.append(**draws(0, 0, 5))
    writer.flush()
    relay.refuses = lambda *_: True
    writer.append(**draws(0, 5, 9))
    with pytest.raises(tracekit.SinkError, match="The 5 draws committed before that are intact"):
        writer.finalize()
    assert 2 < relay.refused < 100
    assert_holds_its_draws(trace := tracekit.open(url, sink, s3.options))
    assert trace.draws == 5


@pytest.mark.parametrize("sink", ["zarr", "tensorstore"])
@pytest.mark.slow
def test_a_writer_whose_trace_was_replaced_stops(s3, url, sink):
    loser = tracekit.TraceWriter(url, schema(1), sink, storage_options=s3.options)
    write(url, 7, 5, sink=sink, storage_options=s3.options, overwrite=True)
    with pytest.raises(tracekit.SinkError, match="Another writer has replaced"):
        loser.finalize()
    assert_holds_its_draws(tracekit.open(url, sink, s3.options), 5)


def test_hdf5_is_staged_and_appears_only_at_the_end(s3, tmp_path):
    url, staging = f"{s3.prefix}/run.nc", tmp_path / "staging"
    options = {"storage_options": s3.options, "sink_options": {"staging_dir": staging}}
    with tracekit.TraceWriter(url, schema(1, 300, 10_000), **options) as writer:
        writer.append(**draws(0, 0, 300, 10_000))  # enough for an upload in several parts
        writer.flush()
        assert not objects(s3)
        assert tracekit.open(*staging.glob("*.nc")).draws == 300
    assert_holds_its_draws(writer.finalize(), 10_000)
    assert list(objects(s3)) == [url.removeprefix("s3://")]
    assert not staging.exists()


def test_a_failed_upload_keeps_the_staged_file_and_says_where(s3, relay):
    writer = tracekit.TraceWriter(f"{s3.prefix}/run.nc", schema(1), storage_options=relay.options)
    writer.append(**draws(0, 0, 20))
    relay.refuses = lambda *_: True
    with pytest.raises(tracekit.SinkError, match="upload failed") as caught:
        writer.finalize()
    (kept,) = (word.rstrip(".") for word in str(caught.value).split() if os.path.isabs(word))
    assert_holds_its_draws(trace := tracekit.open(kept))
    assert trace.draws == 20
    relay.refuses = lambda *_: False
    url = f"{s3.prefix}/run.nc"
    tracekit.convert(kept, url, storage_options=relay.options, overwrite=True, progress=False)
    assert_holds_its_draws(trace := tracekit.open(url, storage_options=s3.options))
    assert (trace.status, trace.draws) == ("complete", 20)


def test_a_stale_staged_file_never_replaces_a_run_that_was_resumed_elsewhere(tmp_path):
    def writer(machine):
        options = {"sink_options": {"staging_dir": tmp_path / machine}, "resume": True}
        return tracekit.TraceWriter(f"memory://{tmp_path.name}/run.nc", schema(1), **options)

    with writer("a") as first:
        first.append(**draws(0, 0, 3))
    overtaken = writer("a")
    with writer("b") as second:
        second.append(**draws(0, 3, 15))
    with pytest.raises(tracekit.SinkError, match="Another writer has replaced"):
        overtaken.finalize()
    with writer("a") as third:
        assert third.chain_draws == (15,)
    assert_holds_its_draws(third.finalize())


def test_of_two_writers_that_resume_one_store_the_overtaken_one_stops(tmp_path):
    url = f"memory://{tmp_path.name}/a@v1/run.zarr"
    old = tracekit.TraceWriter(url, schema(1), resume=True)
    old.append(**draws(0, 0, 3))
    old.flush()
    with tracekit.TraceWriter(url, schema(1), resume=True) as new:
        new.append(**draws(0, 3, 20))
    with pytest.raises(tracekit.SinkError, match=r"a@v1/run\.zarr, or resumed it"):
        old.finalize()
    assert (tracekit.open(url).status, tracekit.open(url).draws) == ("complete", 20)


def test_the_commands_reach_s3(s3, tmp_path, capsys):
    write(tmp_path / "a.nc")
    url, options = f"{s3.prefix}/b.zarr", ("--storage-options", json.dumps(s3.options))
    assert main(["convert", str(tmp_path / "a.nc"), url, "--sink=tensorstore", *options]) == 0
    assert main(["verify", url, *options]) == main(["info", url, *options]) == 0
    assert main(["convert", url, str(tmp_path / "c.zarr"), *options]) == 0
    assert_holds_its_draws(tracekit.open(tmp_path / "c.zarr"))
    assert "dummy" not in "".join(capsys.readouterr())


@pytest.mark.parametrize("name", ["run.zarr", "run.nc"])
def test_any_fsspec_url_works(tmp_path, monkeypatch, name):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    url = f"memory://{tmp_path.name}/{name}"
    write(url, 5, 9)
    assert_holds_its_draws(write(url, overwrite=True))
