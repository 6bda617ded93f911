"""The record of the fit: what a trace knows of the model that was sampled, and how two differ.

Every key is spelt out here, so that renaming a field cannot change the format.
"""

import base64
import enum
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tracekit.errors import FormatError
from tracekit.format import migrate
from tracekit.format.manifest import Manifest
from tracekit.validation import describe

Kind: TypeAlias = Literal[
    "continuous",
    "discrete",
    "enumerated",
    "deterministic",
    "generated",
    "observed",
    "constant",
    "param",
]

Checksum: TypeAlias = Sequence[float] | np.ndarray
"""Some values' sum with scrambled signs, their norm, and how many of them are not finite."""

Checksums: TypeAlias = Mapping[str, Mapping[str, Checksum]]
"""What a model computes at one position: its "terms" of the density and its "values", by name."""

Probe: TypeAlias = dict[str, Any]
"""`Checksums` with their "position", and the "environment" in which they were computed."""

_LATENT_KINDS = {"continuous", "discrete", "enumerated"}


class Topic(enum.Enum):
    """What a difference between two models is about. Each use of a trace refuses some of them."""

    DATA = enum.auto()
    LOST_LATENT = enum.auto()
    LATENTS = enum.auto()
    """Any other change to the latent sites."""
    TERM = enum.auto()
    """One term of the log density: a prior, a likelihood or a factor."""
    DENSITY = enum.auto()
    """The log density at a stored draw, where no term is known to be the cause."""
    VALUE = enum.auto()
    EXTRA = enum.auto()
    """A change of the sites that by itself changes no result, such as a further deterministic."""


DATA_AND_LATENTS = frozenset({Topic.DATA, Topic.LOST_LATENT, Topic.LATENTS})
"""A model that differs in these cannot be evaluated as it was fitted."""


class Difference(NamedTuple):
    """One way in which a model is not the fitted one."""

    topic: Topic
    name: str
    message: str


class SiteRecord(NamedTuple):
    """A site's kind, and its shape if it is an array of numbers."""

    kind: Kind
    shape: tuple[int, ...] | None

    def __str__(self) -> str:
        return f"{self.kind} of shape {self.shape}"


@dataclass(frozen=True, kw_only=True)
class Fit:
    """The model of a run. None marks what is unknown, as in a trace of an earlier release."""

    library: str
    sites: Mapping[str, SiteRecord]
    latents: Sequence[str]
    """The stored values from which all others follow."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """The name of a latent in the trace, by its name in the user's model, where those differ."""
    data: Mapping[str, str | None] = field(default_factory=dict)
    """A digest of each argument, or None for one that holds no numbers."""
    labels: Mapping[str, str] | None = None
    """A digest of the labels that the model itself holds, by dimension."""
    masks: Mapping[str, str] | None = None
    """For each observed site that has a mask, what `pack_mask` makes of it."""
    program: str | None = None
    """A hash of the traced model with its constants. Models with one hash are the same."""
    landmarks: Sequence[Checksums] = ()
    """The model at some positions that every run shares, so that two records can be compared."""
    prior_only: Sequence[str] = ()
    """The latents on which no data depend, in a model that has data."""
    kernel: Mapping[str, str | None] = field(default_factory=dict)
    """The kernel's settings, which a resumed run must repeat."""

    @property
    def deterministics(self) -> list[str]:
        """The names of the arrays that the model computes from its latent sites."""
        return [
            name
            for name, site in self.sites.items()
            if site.kind == "deterministic" and site.shape is not None and name not in self.latents
        ]

    def masked(self, name: str) -> np.ndarray | None:
        """Return the flat positions of a site's masked observations, or None if that is unknown."""
        if self.masks is None:
            return None
        bits = zlib.decompress(base64.b64decode(self.masks[name])) if name in self.masks else b""
        return np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8)))

    def to_json(self) -> dict[str, object]:
        """Return it as `Manifest.fingerprint`."""
        return {
            "library": self.library,
            "sites": {
                name: {"kind": kind, "shape": None if shape is None else list(shape)}
                for name, (kind, shape) in self.sites.items()
            },
            "latents": list(self.latents),
            "renamed": self.renamed,
            "data": self.data,
            "labels": self.labels,
            "masks": self.masks,
            "program": self.program,
            "landmarks": list(self.landmarks),
            "prior_only": list(self.prior_only),
            "kernel": self.kernel,
        }


def fit_of(manifest: Manifest) -> Fit | None:
    """Return a trace's record of the fit. It has one if `tracekit.sample` made it."""
    if not manifest.fingerprint:
        return None
    try:
        stored = migrate.upgrade_fit(manifest)
        return Fit(
            library=stored["library"],
            sites={
                name: SiteRecord(site["kind"], None if site["shape"] is None else (*site["shape"],))
                for name, site in stored["sites"].items()
            },
            latents=stored["latents"],
            renamed=dict(stored["renamed"]),
            data=dict(stored["data"]),
            labels=stored["labels"],
            masks=stored["masks"],
            program=stored["program"],
            landmarks=stored["landmarks"],
            prior_only=tuple(map(str, stored.get("prior_only", ()))),
            kernel=dict(stored["kernel"]),
        )
    except (AttributeError, LookupError, SyntaxError, TypeError, ValueError) as error:
        raise FormatError(
            f"The trace's record of the fit is damaged ({describe(error)}). Restore it from a copy."
        ) from error


def pack_mask(is_masked: np.ndarray) -> str:
    """Return a mask as text: its bits, deflated, in base64."""
    return base64.b64encode(zlib.compress(np.packbits(is_masked.ravel()).tobytes())).decode()


def record_differences(was: Fit, now: Fit) -> Iterator[Difference]:
    """Yield the ways in which two records differ in their data and their sites."""
    lost = [name for name in was.latents if name not in now.latents]
    for name in lost:
        what = f"the site {name!r} was {was.sites[name]} and is now {now.sites.get(name)}"
        message = what if name in now.sites else f"it lacks the latent {name!r}"
        yield Difference(Topic.LOST_LATENT, name, message)
    if was.library != now.library:
        return  # Each library has its own sites and its own names for the data.
    for name, digest in now.data.items():
        if digest and was.data.get(name) not in (None, digest):
            yield Difference(Topic.DATA, name, f"the data in {name!r} differ")
    for name in {**was.sites, **now.sites}:
        old, new = was.sites.get(name), now.sites.get(name)
        if old != new and name not in lost:
            message = f"the site {name!r} was {old or 'absent'} and is now {new or 'absent'}"
            yield Difference(_topic_of_change(old, new), name, message)


def _topic_of_change(old: SiteRecord | None, new: SiteRecord | None) -> Topic:
    kinds = {site.kind for site in (old, new) if site}
    if kinds & _LATENT_KINDS:
        return Topic.LATENTS
    if old and new and kinds <= {"observed", "constant"}:
        return Topic.EXTRA  # The data are compared by value. A run may have seen only a subsample.
    if "observed" in kinds:
        return Topic.TERM
    return Topic.VALUE if old and new else Topic.EXTRA


def checksum_differences(
    was: Checksums, now: Checksums, tolerance: float, nearby: Checksums | None = None
) -> Iterator[Difference]:
    """Yield what two models compute differently at one position.

    `nearby` is what the second computes a rounding error away, which shows how exact `now` is.
    """
    for part, topic, noun in (("terms", Topic.TERM, "density"), ("values", Topic.VALUE, "value")):
        old, new = was[part], now[part]
        for name in {**old, **new}:
            subject = f"the {noun} of {name!r}"
            if name in old and name in new:
                near = nearby[part][name] if nearby else new[name]
                floor = 1 if topic is Topic.TERM else 0  # A log density has no scale of its own.
                if not checksums_agree(old[name], new[name], near, tolerance, floor):
                    yield Difference(topic, name, f"{subject} differs")
            elif topic is Topic.TERM:
                yield Difference(topic, name, f"{subject} is {'new' if name in new else 'missing'}")


ROUNDING_MARGIN = 16
"""A result may differ by so many times what the rounding of its inputs does to it."""


def checksums_agree(
    old: Checksum, new: Checksum, nearby: Checksum, tolerance: float, floor: float
) -> bool:
    """Return whether two checksums differ by at most `tolerance` times the norm plus `floor`."""
    (_, old_norm, old_not_finite), (_, new_norm, new_not_finite) = old, new
    if old_not_finite != new_not_finite:
        return False
    if not math.isfinite(old_norm):  # The norm overflowed, which leaves nothing to compare.
        return not math.isfinite(new_norm)
    change, rounding = (np.abs(np.subtract(new, other)[:2]).max() for other in (old, nearby))
    return bool(change <= tolerance * (old_norm + floor) + ROUNDING_MARGIN * rounding)


def relative_tolerance(precision: str, *, same_machine: bool) -> float:
    """Return how far rounding can move a result, if its formula or its library has changed."""
    if precision == "float64":
        return 1e-9 if same_machine else 1e-6
    return 1e-4 if same_machine else 1e-2


def same_values(one: np.ndarray, other: np.ndarray) -> bool:
    """Return whether two arrays hold the same data, in the narrower of their types of float.

    Integer width, byte order and layout in memory are no difference.
    """
    if one.dtype.kind == other.dtype.kind == "f":
        narrower = min(one.dtype, other.dtype, key=lambda dtype: dtype.itemsize)
        with np.errstate(over="ignore"):
            one, other = one.astype(narrower), other.astype(narrower)
    return bool(np.array_equal(one.ravel(), other.ravel(), equal_nan=True))
