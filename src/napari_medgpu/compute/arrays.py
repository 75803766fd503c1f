"""Telling NumPy, CuPy and Dask arrays apart without importing the last two."""

import sys
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

Array: TypeAlias = Any
"""A NumPy or CuPy array; where a user supplies it, also a Dask array or anything else that slices like one."""


def _is_instance(array: object, module: str, name: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), name, ()))


def is_cupy(array: object) -> bool:
    return _is_instance(array, "cupy", "ndarray")


def is_dask(array: object) -> bool:
    return _is_instance(array, "dask.array", "Array")


def array_module(array: object) -> ModuleType:
    """CuPy for a CuPy array, otherwise NumPy."""
    return sys.modules["cupy"] if is_cupy(array) else np


def to_host(array: Array) -> np.ndarray:
    """Any array as a NumPy array, without a copy if it is one."""
    return array.get() if is_cupy(array) else np.asarray(array)


def empty_beside(array: Array, dtype: DTypeLike) -> Array:
    """A new array of the same shape for the user to keep: on the same GPU for a CuPy array, otherwise in NumPy.

    It comes from CuPy's ordinary pool, so it does not count against a job's budget.
    """
    if not is_cupy(array):
        return np.empty(array.shape, dtype)
    cupy = array_module(array)
    with array.device, cupy.cuda.using_allocator(cupy.get_default_memory_pool().malloc):
        return cupy.empty(array.shape, dtype)
