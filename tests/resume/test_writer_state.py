"""Samplers that use `TraceWriter` directly."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tracekit
from support import assert_holds_its_draws, draws, python, schema, snapshot, write
from tracekit import TraceWriter
from tracekit.format.state import decode_state, encode_state

DTYPES = arrays.floating_dtypes() | arrays.integer_dtypes() | arrays.boolean_dtypes()
STATES = st.recursive(
    st.none()
    | st.integers()
    | st.floats()
    | st.text()
    | arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0)),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@given(STATES)
def test_any_state_comes_back(state):
    np.testing.assert_equal(decode_state(np.concatenate(encode_state(state))), state)


@pytest.mark.filterwarnings("ignore:.*are taken back")
def test_a_state_that_grows_is_kept_and_later_draws_are_taken_back(store, sink):
    for start, size in ((0, 1), (5, 300_000), (10, 2)):
        with TraceWriter(store, schema(1), sink, resume=True) as writer:
            assert writer.chain_draws == (start,)
            assert (writer.state or {"at": 0})["at"] == start
            assert not start or writer.state["ones"].all()
            writer.append(**draws(0, start, start + 5))
            writer.flush(state={"at": start + 5, "ones": np.ones(size)})
            writer.append(**draws(0, 100, 102))
    with TraceWriter(store, schema(1, 30), sink, resume=True) as writer:
        writer.append(**draws(0, 15, 30))
    assert writer.finalize().status == "complete"
    assert_holds_its_draws(writer.finalize())


def test_without_a_state_it_goes_on_from_the_last_commit_under_a_smaller_budget(target):
    with TraceWriter(target, schema(2, 60, 20_000), memory_budget="128MiB") as writer:
        writer.append(**draws(0, 0, 9, 20_000))
    with pytest.raises(tracekit.BudgetError, match="in shards of") as caught:
        TraceWriter(target, schema(2, 60, 20_000), memory_budget="2MiB", resume=True)
    options = {"memory_budget": caught.value.smallest, "resume": True}
    with TraceWriter(target, schema(2, 60, 20_000), **options) as writer:
        assert (writer.state, writer.chain_draws) == (None, (9, 0))
        for chain, start in enumerate(writer.chain_draws):
            writer.append(**draws(chain, start, 60, 20_000))
            assert writer._queue.bytes_held <= writer._queue._plan.queue_bytes
    assert_holds_its_draws(writer.finalize(), 20_000)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (schema(width=4), r"'x' in posterior was float64 \(chain=2, draw, k=3\)"),
        (schema(draws=5), "it has 20 draws"),
        (schema(warmup=3), "only one of the two has 'warmup_posterior'"),
    ],
)
def test_another_schema_is_refused(store, sink, other, message):
    write(store, sink=sink)
    before = snapshot(store.parent)
    with pytest.raises(tracekit.ResumeError, match=message):
        TraceWriter(store, other, sink, resume=True)
    assert snapshot(store.parent) == before


def test_a_state_that_cannot_be_stored_costs_no_draw(target):
    with TraceWriter(target, schema(1)) as writer:
        writer.append(**draws(0, 0, 20))
        with pytest.raises(tracekit.InputError, match=r"Generator.*bit_generator\.state"):
            writer.flush(state={"rng": np.random.default_rng()})
    assert writer.finalize().draws == 20


def test_a_copy_of_a_run_that_has_gone_on_has_no_stale_state(target):
    with TraceWriter(target, schema(1)) as writer:
        writer.flush(state=1)
        earlier = tracekit.open(target)
        writer.flush(state=2)
        writer.flush(state=3)
    with pytest.warns(tracekit.TracekitWarning, match="cannot be resumed"):
        tracekit.convert(earlier, target.with_suffix(".nc"), progress=False)
    with pytest.raises(tracekit.ResumeError, match="no checkpoint"):
        TraceWriter(target.with_suffix(".nc"), schema(1), resume=True)


@pytest.mark.slow
def test_a_kill_before_any_write_of_creating_extending_or_finalizing_is_resumed(store, sink):
    """A random walk of 4 draws, then 8. It is forked at each step in turn, and dies there."""
    steps = python(
        """
        import itertools, os, signal, sys, numpy as np, tensorstore, tracekit
        import tracekit_hdf5.sink, tracekit_zarr.sink

        def walk(target, draws):
            plan = tracekit.Schema(chains=1, draws=draws, variables=[tracekit.Variable("x")])
            with tracekit.TraceWriter(target, plan, sys.argv[2], resume=True) as writer:
                rng = np.random.default_rng(0)
                rng.bit_generator.state = writer.state or rng.bit_generator.state
                for _ in range(writer.chain_draws[0], draws, 2):
                    writer.append(posterior={"x": rng.random(2)}, chain=0)
                    writer.flush(state=rng.bit_generator.state)

        def fork(target, step, lengths):
            if (child := os.fork()) == 0:
                calls = itertools.count()
                for name in ("replace", "pwrite"):
                    def dying(*arguments, usual=getattr(os, name)):
                        if next(calls) == step:
                            os.kill(os.getpid(), signal.SIGKILL)
                        return usual(*arguments)
                    setattr(os, name, dying)
                for draws in lengths:
                    walk(target, draws)
                os._exit(0)
            return os.waitpid(child, 0)[1]

        for step in itertools.count():
            target = sys.argv[1].replace("run.", f"{step}.")
            status = fork(target, step, (4, 8))
            assert status in (0, signal.SIGKILL) and fork(target, -1, (8,)) == 0
            if status == 0:
                break
        print(step)
        """,
        store,
        sink,
    )
    assert steps > 15
    for step in range(steps):
        with tracekit.open(store.with_stem(str(step))) as trace:
            assert (
                trace.posterior["x"].values[0].tolist()
                == np.random.default_rng(0).random(8).tolist()
            )
