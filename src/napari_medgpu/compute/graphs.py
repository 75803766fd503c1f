"""Many small kernels, recorded once and then started by one call. Importing this module imports CuPy."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import cupy
import numpy as np

from napari_medgpu.compute.arrays import Array
from napari_medgpu.compute.backend import Work


class _Recording:
    """The kernels of work that has run before. They use the same addresses each time, so this keeps their memory."""

    def __init__(self, work: Callable[[], Array]) -> None:
        allocate = cupy.cuda.get_allocator()
        memory = []

        def keep(size: int) -> Any:
            memory.append(allocate(size))
            return memory[-1]

        # Other threads may use the default stream meanwhile, which only a non-blocking one allows.
        with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(keep):
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeRelaxed)
            try:
                self._outputs = work()
            finally:
                self._graph = stream.end_capture()
        self._memory = memory

    def __call__(self) -> Array:
        self._graph.launch()
        return self._outputs


class Graph:
    """See `Backend.recorded`."""

    def __init__(self, work: Work, examples: Sequence[np.ndarray]) -> None:
        self._inputs = [cupy.array(example, order="C") for example in examples]
        self._work = partial(work, *self._inputs)
        self._work()  # compiles and loads the kernels
        cupy.cuda.get_current_stream().synchronize()
        self._replay = _Recording(self._work)
        self(*examples)  # the first launch is slow

    def __call__(self, *arrays: np.ndarray) -> tuple[Array, ...]:
        for target, array in zip(self._inputs, arrays, strict=True):
            target.set(array)
        outputs: tuple[Array, ...] = self._replay()
        cupy.cuda.get_current_stream().synchronize()  # pinned arrays are read only now
        return outputs


def replays(step: Callable[[], Array]) -> Iterator[Array]:
    """See `Backend.iterations`."""
    yield step()  # compiles and loads the kernels
    replay = _Recording(step)
    while True:
        yield replay()
