"""Where each shuffle's statistic is largest: the hot loop of a voxelwise permutation test."""

from pathlib import Path

import numpy as np

from napari_medgpu.compute import Array, Backend, in_threads, read_source, spans

_THREADS = 512
_CPU_ROWS, _CPU_COLUMNS = 128, 1024  # a block of products that stays in a core's own cache


def find_peaks(backend: Backend, flips: Array, unit_data: Array, two_sided: bool, scratch_bytes: int) -> Array:
    """For each row of `flips @ unit_data`, the column of its largest value, or of its largest magnitude."""
    if not backend.is_gpu:
        parts = spans(len(flips), _CPU_ROWS)
        return np.concatenate(in_threads(lambda part: _peaks_on_cpu(flips[part], unit_data, two_sided), parts))
    kernels = backend.load(read_source(Path(__file__).with_name("peaks.cu")), THREADS=_THREADS)
    voxels = unit_data.shape[1]
    peaks = backend.empty(len(flips), np.int32)
    for part in spans(len(flips), max(1, scratch_bytes // (4 * voxels))):
        kernels.launch(
            "row_peaks", part.stop - part.start, _THREADS, flips[part] @ unit_data, voxels, two_sided, peaks[part]
        )
    return peaks


def _peaks_on_cpu(flips: np.ndarray, unit_data: np.ndarray, two_sided: bool) -> np.ndarray:
    rows = np.arange(len(flips))
    best, peaks = np.full(len(flips), -np.inf, np.float32), np.zeros(len(flips), np.intp)
    for part in spans(unit_data.shape[1], _CPU_COLUMNS):
        products = flips @ unit_data[:, part]
        columns = (np.abs(products, out=products) if two_sided else products).argmax(axis=1)
        values = products[rows, columns]
        np.copyto(peaks, columns + part.start, where=values > best)
        np.maximum(best, values, out=best)
    return peaks
