"""The memory promise, as the peak RSS of whole processes. Sizes are in MiB."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from support import ROOT, last_json, python, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="peaks are read from /proc")


@pytest.fixture
def measure(tmp_path):
    def measure(workload, cached=False, **options):
        target = tmp_path / "stores/run"
        flags = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in options.items()
        ]
        command = [sys.executable, ROOT / "benchmarks/memory.py", workload, target, *flags]
        # Compiling raises the peak, so runs that are compared must all do it, or none.
        environment = os.environ | ({} if cached else {"TRACEKIT_COMPILE_CACHE": "off"})
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        figures = last_json(done)
        figures["files"] = sum(path.is_file() for path in target.parent.rglob("*"))
        shutil.rmtree(target.parent)
        assert figures["status"] == "complete"
        # Compiling peaks above sampling, so the overall peak alone would let growth hide.
        return figures | {"sampling": max(figures["peak_by_chain"])}

    return measure


@pytest.mark.slow
def test_a_writer_into_a_slow_sink_stays_within_a_small_budget(measure):
    run = measure("writer", draws=100, budget="16MiB", throttle=150)
    assert run["trace"] > 20 * 16
    assert run["sampling"] - run["at_start"] <= 16


@pytest.mark.slow
def test_a_run_far_larger_than_its_budget_stays_within_it(measure):
    # The floor's own sampling takes about 16 MiB: threads, and code used for the first time.
    floor, run = (measure("outer", draws=n, budget="32MiB", cached=True) for n in (2, 200))
    assert run["trace"] > 15 * 32
    assert run["sampling"] - run["at_start"] <= floor["sampling"] - floor["at_start"] + 32


@pytest.mark.slow
def test_a_writer_fed_4_gb_at_full_speed(measure):
    floor, tenth, run = (measure("writer", draws=n, budget="128MiB") for n in (2, 100, 1000))
    assert run["trace"] * 2**20 >= 4e9
    assert run["peak"] <= floor["peak"] + 128
    assert run["sampling"] - run["at_start"] <= 128
    assert run["peak"] <= 1.05 * tenth["peak"]


@pytest.mark.slow
@pytest.mark.parametrize(("sink", "draws"), [("zarr", 100), ("tensorstore", 40), ("hdf5", 40)])
def test_outer_is_flat_over_ten_times_the_draws(measure, sink, draws):
    """Compiling peaks above sampling, and by a different amount each time, so it is done first."""
    counts = 2, draws, 10 * draws
    first, short, long = (measure("outer", draws=n, sink=sink, cached=True) for n in counts)
    assert long["trace"] > 27 * draws
    assert max(first["peak"], long["peak"]) <= 600
    assert long["peak"] == pytest.approx(short["peak"], rel=0.05)


@pytest.mark.slow
def test_flood_into_a_sink_at_a_tenth_of_the_samplers_speed(measure):
    options = {"chains": 2, "warmup": 50, "budget": "64MiB"}
    free = measure("flood", draws=60, discard=True, cached=True, **options)
    floor = measure("flood", draws=2, **options)
    run = measure(
        "flood", draws=60, throttle=free["trace"] / free["sampling_seconds"] / 10, **options
    )
    assert run["peak"] <= floor["peak"] + 64
    assert run["sampling"] - run["at_start"] <= 64


@pytest.mark.slow
@pytest.mark.parametrize(("workload", "draws"), [("irt", 40), ("wide", 10)])
def test_nothing_grows_from_chain_to_chain(measure, workload, draws):
    """With no timed commit, which would hold a second state in whichever chain it fell."""
    options = {"chain_method": "sequential", "warmup": 20, "max_tree_depth": 2}
    run = measure(workload, chains=8, draws=draws, commit_interval=3600, **options)
    device, host = run["device_by_chain"], run["peak_by_chain"]
    assert len(device) == 8
    assert 0 < max(device) <= 1.001 * device[0]
    assert max(host[4:]) <= 1.05 * max(host[:4])
    assert run["sampling"] - run["at_start"] <= 256


@pytest.mark.slow
def test_1024_vectorized_chains_of_1000_parameters_fit_in_1_gib(measure):
    """The floor is not counted at all: this is the growth from before the chains start."""
    options = {"chains": 1024, "chain_method": "vectorized", "warmup": 10, "max_tree_depth": 1}
    run = measure("thousand", draws=135, budget="1GiB", adaptation="fisher", **options)
    assert run["trace"] > 1024
    assert run["sampling"] - run["at_start"] <= 1024
    assert run["trace"] / run["files"] > 1


@pytest.mark.slow
def test_warmup_keeps_no_record_of_its_steps(measure):
    options = {"chains": 1, "draws": 10, "max_tree_depth": 5, "one_core": True}
    short, long = (measure("plain", warmup=n, **options) for n in (100, 1000))
    assert long["peak"] <= 1.05 * short["peak"]
    assert long["sampling"] <= 1.05 * short["sampling"]


@pytest.mark.parametrize(
    "sink", ["zarr", *(pytest.param(s, marks=pytest.mark.slow) for s in ("tensorstore", "hdf5"))]
)
def test_convert_and_verify_stay_within_the_budget(store, sink):
    """From Zarr with the largest shards to `sink`, after a tiny trace has set the floor."""
    sources = [store.with_name(f"{count}.zarr") for count in (1, 400)]
    for source in sources:
        write(source, int(source.stem), 50_000, memory_budget="256MiB")
    floor, peak = python(
        """
        import json, sys, memory, tracekit
        copy, sink, *sources = sys.argv[1:]
        peaks = []
        for source in sources:
            tracekit.convert(source, copy, sink, memory_budget="32MiB", overwrite=True)
            tracekit.verify(copy, sink, memory_budget="32MiB")
            peaks.append(memory.peak())
        print(json.dumps(peaks))
        """,
        store,
        sink,
        *sources,
    )
    shutil.rmtree(store.parent)
    assert peak <= floor + 32


@pytest.mark.slow
def test_the_tenth_extension_needs_no_more_memory_than_the_first(measure):
    """On one core: with two, the live buffers depend on whether the chains happen to overlap."""
    options = {"chains": 2, "cached": True, "one_core": True}
    measure("small", **options)  # so that every batch finds its programs compiled
    run = measure("small", batches=11, **options)
    assert run["draws"] == 11_000
    _, first, *_, tenth = run["peak_by_chain"]
    assert tenth <= 1.05 * first
    assert run["device_by_chain"][-1] <= run["device_by_chain"][1]


@pytest.mark.slow
def test_over_30_runs_in_one_process_memory_and_compiling_level_off(target):
    peaks, compiled = python(
        """
        import json, sys, jax, memory, tracekit, workloads

        events, peaks, compiled = [], [], []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        for seed in range(30):
            with (stretch := memory.Stretches()):
                options = {"seed": seed, "warmup": 100, "draws": 100, "chains": 2}
                tracekit.sample(workloads.small, sys.argv[1], overwrite=True, **options)
            peaks += stretch.peaks
            asked, found = (sum(e.endswith(n) for e in events) for n in ("use_cache", "cache_hits"))
            compiled.append((asked, asked - found))
        print(json.dumps([peaks, compiled]))
        """,
        target,
    )
    assert max(peaks[20:]) <= 1.05 * max(peaks[1:10])
    assert compiled[0][0] > 0
    assert compiled[-1][1] == compiled[0][1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chains", "count", "width", "lockstep", "sink"),
    [(4096, 1000, 10, True, "zarr"), (4096, 80, 10, False, "hdf5"), (2, 10**6, 30, False, "zarr")],
)
def test_the_checksums_of_many_chains_or_draws_fit_the_budget(
    tmp_path, chains, count, width, lockstep, sink
):
    """It writes, commits now and then, and verifies. The floor has a single block of draws."""
    code = """
        import json, sys, numpy as np, tracekit

        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024

        target, (chains, count, width, lockstep, sink) = sys.argv[1], json.loads(sys.argv[2])
        block, peaks = np.ones((chains, max(2000 // chains, 2), width)), []
        for draws in (block.shape[1], count):
            variables = [tracekit.Variable("x", width)]
            plan = tracekit.Schema(chains=chains, draws=draws, variables=variables)
            options = {"lockstep": lockstep, "memory_budget": "16MiB"}
            with tracekit.TraceWriter(f"{target}/{draws}", plan, sink, **options) as writer:
                for done in range(0, draws, block.shape[1]):
                    writer.append(posterior={"x": block})
                    if done % (count // 20) == 0:
                        writer.flush()
            tracekit.verify(writer.finalize(), memory_budget="16MiB", progress=False)
            peaks.append(peak())
        print(json.dumps(peaks))
        """
    floor, peak = python(code, tmp_path, json.dumps([chains, count, width, lockstep, sink]))
    shutil.rmtree(tmp_path)
    assert peak <= floor + 16
