"""What several test modules share."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import time
import unittest
from pathlib import Path

import numpy as np

import tracekit
from tracekit.executors.interface import LocalExecutor
from tracekit.format.chunks import WritePattern, plan_writes
from tracekit.trace import view_of
from tracekit.write.addition import adding_to

ROOT = Path(__file__).parents[1]
SINKS = {"zarr": ".zarr", "tensorstore": ".zarr", "hdf5": ".nc"}


def environment(**variables):
    """Return the environment for a child process that can import whatever the tests can."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), **variables}


def python(code, *arguments, under=(), **options):
    """Run code in a fresh interpreter, and return the JSON that it prints last."""
    command = [*under, sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    options.setdefault("env", environment())
    return last_json(subprocess.run(command, capture_output=True, text=True, **options))


def python_on_small_disk(folder, options, code, *arguments):
    """Call `python` in a process that sees a tmpfs with these mount options at `folder`."""
    script = 'mount -t tmpfs -o "$1" tmpfs "$2" && shift 2 && exec "$@"'
    unshare = ["unshare", "--user", "--map-root-user", "--mount"]
    under = [*unshare, "sh", "-c", script, "sh", options, folder]
    if not shutil.which("unshare") or subprocess.run([*under, "true"]).returncode:
        raise unittest.SkipTest("this system does not let a test mount a file system")
    return python(code, *arguments, under=under)


def blocks_of(page, language):
    """Return a Markdown page's blocks of code in one language."""
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def write_adapter_files(folder):
    """Write the files that docs/adapters.md shows. Each block of code names its file first."""
    page = ROOT / "docs/adapters.md"
    for block in blocks_of(page, "python") + blocks_of(page, "toml"):
        with open(folder / block.splitlines()[0].removeprefix("# "), "a") as file:
            file.write(block)


def last_json(done):
    """Assert that a process succeeded, and return the JSON on its last line of output."""
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def wait_until(condition, seconds=120):
    """Return the value of `condition()` as soon as it is true."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return result


def kill_once(condition, *command, number=signal.SIGKILL, **options):
    """Signal a command and its children once `condition()` holds, and return what it printed."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    options = {"env": environment(), "stdout": subprocess.PIPE, "text": True, **options}
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            wait_until(lambda: process.poll() is not None or condition())
            assert process.poll() is None, "it ended too soon"
            os.killpg(process.pid, number)
            return process.communicate(timeout=120)[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def committed(target, **options):
    """Return the number of draws in each chain of a trace that may not exist yet."""
    try:
        return tracekit.open(target, **options).chain_draws
    except tracekit.TargetError:
        return (0,)


def spy_sink(**hooks):
    """Return a Zarr sink that calls `hooks[method](*arguments)` before each such method."""
    info = tracekit.sinks()["zarr"].info

    class Spy:
        def __init__(self, *arguments):
            self._sink = info.open(*arguments)

        def __getattr__(self, name):
            def method(*arguments):
                hooks.get(name, lambda *_: None)(*arguments)
                return getattr(self._sink, name)(*arguments)

            return method

    return dataclasses.replace(info, open=Spy)


def holds_draws(block):
    """Return whether a block has any draws, and not only coordinates, data or state."""
    return any(piece.array.role == "draws" for piece in block)


def schema(chains=2, draws=20, width=3, **options):
    """Return the schema that `draws` makes values for."""
    variables = [
        tracekit.Variable("x", (width,), dims=("k",)),
        tracekit.Variable("lp", group="sample_stats"),
    ]
    return tracekit.Schema(chains=chains, draws=draws, variables=variables, **options)


def draws(chain, start, stop, width=3):
    """Return arguments for `append`, in which each value encodes its chain and its draw."""
    lp = chain * 1e6 + np.arange(start, stop)
    x = lp[:, None] + np.arange(width) / width
    return {"posterior": {"x": x}, "sample_stats": {"lp": lp}, "chain": chain}


def assert_holds_its_draws(trace, width=3):
    """Assert that every committed draw has the values that `draws` gives it."""
    for chain, count in enumerate(trace.chain_draws):
        view, expected = trace.select_chains([chain]), draws(chain, 0, count, width)
        np.testing.assert_array_equal(view.posterior["x"][0], expected["posterior"]["x"])
        np.testing.assert_array_equal(view.sample_stats["lp"][0], expected["sample_stats"]["lp"])


def write(target, count=20, width=3, chains=2, warmup=0, **options):
    """Write a finished trace of the values that `draws` makes, and return it."""
    plan = schema(chains, count, width, warmup=warmup)
    with tracekit.TraceWriter(target, plan, **options) as writer:
        for chain in range(chains):
            if warmup:
                writer.append(**draws(chain, -warmup, 0, width), warmup=True)
            writer.append(**draws(chain, 0, count, width))
    return writer.finalize()


def assert_same_bits(one, another):
    """Assert that every variable of the Dataset `one` is bitwise identical in `another`."""
    assert one.data_vars
    for name, variable in one.data_vars.items():
        assert variable.dtype == another[name].dtype, name
        assert variable.shape == another[name].shape, name
        assert variable.values.tobytes() == another[name].values.tobytes(), name


def assert_matches_reference(trace, posterior):
    """Assert that the means are within 4.5 Monte Carlo errors of a reference posterior's."""
    path = Path(os.environ["TRACEKIT_REFERENCE_POSTERIORS"], f"{posterior}.reference.json")
    for name, truth in json.loads(path.read_text()).items():
        found = tracekit.summary(trace, name)
        errors = np.hypot(found["mcse_mean"], truth["mcse_mean"])
        assert (abs(found["mean"] - truth["mean"]) < 4.5 * errors).all(), name
        assert (found["mcse_mean"] < 0.1 * np.array(truth["sd"])).all(), name
        np.testing.assert_allclose(found["sd"], truth["sd"], rtol=0.15)


def snapshot(folder):
    """Return the bytes of every file under a folder, by path."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def store_arrays(target, posterior, coords=None, dims=None, attrs=None, **options):
    """Store arrays that lead with (chain, draw) as a trace. `groups` and `constants` add more."""
    groups = {"posterior": posterior, **options.pop("groups", {})}
    variables = [
        tracekit.Variable(name, v.shape[2:], v.dtype, (dims or {}).get(name), group)
        for group, values in groups.items()
        for name, v in values.items()
    ]
    variables += [
        tracekit.Variable(name, dims=(dims or {}).get(name), value=value)
        for name, value in options.pop("constants", {}).items()
    ]
    chains, count = next(iter(posterior.values())).shape[:2]
    plan = tracekit.Schema(
        chains=chains, draws=count, variables=variables, coords=coords, attrs=attrs
    )
    with tracekit.TraceWriter(target, plan, **options) as writer:
        writer.append(**groups)
    return writer.finalize()


def settle(writer):
    """Wait until a writer's full buffers are in its sink, and raise if it has failed."""
    wait_until(lambda: not writer._queue._sealed)
    writer._queue.call(lambda session: None)


def kill(writer):
    """Leave a writer's trace as its last commit has it, and free its lock."""
    writer._queue.abandon()
    writer._queue.wait_until_closed()


def damage(store, value, *, delete=False):
    """Change a bit of each stored copy of a float64, or lose its chunk. Return whether any was."""
    pattern, found = np.float64(value).tobytes(), False
    for path in filter(Path.is_file, [store, *store.rglob("*")]):
        if (at := path.read_bytes().find(pattern)) < 0:
            continue
        found = True
        start, size = _chunk_around(path, at) if delete and path == store else (at, 0)
        if delete and path != store:
            path.unlink()
            continue
        with path.open("r+b") as file:
            file.seek(start)
            file.write(bytes(size) or bytes([pattern[0] ^ 1]))
    return found


def _chunk_around(path, offset):
    """Return the start and the size of the chunk of an HDF5 file that holds this byte."""
    import h5py

    chunks = []
    with path.open("rb") as handle, h5py.File(handle) as file:
        for group in (node for node in file.values() if isinstance(node, h5py.Group)):
            for dataset in (dataset for dataset in group.values() if dataset.chunks):
                dataset.id.chunk_iter(lambda chunk: chunks.append((chunk.byte_offset, chunk.size)))
    return next((start, size) for start, size in chunks if start <= offset < start + size)


def add_group(trace, group, by_chain):
    """Add a group as the analyses do, but from a dict of arrays for each chain, with no model."""
    variables = [tracekit.Variable(name, v.shape[1:]) for name, v in by_chain[0].items()]
    plan = tracekit.Schema(chains=trace.chains, draws=max(trace.chain_draws), variables=variables)
    with adding_to(view_of(trace).source) as addition:
        addition.add(
            group,
            plan,
            plan_writes(plan, 2**21, WritePattern(1)),
            lambda chains, _: enumerate(by_chain),
            same_data=True,
            executor=LocalExecutor(),
            advance=lambda _: None,
        )


def add_with_xarray(store, group, dataset, engine="h5netcdf"):
    """Add to a stored trace as its user would."""
    if store.suffix == ".nc":
        dataset.to_netcdf(store, mode="a", group=group, engine=engine)
    else:
        dataset.to_zarr(store, mode="a", group=group)
