"""One changed byte in a heap of text makes the HDF5 library loop for ever, unless it is checked."""

import numpy as np
import pytest
import xarray as xr

import tracekit
from support import python, write

# The size of each heap's first object is changed in turn, so that the next object seems empty.
READ_WITH_EACH_HEAP_DAMAGED = """
    import json, re, signal, sys
    from pathlib import Path
    import tracekit

    target, group = Path(sys.argv[1]), sys.argv[2]
    sound, outcomes = target.read_bytes(), []
    signal.alarm(60)
    for heap in re.finditer(b"GCOL", sound):
        at = heap.start() + 25
        target.write_bytes(sound[:at] + b"\\x08" + sound[at + 1 :])
        try:
            with tracekit.open(target) as trace:
                outcomes.append(trace[group]["town"].values.tolist())
        except tracekit.TracekitError:
            outcomes.append("error")
    print(json.dumps(outcomes))
"""
TOWNS = ["Oslo", "Bergen"]


def with_labels(target):
    variables = [tracekit.Variable("x", 2, dims="town")]
    plan = tracekit.Schema(chains=1, draws=4, variables=variables, coords={"town": TOWNS})
    with tracekit.TraceWriter(target, plan, lockstep=True) as writer:
        writer.append(posterior={"x": np.ones((1, 4, 2))})
    return "posterior"


def with_added_text(target):
    write(target, 4).close()
    # Long text gets a heap of its own, which only xarray reads.
    notes = xr.Dataset({"note": ("town", ["a" * 9000, "b"])}, {"town": TOWNS})
    notes.to_netcdf(target, "a", group="notes", engine="h5netcdf")
    return "notes"


def from_arviz(target):
    draws = xr.Dataset({"x": (("chain", "draw", "town"), np.ones((1, 4, 2)))}, {"town": TOWNS})
    draws.to_netcdf(target, group="posterior", engine="h5netcdf")
    return "posterior"


@pytest.mark.parametrize("make", [with_labels, with_added_text, from_arviz])
def test_a_damaged_heap_of_text_is_an_error(tmp_path, make):
    group = make(target := tmp_path / "run.nc")
    outcomes = python(READ_WITH_EACH_HEAP_DAMAGED, target, group)
    assert "error" in outcomes
    assert all(outcome in ("error", TOWNS) for outcome in outcomes)
