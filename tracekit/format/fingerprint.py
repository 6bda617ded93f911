"""The keys under which a run stores its fingerprint and its probes.

Some of them read like English, but they are part of the format. Messages have their own wording.
"""

from typing import Literal

Quantity = Literal["value", "density"]

_DIGEST_PREFIXES: dict[Quantity, str] = {"value": "the value of ", "density": "the density of "}

WHOLE_DENSITY = "the density"
"""The key of a probe's digest of a `potential_fn`, which has no sites."""

LOG_DENSITY_TERM = "LogDensity.fn"
"""The name of the only term of a `LogDensity`."""


def prior_term(name: str) -> str:
    """Return the name of the term that a PyMC model has for a free variable."""
    return f"{name} (prior)"


def digest_key(quantity: Quantity, name: str) -> str:
    """Return the key of a probe's digest of a site's value, or of a term of the density."""
    return _DIGEST_PREFIXES[quantity] + repr(name)


def parse_digest_key(key: str) -> tuple[Quantity, str | None]:
    """Return what a digest is of: the quantity, and the quoted name if it has one."""
    for quantity, prefix in _DIGEST_PREFIXES.items():
        if key.startswith(prefix):
            return quantity, key.removeprefix(prefix)
    return "density", None


def position_key(name: str) -> str:
    """Return the key of a site's array in a probe's position."""
    return f"[{name!r}]"


def site_entry(kind: str, shape: tuple[int, ...] | None) -> str:
    """Return what the fingerprint's "sites" stores for a site."""
    return f"{kind} of shape {shape}"


def site_kind(entry: str) -> str:
    """Return the kind that `site_entry` was given."""
    return entry.partition(" ")[0]
