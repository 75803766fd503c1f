"""`filters.convolve`: its options and checks, and its way through the tiles."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, get_args

import nibabel
import numpy as np
from numpy.typing import ArrayLike

from napari_medgpu import compute
from napari_medgpu.compute import Array, Backend, Progress, ProgressCallback, Tile, count_true
from napari_medgpu.core import kinds
from napari_medgpu.core.operator import operator
from napari_medgpu.core.types import (
    Device,
    Filtered,
    Image,
    Reporter,
)
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError, MedGPUWarning, check_choice
from napari_medgpu.filters.bank import HIGHEST_CONTRAST, SCRATCH_FIELDS, Bank, Mode, Way
from napari_medgpu.filters.coverage import carried
from napari_medgpu.filters.values import LARGEST_VALUE, largest_size, sample_of
from napari_medgpu.io import as_volume, like

_MOST_WEIGHTS = 1 << 26
_MOST_BYTES = {True: 8e9, False: 1e9}  # of a tile with its outputs; on a GPU, several tiles let transfers overlap


@operator("filters.convolve", image="convolved")
def convolve(
    image: Image,
    kernels: Annotated[ArrayLike | Sequence[ArrayLike], kinds.Other("one array or several")],
    *,
    method: Way = "auto",
    mode: Annotated[Mode | Sequence[Mode], kinds.Other(", ".join(get_args(Mode)))] = "reflect",
    cval: Annotated[float, kinds.AnyNumber()] = 0.0,
    device: Device = "auto",
    progress: Reporter = None,
) -> Filtered:
    """Convolve a 2D, 3D or 4D image with a kernel or a bank of kernels, which need not be separable.

    Parameters
    ----------
    image
        An array is in the order (t, z, y, x).
    kernels
        One kernel, with its axes in the image's order, centred as in `scipy.ndimage.convolve`. With fewer axes than the
        image it is applied to each frame or slice. A bank is a list of kernels, or an array with one more axis than the
        image, in front.
    method
        auto takes the faster, but keeps to spatial where extreme contrast would make the FFT inaccurate.
    mode
        How the image goes on beyond its borders, as in SciPy. Give one for all axes, or one for each.
    cval
        The value beyond the borders, for the constant mode.

    Returns
    -------
    The convolved image as float32, in the form in which it was given. A bank gives one for each kernel: along a new
    first axis if the image is an array, and otherwise in a list. NaN and infinite voxels stay as they are; for each of
    their neighbours they count as that neighbour's own value.

    Examples
    --------
    >>> ramp = np.arange(20.0).reshape(4, 5)
    >>> along_x, along_y = convolve(ramp, [np.array([[1, 0, -1]]) / 2, np.array([[1], [0], [-1]]) / 2], device="cpu")
    >>> float(along_x[2, 2]), float(along_y[2, 2])
    (1.0, 5.0)
    """
    if not abs(cval) < LARGEST_VALUE:
        raise MedGPUError(f"cval must be a finite number, not {cval!r}.")
    volume = as_volume(image)
    reverse = isinstance(image, nibabel.spatialimages.SpatialImage)
    bank, is_bank = _checked_kernels(kernels, volume, reverse)
    modes = _checked_modes(mode, volume, reverse)
    source = volume.data
    if not hasattr(source, "transpose"):  # it can only be sliced, as in Zarr or HDF5
        import dask.array

        source = dask.array.from_array(source, name=False)
    data = compute.empty_beside(np.broadcast_to(source, (len(bank), *volume.shape)), np.float32)
    with compute.on(device) as backend:
        source = source[(None,) * (4 - volume.ndim)]
        target = data[(slice(None),) + (None,) * (4 - volume.ndim)]
        n_missing = _convolve_tiles(backend, source, target, bank, method, modes, float(cval), progress)
    if n_missing:
        message = f"{n_missing:,} voxels of {volume.name} are NaN or infinite; they were left as they are."
        warnings.warn(message, MedGPUWarning, stacklevel=4)
    if is_bank and hasattr(image, "dtype") and not compute.is_dask(image):
        return data
    changes = {"name": "convolved", "filtered": ("filters.convolve", volume.name), "notes": ()}
    convolved = volume.after("convolved", "filters.convolve").knowing(meaning=None)
    footprint = np.max([kernel.shape[-3:] for kernel in bank], axis=0)[-len(volume.grid_shape) :]
    convolved = carried(
        volume, convolved, partial(_beyond_reach, footprint), infer_coverage=not hasattr(image, "dtype")
    )
    outputs = [like(image, _with_values(convolved, values, changes)) for values in data]
    if not is_bank:
        return outputs[0]
    return np.stack(outputs) if compute.is_dask(image) else outputs


def _beyond_reach(footprint: np.ndarray, covered: np.ndarray) -> np.ndarray:
    """The covered voxels whose kernel meets no other kind."""
    from scipy import ndimage

    return np.asarray(ndimage.minimum_filter(covered, footprint | 1, mode="nearest"))


def _with_values(volume: Volume, values: Array, changes: dict[str, Any]) -> Volume:
    return volume.with_data(values, **changes).knowing(covered=volume.known.covered)


def _checked_kernels(kernels: Any, volume: Volume, reverse: bool) -> tuple[np.ndarray, bool]:
    """The kernels as (kernels, t, z, y, x), filled with zeros to one shape, and whether they were given as a bank."""
    listed = isinstance(kernels, list | tuple) and all(getattr(item, "ndim", 0) >= 1 for item in kernels)
    try:
        arrays = [compute.to_host(item) for item in (kernels if listed else [kernels])]
    except ValueError as error:
        raise MedGPUError("The kernel's rows differ in length. Give an array, or a list of arrays.") from error
    stacked = not listed and arrays[0].ndim == volume.ndim + 1
    arrays = list(arrays[0]) if stacked else arrays
    if not arrays:
        raise MedGPUError("The bank of kernels is empty. Give at least one.")
    for kernel in arrays:
        if kernel.dtype.kind not in "biuf":
            remedy = "Give its real and imaginary parts as a bank." if kernel.dtype.kind == "c" else "Give numbers."
            raise MedGPUError(f"A kernel holds {kernel.dtype} values. {remedy}")
        if not 1 <= kernel.ndim <= volume.ndim or not kernel.size:
            raise MedGPUError(
                f"A kernel has shape {kernel.shape}, but {volume.name} is {volume.ndim}D. "
                f"Give it 1 to {volume.ndim} axes, none empty."
            )
    arrays = [(kernel.T if reverse else kernel)[(None,) * (4 - kernel.ndim)] for kernel in arrays]
    taps = np.max([kernel.shape for kernel in arrays], axis=0).tolist()
    if len(arrays) * math.prod(taps) > _MOST_WEIGHTS:
        raise MedGPUError(f"The kernels have more than {_MOST_WEIGHTS:,} weights in all. Use fewer or smaller ones.")
    bank = np.zeros((len(arrays), *taps), np.float32)
    for kernel, into in zip(arrays, bank, strict=True):
        if not (np.abs(kernel.astype(np.float64)) < LARGEST_VALUE).all():
            raise MedGPUError("A kernel holds NaN or infinite weights. Replace them, by 0 for instance.")
        corner = np.floor_divide(taps, 2) - np.floor_divide(kernel.shape, 2)
        into[tuple(map(slice, corner, corner + kernel.shape))] = kernel
    return bank, listed or stacked


def _checked_modes(mode: Any, volume: Volume, reverse: bool) -> list[Mode]:
    modes: list[Any] = list(mode) if isinstance(mode, list | tuple) else [mode] * volume.ndim
    if len(modes) != volume.ndim:
        raise MedGPUError(
            f"mode has {len(modes)} entries, but {volume.name} has {volume.ndim} axes. Give one for each."
        )
    for each in modes:
        check_choice("mode", each, get_args(Mode))
    modes = ["reflect"] * (4 - volume.ndim) + (modes[::-1] if reverse else modes)
    return modes


def _convolve_tiles(
    backend: Backend,
    source: Array,
    target: Array,
    kernels: np.ndarray,
    method: Way,
    modes: list[Mode],
    cval: float,
    callback: ProgressCallback | None,
) -> int:
    """Returns the number of voxels that had no usable value."""
    xp = backend.xp
    count = len(kernels)
    n_missing = 0
    floats = 5 + 3 * count  # two inputs and outputs in transit, and the copies that missing voxels call for
    bytes_each = 4 * (floats + SCRATCH_FIELDS)
    halo = [taps // 2 for taps in kernels.shape[1:]]
    wrapped = [axis for axis, mode in enumerate(modes) if mode == "wrap"]
    most = int(_MOST_BYTES[backend.is_gpu] / bytes_each)
    tiles = compute.plan_tiles(source.shape, halo, backend, bytes_each, most, wrapped=wrapped)
    room = min(backend.budget, 1.5 * _MOST_BYTES[backend.is_gpu]) - 4 * floats * max(math.prod(t.shape) for t in tiles)
    progress = Progress(callback, len(tiles))
    bank = Bank(backend, kernels, modes, lambda: progress.advance(0))

    def work(tile: Tile, image: Array, core: Array) -> None:
        nonlocal n_missing
        whole = tuple(slice(0, length) for length in tile.core_shape)
        missing = None
        if not largest_size(image) < LARGEST_VALUE:
            missing = ~(abs(image) < LARGEST_VALUE)
            given = image[tile.inner].copy()
            xp.copyto(image, np.float32(0), where=missing)
        way = "spatial" if method == "auto" and _has_extreme_contrast(image, cval) else method
        bank.apply(image, tile.inner, core, whole, way, room=room, outside=cval)
        if missing is not None:
            share = xp.empty_like(core)
            bank.apply(missing.astype(np.float32), tile.inner, share, whole, method, room=room)
            share *= image[tile.inner]
            core += share
            xp.copyto(core, given, where=missing[tile.inner])
            n_missing += count_true(missing[tile.inner])
        progress.advance()

    compute.process_tiles(backend, source, target, tiles, work)
    return n_missing


def _has_extreme_contrast(image: Array, cval: float) -> bool:
    sizes = np.abs(sample_of(image))
    sizes = sizes[sizes > 0]
    return len(sizes) > 0 and max(largest_size(image), abs(cval)) > HIGHEST_CONTRAST * float(np.quantile(sizes, 0.1))
