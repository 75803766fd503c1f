"""Compiling CPU loops with Numba. Importing this module imports Numba, which takes a moment.

A kernel gives the same numbers whether it has just been compiled or comes from the cache. NaN and infinity behave as in
NumPy. `compiled` and `part` keep the order of sums; `inlined`, `shared` and by default `kernel` may change it.
"""

import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numba

from napari_medgpu.compute.numba_internals.linking import KernelCompiler, PartCompiler, for_any_constant

_COMMON: dict[str, Any] = {"error_model": "numpy", "nogil": True, "no_cfunc_wrapper": True}
_OF_KERNELS: dict[str, Any] = _COMMON | {"pipeline_class": KernelCompiler}
_OF_PARTS: dict[str, Any] = _COMMON | {"pipeline_class": PartCompiler, "no_cpython_wrapper": True}
_IN_ORDER = {"contract"}
_IN_ANY_ORDER = {"reassoc", "contract", "nsz", "arcp"}


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile a serial loop that releases the GIL, for `in_threads`.

    Numba's cache does not notice changes in other files, so one that calls them needs `compiled_across_files`.
    """
    try:
        return numba.njit(cache=True, fastmath=_IN_ORDER, **_OF_KERNELS, **options)(function)
    except RuntimeError:  # there is nowhere to write a cache
        return numba.njit(fastmath=_IN_ORDER, **_OF_KERNELS, **options)(function)


def compiled_across_files(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `compiled`, for a loop that calls parts in other files. Its name in the cache changes with any of them.

    It must make no array. Its parts then take arrays without counting references, which threads would contend for.
    """
    _name_after_parts(function)
    return compiled(function, _nrt=False)


def _name_after_parts(function: Callable[..., Any]) -> None:
    function.__qualname__ += f"_{_digest_of_parts(sys.modules[function.__module__])}"


def _digest_of_parts(start: ModuleType) -> str:
    """Of the package's modules whose compiled functions a module can reach, and of the numbers that they import."""
    digest = hashlib.sha256()
    modules = [start]
    for module in modules:
        with suppress(OSError):
            digest.update(Path(module.__file__ or "").read_bytes())
        for name, value in vars(module).items():
            if isinstance(value, int | float):
                digest.update(f"{name}={value}".encode())
            is_compiled = type(value).__module__.startswith("numba.") and callable(value)
            home = sys.modules.get(getattr(value, "__module__", "")) if is_compiled else value
            if isinstance(home, ModuleType) and home.__name__.startswith("napari_medgpu.") and home not in modules:
                modules.append(home)
    return digest.hexdigest()[:12]


def part(function: Callable[..., Any]) -> Any:
    """Compile a part of `compiled` loops, which is quicker than compiling a loop. Python must not call it."""
    return for_any_constant(numba.njit(fastmath=_IN_ORDER, **_OF_PARTS)(function))


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a part of a kernel."""
    return numba.njit(forceinline=True, fastmath=_IN_ANY_ORDER, **_OF_PARTS)(function)


def shared(function: Callable[..., Any]) -> Any:
    """Compile a large part of several kernels once."""
    return numba.njit(fastmath=_IN_ANY_ORDER, **_OF_PARTS)(function)


def kernel(
    signature: str, *, in_order: bool = False, makes_arrays: bool = False
) -> Callable[[Callable[..., None]], Any]:
    """Compile a serial kernel at once, through Numba's cache where its module has a file.

    One that makes arrays has to count references to all, and takes longer to compile.
    """
    options: dict[str, Any] = _OF_KERNELS | {"fastmath": _IN_ORDER if in_order else _IN_ANY_ORDER, "_nrt": makes_arrays}

    def compiled(function: Callable[..., None]) -> Any:
        if function.__module__.startswith("napari_medgpu."):  # generated modules have their helpers in their names
            _name_after_parts(function)
        if "__file__" in function.__globals__:
            with suppress(Exception):  # a cache that is full, read-only or damaged fails in many ways
                return numba.njit(signature, cache=True, **options)(function)
        return numba.njit(signature, **options)(function)

    return compiled
