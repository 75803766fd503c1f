"""Linear filters that work along one axis at a time."""

from collections.abc import Sequence

from napari_medgpu.compute import Array


def along_axes(volumes: Array, matrices: Sequence[Array]) -> Array:
    """Multiply (n, z, y, x) volumes along z, y and x, each by a (new length, old length) matrix.

    BLAS does this faster than a loop over taps on either device. One NaN spoils its whole volume.
    """
    along_z, along_y, along_x = matrices
    count, depth, height, width = volumes.shape
    volumes = volumes.reshape(-1, width) @ along_x.T
    volumes = along_y @ volumes.reshape(count * depth, height, -1)
    volumes = along_z @ volumes.reshape(count, depth, -1)
    return volumes.reshape(count, len(along_z), len(along_y), len(along_x))
