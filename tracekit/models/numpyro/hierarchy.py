"""Recognising the priors of `tracekit.models.priors` among a NumPyro model's sites."""

import functools
from collections.abc import Callable, Collection, Mapping

import jax
import jax.numpy as jnp
import numpyro
from jax.core import Tracer
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.distributions.transforms import (
    ExpTransform,
    IdentityTransform,
    IndependentTransform,
    SigmoidTransform,
    StickBreakingTransform,
    ZeroSumTransform,
    biject_to,
)
from numpyro.primitives import Message

from tracekit.models import priors
from tracekit.models.arguments import Call, PyTree, numbers_in
from tracekit.models.interface import Values, fixed_key
from tracekit.models.jax_private import names_that_depend
from tracekit.models.numpyro.density import NumPyroDensity
from tracekit.models.numpyro.edges import TRUNCATED, constrain, truncated_density
from tracekit.models.numpyro.numpyro_private import ModelFunction, is_after_scan, step_of
from tracekit.models.numpyro.sites import prototype_trace, unwrap
from tracekit.models.priors import Place, Prior

_REPARAMETERISED_ENDINGS = ("_decentered", "_base")
"""How NumPyro's `LocScaleReparam` and `TransformReparam` name the sites that they add."""
_NOTES = "_tracekit_notes_"
"""What leaves a scan must be a site. This is the start of such a site's name."""

_FAMILIES: dict[tuple[type, type], Callable[[dist.Distribution], Prior]] = {
    (dist.Normal, IdentityTransform): lambda d: priors.normal(d.loc, d.scale),
    (dist.StudentT, IdentityTransform): lambda d: priors.student_t(d.df, d.loc, d.scale),
    (dist.Cauchy, IdentityTransform): lambda d: priors.cauchy(d.loc, d.scale),
    (dist.Laplace, IdentityTransform): lambda d: priors.laplace(d.loc, d.scale),
    (dist.Logistic, IdentityTransform): lambda d: priors.logistic(d.loc, d.scale),
    (dist.Gumbel, IdentityTransform): lambda d: priors.gumbel(d.loc, d.scale),
    (dist.LogNormal, ExpTransform): lambda d: priors.normal(d.loc, d.scale),
    (dist.HalfNormal, ExpTransform): lambda d: priors.half_normal(d.scale),
    (dist.HalfCauchy, ExpTransform): lambda d: priors.half_cauchy(d.scale),
    (dist.Exponential, ExpTransform): lambda d: priors.exponential(1 / d.rate),
    (dist.Weibull, ExpTransform): lambda d: priors.weibull(d.concentration, d.scale),
    (dist.Gamma, ExpTransform): lambda d: priors.gamma(d.concentration, 1 / d.rate),
    (dist.InverseGamma, ExpTransform): lambda d: priors.inverse_gamma(d.concentration, d.rate),
    (dist.Beta, SigmoidTransform): lambda d: priors.beta(d.concentration1, d.concentration0),
    (dist.BetaProportion, SigmoidTransform): lambda d: priors.beta(
        d.concentration1, d.concentration0
    ),
    (dist.Dirichlet, StickBreakingTransform): lambda d: priors.broken_sticks(d.concentration),
    (dist.ZeroSumNormal, ZeroSumTransform): lambda d: priors.normal(0.0, d.scale),
    (dist.GaussianRandomWalk, IdentityTransform): lambda d: priors.RandomWalk(
        0.0, jnp.expand_dims(d.scale, -1)
    ),
    (dist.MultivariateNormal, IdentityTransform): lambda d: priors.multivariate_normal(
        d.loc, d.scale_tril
    ),
}
"""By the class of a distribution and of its map from the unconstrained space.

A subclass does not match, since it may have another density.
"""


class NumPyroHierarchy:
    """Implements `Hierarchy`, which documents the methods."""

    def __init__(self, model: NumPyroDensity) -> None:
        self._model = model

    @property
    def sites(self) -> list[str]:
        return self._found[0]

    @property
    def plain_sites(self) -> list[str]:
        return self._found[1]

    def log_density_without_priors(
        self, position: Values, call: Call, names: Collection[str], place: Place
    ) -> tuple[jax.Array, dict[str, PyTree]]:
        rest = {name: value for name, value in position.items() if name not in names}
        placed = PlaceSites(self._model.function, names, place)
        return self._model.log_density_of(placed, rest, call), placed.notes

    @functools.cached_property
    def _found(self) -> tuple[list[str], list[str]]:
        model, continuous = self._model, self._model.sites.names("continuous")
        plain: list[str] = []
        looped: list[str] = []

        def prior_parameters(key: jax.Array) -> Mapping[str, PyTree]:
            trace, found = model.prototype(key), {}
            for name in continuous:
                if is_after_scan(site := trace[name]):
                    if site["scale"] is None and unwrap(site["fn"])[1] is True:
                        looped.append(name)
                elif prior := prior_of(site):
                    found[name] = prior.parameters()
                    if _is_plain(site, prior):
                        plain.append(name)
            return found

        def given_continuous(key: jax.Array) -> Mapping[str, PyTree]:
            zeros = {name: jnp.zeros(model.sites[name].shape) for name in continuous}
            trace = prototype_trace(model.function, key, lambda s: zeros.get(s["name"]), model.call)
            return {name: numbers_in(trace[name]["fn"]) for name in continuous}

        names = names_that_depend(prior_parameters, fixed_key())
        if model.sites.names("enumerated"):
            names -= names_that_depend(given_continuous, fixed_key())  # They are summed out too.
            plain = []
        elif looped:
            names |= self._varying_in_scans(looped)
        names = {name for name in names if not name.endswith(_REPARAMETERISED_ENDINGS)}
        return [name for name in continuous if name in names], [n for n in plain if n not in names]

    def _varying_in_scans(self, names: Collection[str]) -> set[str]:
        """Return those of these sites that a scan runs, unless their priors are mere constants."""
        position, varying = self._model.sites.zero_position(), set[str]()

        def place(name: str, prior: Prior, step: jax.Array | None) -> tuple[jax.Array, PyTree]:
            if any(isinstance(each, Tracer) for each in prior.parameters()):
                varying.add(name)
            value = jnp.asarray(position[name])[step]
            return value, value

        def find(position: Values) -> None:
            placed = PlaceSites(self._model.function, names, place)
            self._model.log_density_of(placed, position, self._model.call)
            shapes = {name: values.shape for name, values in placed.notes.items()}
            varying.intersection_update(n for n in shapes if shapes[n] == position[n].shape)

        jax.eval_shape(find, position)
        return varying


def prior_of(site: Message) -> Prior | None:
    """Return the prior of a continuous latent site, or None if the site must be left alone."""
    distribution, mask = unwrap(site["fn"])
    if site["scale"] is not None or mask is False:
        return None
    if type(distribution) in TRUNCATED:
        return _truncated(distribution) if mask is True else None
    if not any(type(distribution) is family for family, _ in _FAMILIES):
        return None
    transform = _transform_of(distribution)
    family = _FAMILIES.get((type(distribution), transform))
    prior = family(distribution) if family else None
    if prior is None or mask is True:
        return prior
    # Whether a mask also hides a Jacobian depends on how it was applied.
    if transform not in (IdentityTransform, ZeroSumTransform):
        return None
    return prior.masked(jnp.reshape(mask, jnp.shape(mask) + (1,) * distribution.event_dim))


def _transform_of(distribution: dist.Distribution) -> type:
    transform = biject_to(distribution.support)
    while type(transform) is IndependentTransform:
        transform = transform.base_transform
    return type(transform)


def _truncated(distribution: dist.Distribution) -> Prior | None:
    if (family := _FAMILIES.get((type(distribution.base_dist), IdentityTransform))) is None:
        return None
    density = functools.partial(truncated_density, distribution)
    low, high = getattr(distribution, "low", -jnp.inf), getattr(distribution, "high", jnp.inf)
    return priors.truncated(family(distribution.base_dist), low, high, density)


def _is_plain(site: Message, prior: Prior) -> bool:
    is_real = _transform_of(unwrap(site["fn"])[0]) is IdentityTransform
    return is_real and type(prior) is Prior and prior.mask is None and jnp.size(site["value"]) > 1


class PlaceSites(handlers.substitute):  # type: ignore[misc]
    """Takes the values of some sites from `place`, and keeps their priors out of the density.

    Unlike other handlers, a `substitute` reaches the sites inside a `scan`.
    """

    def __init__(self, fn: ModelFunction, names: Collection[str], place: Place) -> None:
        super().__init__(fn, substitute_fn=self._value_in_scan)
        self._names, self._place = names, place
        self._hidden: dict[str, dist.Distribution] = {}
        self.notes: dict[str, PyTree] = {}

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            super().process_message(msg)
        elif msg["type"] == "deterministic" and msg["name"].startswith(_NOTES):
            steps, notes = msg["value"]  # A reversed scan has stacked its last step first.
            self.notes[msg["name"].removeprefix(_NOTES)] = jax.tree.map(lambda a: a[steps], notes)
            msg["stop"] = True
        elif self._is_placed(msg) and not is_after_scan(msg):
            name, prior, distribution = msg["name"], prior_of(msg), msg["fn"]
            assert prior is not None
            u, self.notes[name] = self._place(name, prior, None)
            self._hidden[name] = distribution
            msg.update(value=constrain(distribution, u), fn=distribution.mask(False))

    def postprocess_message(self, msg: Message) -> None:
        # The model's own handlers come after this one, and must see the site as it was written.
        if msg["type"] == "sample" and msg["name"] in self._hidden:
            msg["fn"] = self._hidden.pop(msg["name"])

    def _is_placed(self, site: Message) -> bool:
        return site["type"] == "sample" and site["name"] in self._names

    def _value_in_scan(self, site: Message) -> jax.Array | None:
        if not self._is_placed(site) or (step := step_of(site)) is None:
            return None
        if (prior := prior_of(site)) is None:
            return None
        u, notes = self._place(site["name"], prior, step)
        numpyro.deterministic(_NOTES + site["name"], (step, notes))
        distribution, site["fn"] = site["fn"], site["fn"].mask(False)
        return constrain(distribution, u)
