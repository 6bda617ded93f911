"""Calling a C function from a compiled JAX program, with no Python in between.

One handler of XLA's foreign function interface serves every such function. The function's address
is an input of the program, so the program is the same in every process, and can be cached.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numba
import numpy as np
from numba.extending import intrinsic

from tracekit.errors import InputError
from tracekit.models.compiling import runs_on_cpu

MAX_ARGUMENTS = 8
"""A function is always passed so many words. C lets it ignore those that it does not take."""

_TARGET = "tracekit_native"
_Word = ctypes.c_int64
_ON_FAILURE = ctypes.CFUNCTYPE(_Word, _Word)
_IN_PYTHON = ctypes.CFUNCTYPE(_Word, *[_Word] * MAX_ARGUMENTS)

# Where XLA's structures have their fields, counted in words. See xla/ffi/api/c_api.h.
_FRAME_EXTENSION, _FRAME_API, _FRAME_INPUTS, _FRAME_RESULTS = 1, 2, 5, 10
_LIST_SIZE, _LIST_BUFFERS, _BUFFER_DATA = 2, 4, 3
_EXTENSION_TYPE, _EXTENSION_METADATA, _METADATA_VERSION, _METADATA_TRAITS = 1, 3, 3, 4
_API_CREATE_ERROR = 6
_VERSION = 3 << 32  # These are the places in version 0.3. XLA refuses it if they have moved.
_INT = 2**32 - 1  # the part of a word that holds an int
_IS_METADATA, _INTERNAL_ERROR = 1, 13
# A function's table has these two addresses, the number of its constants, and then those.
_TABLE_FUNCTION, _TABLE_ON_FAILURE, _TABLE_COUNT, _TABLE_CONSTANTS = range(4)


class NativeFunction:
    """A C function `int f(constants..., inputs..., results..., char **error)`.

    Constants are integers or pointers, and inputs and results are pointers to arrays. Any number of
    threads may call it at once.
    """

    def __init__(
        self, function: Any, constants: Sequence[int], on_failure: Callable[[int], str | None]
    ) -> None:
        """`on_failure` takes the address of the error. It returns a message to end the program."""
        self._messages: list[bytes] = []

        def decide(error: int) -> int:
            if (message := on_failure(error)) is None:
                return 0
            self._messages.append(text := message.encode())  # It must outlive this call.
            return _address(ctypes.c_char_p(text))

        self._callables = function, _ON_FAILURE(decide)
        addresses = map(_address, self._callables)
        self._table = np.array([*addresses, len(constants), *constants], "int64")

    def __call__(self, sizes: Sequence[int], *inputs: jax.Array) -> list[jax.Array]:
        """Return vectors of these sizes. After a failure that is let pass, they are all NaN."""
        if not runs_on_cpu() or jnp.result_type(float) != "float64":
            raise InputError(
                "This model is compiled for the CPU, in float64. Leave out precision and, on a "
                "machine with a GPU, set JAX_PLATFORMS=cpu."
            )
        _register()
        shapes = [jax.ShapeDtypeStruct((size,), "float64") for size in sizes]
        call = jax.ffi.ffi_call(
            _TARGET, [jax.ShapeDtypeStruct((), "int64"), *shapes], vmap_method="sequential"
        )
        status, *results = call(self._table, *inputs)
        return [jnp.where(status == 0, result, np.nan) for result in results]


def in_python(function: Callable[..., int]) -> Any:
    """Return a Python function of words as a C function. Each call takes a few microseconds."""
    return _IN_PYTHON(function)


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
        room = numba.core.cgutils.alloca_once(builder, word, size=MAX_ARGUMENTS + 1)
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
    words, count = _words_at(stack), table[_TABLE_COUNT]
    for place in range(count):
        words[place] = table[_TABLE_CONSTANTS + place]
    for buffers, first in ((inputs, _FRAME_INPUTS), (results, _FRAME_RESULTS)):
        for place in range(1, frame[first + _LIST_SIZE]):
            words[count] = _words_at(buffers[place])[_BUFFER_DATA]
            count += 1
    words[count], words[MAX_ARGUMENTS] = stack + 8 * MAX_ARGUMENTS, 0  # for the error
    given = words[0], words[1], words[2], words[3], words[4], words[5], words[6], words[7]
    status = _call(table[_TABLE_FUNCTION], given) & _INT
    _words_at(_words_at(results[0])[_BUFFER_DATA])[0] = status
    message = _call(table[_TABLE_ON_FAILURE], (words[MAX_ARGUMENTS],)) if status else 0
    if not message:
        return 0
    words[0], words[1], words[2], words[3] = 4 * 8, 0, message, _INTERNAL_ERROR
    error: int = _call(api[_API_CREATE_ERROR], (stack,))
    return error


@functools.cache
def _register() -> object:
    """Compile the handler, and keep it for as long as the process lives."""
    handler = numba.cfunc(numba.int64(numba.int64))(_handle)
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler.ctypes), platform="cpu")
    return handler
