"""Comparing a run's settings, sites and data with those of the run that it would resume."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from tracekit.format.fit import Fit, Topic, fit_of, record_differences
from tracekit.format.manifest import Manifest
from tracekit.format.run_record import RunRecord, run_of

Record: TypeAlias = Mapping[str, Any]

FIXED_SETTINGS = (
    "chains",
    "warmup",
    "seed",
    "thin",
    "save_warmup",
    "adaptation",
    "precision",
    "kernel",
    "log_likelihood",
    "pool_adaptation",
    "group_size",
    "deterministics",
)
"""The fields of `RunRecord` that a resumed run must repeat."""


def run_differences(stored: Manifest, record: Record, fit: Fit) -> list[str]:
    """Describe each way in which a run's settings, data or sites differ from the stored one's."""
    if stored.has_only_a_prior:
        return ["it is a prior check, with no fit"]
    if (stored_fit := fit_of(stored)) is None or (run := run_of(stored)) is None:
        return ["it was written through TraceWriter, not by tracekit.sample"]
    was, now = _settings(run, stored_fit), _settings(RunRecord.from_json(record), fit)
    same_precision = was["precision"] == now["precision"]  # or else every digest differs
    found = []
    # A setting that only one side has comes from a library that has changed.
    for name in was:
        if was[name] == now.get(name, was[name]):
            continue
        if "#" not in f"{was[name]}{now[name]}":  # which marks a digest
            found.append(f"{name} was {was[name]} and is now {now[name]}")
        elif same_precision:
            found.append(f"{name} differs")
    if stored_fit.library != fit.library:
        found.append(f"the model was written in {stored_fit.library}, and now in {fit.library}")
    of_model = record_differences(stored_fit, fit)
    return found + [each.message for each in of_model if same_precision or each.topic != Topic.DATA]


def environment_changes(earlier: Record, record: Record) -> list[str]:
    """Describe how the device and the libraries differ from those of an earlier record."""
    was, now = (RunRecord.from_json(each).environment for each in (earlier, record))
    return [
        f"{name} {was.get(name)} is now {now[name]}" for name in now if was.get(name) != now[name]
    ]


def _settings(run: RunRecord, fit: Fit) -> dict[str, object]:
    """Return all settings that decide the draws. Parallel and sequential chains are the same."""
    return {
        **{name: getattr(run, name) for name in FIXED_SETTINGS},
        "reparameterized": list(run.reparameterized),
        "superchains": run.superchains % run.chains or "not used",
        "chain_method": run.chain_method.replace("parallel", "sequential"),
        **fit.kernel,
    }
