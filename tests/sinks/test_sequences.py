import pytest
import sequences

from support import ROOT, python


@pytest.mark.parametrize(
    ("locks", "count", "steps", "seed"),
    [
        (False, 2, 15, 3),
        *(pytest.param(locks, 6, 30, 12, marks=pytest.mark.slow) for locks in (False, True)),
    ],
)
def test_after_any_sequence_each_committed_draw_is_exact_or_an_error(
    sink, locks, count, steps, seed
):
    sequences.seen.clear()
    sequences.run(sink, locks=locks, sequences=count, steps=steps, seed=seed)
    assert sequences.seen.total() > 10 * count


@pytest.mark.slow
def test_the_same_holds_on_a_sink_with_no_checksums_of_its_own():
    sequences.seen.clear()
    sequences.run("bare", locks=True, sequences=12, steps=30, seed=12)
    assert any(step.endswith("an error") for step in sequences.seen)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["zarr", "tensorstore", "hdf5", "bare"])
def test_no_changed_byte_gives_a_wrong_value(name):
    code = "import json, sys, every_byte; print(json.dumps(every_byte.sweep(sys.argv[1], 250)))"
    outcomes = python(code, name, cwd=ROOT / "tests/sinks")
    assert outcomes.keys() == {"bytes", "error", "stored value"}
