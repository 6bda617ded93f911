"""The centring of a long normal vector, such as a Gaussian process, for all its elements at once.

In a smooth process each element all but fixes the next, so they cannot be centred one after
another. With the prior `x = location + factor @ noise` and a pseudo-observation of each element,
the noise has a normal posterior whose precision is `root @ root.T`. The chain moves in the scores
that whiten that posterior, as with the surrogate data of Murray and Adams (2010).
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from tracekit.models.compiling import full_precision
from tracekit.models.priors import Correlated, Prior

_MIN_LENGTH = 5


def pays_for(prior: Prior, shape: tuple[int, ...]) -> bool:
    """Return whether a site is a few long vectors. Each costs one more Cholesky factorization."""
    if not isinstance(prior, Correlated) or prior.mask is not None:
        return False
    return shape[-1] >= max(_MIN_LENGTH, math.prod(shape[:-1]))


class JointPosterior(NamedTuple):
    """The posterior of a vector's noise, given its prior and the pseudo-observations."""

    factor: Array
    root: Array
    offset: Array

    @classmethod
    def of(cls, location: Array, factor: Array, precision: Array, pull: Array) -> "JointPosterior":
        """Combine a prior's location and Cholesky factor with the pseudo-observations."""
        gained = jnp.matmul(factor.mT, precision[..., None] * factor, precision=full_precision())
        root = jnp.linalg.cholesky(jnp.eye(gained.shape[-1], dtype=gained.dtype) + gained)
        return cls(factor, root, _solve(root, _times(factor.mT, pull - precision * location)))

    @property
    def shrinkage(self) -> Array:
        """The derivative of each element of the noise with respect to its own score."""
        return jnp.reciprocal(jnp.diagonal(self.root, axis1=-2, axis2=-1))

    def noise_at(self, score: Array) -> Array:
        """Return the noise that has these scores."""
        return _solve(self.root, score + self.offset, transposed=True)

    def score_of(self, noise: Array) -> Array:
        """Undo `noise_at`."""
        return _times(self.root.mT, noise) - self.offset

    def deviation(self, noise: Array) -> Array:
        """Return how far the noise puts x from its location."""
        return _times(self.factor, noise)

    def gradient_without_prior(self, noise: Array, by_score: Array) -> Array:
        """Return the gradient by x of all but its prior, given the whole gradient by the scores."""
        return _solve(self.factor, _times(self.root, by_score) + noise, transposed=True)


def _times(matrix: Array, vector: Array) -> Array:
    return jnp.matmul(matrix, vector[..., None], precision=full_precision())[..., 0]


def _solve(lower: Array, vector: Array, *, transposed: bool = False) -> Array:
    return solve_triangular(lower, vector[..., None], trans=int(transposed), lower=True)[..., 0]
