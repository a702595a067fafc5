"""Builds and loads trampoline.cc, and answers its requests with the definitions and the CPU kernels."""

import ctypes
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from mindspore._c_expression.typing import type_to_type_id

from moefuse.kernels import cpu
from moefuse.kernels.cpu.gxx import cached_library

from .bridge import mindspore_dtype, mindspore_shape
from .signature import decode

_SOURCE = Path(__file__).with_suffix(".cc")
_FLAGS = ("-O2", "-fopenmp", "-D_GLIBCXX_USE_CXX11_ABI=0")  # MindSpore's string ABI
_RUN, _SHAPES, _TYPES = range(3)

Shapes = tuple[tuple[int, ...], ...]


@lru_cache(cpu.PLANS)
def _output_shapes(text: bytes, shapes: Shapes) -> list[int]:
    outputs = map(mindspore_shape, decode(text).bind(shapes).outputs)
    return [word for shape in outputs for word in (len(shape), *shape)]


@lru_cache(cpu.PLANS)
def _kernel(text: bytes, shapes: Shapes, threads: int) -> Callable[[Any], None]:
    call, present = decode(text).bind(shapes), list(decode(text).inputs)
    kernel, _ = cpu.prepare(call, [None] * len(call.operator.inputs), threads, cpu.current_target())
    places = [present.index(tensor.name) if tensor.name in present else None for tensor in call.operator.inputs]
    places += range(len(present), len(present) + len(call.outputs))
    return lambda tensors: kernel(*[0 if place is None else tensors[place] for place in places])


_WORDS = ctypes.POINTER(ctypes.c_int64)


@ctypes.CFUNCTYPE(
    ctypes.c_int,
    *(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int), ctypes.POINTER(_WORDS), _WORDS),
    *(ctypes.c_int, _WORDS, ctypes.c_int),
)
def _handler(
    request: int, text: bytes, ranks: Any, sizes: Any, tensors: Any, threads: int, reply: Any, room: int
) -> int:
    try:
        signature = decode(text)
        if request == _TYPES:
            words = [type_to_type_id(mindspore_dtype(dtype)) for dtype in signature.outputs]
        else:
            shapes = tuple([tuple(sizes[at][:rank]) for at, rank in enumerate(ranks[: len(signature.inputs)])])
            if request == _RUN:
                _kernel(text, shapes, threads)(tensors)
                return 0
            words = _output_shapes(text, shapes)
        if 8 * len(words) > room:
            raise ValueError(f"{signature.operator.name}: the outputs have too many dimensions")
        for at, word in enumerate(words):
            reply[at] = word
        return len(words)
    except BaseException as error:  # ctypes would print it and report success
        message = (str(error) or repr(error)).encode()[: room - 1]
        ctypes.memmove(reply, message, len(message))
        return -1


@cache
def load_library() -> ctypes.CDLL:
    """Exported models hold its path, so that depends on no version."""
    sources = {_SOURCE.name: _SOURCE.read_text()}
    path = cached_library("mindspore/trampoline.so", sources, _FLAGS, "the library that MindSpore calls")
    if ":" in str(path):
        raise ImportError(f"MindSpore cannot load {path}, as it holds a colon. Set MOEFUSE_CACHE_DIR to another folder")
    library = ctypes.CDLL(str(path))
    library.SetHandler(_handler)
    cpu.share_openmp_threads(str(path))
    return library


def thread_count() -> int:
    """OpenMP's: every core, or OMP_NUM_THREADS."""
    return load_library().omp_get_max_threads()
