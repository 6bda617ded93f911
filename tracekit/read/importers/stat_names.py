"""Giving other samplers' statistics ArviZ's names."""

import re
from collections import Counter

from tracekit.format.stat_names import with_both_names
from tracekit.read.importers.interface import Place

_ARVIZ_NAMES = {
    "logp": "lp",
    "model_logp": "lp",
    "mean_tree_accept": "acceptance_rate",
    "depth": "tree_depth",
    "tree_size": "n_steps",
    "maxdepth_reached": "reached_max_tree_depth",
    "reached_max_treedepth": "reached_max_tree_depth",
}
_WARMUP_FLAGS = ("tune", "tuning", "in_warmup")


def arviz_name(name: str) -> str | None:
    """Return ArviZ's name for a statistic, or None if it only marks warmup, as groups do."""
    return None if name in _WARMUP_FLAGS else _ARVIZ_NAMES.get(name, name)


def with_arviz_names(stats: dict[str, Place]) -> dict[str, Place]:
    """Rename statistics. One keeps ZarrTrace's prefix only if several step methods report it."""
    unprefixed = {name: re.sub(r"^sampler_\d+__", "", name) for name in stats}
    uses = Counter(map(arviz_name, unprefixed.values()))
    renamed = {}
    for name, place in stats.items():
        if (new_name := arviz_name(unprefixed[name])) is None:
            continue
        if uses[new_name] > 1:
            prefix = name.removesuffix(unprefixed[name])
            new_name = prefix + new_name if prefix else name
        renamed[new_name] = place
    return with_both_names(renamed)
