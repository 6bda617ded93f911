"""Real kills and real full disks, on every sink."""

import shutil

import pytest
import xarray as xr

import tracekit
from support import SINKS, assert_holds_its_draws, python, python_on_small_disk


def test_kills_at_random_moments_lose_no_committed_draw(store, sink):
    """Each writer is forked from a process that has done its imports, but started no thread."""
    kills = 4  # The conformance suite tries every crash point. These are real ones.
    promises = python(
        """
        import json, os, random, signal, sys, time, tracekit
        import tracekit_hdf5.sink, tracekit_zarr.sink, tracekit_tensorstore.sink
        from support import draws, schema

        store, sink, kills = sys.argv[1:]
        moments, promises = random.Random(0), []
        for attempt in range(int(kills)):
            ours, theirs = os.pipe()
            if (child := os.fork()) == 0:
                target, plan = store.replace("run.", f"{attempt}."), schema(2, 7000, 1000)
                with tracekit.TraceWriter(target, plan, sink, "2MiB") as writer:
                    for start in range(0, 7000, 7):
                        for chain in (0, 1):
                            writer.append(**draws(chain, start, start + 7, 1000))
                        writer.flush()
                        os.write(theirs, b"+")
                os._exit(0)
            os.close(theirs)
            with open(ours, "rb") as commits:
                assert commits.read(1)
                time.sleep(moments.random() / 10)
                os.kill(child, signal.SIGKILL)
                assert os.waitpid(child, 0)[1] == signal.SIGKILL
                promises.append(7 + 7 * len(commits.read()))
        print(json.dumps(promises))
        """,
        store,
        sink,
        kills,
    )
    assert len(promises) == kills
    for attempt, promised in enumerate(promises):
        target = store.with_stem(str(attempt))
        with tracekit.open(target, sink) as trace:
            assert trace.status == "running"
            assert promised <= trace.draws <= promised + 7
            assert_holds_its_draws(trace, 1000)
        engine = "h5netcdf" if sink == "hdf5" else "zarr"
        try:
            with xr.open_dataset(target, group="sample_stats", engine=engine) as plain:
                lp = plain["lp"][0].values
        except ValueError:  # In HDF5, the kill came between the lengths of two datasets.
            assert sink == "hdf5"
            continue
        assert lp.tolist() == list(range(len(lp)))
        assert promised <= len(lp) <= promised + 7
        assert sink == "hdf5" or len(lp) == trace.draws
    shutil.rmtree(store.parent)


@pytest.mark.parametrize("attempts", [5, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_full_disks_lose_no_committed_draw(tmp_path, sink, attempts):
    """The disk is a small tmpfs, which another file fills up during the run."""
    outcomes = python_on_small_disk(
        tmp_path,
        "size=8m",
        """
        import json, os, random, shutil, sys, tracekit
        from support import assert_holds_its_draws, draws, schema

        folder, sink, suffix, attempts = sys.argv[1:]
        chance, outcomes = random.Random(0), []
        for attempt in range(int(attempts)):
            target, promised = f"{folder}/{attempt}/run{suffix}", 0
            crowded_at = 7 * chance.randrange(5)
            try:
                with tracekit.TraceWriter(target, schema(2, 210, 1000), sink, "2MiB") as writer:
                    for start in range(0, 210, 7):
                        if start == crowded_at:
                            left = chance.choice([0, 4096, chance.randrange(10**6)])
                            with open(f"{folder}/{attempt}/other", "wb") as other:
                                other.write(bytes(shutil.disk_usage(folder).free - left))
                        for chain in (0, 1):
                            writer.append(**draws(chain, start, start + 7, 1000))
                        writer.flush()
                        promised = start + 7
            except tracekit.SinkError as error:
                with tracekit.open(target, sink) as trace:
                    assert_holds_its_draws(trace, 1000)
                outcomes.append((str(error), promised, trace.draws))
            shutil.rmtree(f"{folder}/{attempt}")
        print(json.dumps(outcomes))
        """,
        tmp_path,
        sink,
        SINKS[sink],
        attempts,
    )
    assert len(outcomes) == attempts
    for message, promised, opened in outcomes:
        assert "No space left" in message
        assert opened == promised


def test_a_write_that_the_system_refuses_keeps_the_last_commit(target):
    message = python(
        """
        import json, resource, sys, tracekit
        from support import draws, schema

        try:
            with tracekit.TraceWriter(sys.argv[1], schema(1, 100, 2000)) as writer:
                writer.append(**draws(0, 0, 10, 2000))
                writer.flush()
                resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
                writer.append(**draws(0, 10, 100, 2000))
        except tracekit.SinkError as error:
            print(json.dumps(str(error)))
        """,
        target,
    )
    assert "File too large" in message
    trace = tracekit.open(target)
    assert (trace.status, trace.draws) == ("failed", 10)
    assert_holds_its_draws(trace, 2000)
    assert not list(target.rglob("*.partial"))
