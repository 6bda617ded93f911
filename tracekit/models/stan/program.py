"""A Stan program with its data, as functions that JAX can trace."""

import contextlib
import ctypes
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from tracekit.errors import Failure
from tracekit.models.native import ARRAY, C_FUNCTION, ERROR, NativeFunction

_NUMBER = re.compile(r"(?<![\w.])-?(\d[\d.]*(e[-+]?\d+)?|inf|nan)\b")
_MAX_MESSAGES = 10

_ONE_AT_A_TIME = threading.Lock()
"""A library that was compiled without threads has one tape for all its gradients."""


class StanProgram:
    """Wraps a model of BridgeStan's. Values are flat vectors, in Stan's order."""

    def __init__(self, bridges: Sequence[Any], is_fatal: Callable[[str], bool]) -> None:
        """The last of the models has the generated quantities, and the first all the rest."""
        self.bridge, self._generating, model = bridges[0], bridges[-1], bridges[0].model
        self.has_threads = "STAN_THREADS=true" in self.bridge.model_info()
        self._failures, self._examples = Counter[Failure](), dict[str, Failure]()
        self._counting, self._is_fatal = threading.Lock(), is_fatal
        rejected = partial(self._fail, Failure("Stan rejected a point"))
        self._gradient = NativeFunction(
            self._function("bs_log_density_gradient"),
            [model, True, True, ARRAY, ARRAY, ARRAY, ERROR],
            rejected,
        )
        self._unconstrain = NativeFunction(
            self._function("bs_param_unconstrain"), [model, ARRAY, ARRAY, ERROR], rejected
        )
        self._constrain = [
            NativeFunction(
                self._function("bs_param_constrain"),
                [model, transformed, False, ARRAY, ARRAY, 0, ERROR],
                rejected,
            )
            for transformed in (False, True)
        ]
        self._generate = NativeFunction(
            partial(self._write_generated, self._from_python("bs_param_constrain")),
            [ARRAY, ARRAY, ARRAY, ERROR],
            partial(self._fail, Failure("The generated quantities are NaN", spoils_draws=True)),
        )
        self.log_density = jax.custom_vjp(lambda flat: self._with_gradient(flat)[0])
        self.log_density.defvjp(self._with_gradient, lambda gradient, scale: (scale * gradient,))

    def columns(self) -> list[list[str]]:
        """Return the names of the parameters, the transformed ones and the generated quantities."""
        count = self.bridge.param_num()
        names = self.bridge.param_names(include_tp=True)
        return [names[:count], names[count:], self._generating.param_names(include_gq=True)[count:]]

    def constrain(self, flat: jax.Array, *, transformed: bool = False) -> jax.Array:
        """Return the parameters, and then the transformed ones if they are asked for."""
        return self._constrain[transformed]([self.bridge.param_num(include_tp=transformed)], flat)[
            0
        ]

    def generate(self, flat: jax.Array, key: jax.Array) -> jax.Array:
        """Return the parameters, and then the generated quantities."""
        seed = jax.random.bits(key, dtype="uint32")
        return self._generate([self._generating.param_num(include_gq=True)], seed, flat)[0]

    def unconstrain(self, parameters: jax.Array) -> jax.Array:
        """Return the position of some parameters. It is NaN if they break a constraint."""
        return self._unconstrain([self.bridge.param_unc_num()], parameters)[0]

    def take_failures(self) -> Counter[Failure]:
        """Return how often each message has come since the last call, whatever its numbers."""
        with self._counting:
            taken, self._failures = self._failures, Counter()
        return taken

    def _with_gradient(self, flat: jax.Array) -> tuple[jax.Array, jax.Array]:
        density, gradient = self._gradient([1, flat.size], flat)
        return jnp.squeeze(density), gradient

    def _function(self, name: str) -> Callable[..., int]:
        return (
            C_FUNCTION((name, self.bridge.stanlib)) if self.has_threads else self._from_python(name)
        )

    def _from_python(self, name: str) -> Callable[..., int]:
        """Return a function of the library that waits for its turn, if it has to."""
        function = C_FUNCTION((name, self.bridge.stanlib))
        turn = contextlib.nullcontext() if self.has_threads else _ONE_AT_A_TIME

        def call(*words: int) -> int:
            with turn:
                return int(function(*words, *[0] * (len(function.argtypes) - len(words))))

        return call

    def _write_generated(
        self, write: Callable[..., int], seed: int, flat: int, values: int, error: int
    ) -> int:
        generator = self.bridge.new_rng(ctypes.c_uint32.from_address(seed).value)
        return write(self._generating.model, False, True, flat, values, generator.ptr, error)

    def _fail(self, what: Failure, error: int) -> str | None:
        """Count a failure that Stan would let pass. Return the message of any other."""
        message = os.fsdecode(ctypes.string_at(error)).strip()
        self.bridge.stanlib.bs_free_error_msg(ctypes.c_char_p(error))
        if self._is_fatal(message):
            return message
        with self._counting:
            kind = what.message + _NUMBER.sub("", message)
            if kind not in self._examples and len(self._examples) < _MAX_MESSAGES:
                self._examples[kind] = what._replace(message=f"{what.message}: {message}")
            self._failures[self._examples.get(kind, what)] += 1
        return None
