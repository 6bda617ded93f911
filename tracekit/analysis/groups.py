"""The log likelihood of whole groups of observations, to leave out one group at a time."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tracekit.analysis.pointwise import LogLikelihood, Observations, strips_of_blocks
from tracekit.budget import FLOAT64_BYTES
from tracekit.errors import InputError
from tracekit.format.chunks import Shape
from tracekit.read.view import TraceView

_BYTES_PER_OBSERVATION = 4 * FLOAT64_BYTES  # its group, and its entry in a sparse matrix


class Groups(NamedTuple):
    """A label for each observation, or for each row of them."""

    codes: np.ndarray
    labels: Any
    """A pandas Index, in the order of the codes."""

    @classmethod
    def of(cls, given: object, view: TraceView) -> "Groups":
        """Read the user's `groups`, or raise if they cannot be left out of this fit."""
        import pandas as pd

        if view.fit and any(site.kind == "enumerated" for site in view.fit.sites.values()):
            raise InputError(
                "With an enumerated site, a group's log likelihood is not the sum of its members'. "
                "Write the mixture as one distribution, such as MixtureSameFamily."
            )
        values = np.asarray(given)
        if not values.ndim:
            raise InputError(f"groups takes one label for each observation, not {given!r}.")
        codes, labels = pd.factorize(values.ravel(), sort=True)
        if (codes < 0).any():
            raise InputError(f"Entry {codes.argmin():,} of groups is missing. Give it a label.")
        return cls(codes.reshape(values.shape), pd.Index(labels, name="group"))

    def members(self, observations: Observations) -> np.ndarray:
        """Return the group of each observation, in one row."""
        shape, own = observations.shape, self.codes.shape
        if own != shape[: len(own)]:
            raise InputError(
                f"groups has the shape {own}, and the observations of {observations.name!r} have "
                f"{shape}. Give one label for each observation, or for each row of them."
            )
        return self.codes.ravel().repeat(math.prod(shape[len(own) :]))


def by_group(single: LogLikelihood, groups: Groups, draws: int) -> LogLikelihood:
    """Return the log likelihood in which each group is one observation."""
    from scipy import sparse

    members, count = groups.members(single.observations), len(groups.labels)
    adding = sparse.csc_array((np.ones(members.size), members, np.arange(members.size + 1)))

    def blocks() -> Iterator[np.ndarray]:
        return ((adding @ strip.T).T for strip in single.whole_draws())

    masked = single.observations.masked
    if masked is not None:
        masked = np.flatnonzero(np.bincount(np.delete(members, masked), minlength=count) == 0)
    shape: Shape = (count,)
    observations = dataclasses.replace(
        single.observations,
        shape=shape,
        dims=("group",),
        coords={"group": groups.labels},
        chunk=(1,),
        masked=masked,
        members=single.observations,
    )
    budget = single.budget.reserve(_BYTES_PER_OBSERVATION * members.size, "adding up the groups")
    return LogLikelihood(observations, strips_of_blocks(blocks, draws, np.dtype(float)), budget)
