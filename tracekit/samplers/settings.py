"""The arguments of `tracekit.sample` that go to the sampler, checked and in one form."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tracekit.errors import InputError
from tracekit.format.learnt import Learnt
from tracekit.format.run_record import PrecisionReason, RunRecord
from tracekit.format.schema import MAX_CHAINS
from tracekit.validation import (
    check_model_args,
    mapping,
    names_of,
    real_between,
    suggestion,
    whole_number,
)

MAX_ITERATIONS = 10**9  # for each phase; the sampler may count in 32 bits
MAX_TREE_DEPTH = 30
DEFAULT_STEP_HALVINGS, MAX_STEP_HALVINGS = 8, 16
FULL_RANK = 64  # the most directions of a low-rank metric
OPEN_WARMUPS = (300, 550, 1000)
"""The lengths that a warmup may have if the user gives none."""
ADAPTATIONS = ("auto", "stan", "fisher", "low_rank")
CHAIN_METHODS = ("auto", "parallel", "sequential", "vectorized")


@dataclass(frozen=True)
class Settings:
    """How long to sample, and how. The sampler replaces "auto" once it knows the model."""

    draws: int
    warmup: int
    """The length of warmup or, if it `shortens_warmup`, the greatest."""
    chains: int
    seed: int
    thin: int
    save_warmup: bool
    adaptation: str
    chain_method: str
    precision: str | None
    """It is None until it has been chosen."""
    shortens_warmup: bool = False
    """Whether each chain's warmup ends once it has settled."""
    seeks_peak: bool | None = None
    """Whether a chain is moved out of a poor local mode. None until the sampler has chosen."""
    log_likelihood: bool = False
    pool_adaptation: bool = False
    group_size: int | None = None
    """How many chains advance together."""
    max_rank: int = FULL_RANK
    """The most directions that a low-rank metric may have."""
    reparameterize: str | bool = "auto"
    reparameterized: tuple[str, ...] | None = None
    """The sites whose centring is learnt. It is None until the sampler has chosen them."""
    joint_centring: bool = True
    """Whether a long normal vector is centred as a whole. A resumed run keeps its own way."""
    reproducible: bool = True
    superchains: int | None = None
    """How many starting points the chains share. It is None until the sampler has chosen."""
    warm_start: str | None = None
    """A digest of the starting points that another trace gave, if one did."""
    keeps_metric: bool | None = None
    """Whether warmup leaves that trace's metric and centring as they are. None until chosen."""
    precision_reason: PrecisionReason = PrecisionReason.GIVEN

    def __post_init__(self) -> None:
        method = "vectorized" if self.chain_method == "vectorised" else self.chain_method
        draws = whole_number("draws", self.draws, 1, MAX_ITERATIONS)
        vars(self).update(
            draws=draws,
            warmup=whole_number("warmup", self.warmup, 0, MAX_ITERATIONS),
            chains=whole_number("chains", self.chains, 1, MAX_CHAINS),
            seed=whole_number("seed", self.seed, 0, 2**64 - 1),
            thin=whole_number("thin", self.thin, 1, draws),
            save_warmup=bool(self.save_warmup),
            log_likelihood=bool(self.log_likelihood),
            pool_adaptation=bool(self.pool_adaptation),
            reproducible=bool(self.reproducible),
            adaptation=_choice("adaptation", self.adaptation, ADAPTATIONS),
            chain_method=_choice("chain_method", method, CHAIN_METHODS),
        )
        if self.group_size is not None:
            vars(self)["group_size"] = whole_number("group_size", self.group_size, 1)
        if self.superchains is not None:
            count = whole_number("superchains", self.superchains, min(2, self.chains))
            if self.chains % count:
                raise InputError(
                    f"superchains must split the {self.chains} chains into equal groups, and "
                    f"{count} does not."
                )
            vars(self)["superchains"] = count
        if self.reparameterize is True:
            vars(self)["reparameterize"] = "auto"
        if self.reparameterize is not False and self.reparameterize != "auto":
            raise InputError(
                f"reparameterize must be 'auto' or False, not {self.reparameterize!r}."
            )
        if self.precision is not None:
            _choice("precision", self.precision, ("float32", "float64"))

    def to_record(self) -> dict[str, object]:
        """Return the settings as they are stored in `Manifest.run`."""
        warm = {"warm_start": self.warm_start, "keeps_metric": self.keeps_metric}
        return {
            "draws": self.draws,
            "warmup": self.warmup,
            "shortens_warmup": self.shortens_warmup,
            "seeks_peak": bool(self.seeks_peak),
            "chains": self.chains,
            "seed": self.seed,
            "thin": self.thin,
            "save_warmup": self.save_warmup,
            "adaptation": self.adaptation,
            "chain_method": self.chain_method,
            "precision": self.precision,
            "precision_reason": self.precision_reason.value,
            "log_likelihood": self.log_likelihood,
            "pool_adaptation": self.pool_adaptation,
            "group_size": self.group_size,
            "max_rank": self.max_rank,
            "reparameterize": self.reparameterize,
            "reparameterized": list(self.reparameterized or ()),
            "joint_centring": self.joint_centring,
            "reproducible": self.reproducible,
            "superchains": self.superchains or self.chains,
            **(warm if self.warm_start else {}),
        }

    def with_stored_choices(self, run: RunRecord) -> "Settings":
        """Return these settings, with each that is left open taken from a stored run."""
        method = run.chain_method if self.chain_method == "auto" else self.chain_method
        stored_size = run.group_size if method == run.chain_method else None
        stored_superchains = run.superchains if self.chains == run.chains else None
        settings = dataclasses.replace(
            self.with_default_precision(run.precision, run.precision_reason),
            adaptation=run.adaptation if self.adaptation == "auto" else self.adaptation,
            chain_method=method,
            group_size=self.group_size or stored_size,
            superchains=self.superchains or stored_superchains,
            warmup=run.warmup if self.shortens_warmup else self.warmup,
            shortens_warmup=run.shortens_warmup,
            seeks_peak=run.seeks_peak,
            max_rank=run.max_rank or FULL_RANK,
            joint_centring=run.joint_centring,
            warm_start=run.warm_start,
            keeps_metric=run.keeps_metric,
        )
        if not self.reparameterize:
            return settings
        return dataclasses.replace(
            settings, reparameterize=run.reparameterize, reparameterized=run.reparameterized
        )

    def with_default_precision(self, precision: str, reason: PrecisionReason) -> "Settings":
        """Return these settings with a precision, unless they already have one."""
        if self.precision is not None:
            return self
        return dataclasses.replace(self, precision=precision, precision_reason=reason)

    @property
    def warmup_lengths(self) -> Sequence[int]:
        """The lengths that a chain's warmup may have, the shortest first."""
        return OPEN_WARMUPS if self.shortens_warmup else [self.warmup]

    @property
    def random_seed(self) -> int:
        """The chains' seed. After a warm start, they must not repeat the other run's numbers."""
        return self.seed ^ int(self.warm_start or "0", 16)

    @property
    def vectorized(self) -> bool:
        """Whether several chains advance in one compiled program."""
        return self.chain_method == "vectorized"

    @property
    def chains_per_start(self) -> int:
        """How many consecutive chains begin at the same point."""
        return self.chains // (self.superchains or self.chains)

    @property
    def batch_size(self) -> int:
        """How many chains advance together."""
        return self.group_size or 1

    @property
    def batches(self) -> list[range]:
        """The batches of chains that advance together, in order. The last may be short."""
        chains = range(self.chains)
        return [chains[first : first + self.batch_size] for first in chains[:: self.batch_size]]


@dataclass(frozen=True)
class Nuts:
    """The settings of NUTS. All but the last mean what they do in NumPyro."""

    target_accept: float = 0.8
    max_tree_depth: int | tuple[int, int] = 10
    step_size: float = 1.0
    adapt_step_size: bool = True
    adapt_mass_matrix: bool = True
    dense_mass: bool | list[tuple[str, ...]] = False
    inverse_mass_matrix: Any = None
    init_strategy: Any = None
    max_step_halvings: int = DEFAULT_STEP_HALVINGS

    def __post_init__(self) -> None:
        depth = self.max_tree_depth
        pair = isinstance(depth, tuple | list) and len(depth) == 2
        given: Any = depth if pair else [depth]
        depths = tuple(whole_number("max_tree_depth", d, 1, MAX_TREE_DEPTH) for d in given)
        vars(self).update(
            target_accept=real_between("target_accept", self.target_accept, 0, 1),
            max_tree_depth=depths if pair else depths[0],
            step_size=real_between("step_size", self.step_size, 0),
            max_step_halvings=whole_number(
                "max_step_halvings", self.max_step_halvings, 0, MAX_STEP_HALVINGS
            ),
            adapt_step_size=bool(self.adapt_step_size),
            adapt_mass_matrix=bool(self.adapt_mass_matrix),
        )
        if not isinstance(self.dense_mass, bool) and not (
            isinstance(self.dense_mass, list)
            and all(isinstance(block, tuple) for block in self.dense_mass)
        ):
            raise InputError(
                "dense_mass must be True, False, or a list of tuples of site names, "
                f"not {self.dense_mass!r}."
            )
        if self.init_strategy is not None and not callable(self.init_strategy):
            raise InputError(
                "init_strategy must be one of NumPyro's, such as numpyro.infer.init_to_median, "
                f"not {self.init_strategy!r}. For values, use initial_values."
            )

    def to_record(self) -> dict[str, object]:
        """Return those settings that are stored in `Manifest.run`."""
        return {
            "target_accept": self.target_accept,
            "max_tree_depth": self.max_tree_depth,
            "step_size": self.step_size,
            "adapt_step_size": self.adapt_step_size,
            "adapt_mass_matrix": self.adapt_mass_matrix,
            "dense_mass": self.dense_mass,
        }

    def changed(self) -> list[str]:
        """Return the names of the settings that are not at their defaults."""
        values = [(f.name, getattr(self, f.name), f.default) for f in dataclasses.fields(self)]
        return [
            name
            for name, value, default in values
            if (value is not None if default is None else value != default)
        ]


@dataclass(frozen=True)
class Contents:
    """What to store, and how to label it."""

    var_names: Sequence[str] | None
    coords: Mapping[str, object]
    dims: Mapping[str, object]
    attrs: Mapping[str, object]
    deterministics: bool = True

    def __post_init__(self) -> None:
        vars(self)["var_names"] = names_of("var_names", self.var_names)


class WarmChain(NamedTuple):
    """Where one chain of another trace ended."""

    values: Mapping[str, np.ndarray]
    """Its last draw."""
    learnt: Learnt | None
    warmup: float
    """The length of its warmup: 0 if that is unfinished, and infinite if it inherited a metric."""


class WarmStart(NamedTuple):
    """What `warm_start` takes from another trace."""

    chains: Sequence[WarmChain]
    latents: Sequence[str]
    """The latent sites of that trace's model, if it names them."""


@dataclass(frozen=True)
class Request:
    """A model with its arguments, and all that the user asked of its sampler."""

    model: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    initial_values: Any
    """Once it is checked, this is None or a list with one dict for each chain."""
    settings: Settings
    nuts: Nuts
    contents: Contents
    warm_start: WarmStart | None = None

    def __post_init__(self) -> None:
        check_model_args(self.args)
        values, chains = self.initial_values, self.settings.chains
        if values is None:
            return
        each = list(values) if isinstance(values, list | tuple) else [values] * chains
        if len(each) != chains:
            raise InputError(
                f"initial_values has {len(each)} entries for {chains} chains. "
                "Give one dict for all chains, or a list with one for each."
            )
        each = [mapping("initial_values", entry) for entry in each]
        if any(entry.keys() != each[0].keys() for entry in each):
            raise InputError("initial_values must name the same sites for every chain.")
        vars(self)["initial_values"] = each if each[0] else None


def _choice(name: str, value: object, known: Sequence[str]) -> str:
    """Return a setting's value, or refuse it with the nearest of those that are known."""
    if not isinstance(value, str) or value not in known:
        raise InputError(f"{name} cannot be {value!r}. {suggestion(value, known)}")
    return value
