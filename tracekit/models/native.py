"""Calling a C function from a compiled JAX program, with no Python in between.

One handler of XLA's foreign function interface serves every such function. The function's address
is an input of the program, so the program is the same in every process, and can be cached.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numba
import numpy as np
from numba.extending import intrinsic

from tracekit.models.compiling import NATIVE_CALL
from tracekit.validation import describe

ARRAY = -1
"""As an argument, this stands for the next input or, after those, the next result."""
ERROR = -2
"""As an argument, this stands for the address of a word in which to leave an error."""

_ARGUMENTS = 8  # A function is always passed so many words. C lets it ignore the last ones.
_Word = ctypes.c_int64
_ON_FAILURE = ctypes.CFUNCTYPE(_Word, _Word)
C_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int, *[_Word] * _ARGUMENTS)

# Where XLA's structures have their fields, counted in words. See xla/ffi/api/c_api.h.
_FRAME_EXTENSION, _FRAME_API, _FRAME_INPUTS, _FRAME_RESULTS = 1, 2, 5, 10
_LIST_SIZE, _LIST_BUFFERS, _BUFFER_DATA = 2, 4, 3
_EXTENSION_TYPE, _EXTENSION_METADATA, _METADATA_VERSION, _METADATA_TRAITS = 1, 3, 3, 4
_API_CREATE_ERROR = 6
_VERSION = 3 << 32  # These are the places in version 0.3. XLA refuses it if they have moved.
_INT = 2**32 - 1  # the part of a word that holds an int
_IS_METADATA, _INTERNAL_ERROR = 1, 13
# A function's table has these two addresses, and then its arguments.
_TABLE_FUNCTION, _TABLE_ON_FAILURE, _TABLE_ARGUMENTS = range(3)


class NativeFunction:
    """A function of integers and addresses that returns 0, or another `int` if it has failed.

    It runs on the CPU, and any number of threads may call it at once.

    Args:
        function: A pointer from ctypes. A Python function serves too, for a few microseconds more.
        arguments: Each is a constant, `ARRAY` or `ERROR`.
        on_failure: Takes the word that the function has left at `ERROR`. It returns the message
            with which the program ends, or None to go on with results that are all NaN.
    """

    def __init__(
        self, function: Any, arguments: Sequence[int], on_failure: Callable[[int], str | None]
    ) -> None:
        exceptions: list[str] = []
        messages: list[bytes] = []  # XLA reads one after `decide` has returned.

        def in_python(*words: int) -> int:
            try:
                return int(function(*words[: len(arguments)]))
            except BaseException as error:  # ctypes would print it and go on.
                exceptions.append(describe(error))
                return 1

        def decide(error: int) -> int:
            if (message := on_failure(error) if error else exceptions[-1]) is None:
                return 0
            messages.append(text := os.fsencode(message))
            return _address(ctypes.c_char_p(text))

        is_pointer = hasattr(function, "restype")
        self._callables = function if is_pointer else C_FUNCTION(in_python), _ON_FAILURE(decide)
        table = [*map(_address, self._callables), *arguments, *[0] * (_ARGUMENTS - len(arguments))]
        self._table = np.array(table, "int64").view("uint32")  # In float32, JAX has no int64.

    def __call__(self, sizes: Sequence[int], *inputs: jax.Array) -> list[jax.Array]:
        """Return vectors of these sizes, in JAX's precision."""
        _register()
        shapes = [jax.ShapeDtypeStruct((size,), jnp.result_type(float)) for size in sizes]
        word = jax.ShapeDtypeStruct((2,), "uint32")
        call = jax.ffi.ffi_call(NATIVE_CALL, [word, *shapes], vmap_method="sequential")
        status, *results = call(self._table, *inputs)
        return [jnp.where(status[0] == 0, result, np.nan) for result in results]


def _address(pointer: Any) -> int:
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


@intrinsic  # type: ignore[untyped-decorator]
def _words_at(_: Any, address: Any) -> Any:
    """In numba, return an address as a pointer to words."""
    pointer = numba.types.CPointer(numba.int64)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(numba.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _on_stack(_: Any) -> Any:
    """In numba, return the address of room for a function's arguments and one more word."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        word = context.get_value_type(numba.int64)
        room = numba.core.cgutils.alloca_once(builder, word, size=_ARGUMENTS + 1)
        return builder.ptrtoint(room, word)

    return numba.int64(), generate


@intrinsic  # type: ignore[untyped-decorator]
def _call(_: Any, address: Any, words: Any) -> Any:
    """In numba, call the function at an address with a tuple of words, and return a word."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        from llvmlite import ir

        word = context.get_value_type(numba.int64)
        function = ir.FunctionType(word, [word] * len(words)).as_pointer()
        values = numba.core.cgutils.unpack_tuple(builder, arguments[1])
        return builder.call(builder.inttoptr(arguments[0], function), values)

    return numba.int64(numba.int64, words), generate


def _handle(frame_address: int) -> int:
    """Answer one call from XLA. The first input is the function's table, and the first result its
    status. Return 0, or an error that ends the program.
    """
    frame = _words_at(frame_address)
    api = _words_at(frame[_FRAME_API])
    if frame[_FRAME_EXTENSION]:
        extension = _words_at(frame[_FRAME_EXTENSION])
        if extension[_EXTENSION_TYPE] & _INT == _IS_METADATA:
            metadata = _words_at(extension[_EXTENSION_METADATA])
            metadata[_METADATA_VERSION], metadata[_METADATA_TRAITS] = _VERSION, 0
            return 0
    inputs = _words_at(frame[_FRAME_INPUTS + _LIST_BUFFERS])
    results = _words_at(frame[_FRAME_RESULTS + _LIST_BUFFERS])
    table, stack = _words_at(_words_at(inputs[0])[_BUFFER_DATA]), _on_stack()
    words, taken, count = _words_at(stack), 0, frame[_FRAME_INPUTS + _LIST_SIZE]
    for place in range(_ARGUMENTS):
        words[place] = table[_TABLE_ARGUMENTS + place]
        if words[place] == ARRAY:
            taken += 1
            buffer = inputs[taken] if taken < count else results[taken - count + 1]
            words[place] = _words_at(buffer)[_BUFFER_DATA]
        elif words[place] == ERROR:
            words[place] = stack + 8 * _ARGUMENTS
    words[_ARGUMENTS] = 0
    given = words[0], words[1], words[2], words[3], words[4], words[5], words[6], words[7]
    status = _call(table[_TABLE_FUNCTION], given) & _INT
    _words_at(_words_at(results[0])[_BUFFER_DATA])[0] = status
    message = _call(table[_TABLE_ON_FAILURE], (words[_ARGUMENTS],)) if status else 0
    if not message:
        return 0
    words[0], words[1], words[2], words[3] = 4 * 8, 0, message, _INTERNAL_ERROR
    error: int = _call(api[_API_CREATE_ERROR], (stack,))
    return error


@functools.cache
def _register() -> object:
    """Compile the handler, and keep it for as long as the process lives."""
    handler = numba.cfunc(numba.int64(numba.int64))(_handle)
    jax.ffi.register_ffi_target(NATIVE_CALL, jax.ffi.pycapsule(handler.ctypes), platform="cpu")
    return handler
