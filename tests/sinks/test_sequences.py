import pytest
import sequences


@pytest.mark.parametrize(
    ("locks", "count", "steps", "seed"),
    [
        (False, 2, 15, 3),
        *(pytest.param(locks, 12, 30, 12, marks=pytest.mark.slow) for locks in (False, True)),
    ],
)
def test_after_any_sequence_each_committed_draw_is_exact_or_an_error(
    sink, locks, count, steps, seed
):
    sequences.seen.clear()
    sequences.run(sink, locks=locks, sequences=count, steps=steps, seed=seed)
    assert sequences.seen.total() > 10 * count
