"""Other samplers' statistics under ArviZ's names."""

_ARVIZ_NAMES = {
    "logp": "lp",
    "model_logp": "lp",
    "mean_tree_accept": "acceptance_rate",
    "depth": "tree_depth",
    "tree_size": "n_steps",
    "maxdepth_reached": "reached_max_tree_depth",
    "reached_max_treedepth": "reached_max_tree_depth",
}
_TOLD_BY_THE_GROUP = ("tune", "tuning", "in_warmup")


def arviz_name(name: str) -> str | None:
    """None for one that only says which draws are warmup."""
    return None if name in _TOLD_BY_THE_GROUP else _ARVIZ_NAMES.get(name, name)
