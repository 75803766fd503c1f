"""Compiling CPU loops with Numba. Importing this module imports Numba, which takes a moment."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a serial loop that releases the GIL, for `in_threads`. NaN and infinity behave as in NumPy.

    Numba's cache does not notice changes in other files, so such a function may call only those in its own file.
    """
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # there is nowhere to write a cache
        return numba.njit(**options)(function)


_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz", "arcp"},
    "error_model": "numpy",
    "nogil": True,
    "no_cfunc_wrapper": True,
}
_OF_PARTS: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a part of a kernel."""
    return numba.njit(forceinline=True, **_OF_PARTS)(function)


def shared(function: Callable[..., Any]) -> Any:
    """Compile a large part of several kernels once."""
    return numba.njit(**_OF_PARTS)(function)


def kernel(signature: str) -> Callable[[Callable[..., None]], Any]:
    """Compile a serial kernel at once, through Numba's cache where its module has a file."""

    def compiled(function: Callable[..., None]) -> Any:
        if "__file__" in function.__globals__:
            with suppress(Exception):  # a cache that is full, read-only or damaged fails in many ways
                return numba.njit(signature, cache=True, **_OPTIONS)(function)
        return numba.njit(signature, **_OPTIONS)(function)

    return compiled
