"""Checks that a model with learnt centring has the density that its own library gives it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from tracekit.models.arguments import Call
from tracekit.models.frontends import load_model
from tracekit.samplers.choices import learnable_sites
from tracekit.samplers.nuts.centred_model import CentredModel
from tracekit.samplers.nuts.centring import Centring, rescore


def changed_sites(model):
    return learnable_sites(load_model(model, Call((), {}), sampled=True))


def assert_same_distribution(model, expected_sites):
    """Under arbitrary centrings, the density must be the model's times the map's Jacobian.

    The Jacobian comes from differentiating the whole map, so it owes nothing to the formulas.
    """
    with jax.enable_x64(True):
        call = Call((), {})
        model = load_model(model, call, sampled=True)
        assert learnable_sites(model) == expected_sites
        centred = CentredModel(model.hierarchy, [*map(model.position_name, expected_sites)], call)
        shapes = model.sites.zero_position()
        rng = np.random.default_rng(0)
        position = {name: rng.uniform(-1, 1, like.shape) for name, like in shapes.items()}
        centrings = {name: any_centring(rng, shapes[name].shape) for name in centred.sites}
        lowered = jax.jit(lambda *inputs: both_ways(model, centred, *inputs)).lower(
            position, centrings
        )
        program = lowered.compile({"xla_backend_optimization_level": 0})
        for subject, (found, expected) in program(position, centrings).items():
            assert np.isfinite(expected).all(), subject
            np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-7, err_msg=subject)


def any_centring(rng, shape):
    return Centring(rng.exponential(2, shape), rng.normal(size=shape), rng.uniform(0.5, 2, shape))


def both_ways(model, centred, position, centrings):
    flat, unravel = ravel_pytree(position)

    def as_written(flat, centrings=centrings):
        sites = centred.place(unravel(flat), centrings)
        return ravel_pytree(
            unravel(flat) | {name: site.unconstrained for name, site in sites.items()}
        )[0]

    written, sites = unravel(as_written(flat)), centred.place(position, centrings)
    log_jacobian = jnp.linalg.slogdet(jax.jacfwd(as_written)(flat))[1]
    first, scores = centred.first_centrings(written, jax.tree.map(jnp.cos, written), {})
    rescored = {name: rescore(site, first[name])[0] for name, site in sites.items()}
    return {
        "density": (
            centred.log_density(position, centrings),
            model.density.log_density(written, centred.call) + log_jacobian,
        ),
        "Jacobian": (sum(jnp.log(site.stretch).sum() for site in sites.values()), log_jacobian),
        "first scores": (as_written(ravel_pytree(position | scores)[0], first), as_written(flat)),
        "new scores": (ravel_pytree(rescored)[0], ravel_pytree(scores)[0]),
    }
