"""Launches the hot loops of linear registration on either device. All arrays are float32 unless it is said."""

import math
from pathlib import Path

import numpy as np

from napari_medgpu.compute import Array, Backend, Kernels, blocks, in_threads, read_source, spans

_THREADS = 128
_POINTS_PER_TASK = 1 << 15
_PATCHES_PER_TASK = 1024
_ROTATIONS_PER_TASK = 32
_SOURCE = Path(__file__).with_suffix(".cu")


def probe(backend: Backend, volume: Array, matrix: np.ndarray, points: Array) -> Array:
    """The trilinear value of a volume at each of the (n, 3) points, and its gradient along their axes, as (n, 4).

    `matrix` takes a point to an index (z, y, x). The value is NaN outside the volume and next to a NaN.
    """
    rows = backend.upload(matrix[:3], np.float32)
    out = backend.empty((len(points), 4))
    if backend.is_gpu:
        arguments = volume, *volume.shape, rows, points, len(points), out
        load_kernels(backend).launch("probe", blocks(len(points), _THREADS), _THREADS, *arguments)
    else:
        from napari_medgpu.register.linear import loops_cpu

        in_threads(
            lambda part: loops_cpu.probe(volume, rows, points[part], out[part]), spans(len(out), _POINTS_PER_TASK)
        )
    return out


def correlate(
    backend: Backend, volume: Array, matrices: np.ndarray, centres: Array, offsets: Array, values: Array, floor: float
) -> Array:
    """Compare patches with a volume under each matrix, as (matrices, 11, patches).

    A patch has `values` at its centre plus the `offsets`. `floor` is added to both variances. The 11 terms are:
    the squared correlation; the patch's weight; half the gradient of the first with a shift along z, y and x; and the
    lower triangle of Gauss and Newton's matrix for that shift. All are multiplied by the weight, which falls from 1
    to 0 as two thirds of the samples become NaN.
    """
    rows = backend.upload(matrices[:, :3], np.float32)
    count = len(centres)
    out = backend.empty((len(matrices), 11, count))
    if backend.is_gpu:
        arguments = volume, *volume.shape, rows, centres, count, offsets, len(offsets), values, floor, out
        load_kernels(backend).launch("correlate", (blocks(count, _THREADS), len(matrices)), _THREADS, *arguments)
        return out
    from napari_medgpu.register.linear import loops_cpu

    def work(part: slice) -> None:
        loops_cpu.correlate(volume, rows, centres, offsets, values, np.float32(floor), part.start, part.stop, out)

    in_threads(work, spans(count, max(1, _PATCHES_PER_TASK // len(matrices))))
    return out


def match_edges(
    backend: Backend, field: Array, cells: Array, normals: Array, shifts: tuple[int, ...], chance: float
) -> Array:
    """Score how parallel some edges are to those of a (3, z, y, x) field of normals, as (rotations, all shifts).

    `cells` (int32) and `normals` are (rotations, edges, 3). An edge with the normal n meets the normal g at its cell
    plus the shift, which must lie in the field, and adds (n . g)^2 - chance |n|^2 |g|^2.
    """
    out = backend.empty((len(cells), math.prod(shifts)))
    if backend.is_gpu:
        arguments = field, *field.shape[1:], cells, normals, cells.shape[1], *shifts, chance, out
        load_kernels(backend).launch("match_edges", (blocks(out.shape[1], _THREADS), len(cells)), _THREADS, *arguments)
        return out
    from napari_medgpu.register.linear import loops_cpu

    windows = np.lib.stride_tricks.sliding_window_view(field, shifts[2], axis=3).transpose(3, 1, 0, 2, 4)
    strips = windows.copy().reshape(*windows.shape[:3], -1)
    planes = out.reshape(len(cells), shifts[0], -1)

    def work(part: slice) -> None:
        loops_cpu.match_edges(strips, shifts[2], cells[part], normals[part], np.float32(chance), planes[part])

    in_threads(work, spans(len(cells), _ROTATIONS_PER_TASK))
    return out


def load_kernels(backend: Backend) -> Kernels:
    return backend.load(read_source(_SOURCE))
