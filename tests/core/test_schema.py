import numpy as np
import pandas as pd
import pytest

from tracekit import InputError, Schema, Variable
from tracekit.budget import parse_budget


def make(*variables, **options):
    return Schema(**{"chains": 2, "draws": 5, "variables": variables, **options})


X = Variable("x", (3,), dims=("k",))
LEVELS = pd.MultiIndex.from_product([["a"], [1, 2, 3]], names=["x", "n"])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Variable(""), "name must be"),
        (lambda: Variable("x", (-1,)), "shape of 'x'"),
        (lambda: Variable("x", (2,), dims=("a", "b")), "one name for each axis"),
        (lambda: Variable("x", (2, 2), dims=("a", "a")), "'a' twice"),
        (lambda: Variable("x", (2,), dims=("draw",)), "'draw' cannot be a dimension"),
        (lambda: Variable("x", dtype="U3"), "cannot be stored"),
        (lambda: Variable("x", dtype="bfloat16"), "cannot be stored"),
        (lambda: Variable("x", group="../up"), "cannot be the group"),
        (lambda: Variable("x", group="warmup_posterior"), "cannot be the group"),
        (lambda: make(), "at least one variable"),
        (lambda: make("x"), "list of tracekit.Variable"),
        (lambda: make(X, chains=0), "chains must be"),
        (lambda: make(X, draws=2.5), "draws must be"),
        (lambda: make(X, X), "two variables"),
        (lambda: make(X, Variable("k")), "both a variable and a dimension"),
        (lambda: make(Variable("draw")), "both a variable and a dimension"),
        (lambda: make(X, Variable("y", 4, dims="k")), "length 3 in 'x' but 4 in 'y'"),
        (lambda: make(X, Variable("c", group="posterior", value=1)), "mixes draws"),
        (lambda: make(X, coords={"k": [1, 2]}), "'k' has 2 labels"),
        (lambda: make(X, coords={"k": "abc"}), "'k' cannot be stored"),
        (lambda: make(X, coords={"k": [1, "b", None]}), "'k' cannot be stored"),
        (lambda: make(X, coords={"k": {"a", "b", "c"}}), "no order"),
        (lambda: make(X, coords={"k": np.eye(3)}), "'k' cannot be stored"),
        (lambda: make(X, coords={"k": LEVELS}), "'x' names both a level"),
        (lambda: make(X, coords={"draw": range(5)}), "Leave 'draw' out"),
        (lambda: make(X, attrs={1: 2}), "names must be text"),
    ],
)
def test_a_schema_that_could_not_be_stored_is_refused(build, message):
    with pytest.raises(InputError, match=message):
        build()


def test_size_counts_warmup_and_constants():
    assert make(X, Variable("y", value=np.zeros(7, "int8")), warmup=1).nbytes == 2 * 6 * 24 + 7


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("256MiB", 2**28),
        ("2 GB", 2 * 10**9),
        ("512mib", 2**29),
        ("1.5G", 3 * 2**29),
        (" .5 GiB ", 2**29),
        ("4Gi", 2**32),
        ("1000", 1000),
        ("64 bytes", 64),
        (1e9, 10**9),
        (np.int64(5), 5),
    ],
)
def test_budgets_as_people_type_them(text, size):
    assert parse_budget(text) == size


@pytest.mark.parametrize("text", ["", "lots", "-1GB", "1,5G", "2 GX", 0, True, None, np.inf])
def test_a_budget_that_is_no_size_is_refused(text):
    with pytest.raises(InputError, match="memory_budget"):
        parse_budget(text)
