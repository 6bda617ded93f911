"""The memory budget, and sizes in bytes as people type and read them."""

import math
import numbers
import re
from dataclasses import dataclass

from tracekit.errors import BudgetError, InputError

KIB = 2**10
MIB = 2**20
FLOAT64_BYTES = 8

_SIZE = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e\d+)?)\s*(?:([kmgt])(i?))?(b|bytes?)?", re.IGNORECASE)


@dataclass(frozen=True)
class Budget:
    """The memory that a call may use, and the parts of it that are already spoken for.

    A plan first reserves what it cannot do without, then calls `check`, and then lets each part
    `grow` into what is left.
    """

    total: int
    reserved: tuple[tuple[str, int], ...] = ()
    """What each reserved part is for, and its size."""

    @classmethod
    def parse(cls, size: int | float | str) -> "Budget":
        """Make a budget from the user's `memory_budget`."""
        return cls(parse_budget(size))

    @property
    def free(self) -> int:
        """The bytes that are not reserved. It is negative if the budget is too small."""
        return self.total - sum(size for _, size in self.reserved)

    def reserve(self, size: int, purpose: str = "") -> "Budget":
        """Return this budget with `size` bytes set aside for a purpose such as "storing a draw".

        A refusal lists the parts that have a purpose.
        """
        return Budget(self.total, (*self.reserved, (purpose, size)))

    def check(self, advice: str = "") -> "Budget":
        """Return this budget, or raise a `BudgetError` that gives the smallest one that works."""
        if self.free >= 0:
            return self
        parts = [
            f"{what} takes {format_size(size)}" for what, size in self.reserved if what and size
        ]
        why = ", and ".join(parts) + (f" ({advice})" if advice else "")
        raise budget_too_small(self.total, self.total - self.free, why)

    def grow(
        self, least: int, each: int, *, share: float = 1, most: float = math.inf
    ) -> tuple[int, "Budget"]:
        """Return how many items fit, and this budget with them reserved.

        Args:
            least: The number that is reserved already.
            each: The bytes that a further item takes.
            share: The part of what is free that further items may take.
            most: The number beyond which more are of no use.
        """
        further = int(max(min(int(share * self.free) // each, most - least), 0))
        return least + further, self.reserve(further * each)


def parse_budget(size: int | float | str) -> int:
    """Return the bytes in a number or a text. "GB" is 10**9, and "GiB" or a bare "G" is 2**30."""
    value = math.nan
    if isinstance(size, str):
        if match := _SIZE.fullmatch(size.strip().replace("_", "")):
            number, prefix, binary, suffix = match.groups()
            base = 1000 if suffix and not binary else 1024
            value = float(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0)
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        value = float(size)
    if not 1 <= value < math.inf:
        raise InputError(
            f"memory_budget must be a size such as '256MiB', '2 GB' or '1.5G', "
            f"or a number of bytes, not {size!r}."
        )
    return int(value)


def format_size(size: float) -> str:
    """Return a number of bytes as text, such as "1.5 MiB"."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.0f} {unit}" if unit == "B" or size >= 100 else f"{size:.1f} {unit}"


def budget_too_small(budget: int, needed: int, why: str) -> BudgetError:
    """Return the error that says why a budget is too small, and which one would work."""
    mebibytes = math.ceil(needed / MIB)
    return BudgetError(
        f"A memory budget of {format_size(budget)} is too small: {why}. "
        f"The smallest that works is {mebibytes}MiB.",
        smallest=mebibytes * MIB,
    )
