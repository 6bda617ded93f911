"""The phrases with which findings name chains, variables and values."""

from collections.abc import Iterable, Sequence

import numpy as np

from tracekit.read.view import TraceView

_MAX_LISTED = 12


def name_chains(view: TraceView, chains: Iterable[int]) -> str:
    """Return a phrase such as "chains 0 and 2". A view's chains keep their stored numbers."""
    stored = view.source.chain_numbers
    numbers = [str(stored[chain]) for chain in chains]
    return f"chain{'s' if len(numbers) > 1 else ''} {join_words(numbers)}"


def join_words(items: Sequence[str]) -> str:
    """Return a phrase such as "a, b and c". A long list is cut short."""
    if len(items) > _MAX_LISTED:
        items = [*items[:_MAX_LISTED], f"{len(items) - _MAX_LISTED:,} more"]
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else items[0]


def mean_and_sd(values: np.ndarray) -> str:
    """Return a phrase such as "4.99 (sd 0.1)", with as many digits as the sd makes meaningful."""
    sd = values.std()
    return f"{rounded(values.mean(), sd)} (sd {_rounded(sd, 2)})"


def rounded(value: float, scale: float) -> str:
    """Return a value with the digits that matter among others which vary by `scale`."""
    ratio = abs(value) / scale if scale > 0 else 1000
    return _rounded(value, 2 + int(np.clip(np.nan_to_num(np.log10(max(ratio, 1))), 0, 6)))


def _rounded(value: float, digits: int) -> str:
    """Round to some significant digits, but write 1200 rather than 1.2e+03."""
    return f"{float(f'{value:.{digits}g}'):.{max(digits, 6)}g}"
