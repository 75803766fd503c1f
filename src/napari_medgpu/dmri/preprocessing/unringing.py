"""Removing Gibbs ringing by local sub-voxel shifts (Kellner et al. 2016), with the settings of MRtrix3's mrdegibbs."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from napari_medgpu.compute import Array, Backend, Kernels, blocks, read_source, spans

SHORTEST_SIDE = 9
"""A voxel is judged by four neighbours on each side."""

SHIFTS = np.r_[0 : 20 + 1, -1 : -20 - 1 : -1] / 40
"""In voxels. Of equally good ones, the first is taken."""

BYTES_PER_VALUE = 48
"""The most that `Unringer` takes besides its shifted lines."""

_THREADS = 128
_CPU_LINES = 64  # their shifted copies stay in the cache
_GPU_BYTES = 1 << 30


def load_kernels(backend: Backend) -> Kernels:
    return backend.load(read_source(Path(__file__).with_suffix(".cu")))


class Unringer:
    """Unrings slices of one shape."""

    def __init__(self, backend: Backend, shape: tuple[int, int]) -> None:
        self._backend = backend
        self._shifting = [backend.upload(_shifting_matrix(length)) for length in shape]
        self._transforms = [backend.upload(_hartley_matrix(length)) for length in shape]
        self._filters = [backend.upload(own, np.float32) for own in _split_filters(shape)]
        self._shifts = backend.upload(SHIFTS, np.float32)

    def __call__(self, slices: Array) -> Array:
        """(n, rows, columns) float32 values on the device."""
        xp = self._backend.xp
        spectra = self._transformed(slices)
        unrung = xp.zeros_like(slices)
        for axis, own in enumerate(self._filters):
            share = self._transformed(spectra * own)
            lines = xp.ascontiguousarray(xp.moveaxis(share, axis + 1, 0))
            chosen = self._along_lines(lines.reshape(len(lines), -1), self._shifting[axis])
            unrung += xp.moveaxis(chosen.reshape(lines.shape), 0, axis + 1)
        return unrung

    def _transformed(self, slices: Array) -> Array:
        """To the spectrum or back. Unlike an FFT, a product leaves no plan behind that holds a GPU's memory."""
        down, across = self._transforms
        return down @ (slices.reshape(-1, len(across)) @ across).reshape(slices.shape)

    def _along_lines(self, lines: Array, shifting: Array) -> Array:
        """Unring the columns of a (length, lines) array."""
        backend = self._backend
        length, count = lines.shape
        out = backend.empty(lines.shape)
        most = max(1, min(_GPU_BYTES, backend.budget // 8) // (4 * len(shifting))) if backend.is_gpu else _CPU_LINES
        for part in spans(count, most):
            shifted = (shifting @ lines[:, part]).reshape(len(SHIFTS), length, -1)
            chosen = backend.empty(shifted.shape[1:])
            if backend.is_gpu:
                kernels = load_kernels(backend)
                grid = blocks(chosen.size, _THREADS)
                kernels.launch("least_variation", grid, _THREADS, shifted, self._shifts, *shifted.shape, chosen)
            else:
                from napari_medgpu.dmri.preprocessing.unringing_cpu import least_variation

                least_variation(shifted, self._shifts, chosen)
            out[:, part] = chosen
            del shifted  # before the next is made
        return out


@lru_cache(4)
def _shifting_matrix(length: int) -> np.ndarray:
    """(shifts x length, length): moves a periodic line by each of the `SHIFTS`, through its spectrum."""
    phases = np.exp(2j * np.pi * np.outer(SHIFTS, np.fft.rfftfreq(length)))
    if length % 2 == 0:
        phases[1:, -1] = 0  # the highest frequency has no phase
    distances = np.subtract.outer(np.arange(length), np.arange(length)) % length
    matrices = np.fft.irfft(phases, length)[:, distances]
    matrices[0] = np.eye(length)
    return matrices.reshape(-1, length).astype(np.float32)


def _hartley_matrix(length: int) -> np.ndarray:
    """A real transform that is its own inverse. For a filter that is even, it serves as Fourier's does."""
    angles = 2 * np.pi * np.outer(np.arange(length), np.arange(length)) / length
    return np.asarray((np.cos(angles) + np.sin(angles)) / np.sqrt(length), np.float32)


def _split_filters(shape: tuple[int, int]) -> list[np.ndarray]:
    """For each axis, the share of the spectrum that is unrung along it."""
    down = 1 + np.cos(2 * np.pi * np.fft.fftfreq(shape[0]))[:, None]
    across = 1 + np.cos(2 * np.pi * np.fft.fftfreq(shape[1]))
    total = np.maximum(down + across, 1e-30)
    return [across / total, down / total]
