"""A Stan program with its data, as functions that JAX can trace."""

import ctypes
import re
from collections import Counter
from typing import Any

import jax

from tracekit.models.native import NativeFunction, in_python

_BUGS = re.compile(r"out of (range|bounds)|must (match in|be the same) size|^stanli compile|^mir:")
"""Stan stops for these. It has one error code, so only the text tells them from a rejection."""
_NUMBER = re.compile(r"(?<![\w.])-?(\d[\d.]*(e[-+]?\d+)?|inf|nan)\b")
_MAX_MESSAGES = 20


class StanProgram:
    """Wraps a model of BridgeStan's. Values are flat vectors, in Stan's order."""

    def __init__(self, bridge: Any) -> None:
        self.bridge = bridge
        self.rejections = Counter[str]()
        """How often the program rejected a proposal, by its message."""
        library, model = bridge.stanlib, bridge.model
        self._gradient = NativeFunction(library.bs_log_density_gradient, [model, 1, 1], self._fail)
        self._unconstrain = NativeFunction(library.bs_param_unconstrain, [model], self._ignore)
        self._constrain = NativeFunction(in_python(self._write_values), [], self._fail)
        self._write = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 7)(
            ("bs_param_constrain", library)
        )
        self.log_density = jax.custom_vjp(lambda flat: self._with_gradient(flat)[0])
        self.log_density.defvjp(self._with_gradient, lambda gradient, scale: (scale * gradient,))

    def constrain(
        self, flat: jax.Array, *, transformed: bool = False, key: jax.Array | None = None
    ) -> jax.Array:
        """Return the parameters, then any transformed ones, and with a key the generated ones."""
        generated = key is not None
        seed = 0 if key is None else jax.random.bits(key, dtype="uint32")
        size = self.bridge.param_num(include_tp=transformed, include_gq=generated)
        return self._constrain(
            [size], jax.numpy.array([transformed, generated, seed], "int64"), flat
        )[0]

    def unconstrain(self, parameters: jax.Array) -> jax.Array:
        """Return the position of some parameters. It is NaN if they break a constraint."""
        return self._unconstrain([self.bridge.param_unc_num()], parameters)[0]

    def _with_gradient(self, flat: jax.Array) -> tuple[jax.Array, jax.Array]:
        density, gradient = self._gradient([1, flat.size], flat)
        return density[0], gradient

    def _write_values(self, options: int, flat: int, values: int, error: int, *_: int) -> int:
        transformed, generated, seed = (ctypes.c_int64 * 3).from_address(options)
        generator = self.bridge.new_rng(seed) if generated else None
        random = generator.ptr if generator else 0
        status: int = self._write(
            self.bridge.model, transformed, generated, flat, values, random, error
        )
        return status

    def _fail(self, error: int) -> str | None:
        """Count a rejection, or return the message of an error that must end the run."""
        if _BUGS.search(message := self._take_message(error)):
            return message
        message = _NUMBER.sub("...", message)
        if message in self.rejections or len(self.rejections) < _MAX_MESSAGES:
            self.rejections[message] += 1
        return None

    def _ignore(self, error: int) -> None:
        self._take_message(error)

    def _take_message(self, error: int) -> str:
        message = ctypes.string_at(error).decode(errors="replace").strip()
        self.bridge.stanlib.bs_free_error_msg(ctypes.c_char_p(error))
        return message
