"""BlackJAX's NUTS writing through `TraceWriter`. Kill it and run it again: it goes on.

python examples/blackjax_loop.py blackjax.zarr
"""

import sys

import blackjax
import jax
import jax.numpy as jnp

import tracekit

CHAINS, DRAWS, BLOCK, SIZE = 2, 2000, 100, 5


def log_density(x):
    return -((x / jnp.arange(1, SIZE + 1)) ** 2).sum() / 2


@jax.jit
@jax.vmap
def warm_up(key):
    warmup = blackjax.window_adaptation(blackjax.nuts, log_density)
    (state, tuned), _ = warmup.run(key, jnp.ones(SIZE), num_steps=300)
    return {"chain": tuple(state), "tuned": tuned, "key": jax.random.key_data(key)}


@jax.jit
@jax.vmap
def next_block(sampler):
    """All that the next block depends on is in `sampler`, as plain arrays."""
    nuts = blackjax.nuts(log_density, **sampler["tuned"])
    key, block_key = jax.random.split(jax.random.wrap_key_data(sampler["key"]))

    def step(state, key):
        state, info = nuts.step(key, state)
        return state, (state.position, state.logdensity, info.is_divergent)

    state = blackjax.mcmc.hmc.HMCState(*sampler["chain"])
    state, draws = jax.lax.scan(step, state, jax.random.split(block_key, BLOCK))
    return {**sampler, "chain": tuple(state), "key": jax.random.key_data(key)}, draws


def main(target):
    schema = tracekit.Schema(
        chains=CHAINS,
        draws=DRAWS,
        variables=[
            tracekit.Variable("x", SIZE, "float32"),
            tracekit.Variable("lp", dtype="float32", group="sample_stats"),
            tracekit.Variable("diverging", dtype=bool, group="sample_stats"),
        ],
    )
    with tracekit.TraceWriter(target, schema, resume=True, lockstep=True) as writer:
        sampler = writer.state
        if sampler is None:
            sampler = warm_up(jax.random.split(jax.random.key(0), CHAINS))
            writer.flush(state=sampler)
        for _ in range(writer.chain_draws[0], DRAWS, BLOCK):
            sampler, (x, lp, diverging) = next_block(sampler)
            writer.append(posterior={"x": x}, sample_stats={"lp": lp, "diverging": diverging})
            writer.flush(state=sampler)
    return writer.finalize()


if __name__ == "__main__":
    print(tracekit.summary(main(sys.argv[1] if sys.argv[1:] else "blackjax.zarr")))
