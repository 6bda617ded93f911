"""What `tracekit.sample` stores about a run, in the manifest and in the checkpoint.

Every key is spelled out here, so that renaming a field elsewhere cannot change the format.
"""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tracekit.format.manifest import Manifest

PROBES_ENTRY = 0
"""The entry of the checkpoint that holds the probes of the model."""

FIRST_BATCH_ENTRY = 1
"""The entry that holds the state of the first batch of chains. The other batches follow it."""

MAX_ROUNDING = 0.25
"""With more noise than this in its log density, NUTS cannot reach its target acceptance rate."""

UNSTORED_DIMS = "unstored_dims"
"""The key in `Manifest.run` for what `unstored_dims` returns."""

UNSTORED_DIGESTS = "digests"
"""The key in a complete run's `Manifest.progress` for a checksum of each such deterministic."""


class PrecisionReason(enum.StrEnum):
    """Why a run has its precision."""

    DEFAULT = "default"
    GIVEN = "given"
    MODEL = "model"
    """The model runs only in float32."""
    WARM_START = "warm_start"


def precision_of(manifest: Manifest) -> str:
    """Return the precision of a trace's run or, if it records none, that of its draws."""
    dtypes = {a.dtype for a in manifest.sampled_arrays() if a.group == "posterior"}
    is_narrow = "float32" in dtypes and "float64" not in dtypes
    return str(manifest.run.get("precision") or ("float32" if is_narrow else "float64"))


def precision_reason(record: Mapping[str, Any]) -> PrecisionReason:
    """Return why a stored run has its precision. The first two releases took JAX's setting."""
    return PrecisionReason(record.get("precision_reason", PrecisionReason.GIVEN))


class ChainProgress(NamedTuple):
    """How far one chain has come. It counts iterations, whether or not thinning stores them."""

    warmup: int = 0
    draws: int = 0
    divergences: int = 0
    """The transitions after warmup that diverged."""
    saturated: int = 0
    """The transitions after warmup that reached the maximum tree depth."""
    step_size: float | None = None
    rounding: float | None = None
    """How far rounding moved the log density where warmup ended. None until that is measured."""

    @property
    def has_started(self) -> bool:
        """Whether the chain has made an iteration."""
        return self.warmup + self.draws > 0


def encode_progress(chains: Sequence[ChainProgress]) -> dict[str, object]:
    """Return the chains' progress as the entries of `Manifest.progress`."""
    return {
        "warmup": [chain.warmup for chain in chains],
        "draws": [chain.draws for chain in chains],
        "divergences": [chain.divergences for chain in chains],
        "saturated": [chain.saturated for chain in chains],
        "step_size": [chain.step_size for chain in chains],
        "rounding": [chain.rounding for chain in chains],
    }


def decode_progress(manifest: Manifest) -> list[ChainProgress]:
    """Return each chain's progress at the manifest's checkpoint."""
    stored, chains = manifest.progress, range(len(manifest.counts["posterior"]))
    if "draws" not in stored:
        return [ChainProgress() for _ in chains]
    return [
        ChainProgress(
            warmup=stored["warmup"][chain],
            draws=stored["draws"][chain],
            divergences=stored["divergences"][chain],
            saturated=stored["saturated"][chain],
            step_size=stored["step_size"][chain],
            rounding=stored["rounding"][chain] if "rounding" in stored else None,
        )
        for chain in chains
    ]


def unstored_dims(manifest: Manifest) -> Mapping[str, Sequence[str]]:
    """Return the dimensions of the deterministics that `deterministics=False` left out."""
    return dict(manifest.run.get(UNSTORED_DIMS, {}))


def runner_version(record: Mapping[str, Any]) -> int:
    """Return the version of the runner that wrote a record. The first release stored none."""
    return int(record.get("runner_version", 1))


def environment(record: Mapping[str, Any]) -> dict[str, str]:
    """Return the hardware and the library versions that a run's record names."""
    return {"device": record["device"], "processor": record["processor"], **record["versions"]}
