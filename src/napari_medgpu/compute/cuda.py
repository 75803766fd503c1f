"""An NVIDIA GPU, through CuPy. Importing this module imports CuPy."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import cupy
import numpy as np
from numpy.typing import DTypeLike

from napari_medgpu.compute import transfers
from napari_medgpu.compute.arrays import Array, is_cupy
from napari_medgpu.compute.backend import Backend, Work
from napari_medgpu.compute.graphs import Graph, replays
from napari_medgpu.compute.kernels import Kernels, with_defines
from napari_medgpu.compute.memory import format_size, shortage
from napari_medgpu.compute.pool import JobPool

_SHARE_OF_FREE_MEMORY = 0.8  # the rest is for the display, libraries' workspaces and kernels' local memory
_SHARE_FOR_A_KEPT_INPUT = 1 / 16  # of the budget
_OLDEST_ARCHITECTURE = 75
_FOR_HOPPER = ("-arch=sm_90a",)  # its own instructions need more than the architecture that CuPy names
_PROBE = 'extern "C" __global__ void probe(int* out) { *out = 42; }'

_chain = threading.local()
_USUAL_REDUCTIONS = cupy._core.get_reduction_accelerators()
_jobs: list[None] = []  # that are running, in any thread or within each other
_COMPILERS = 4  # threads; NVRTC gains nothing from more


@cache
def card_name(index: int) -> str:
    return str(cupy.cuda.runtime.getDeviceProperties(index)["name"].decode())


def prove(index: int) -> None:
    """Compile and run a kernel on GPU `index`, or raise with the reason why that cannot be done."""
    count = cupy.cuda.runtime.getDeviceCount()
    if index >= count:
        raise RuntimeError(f"there is no GPU {index}: this machine has {count}, numbered from 0")
    with cupy.cuda.Device(index) as device:
        if int(device.compute_capability) < _OLDEST_ARCHITECTURE:
            raise RuntimeError(f"the {card_name(index)} is too old: compute capability 7.5 or later is needed")
        out = cupy.empty(1, np.int32)
        cupy.RawKernel(_PROBE, "probe")((1,), (1,), (out,))
        if out.get()[0] != 42:
            raise RuntimeError("a test kernel gave a wrong result")


class CudaBackend(Backend):
    """One GPU. Each job has a memory pool of its own, which holds it to the budget and is emptied when it ends."""

    is_gpu = True
    xp = cupy

    def __init__(self, index: int) -> None:
        self._index = index
        self._device = cupy.cuda.Device(index)
        self.multiprocessors = self._device.attributes["MultiProcessorCount"]
        self._shared_pool: JobPool | None = vars(_chain).get(str(index))
        super().__init__()
        self.budget = min(self.budget, self._spare_memory())

    def _describe(self) -> str:
        return f"cuda:{self._index} ({card_name(self._index)})"

    def has_warpgroups(self) -> bool:
        return _has_warpgroups(self._index)

    def _spare_memory(self) -> int:
        with self._device:  # a pool reports on the current device
            cached = 0 if self._shared_pool is None else self._shared_pool.cached_bytes
        return int((self._device.mem_info[0] + cached) * _SHARE_OF_FREE_MEMORY)

    @contextmanager
    def active(self) -> Iterator[None]:
        pool = self._shared_pool or JobPool()
        allocating = cupy.cuda.using_allocator(pool.malloc)
        with super().active(), plain_reductions(), self._device, pool.granting(self.budget), allocating:
            try:
                yield
            except cupy.cuda.memory.OutOfMemoryError as error:
                raise shortage(f"this job did not fit in {format_size(self.budget)}", is_gpu=True) from error
            finally:
                self.synchronise()
                if self._shared_pool is None:
                    pool.release()

    @contextmanager
    def keeping_memory(self) -> Iterator[None]:
        if str(self._index) in vars(_chain):  # an operator that is itself a chain, as a step of another
            yield
            return
        pool = vars(_chain)[str(self._index)] = JobPool()
        try:
            yield
        finally:
            del vars(_chain)[str(self._index)]
            with self._device:
                pool.release()
                cupy.get_default_memory_pool().free_all_blocks()

    def kept(self, array: Array) -> Array:
        if 4 * array.size > _SHARE_FOR_A_KEPT_INPUT * self.budget:
            return array
        with self._device:
            return self.upload(array)

    def upload(self, array: Array, dtype: DTypeLike | None = None) -> Array:
        if is_cupy(array):
            return cupy.ascontiguousarray(cupy.asarray(array), dtype)
        array = np.asarray(array)
        if array.nbytes < transfers.WORTH_STAGING:
            return transfers.uploaded(np.ascontiguousarray(array, dtype))
        target = self.empty(array.shape, array.dtype if dtype is None else dtype)
        self.synchronise()  # a running kernel may still use the memory that the pool has just handed on
        self.copy(array, target)
        return target

    def download(self, array: Array) -> np.ndarray:
        if array.nbytes < transfers.WORTH_STAGING:
            return np.asarray(array.get())
        array, target = cupy.ascontiguousarray(array), np.empty(array.shape, array.dtype)
        self.synchronise()
        self.copy(array, target)
        return target

    def download_later(self, array: Array) -> Callable[[], np.ndarray]:
        # A copy into ordinary memory would hold up every launch until it is done.
        values = np.frombuffer(cupy.cuda.alloc_pinned_memory(array.nbytes), array.dtype, array.size)
        array.ravel().get(out=values, blocking=False)
        arrival = cupy.cuda.get_current_stream().record(cupy.cuda.Event(disable_timing=True))
        shape = array.shape

        def arrived() -> np.ndarray:
            arrival.synchronize()
            return values.reshape(shape).copy()

        return arrived

    def copy(self, source: Array, target: Array) -> None:
        if is_cupy(source) and is_cupy(target):
            with self._device:
                cupy.copyto(target, source, casting="unsafe")
                self.synchronise()
        elif is_cupy(source):
            transfers.move(source, target, to_device=False)
        else:
            transfers.move(target, np.asarray(source), to_device=True)

    def synchronise(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def recorded(self, work: Work, *examples: np.ndarray) -> Work:
        return Graph(work, examples)

    def iterations(self, step: Callable[[], Array]) -> Iterator[Array]:
        return replays(step)

    def load(self, source: str, **defines: int) -> Kernels:
        return _compile(self._index, source, **defines)


@contextmanager
def plain_reductions() -> Iterator[None]:
    """Keep CuPy from compiling CUB's block reductions, which takes seconds for each operation, type and size.

    The sums and extremes that come compiled stay in use, and `flags` covers large arrays of booleans.
    """
    _jobs.append(None)
    cupy._core.set_reduction_accelerators([])
    try:
        yield
    finally:
        _jobs.pop()
        if not _jobs:
            cupy._core.set_reduction_accelerators(_USUAL_REDUCTIONS)


@cache
def _has_warpgroups(index: int) -> bool:
    """Some versions of NVRTC refuse a second architecture."""
    with cupy.cuda.Device(index) as device, suppress(cupy.cuda.compiler.CompileException):
        if device.compute_capability == "90":
            cupy.RawKernel(_PROBE, "probe", _FOR_HOPPER).compile()
            return True
    return False


@cache
def _compilers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_COMPILERS, "medgpu compiler")


@cache
def _compile(index: int, text: str, **defines: int) -> Kernels:
    """In the background: the first launch waits for it. If it has failed, that launch compiles again, and raises."""
    source = with_defines(text, defines)
    options = _FOR_HOPPER if "wgmma" in source and _has_warpgroups(index) else ()
    module = cupy.RawModule(code=source, options=("--std=c++17", *options))

    def build() -> None:
        with cupy.cuda.Device(index):
            cupy.cuda.runtime.free(0)  # gives this thread the device's context
            module.compile()

    building = _compilers().submit(build)

    @cache
    def function(name: str) -> Any:
        wait([building])
        return module.get_function(name)

    def launch(name: str, grid: tuple[int, ...], block: tuple[int, ...], packed: tuple[Any, ...], shared: int) -> None:
        function(name)(grid, block, packed, shared_mem=shared)

    return Kernels(source, launch, cupy.ndarray)
