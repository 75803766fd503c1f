"""Many small kernels, recorded once and then started by one call. Importing this module imports CuPy."""

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from napari_medgpu.compute.arrays import Array
from napari_medgpu.compute.backend import Work


class Graph:
    """See `Backend.recorded`. The kernels use the same addresses each time, so this keeps all their memory."""

    def __init__(self, work: Work, examples: Sequence[np.ndarray]) -> None:
        self._work = work
        self._inputs = [cupy.array(example, order="C") for example in examples]
        work(*self._inputs)  # compiles and loads the kernels
        cupy.cuda.get_current_stream().synchronize()
        allocate = cupy.cuda.get_allocator()
        memory = []

        def keep(size: int) -> Any:
            memory.append(allocate(size))
            return memory[-1]

        # Other threads may use the default stream meanwhile, which only a non-blocking one allows.
        with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(keep):
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeRelaxed)
            try:
                self._outputs = work(*self._inputs)
            finally:
                self._graph = stream.end_capture()
        self._memory = memory
        self(*examples)  # the first launch is slow

    def __call__(self, *arrays: np.ndarray) -> tuple[Array, ...]:
        for target, array in zip(self._inputs, arrays, strict=True):
            target.set(array)
        self._graph.launch()
        cupy.cuda.get_current_stream().synchronize()  # pinned arrays are read only now
        return self._outputs
