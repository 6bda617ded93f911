"""What `tracekit.sample` stores about a run, in the manifest and in the checkpoint.

Every key is spelled out here, so that renaming a field elsewhere cannot change the format.
"""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tracekit.errors import FormatError
from tracekit.format.manifest import Manifest
from tracekit.format.migrate import upgrade_progress, upgrade_run
from tracekit.validation import describe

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


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """What is read back of `Manifest.run`. The fields mean what the arguments of `sample` do."""

    chains: int
    warmup: int
    shortens_warmup: bool
    seeks_peak: bool
    draws: int
    thin: int
    seed: int
    save_warmup: bool
    log_likelihood: bool
    deterministics: bool
    kernel: str
    adaptation: str
    pool_adaptation: bool
    max_rank: int
    reparameterize: str | bool
    reparameterized: tuple[str, ...]
    joint_centring: bool
    chain_method: str
    group_size: int
    superchains: int
    precision: str
    precision_reason: PrecisionReason
    warm_start: str | None
    keeps_metric: bool | None
    until: Mapping[str, object] | None
    runner_version: int
    environment: Mapping[str, str]
    """The hardware, and the libraries' versions."""

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "RunRecord":
        """Read the record of any release."""
        try:
            run = upgrade_run(stored)
            return cls(
                chains=run["chains"],
                warmup=run["warmup"],
                shortens_warmup=run["shortens_warmup"],
                seeks_peak=run["seeks_peak"],
                draws=run["draws"],
                thin=run["thin"],
                seed=run["seed"],
                save_warmup=run["save_warmup"],
                log_likelihood=run["log_likelihood"],
                deterministics=run.get("deterministics", True),
                kernel=run["kernel"],
                adaptation=run["adaptation"],
                pool_adaptation=run["pool_adaptation"],
                max_rank=run["max_rank"],
                reparameterize=run["reparameterize"],
                reparameterized=tuple(run["reparameterized"]),
                joint_centring=run["joint_centring"],
                chain_method=run["chain_method"],
                group_size=run["group_size"],
                superchains=run["superchains"],
                precision=run["precision"],
                precision_reason=PrecisionReason(run["precision_reason"]),
                warm_start=run.get("warm_start"),
                keeps_metric=run.get("keeps_metric"),
                until=run.get("until"),
                runner_version=run["runner_version"],
                environment={name: run[name] for name in ("device", "processor")} | run["versions"],
            )
        except (LookupError, TypeError, ValueError) as error:
            raise FormatError(
                f"The trace's settings are damaged ({describe(error)}). Restore it from a copy."
            ) from error


def run_of(manifest: Manifest) -> RunRecord | None:
    """Return the settings of a trace's run. It has some if `tracekit.sample` made it."""
    return RunRecord.from_json(manifest.run) if manifest.run else None


def precision_of(manifest: Manifest) -> str:
    """Return the precision of a trace's run or, if it records none, that of its draws."""
    dtypes = {a.dtype for a in manifest.sampled_arrays() if a.group == "posterior"}
    is_narrow = "float32" in dtypes and "float64" not in dtypes
    return str(manifest.run.get("precision") or ("float32" if is_narrow else "float64"))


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
    warmup_length: int | None = None
    """The iteration at which its warmup ends, as far as is known. None stands for the run's."""
    mode_gain: float = 0.0
    """The log density that it gained when warmup moved it out of a poor local mode."""

    def warmup_left(self, of_run: int) -> int:
        """Return how many iterations of warmup are still planned, given the run's `warmup`."""
        return (self.warmup_length or of_run) - self.warmup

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
        "warmup_length": [chain.warmup_length for chain in chains],
        "mode_gain": [chain.mode_gain for chain in chains],
    }


def decode_progress(manifest: Manifest) -> list[ChainProgress]:
    """Return each chain's progress at the manifest's checkpoint."""
    stored, chains = upgrade_progress(manifest), range(len(manifest.counts["posterior"]))
    if "draws" not in stored:
        return [ChainProgress() for _ in chains]
    return [
        ChainProgress(
            warmup=stored["warmup"][chain],
            draws=stored["draws"][chain],
            divergences=stored["divergences"][chain],
            saturated=stored["saturated"][chain],
            step_size=stored["step_size"][chain],
            rounding=stored["rounding"][chain],
            warmup_length=stored["warmup_length"][chain],
            mode_gain=stored["mode_gain"][chain],
        )
        for chain in chains
    ]


def unstored_dims(manifest: Manifest) -> Mapping[str, Sequence[str]]:
    """Return the dimensions of the deterministics that `deterministics=False` left out."""
    return dict(manifest.run.get(UNSTORED_DIMS, {}))
