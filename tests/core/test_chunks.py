import math

from hypothesis import given, settings
from hypothesis import strategies as st

from tracekit import Schema, Variable
from tracekit.format.chunks import WritePattern, plan_writes, smallest_budget
from tracekit.format.layout import lay_out


@settings(max_examples=300)
@given(
    shapes=st.lists(st.lists(st.integers(0, 700), max_size=3), min_size=1, max_size=5),
    chains=st.integers(1, 300),
    draws=st.integers(1, 10**7),
    spare=st.one_of(st.integers(0, 2**22), st.integers(0, 2**33)),
    together=st.booleans(),
)
def test_every_plan_fits_its_budget(shapes, chains, draws, spare, together):
    variables = [Variable(f"v{i}", shape) for i, shape in enumerate(shapes)]
    schema = Schema(chains=chains, draws=draws, variables=variables)
    pattern = WritePattern(chains, chains if together else 1)
    budget = smallest_budget(schema, pattern) + spare
    plan = plan_writes(schema, budget, pattern)
    arrays = lay_out(schema, plan).layout.arrays
    assert plan.queue_bytes + 3 * plan.shard_bytes <= budget
    for array in arrays:
        assert math.prod(array.shards) * 8 <= plan.shard_bytes
        assert all(s % c == 0 for s, c in zip(array.shards, array.chunks, strict=True))
    row = sum(a.shards[1] * math.prod(a.shape[2:]) * 8 for a in arrays if a.role == "draws")
    assert pattern.lockstep * row <= plan.queue_bytes
