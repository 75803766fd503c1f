"""What an operator needs of a device, and the CPU's way of providing it."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from napari_medgpu.compute.arrays import Array, array_module, is_cupy, to_host
from napari_medgpu.compute.blas import single_threaded_blas
from napari_medgpu.compute.kernels import Kernels
from napari_medgpu.compute.limits import free_memory
from napari_medgpu.compute.memory import format_size, memory_limit, shortage
from napari_medgpu.compute.threads import Part, in_threads, spans, thread_count

_VALUES_PER_SPAN = 1 << 18

Work: TypeAlias = Callable[..., tuple[Array, ...]]


class Backend:
    """One device, for the length of one job. This class is the CPU; `CudaBackend` overrides it for a GPU."""

    is_gpu = False
    multiprocessors = 1
    xp: ModuleType = np
    """NumPy or CuPy, for array code that is written once."""

    def __init__(self) -> None:
        self.description = self._describe()
        self.budget = memory_limit() or self._spare_memory()
        """Bytes of working memory. On the CPU the input and the result come on top."""

    def _describe(self) -> str:
        threads = thread_count()
        return f"cpu ({threads} thread{'s' * (threads > 1)})"

    def has_warpgroups(self) -> bool:
        """Whether kernels can use the products of Hopper's tensor cores, `wgmma`."""
        return False

    def _spare_memory(self) -> int:
        return free_memory(thread_count()) // 2

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make this the current device."""
        with single_threaded_blas():
            yield

    @contextmanager
    def keeping_memory(self) -> Iterator[None]:
        """Let this thread's jobs on the device share one memory pool, which is emptied only at the end."""
        yield

    def kept(self, array: Array) -> Array:
        """An input on the device, if it leaves the jobs enough room. Filters then give their outputs there too."""
        return array

    def how_many_fit(self, bytes_each: float, *, reserved: float = 0, least: int = 1, most: int | None = None) -> int:
        """How many items fit in the budget beside `reserved` bytes. Refuses the job if not even `least` do."""
        count = math.floor((self.budget - reserved) / bytes_each)
        if count < least:
            raise self.too_little_memory(reserved + least * bytes_each)
        return count if most is None else min(count, most)

    def too_little_memory(self, needed: float) -> Exception:
        problem = f"this job needs at least {format_size(needed)} and has {format_size(self.budget)}"
        return shortage(problem, is_gpu=self.is_gpu)

    @property
    def workers(self) -> int:
        """How many parts `each` works on at once."""
        return 1 if self.is_gpu else thread_count()

    def each(
        self, work: Callable[[Part], object], parts: Iterable[Part], done: Callable[[Part], object] | None = None
    ) -> None:
        """Work on parts: in threads on the CPU, and on a GPU in this thread, which owns the device and its pool."""
        if not self.is_gpu:
            in_threads(work, parts, done)
            return
        for part in parts:
            work(part)
            if done is not None:
                done(part)

    def across(self, work: Callable[[slice], object], count: int, values_each: int = 1) -> None:
        """Light array code on `count` items: on the CPU in threads, in spans that fit a cache, and on a GPU at once."""
        size = max(1, count if self.is_gpu else _VALUES_PER_SPAN // max(1, values_each))
        self.each(work, spans(count, size))

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
        return self.xp.empty(shape, dtype)

    def upload(self, array: Array, dtype: DTypeLike | None = None) -> Array:
        """Any array as a contiguous one on this device. It may be the input itself, so never write to it."""
        return np.ascontiguousarray(to_host(array), dtype)

    def download(self, array: Array) -> np.ndarray:
        """An array of this device as a NumPy array."""
        return to_host(array)

    def download_later(self, array: Array) -> Callable[[], np.ndarray]:
        """Start to download a small contiguous array. What it returns waits for that, in any thread."""
        values = self.download(array)
        return lambda: values

    def copy(self, source: Array, target: Array) -> None:
        """Copy between a contiguous array of this device and a view of the user's array, in either direction.

        The copy is complete on return. It does not wait for kernels, so another thread may copy while they run.
        """
        if is_cupy(target):
            with target.device:
                target[...] = array_module(target).asarray(source)
        else:
            np.copyto(target, to_host(source), casting="unsafe")

    def place(self, source: Array, target: Array, box: tuple[slice, ...]) -> None:
        """`copy` into a box of the user's array, which may be one in a file, whose slices are copies."""
        if isinstance(target, np.ndarray) or is_cupy(target):
            self.copy(source, target[box])
        else:
            values = np.empty(source.shape, source.dtype)
            self.copy(source, values)
            target[box] = values

    def synchronise(self) -> None:
        """Wait for the kernels that have been launched."""

    def recorded(self, work: Work, *examples: np.ndarray) -> Work:
        """`work` on this device's arrays, as a function of NumPy arrays with the shapes and types of `examples`.

        A GPU replays the kernels of one call without Python, and each replay overwrites the last one's results. So
        there `work` must launch the same kernels whatever the values, and neither transfer, wait nor call BLAS. It is
        also tried on the examples, so it must change no array but its own.
        """
        return self.unrecorded(work)

    def unrecorded(self, work: Work) -> Work:
        """In place of `recorded`, for work that breaks its rules."""
        return lambda *arrays: work(*map(self.upload, arrays))

    def iterations(self, step: Callable[[], Array]) -> Iterator[Array]:
        """The results of `step`, again and again. It keeps its state by changing this device's arrays in place.

        A GPU replays the second step's kernels, so it must neither transfer, wait nor call BLAS, as for `recorded`.
        """
        while True:
            yield step()

    def load(self, source: str, **defines: int) -> Kernels:
        """Compile CUDA C++ text (see `read_source`), or take it from the cache.

        It is done beside the caller's work until the first launch, so load early.
        """
        raise TypeError("the CPU runs no CUDA kernels")
