"""Reading an image at scattered points."""

from pathlib import Path

import numpy as np

from napari_medgpu.compute import Array, Backend, Kernels, blocks, in_threads, read_source, spans

_THREADS = 128
_POINTS_PER_TASK = 1 << 16


def load_kernels(backend: Backend) -> Kernels:
    return backend.load(read_source(Path(__file__).with_suffix(".cu")))


def probe(backend: Backend, image: Array, matrices: np.ndarray, points: Array, *, slopes: bool = False) -> Array:
    """Interpolate an image linearly at points that each matrix takes to an index (i, j, k).

    Parameters
    ----------
    image : (z, y, x) float32 array on the device
        At least 2 voxels long on each axis. Beyond its faces it has their values.
    matrices : (m, 4, 4) NumPy array
    points : (3, n) float32 array on the device

    Returns
    -------
    (m, 2 or 5, n) float32 array on the device
        1 where the image holds the point and otherwise 0; the value; and with `slopes`, its gradient by the point.
    """
    rows = backend.upload(matrices[:, :3], np.float32)
    count = points.shape[1]
    out = backend.empty((len(matrices), 5 if slopes else 2, count))
    if backend.is_gpu:
        kernels = load_kernels(backend)
        grid = blocks(count, _THREADS), len(matrices)
        kernels.launch("probe", grid, _THREADS, image, *image.shape, rows, points, count, out.shape[1], out)
    else:
        from napari_medgpu.anatomy.extraction import probe_cpu

        some = spans(len(rows), max(1, _POINTS_PER_TASK // max(1, count)))
        in_threads(lambda part: probe_cpu.probe(image, rows[part], points, out[part]), some)
    return out
