"""The structure tensor's magnitude and main orientation, as maps to look at."""

import math
from typing import Literal

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array, Backend, Progress, ProgressCallback, Tile, any_true
from napari_medgpu.compute.tiles import TILE_BUFFERS
from napari_medgpu.core.result import Map, Record, Result
from napari_medgpu.core.types import Image
from napari_medgpu.denoise.axes import Axes, FourthAxis, choose_axes
from napari_medgpu.denoise.gaps import FILL_SCALE, filled
from napari_medgpu.denoise.method import Task
from napari_medgpu.denoise.monomial.design import pairs
from napari_medgpu.denoise.monomial.method import Monomial
from napari_medgpu.denoise.multiscale import steps_for
from napari_medgpu.denoise.scales import radius_of
from napari_medgpu.filters.values import LARGEST_VALUE, largest_size, sample_of
from napari_medgpu.io import as_volume

_TEMPORARY_FIELDS = 24  # for the orientation
_MOST_VOXELS = {True: 100_000_000, False: 6_000_000}
_RANGE = 1e3  # to which a tile is scaled, so that the tensor is neither clamped nor lost to underflow
_SQUARINGS = 10  # an eigenvalue 1% below the largest then counts for less than 1e-4


def structure_tensor(
    image: Image,
    *,
    dimensions: Literal[2, 3, 4] | None = None,
    fourth_axis: FourthAxis = "auto",
    device: str = "auto",
    progress: ProgressCallback | None = None,
) -> Result:
    """The maps of docs/monomial.md. The options are those of `denoise.adaptive`."""
    record = Record("denoise.structure_tensor")
    volume = as_volume(image)
    axes = choose_axes(volume, dimensions, fourth_axis)
    magnitude = np.empty(volume.shape, np.float32)
    mean = np.zeros((4, *(1, *volume.grid_shape)[-3:]), np.float32)  # its magnitude, then its direction in (z, y, x)
    with compute.on(device) as backend:
        _fill_maps(backend, axes, volume.data, magnitude, mean, progress)

    # The direction is that of a gradient, so it turns with the inverse transpose, which matters if there is shear.
    columns = volume.affine[:3, :3] / np.linalg.norm(volume.affine[:3, :3], axis=0)
    direction = np.tensordot(np.linalg.inv(columns).T[:, ::-1].astype(np.float32), mean[1:], 1)
    direction /= np.maximum(np.linalg.norm(direction, axis=0), 1e-30)
    weight = "tensor_mean_magnitude" if volume.ndim == 4 else "tensor_magnitude"
    maps = [
        Map(
            volume.with_data(magnitude, name="tensor_magnitude", gradients=None, notes=()),
            "scalar",
            "The strength of local structure",
        ),
        Map(
            volume.map_of(direction, "tensor_orientation"),
            "direction",
            "The direction across the strongest structure",
            weight=weight,
            primary=True,
        ),
    ]
    if volume.ndim == 4:
        maps.append(
            Map(volume.map_of(mean[0], weight), "scalar", "The strength of structure in space, over all frames")
        )
    settings = {"dimensions": dimensions and int(dimensions), "fourth_axis": fourth_axis}
    return record.result(volume, maps, device=backend.description, settings=settings, summary={})


def _fill_maps(
    backend: Backend,
    axes: Axes,
    data: Array,
    magnitude: np.ndarray,
    mean: np.ndarray,
    callback: ProgressCallback | None,
) -> None:
    xp = backend.xp
    n = len(axes.filtered)
    time = axes.order.index(0)
    source = axes.arrange(data)
    cyclic_axis = time if axes.fourth == "cyclic" else -1
    task = Task(backend, axes.rates, cyclic_axis, 1.0, np.ones((n, 1)), lambda: progress.advance(0))
    method = Monomial(task)
    halo = [0] * (4 - n) + [method.tensor_halo + radius_of(FILL_SCALE)] * n
    halo[time] = 2 * source.shape[time]  # never cut
    floats = method.n_fields + method.n_own_fields + TILE_BUFFERS + _TEMPORARY_FIELDS
    tiles = compute.plan_tiles(source.shape, halo, backend, 4 * floats, _MOST_VOXELS[backend.is_gpu])
    progress = Progress(callback, len(tiles))
    memory = backend.empty(method.n_fields * max(math.prod(tile.shape) for tile in tiles))
    spatial = [axis for axis in axes.filtered if axis]

    def work(tile: Tile, image: Array, core: Array) -> None:
        fields = memory[: method.n_fields * image.size].reshape(-1, *image.shape)
        missing = ~(abs(image) < LARGEST_VALUE)
        if any_true(missing):
            usable = image[~missing]
            typical = float(np.median(sample_of(usable))) if len(usable) else 0.0
            image = filled(xp, steps_for(task), axes.rates, image, missing, typical, fields)
        unit = max(largest_size(image) / _RANGE, 1e-30)
        image /= unit
        tensor = method.structure_tensor(image, None, tile.inner, fields)[(slice(None), *tile.inner)]
        xp.copyto(tensor, np.float32(0), where=missing[tile.inner])
        core[...] = _root_norm(list(tensor), n) * (unit * method.noise_amplitude)
        xp.copyto(core, np.float32(np.nan), where=missing[tile.inner])

        in_space = [component.mean(axis=time, keepdims=True) for component in tensor[-len(pairs(len(spatial))) :]]
        strength = _root_norm(in_space, len(spatial)) * (unit * method.noise_amplitude)
        box = tuple(slice(None) if axis == time else span for axis, span in enumerate(tile.core))
        for index, values in zip([0, *spatial], [strength, *_main_direction(in_space, len(spatial))], strict=True):
            axes.arrange(mean[index])[box] = backend.download(values)
        progress.advance()

    compute.process_tiles(backend, source, axes.arrange(magnitude), tiles, work)


def _root_norm(tensor: list[Array], n: int) -> Array:
    return sum((1 + (i != j)) * component**2 for (i, j), component in zip(pairs(n), tensor, strict=True)) ** 0.25


def _main_direction(tensor: list[Array], n: int) -> list[Array]:
    """The eigenvector of the largest eigenvalue, of any length: a column of a high power of the tensor."""
    xp = compute.array_module(tensor[0])
    matrix = dict(zip(pairs(n), tensor, strict=True))

    def at(i: int, j: int) -> Array:
        return matrix[min(i, j), max(i, j)]

    for _ in range(_SQUARINGS):
        scale = 1 / xp.maximum(sum(at(i, i) for i in range(n)), 1e-30)
        matrix = {pair: values * scale for pair, values in matrix.items()}
        matrix = {(i, j): sum(at(i, k) * at(k, j) for k in range(n)) for i, j in matrix}
    direction = [at(i, 0) for i in range(n)]
    longest = at(0, 0)
    for j in range(1, n):
        direction = [xp.where(at(j, j) > longest, at(i, j), direction[i]) for i in range(n)]
        longest = xp.maximum(longest, at(j, j))
    return direction
