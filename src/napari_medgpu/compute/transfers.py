"""Staged transfers between ordinary host memory and a GPU.

The driver moves pageable memory through one small buffer in one thread, at a fraction of the speed of the bus. Here
several threads each copy pieces through a pinned buffer and a stream of their own. They also share the page faults of
a fresh array, and convert type and strides on the way.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import Any

import cupy
import numpy as np

from napari_medgpu.compute.arrays import Array
from napari_medgpu.compute.threads import in_threads, thread_count
from napari_medgpu.compute.tiles import pieces

WORTH_STAGING = 1 << 23
_MOST_WITHOUT_WAITING = 1 << 16  # bytes that the driver takes while kernels run
_BUFFER_BYTES = 1 << 22
_MOST_THREADS = 8

# Pinning memory is slow, so idle buffers are kept, each with its stream, by GPU.
_idle: dict[int, SimpleQueue[tuple[np.ndarray, Any]]] = {}


@contextmanager
def _lane(index: int) -> Iterator[tuple[np.ndarray, Any]]:
    idle = _idle.setdefault(index, SimpleQueue())
    with cupy.cuda.Device(index):
        try:
            lane = idle.get_nowait()
        except Empty:
            pinned = cupy.cuda.alloc_pinned_memory(_BUFFER_BYTES)
            lane = np.frombuffer(pinned, np.uint8, _BUFFER_BYTES), cupy.cuda.Stream(non_blocking=True)
        try:
            yield lane
        finally:
            idle.put(lane)


def uploaded(host: np.ndarray) -> Array:
    """A contiguous array that is not worth staging, on the current device.

    CuPy copies it to pinned memory first, which takes longer than the transfer but never waits for running kernels.
    """
    would_wait = host.nbytes > _MOST_WITHOUT_WAITING and not cupy.cuda.get_current_stream().done
    if would_wait or not host.size or not host.dtype.isnative:
        return cupy.asarray(host)
    target = cupy.empty(host.shape, host.dtype)
    target.data.copy_from_host_async(host.ctypes.data, host.nbytes)
    return target


def move(device: Array, host: np.ndarray, *, to_device: bool) -> None:
    """Copy between a contiguous CuPy array and a NumPy array of the same shape, with any strides and type."""
    if device.shape != host.shape or not device.flags.c_contiguous:
        raise ValueError("a transfer needs a contiguous device array of the host array's shape")
    parts = list(pieces(host.shape, _BUFFER_BYTES // device.itemsize))
    threads = min(_MOST_THREADS, thread_count(), len(parts))

    def carry(share: int) -> None:
        with _lane(device.device.id) as (buffer, stream):
            for part in parts[share * len(parts) // threads : (share + 1) * len(parts) // threads]:
                there = device[part]
                staged = buffer[: math.prod(there.shape) * device.itemsize].view(device.dtype).reshape(there.shape)
                if to_device:
                    np.copyto(staged, host[part], casting="unsafe")
                    there.data.copy_from_host_async(staged.ctypes.data, staged.nbytes, stream)
                    stream.synchronize()
                else:
                    there.data.copy_to_host_async(staged.ctypes.data, staged.nbytes, stream)
                    stream.synchronize()
                    np.copyto(host[part], staged, casting="unsafe")

    in_threads(carry, range(threads))
