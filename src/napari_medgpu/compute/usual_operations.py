"""The array operations that most jobs use. CuPy compiles a kernel for each function, types and layout in memory."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from napari_medgpu.compute.arrays import Array
from napari_medgpu.compute.flags import count_true

Operation: TypeAlias = Callable[[], object]

_ARITHMETIC = "multiply subtract add divide"
_COMPARISONS = "less greater less_equal greater_equal equal not_equal"
_SEVERAL_BLOCKS = (1 << 18) + 3  # values; CuPy searches and counts fewer with other kernels


class _Samples:
    """Tiny arrays of one type, in each layout."""

    def __init__(self, xp: ModuleType, dtype: type) -> None:
        self.cube: Array = xp.asarray(np.ones((3, 3, 3), dtype))
        self.four_axes: Array = xp.asarray(np.ones((3, 3, 3, 3), dtype))
        self.matrix = self.cube[0]
        self.row = self.matrix[0]
        self.column = self.row[:, None]
        self.single = self.row[:1].reshape(())
        self.strided = (self.matrix[:, 0], self.matrix.T, self.cube.T)
        self.flat_pairs = [(self.row, self.row), (self.row, 1.0), (1.0, self.row)]
        self.broadcast_pairs = [(self.matrix, self.row), (self.row, self.matrix), (self.row, self.column)]
        self.rarer_pairs = [
            (self.single, 1.0),
            (1.0, self.single),
            (self.single, self.single),
            (self.row, self.single),
            (self.cube.T, self.column),
            (self.cube, self.column),
        ]


def usual_operations(xp: ModuleType) -> Iterator[Operation]:
    """The commonest first. None changes the values of another's operands."""
    floats, doubles, flags, counts, ints = (_Samples(xp, own) for own in (np.float32, float, bool, np.int64, np.int32))
    each = partial(_each, xp)
    yield from _copies(xp, floats)
    yield from each("abs sqrt square negative exp log isnan isfinite", [(floats.row,)])
    yield from each(f"{_ARITHMETIC} maximum minimum {_COMPARISONS}", floats.flat_pairs[:2])
    yield from each("where", [(flags.row, *pair) for pair in (*floats.flat_pairs, (1.0, 1.0))])
    yield from each("clip", [(floats.row, 0.0, 1.0)])
    yield from each("take", [(floats.row, counts.row), (floats.matrix, counts.row, 1)])
    yield from each(_ARITHMETIC, [floats.flat_pairs[2], *floats.broadcast_pairs])
    yield from (partial(own.row.astype, to) for own in (flags, doubles, floats, counts) for to in (np.float32, float))
    yield from each("invert", [(flags.row,)])
    yield from each("bitwise_and bitwise_or logical_or", flags.flat_pairs[:1])
    yield from each("matmul", [(floats.matrix, floats.cube), (floats.cube, floats.cube)])
    yield from each(_ARITHMETIC, floats.rarer_pairs)
    yield from _selections(xp, floats, counts)
    yield from each("sum max min argmax argmin mean", [(floats.matrix, 0), (floats.cube.T, 1)])
    yield from each("any all", [(flags.matrix, 0), (flags.cube.T, 1)])
    yield from each("sum", [(flags.cube.T, 1), (doubles.matrix, 0)])
    yield from each("sum", [(flags.matrix, 0, np.int32), (floats.matrix, 0, float), (floats.matrix, 1, float)])
    yield from each("maximum minimum less_equal greater_equal", floats.broadcast_pairs[:1])
    yield from each("multiply", [(floats.row, flags.row), (floats.matrix, flags.row), (floats.cube, flags.column)])
    yield from each("where", [(flags.row, floats.matrix, 1.0), (flags.column, floats.cube, 1.0)])
    yield from each("minimum multiply", [(floats.matrix.T, 1.0)])
    yield from each("interp", [(own.matrix, doubles.row, doubles.row) for own in (floats, doubles)])
    yield from each("multiply", [(doubles.row, flags.row)])
    yield from each("divide", [(doubles.row, counts.row), (floats.matrix, doubles.column)])
    yield from each("std median rint", [(floats.row,)])
    yield from each("sqrt", [(floats.single,), (doubles.row,)])
    yield from each("power copysign", floats.flat_pairs[:2])
    yield from each(_ARITHMETIC, [*doubles.flat_pairs, *doubles.broadcast_pairs])
    yield from each(_ARITHMETIC, [(floats.row, doubles.row), (doubles.row, floats.row)])
    yield from each("maximum minimum greater", doubles.flat_pairs[:2])
    yield from each("abs square negative", [(doubles.row,)])
    yield from each("take", [(own.row, counts.row) for own in (doubles, counts, ints)])
    yield from each("add subtract maximum equal greater bitwise_and", [(counts.row, 1)])
    yield from each("add", [(ints.row, ints.row), (ints.matrix, ints.row)])
    yield from (partial(own.row.astype, np.int32) for own in (flags, floats))
    whole_pairs = [(1, 1), (counts.row, 1), (1, counts.row), (counts.row, counts.row)]
    yield from each("where", [(flags.row, *pair) for pair in (*doubles.flat_pairs[:2], *whole_pairs)])
    yield from each("full", [(3, 1, np.float32), (3, 1, np.int32)])
    yield from each("arange", [(3,)])
    yield from each("cumsum", [(doubles.matrix, 1)])
    yield from each("take", [(own.row, indices.cube) for own in (floats, ints) for indices in (counts, ints)])
    yield from _in_boxes(xp, floats, flags)
    yield from each("divide", [(floats.single, floats.row)])
    yield from each("add", [(floats.row, flags.row)])
    yield from each("mean", [(flags.matrix, 0, np.float32)])
    yield from each("where", [(flags.row, np.float32(1), np.float32(1))])
    yield from each("matmul", [(floats.matrix, floats.four_axes)])
    yield partial(floats.matrix.__setitem__, counts.row, floats.cube[1])
    yield partial(xp.copyto, floats.row, floats.matrix[1], where=flags.row)
    for own in doubles, flags, counts:
        yield from _copies(xp, own)
    yield from _by_labels(xp, floats, doubles, counts)


def _each(xp: ModuleType, names: str, operands: list[Any]) -> Iterator[Operation]:
    return (partial(getattr(xp, name), *own) for name, own in product(names.split(), operands))


def _copies(xp: ModuleType, samples: _Samples) -> Iterator[Operation]:
    yield samples.row.copy
    yield from (partial(own.fill, 1) for own in (samples.row, samples.single, samples.strided[0]))
    for view in samples.strided:
        yield partial(xp.ascontiguousarray, view)
        yield partial(xp.copyto, view, xp.asarray(np.ones(view.shape, view.dtype)))


def _in_boxes(xp: ModuleType, floats: _Samples, flags: _Samples) -> Iterator[Operation]:
    """On parts of images, as padding and tiles give."""
    for shape in (3, 3, 3), (3, 3, 3, 3):
        box = xp.asarray(np.zeros(np.add(shape, 1), np.float32))[(slice(3),) * len(shape)]
        whole, marks = (own.cube if len(shape) == 3 else own.four_axes for own in (floats, flags))
        yield from (partial(box.__setitem__, ..., source) for source in (whole, marks))
        yield partial(xp.add, box, whole, box)
        yield partial(xp.subtract, whole, box)
    yield partial(xp.bitwise_and, flags.row, flags.column)


def _by_labels(xp: ModuleType, floats: _Samples, doubles: _Samples, counts: _Samples) -> Iterator[Operation]:
    """As sums and means over clusters or regions take."""
    sizes = counts.matrix[:, -1:]
    yield from _each(xp, "maximum greater", [(sizes, 1)])
    yield sizes[:, 0].min
    yield partial(xp.copyto, floats.matrix[:, 0], doubles.row)
    yield partial(xp.copyto, floats.matrix[:, 1:], xp.asarray(np.ones((3, 2))))
    yield doubles.single.copy
    yield partial(counts.row.astype, np.uint8)
    yield partial(xp.add.reduceat, xp.asarray(np.ones((1, _SEVERAL_BLOCKS))), xp.asarray(np.arange(3)), axis=1)


def _selections(xp: ModuleType, floats: _Samples, counts: _Samples) -> Iterator[Operation]:
    flags = xp.asarray(np.ones(_SEVERAL_BLOCKS, bool))
    yield partial(count_true, flags)
    yield partial(xp.flatnonzero, flags)
    yield partial(xp.asarray(np.ones(len(flags), np.float32)).__getitem__, flags)
    yield partial(floats.row.__setitem__, counts.row, floats.row)
    yield partial(floats.matrix.__getitem__, (counts.row, counts.row))
