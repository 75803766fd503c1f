"""CUDA source files, and launches that are checked against the kernels' own signatures.

A kernel is an `extern "C" __global__` function. Its parameters are pointers, plain numbers, or structs passed as
NumPy structured arrays of one element. Variants are made with `#define`s, so that each is compiled when it is loaded.
"""

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

Dimensions: TypeAlias = int | tuple[int, ...]
Launcher: TypeAlias = Callable[[str, tuple[int, ...], tuple[int, ...], tuple[Any, ...], int], None]
"""Starts a compiled kernel, given its name, grid, block, packed arguments and bytes of dynamic shared memory."""

_NUMBERS = {
    "float": np.float32,
    "double": np.float64,
    "int": np.int32,
    "unsigned": np.uint32,
    "long long": np.int64,
    "unsigned long long": np.uint64,
    "short": np.int16,
    "unsigned char": np.uint8,
    "bool": np.bool_,
}
_KERNEL = re.compile(r'extern "C" __global__ void\s+(?:__launch_bounds__\([^)]*\)\s+)?(\w+)\s*\(([^)]*)\)')
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


@cache
def read_source(path: Path) -> str:
    """The text of a `.cu` file with its own headers spliced in, since CuPy's cache would not see them change.

    A header is looked for beside the file, then in this package.
    """

    def header(match: re.Match[str]) -> str:
        beside = path.parent / match[1]
        return read_source(beside if beside.exists() else Path(__file__).parent / match[1])

    return _INCLUDE.sub(header, path.read_text(encoding="utf-8"))


def with_defines(source: str, defines: dict[str, int]) -> str:
    return "".join(f"#define {name} {int(value)}\n" for name, value in sorted(defines.items())) + source


@cache
def signatures(source: str) -> dict[str, list[tuple[str, str, bool]]]:
    """For each kernel in `source`, the name and C type of each parameter, and whether it is a pointer."""

    def parameter(text: str) -> tuple[str, str, bool]:
        *kind, name = re.sub(r"\b(const|volatile|__restrict__)\b|\*", " ", text).split()
        return name, " ".join(kind), "*" in text

    code = re.sub(r"//.*", "", source)
    return {name: [parameter(text) for text in listed.split(",")] for name, listed in _KERNEL.findall(code)}


def blocks(items: int, per_block: int) -> int:
    """The number of blocks that covers `items`."""
    return -(-int(items) // per_block)


class Kernels:
    """The compiled kernels of one source."""

    def __init__(self, source: str, launcher: Launcher, array_type: type) -> None:
        self._launcher = launcher
        self._packers = {
            name: [_packer(f"{name}({parameter})", kind, is_pointer, array_type) for parameter, kind, is_pointer in own]
            for name, own in signatures(source).items()
        }

    def launch(self, name: str, grid: Dimensions, block: Dimensions, *arguments: Any, shared: int = 0) -> None:
        """Start a kernel. Numbers are converted to the declared types; arrays must have them and be contiguous."""
        packed = tuple([pack(value) for pack, value in zip(self._packers[name], arguments, strict=True)])
        self._launcher(name, _triple(grid), _triple(block), packed, int(shared))


def _packer(where: str, kind: str, is_pointer: bool, array_type: type) -> Callable[[Any], Any]:
    """Checks one argument, and gives it as the launcher takes it."""
    number = _NUMBERS.get(kind)
    dtype = number and np.dtype(number)

    def as_pointer(value: Any) -> Any:
        if value is None:
            return np.uint64(0)
        array: Any = value
        if not isinstance(value, array_type) or not array.flags.c_contiguous:
            raise TypeError(f"{where} needs a contiguous array on the device")
        if dtype is not None and array.dtype != dtype:
            raise TypeError(f"{where} needs {kind}, not {array.dtype}")
        return array

    def as_struct(value: Any) -> Any:
        if not isinstance(value, np.ndarray) or value.size != 1 or value.dtype.names is None:
            raise TypeError(f"{where} needs a structured array of one element")
        return value

    if is_pointer:
        return as_pointer
    if number is None:
        return as_struct
    return lambda value: number(value.item() if isinstance(value, np.generic) else value)  # a Python int cannot wrap


def _triple(dimensions: Dimensions) -> tuple[int, ...]:
    given = dimensions if isinstance(dimensions, tuple) else (dimensions,)
    return (*map(int, given), 1, 1)[:3]
