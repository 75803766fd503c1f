"""Compiling CPU loops with Numba. Importing this module imports Numba, which takes a moment."""

from collections.abc import Callable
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
