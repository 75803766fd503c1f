"""Telling NumPy, CuPy and Dask arrays apart without importing the last two."""

import sys
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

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
