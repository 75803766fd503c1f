"""Choosing a device from the `device` option."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from napari_medgpu.compute.backend import Backend
from napari_medgpu.compute.memory import shortage
from napari_medgpu.errors import MedGPUError

_proved: set[int] = set()  # failures are not kept: a card that was full may be free by the next job


@dataclass(frozen=True)
class Choice:
    backend: Backend
    reason: str


def choose(device: str) -> Choice:
    """The device that `"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"` stands for on this machine, and why."""
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d{1,4}))?", device) if isinstance(device, str) else None
    if match is None:
        raise MedGPUError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {device!r}.")
    if device == "cpu":
        return Choice(Backend(), "it was asked for")
    index = int(match[1] or 0)
    obstacle = gpu_obstacle(index)
    if obstacle is None:
        return Choice(open_gpu(index), "it compiled and ran a test kernel")
    if device == "auto":
        return Choice(Backend(), obstacle)
    raise MedGPUError(f"Cannot use {device}: {obstacle}. Choose the auto or cpu device to run without a GPU.")


@contextmanager
def on(device: str) -> Iterator[Backend]:
    """Run a job on a device."""
    backend = choose(device).backend
    try:
        with backend.active():
            yield backend
    except MemoryError as error:
        raise shortage("the computer's memory ran out", is_gpu=False) from error


def open_gpu(index: int) -> Backend:
    from napari_medgpu.compute.cuda import CudaBackend

    return CudaBackend(index)


def gpu_obstacle(index: int) -> str | None:
    """Why GPU `index` cannot be used, or None if it can. CuPy imports without a driver, so only a kernel proves it."""
    if index in _proved:
        return None
    if sys.platform == "darwin":
        return "CUDA does not run on macOS"
    try:
        from napari_medgpu.compute import cuda

        cuda.prove(index)
    except Exception as error:  # drivers, NVRTC and CuPy each have errors of their own
        return _explain(error)
    _proved.add(index)
    return None


def _explain(error: Exception) -> str:
    text = " ".join(str(error).split())
    if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
        return "CuPy is not installed (with an NVIDIA card, install the cuda12 or cuda13 extra)"
    if "InsufficientDriver" in text:
        return "there is no NVIDIA driver, or it is older than the installed CUDA extra needs"
    if "NoDevice" in text:
        return "the NVIDIA driver sees no GPU (is CUDA_VISIBLE_DEVICES set?)"
    if isinstance(error, MemoryError) or "MemoryAllocation" in text:
        return "the GPU's memory is full (close other programs that use it)"
    return text[:300].rstrip(".") or type(error).__name__
