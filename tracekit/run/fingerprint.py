"""Comparing a run's settings, sites and data with those of the run that it would resume."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from tracekit.format.manifest import Manifest
from tracekit.format.run_record import environment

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
)
"""The entries of `Manifest.run` that a resumed run must repeat."""


def run_differences(stored: Manifest, record: Record, fingerprint: Record) -> list[str]:
    """Describe each way in which a run differs from the stored one."""
    if not stored.fingerprint:
        return ["it was written through TraceWriter, not by tracekit.sample"]
    was, now = _settings(stored.run, stored.fingerprint), _settings(record, fingerprint)
    same_precision = was["precision"] == now["precision"]  # or else every digest differs
    found = []
    # A setting or an argument that only one side has comes from a library or a signature that has
    # changed. If it matters, the probes show it.
    for name in was:
        if was[name] == now.get(name, was[name]):
            continue
        if "#" not in f"{was[name]}{now[name]}":  # which marks a digest
            found.append(f"{name} was {was[name]} and is now {now[name]}")
        elif same_precision:
            found.append(f"{name} differs")
    for name, digest in fingerprint["data"].items():
        if same_precision and digest != stored.fingerprint["data"].get(name, digest):
            found.append(f"the data in {name!r} differ")
    old, new = stored.fingerprint["sites"], fingerprint["sites"]
    return found + [
        f"the site {name!r} was {old.get(name, 'absent')} and is now {new.get(name, 'absent')}"
        for name in old | new
        if old.get(name) != new.get(name)
    ]


def environment_changes(earlier: Record, record: Record) -> list[str]:
    """Describe how the device and the libraries differ from those of an earlier record."""
    was, now = environment(earlier), environment(record)
    return [
        f"{name} {was.get(name)} is now {now[name]}" for name in now if was.get(name) != now[name]
    ]


def _settings(record: Record, fingerprint: Record) -> dict[str, object]:
    """Return all settings that decide the draws. Parallel and sequential chains are the same."""
    return {
        **{name: record[name] for name in FIXED_SETTINGS},
        "reparameterized": list(record.get("reparameterized", ())),
        "deterministics": record.get("deterministics", True),
        "superchains": record.get("superchains", record["chains"]) % record["chains"] or "not used",
        "chain_method": record["chain_method"].replace("parallel", "sequential"),
        **fingerprint["settings"],
    }
