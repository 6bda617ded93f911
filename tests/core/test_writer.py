import errno
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracekit
from support import (
    assert_holds_its_draws,
    committed,
    draws,
    holds_draws,
    python,
    schema,
    snapshot,
    spy_sink,
    wait_until,
    write,
)
from tracekit import InputError, Schema, TraceWriter, Variable

WIDTH = 12_500  # 100 kB a draw


@given(
    st.lists(st.tuples(st.sampled_from([0, 1, None, "flush"]), st.integers(0, 12)), max_size=10),
    st.sampled_from(["2MiB", "4MiB", "64MiB"]),
    st.sampled_from([1, WIDTH]),
)
def test_any_order_of_appends_stores_each_draw_in_its_place(tmp_path_factory, steps, budget, width):
    target, counts = tmp_path_factory.mktemp("w") / "run.zarr", [0, 0]
    with TraceWriter(target, schema(2, 120, width), memory_budget=budget) as writer:
        for chain, count in steps:
            if chain == "flush":
                writer.flush()
                assert committed(target) == tuple(counts)
                continue
            chains = [0, 1] if chain is None else [chain]
            each = [draws(c, counts[c], counts[c] + count, width) for c in chains]
            if chain is None:
                writer.append(
                    posterior={"x": np.stack([one["posterior"]["x"] for one in each])},
                    sample_stats={"lp": np.stack([one["sample_stats"]["lp"] for one in each])},
                )
            else:
                writer.append(**each[0])
            counts = [n + count * (c in chains) for c, n in enumerate(counts)]
    trace = tracekit.open(target)
    assert trace.chain_draws == tuple(counts)
    assert_holds_its_draws(trace, width)


@pytest.mark.parametrize("shape", [(), (0,), (2, 3), (2, 0, 1)])
def test_every_dtype_keeps_its_bits(target, shape):
    rng = np.random.default_rng(0)
    values = {"bool": rng.random((1, 4, *shape)) < 0.5}
    for name in ("i1", "i2", "i4", "i8", "u1", "u8", "f2", "f4", "f8", "c8", "c16"):
        size = 4 * int(np.prod(shape)) * np.dtype(name).itemsize
        values[name] = np.frombuffer(rng.bytes(size), name).reshape(1, 4, *shape)
    variables = [Variable(name, shape, array.dtype) for name, array in values.items()]
    with TraceWriter(target, Schema(chains=1, draws=4, variables=variables)) as writer:
        writer.append(posterior=values)
    posterior = tracekit.open(target).posterior
    for name, array in values.items():
        assert posterior[name].dtype == array.dtype
        assert posterior[name].values.tobytes() == array.tobytes()


def test_the_caller_may_reuse_its_array(target):
    block = draws(0, 0, 1)
    with TraceWriter(target, schema(1, 5)) as writer:
        for i in range(5):
            for group in ("posterior", "sample_stats"):
                for name, array in block[group].items():
                    array[:] = draws(0, i, i + 1)[group][name]
            writer.append(**block)
    assert writer.finalize().draws == 5
    assert_holds_its_draws(writer.finalize())


def test_warmup_goes_to_its_own_groups_and_finalize_reads_nothing(target):
    reads = []
    trace = write(target, warmup=4, sink=spy_sink(read=lambda *a: reads.append(a)))
    assert (reads, trace.status, trace.draws) == ([], "complete", 20)
    np.testing.assert_array_equal(trace["warmup_sample_stats"]["lp"][0], [-4, -3, -2, -1])
    assert_holds_its_draws(trace)


def test_only_commits_are_visible(target):
    with TraceWriter(target, schema(1, 200, WIDTH), memory_budget="4MiB") as writer:
        writer.append(**draws(0, 0, 7, WIDTH))
        writer.flush()
        writer.append(**draws(0, 7, 150, WIDTH))  # so most of it is on disk by now
        trace = tracekit.open(target)
        assert (trace.status, trace.draws) == ("running", 7)
    assert (tracekit.open(target).status, tracekit.open(target).draws) == ("stopped", 150)
    assert trace.posterior.sizes["draw"] == 7


def test_an_idle_producer_still_gets_its_commits(target):
    with TraceWriter(target, schema(1), commit_interval=0.05) as writer:
        for i in range(3):
            writer.append(**draws(0, i, i + 1))
            assert wait_until(lambda i=i: committed(target) == (i + 1,))


class Gate:
    """A sink that stores no draws until it is opened."""

    def __init__(self):
        self.open = threading.Event()
        self.sink = spy_sink(append=lambda block: holds_draws(block) and self.open.wait(120))


def test_a_full_queue_times_out_and_takes_nothing(target):
    gate, taken = Gate(), 0
    with TraceWriter(target, schema(1, 300, WIDTH), gate.sink, "8MiB") as writer:
        with pytest.raises(tracekit.BackpressureTimeout):  # noqa: PT012
            while True:
                writer.append(**draws(0, taken, taken + 3, WIDTH), timeout=0.05)
                taken += 3
        assert 0 < taken * WIDTH * 8 <= 8 * 2**20
        gate.open.set()
        writer.append(**draws(0, taken, 300, WIDTH))
    assert writer.finalize().status == "complete"
    assert_holds_its_draws(writer.finalize(), WIDTH)


def test_a_full_queue_blocks_until_the_sink_moves(target):
    gate = Gate()
    with TraceWriter(target, schema(1, 300, WIDTH), gate.sink, "8MiB") as writer:
        producer = threading.Thread(target=writer.append, kwargs=draws(0, 0, 300, WIDTH))
        producer.start()
        time.sleep(0.5)
        blocked = producer.is_alive()
        gate.open.set()
        producer.join()
    assert blocked
    assert writer.finalize().draws == 300


def test_a_block_beyond_the_budget_cannot_have_a_timeout(target):
    with TraceWriter(target, schema(1, 300, WIDTH), memory_budget="8MiB") as writer:
        with pytest.raises(InputError, match="fewer draws"):
            writer.append(**draws(0, 0, 300, WIDTH), timeout=10)
        assert writer.finalize().draws == 0


def test_threads_may_append_to_their_own_chains(target):
    def feed(chain):
        for i in range(0, 60, 3):
            writer.append(**draws(chain, i, i + 3, WIDTH))

    with TraceWriter(target, schema(4, 60, WIDTH), memory_budget="4MiB") as writer:
        threads = [threading.Thread(target=feed, args=(chain,)) for chain in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert writer.finalize().draws == 60
    assert_holds_its_draws(writer.finalize(), WIDTH)


@pytest.mark.parametrize("method", ["append", "commit"])
def test_a_write_error_surfaces_with_its_cause_and_keeps_the_last_commit(target, method):
    broken, cause = threading.Event(), OSError(errno.ENOSPC, "No space left on device")

    def fail(_):
        if broken.is_set():
            raise cause

    writer = TraceWriter(target, schema(1), spy_sink(**{method: fail}))
    writer.append(**draws(0, 0, 5))
    writer.flush()
    broken.set()
    writer.append(**draws(0, 5, 9))
    for call in (writer.flush, lambda: writer.append(**draws(0, 9, 10)), writer.finalize):
        with pytest.raises(tracekit.SinkError, match=r"No space left.* 5 draws") as caught:
            call()
        assert caught.value.__cause__ is cause
    trace = tracekit.open(target)
    assert (trace.status, trace.draws) == ("failed", 5)
    assert_holds_its_draws(trace)


def test_a_write_error_wakes_a_blocked_producer(target):
    def fail(block):
        if holds_draws(block):
            time.sleep(0.2)
            raise OSError("gone")

    writer = TraceWriter(target, schema(1, 300, WIDTH), spy_sink(append=fail), "4MiB")
    with pytest.raises(tracekit.SinkError, match="gone"):
        writer.append(**draws(0, 0, 300, WIDTH))


@pytest.mark.parametrize(
    ("error", "status"), [(KeyError, "failed"), (KeyboardInterrupt, "stopped")]
)
def test_an_exception_in_the_sampler_keeps_what_was_appended(target, error, status):
    with pytest.raises(error), TraceWriter(target, schema(1)) as writer:  # noqa: PT012
        writer.append(**draws(0, 0, 6))
        raise error
    trace = tracekit.open(target)
    assert (trace.status, trace.draws) == (status, 6)
    assert_holds_its_draws(trace)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"chain": 2}, "chain must be"),
        ({"chain": None}, "pass chain=i"),
        ({"warmup": True}, "no room for warmup"),
        ({"timeout": -1}, "timeout must be"),
        ({"sample_stats": None}, "lacks 'lp'"),
        ({"postrior": {"x": 1}}, "Did you mean 'posterior'"),
        ({"sample_stats": {"lpp": np.zeros(2)}}, "Did you mean 'lp'"),
        ({"posterior": {"x": np.zeros((2, 4))}}, r"\(2, 4\), not \(draws, 3\)"),
        ({"posterior": {"x": np.zeros((3, 3))}}, "3 draws but 'lp' has 2"),
        ({"posterior": {"x": [[1, 2, 3], [1]]}}, "not an array"),
        ({"posterior": {"x": np.zeros((2, 3), complex)}}, "cannot hold"),
        (draws(0, 0, 21), "21 more do not fit"),
    ],
)
def test_a_bad_block_is_refused_whole_and_the_writer_goes_on(target, change, message):
    with TraceWriter(target, schema()) as writer:
        with pytest.raises(InputError, match=message):
            writer.append(**draws(0, 0, 2) | change)
        writer.append(**draws(0, 0, 2))
    assert writer.finalize().chain_draws == (2, 0)


def test_integers_are_narrowed_only_if_they_fit(target):
    plan = Schema(chains=1, draws=2, variables=[Variable("n", dtype="int8")])
    with TraceWriter(target, plan) as writer:
        for values in ([1, 300], [0.5, 1.0]):
            with pytest.raises(InputError, match="cannot hold"):
                writer.append(posterior={"n": values}, chain=0)
        writer.append(posterior={"n": [-128, 127]}, chain=0)
    assert writer.finalize().posterior["n"].values.tolist() == [[-128, 127]]


def test_a_finalized_writer_takes_no_more(target):
    with TraceWriter(target, schema()) as writer:
        pass
    before = snapshot(target)
    with pytest.raises(InputError, match="finalized"):
        writer.append(**draws(0, 0, 1))
    assert writer.finalize().draws == 0
    assert snapshot(target) == before


def test_a_budget_that_cannot_be_met_names_the_smallest_that_can(target):
    with pytest.raises(tracekit.BudgetError, match="smallest that works is 10MiB") as caught:
        write(target, 3, 10**6, memory_budget="9MiB")
    assert not target.exists()
    assert_holds_its_draws(write(target, 3, 10**6, memory_budget=caught.value.smallest), 10**6)


def test_one_scalar_for_100_000_draws_writes_each_value_once_into_few_files(target):
    written = []
    sink = spy_sink(
        append=lambda b: written.extend(p.values.size for p in b if p.array.name == "x")
    )
    with TraceWriter(target, schema(4, 100_000, 1), sink) as writer:
        for start in range(0, 100_000, 500):
            for chain in range(4):
                writer.append(**draws(chain, start, start + 500, 1))
    assert sum(written) == 400_000
    assert len(set(written)) == 1  # the last block is the same work as the first
    assert len(snapshot(target)) < 40


@pytest.mark.slow
def test_ctrl_c_at_any_moment_of_appending_leaves_the_writer_usable(target):
    """PyMC catches it and goes on, so no lock may be left taken and no draw half stored."""
    interrupts = python(
        """
        import faulthandler, random, signal, sys, support, tracekit

        faulthandler.dump_traceback_later(100, exit=True)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        moments, interrupts = random.Random(0), 0
        with tracekit.TraceWriter(sys.argv[1], support.schema(1, 20_000), None, "2MiB") as w:
            for buffers in w._queue.buffers.values():
                buffers._heights = dict.fromkeys(buffers._heights, 50)
            while (at := w.chain_draws[0]) < 20_000:
                given = support.draws(0, at, at + 1)
                try:
                    signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-6, 2e-4))
                    w.append(**given)
                    signal.setitimer(signal.ITIMER_REAL, 0)
                    signal.getsignal(signal.SIGALRM)  # a call, at which a late one is raised
                except KeyboardInterrupt:
                    interrupts += 1
            w.flush()
        print(interrupts)
        """,
        target,
    )
    assert interrupts > 100
    assert_holds_its_draws(tracekit.open(target))
