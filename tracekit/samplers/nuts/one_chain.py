"""A block of one chain of NUTS, whose innermost loop of transitions carries no adaptation."""

from functools import partial

import jax.numpy as jnp
from jax import lax

from tracekit.models.arguments import Call, PyTree
from tracekit.samplers.blocks import Block, LoopLimits, continue_block, empty_block, is_unfinished
from tracekit.samplers.nuts.kernel import FisherNUTS
from tracekit.samplers.nuts.state import State
from tracekit.samplers.states import when


def advance_one_chain(
    kernel: FisherNUTS, call: Call, state: State, limits: LoopLimits, spare: PyTree
) -> Block:
    """Advance a chain by one block. In warmup, that loop ends after each transition to adapt."""

    def run_and_adapt(block: Block) -> Block:
        before, in_warmup = block.state, kernel.is_in_warmup(block.state)
        stop = jnp.where(in_warmup, block.summary.iterations + 1, limits.stop)
        block = continue_block(kernel, call, limits._replace(stop=stop), block)
        adapt = partial(kernel.adapt, before, call=call)
        return block._replace(state=when(in_warmup, adapt, block.state))

    first = empty_block(kernel, state, limits, spare)
    return lax.while_loop(partial(is_unfinished, limits), run_and_adapt, first)
