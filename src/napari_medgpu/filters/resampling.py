"""`filters.resample`."""

import math
import os
import zlib
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Annotated, Any, Literal

import nibabel
import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array, ProgressCallback, array_module, is_cupy, is_dask, to_host
from napari_medgpu.compute.memory import format_size
from napari_medgpu.core import kinds, phantom
from napari_medgpu.core.gradients import fsl_to_scanner, in_fsl_frame, with_directions
from napari_medgpu.core.known import Meaning
from napari_medgpu.core.markers import (
    Flag,
    Supplied,
)
from napari_medgpu.core.operator import operator
from napari_medgpu.core.types import (
    Device,
    Filtered,
    Image,
    Reporter,
)
from napari_medgpu.core.volume import Header, Volume
from napari_medgpu.errors import MedGPUError, check_amount
from napari_medgpu.filters.coverage import carried
from napari_medgpu.filters.regrid import Regrid
from napari_medgpu.filters.values import largest_size
from napari_medgpu.io import as_volume
from napari_medgpu.io.formats.nifti_extension import attach
from napari_medgpu.io.images import as_labels, holds_labels
from napari_medgpu.io.metadata.recognition import is_labels, is_p
from napari_medgpu.io.metadata.spaces import is_scanner_coded

_ORDERS: dict[str, Literal[0, 1, 3]] = {"nearest": 0, "linear": 1, "cubic": 3}
_REVERSED = np.eye(4)[[2, 1, 0, 3]]  # between (i, j, k) and an array's order
_EXACT_IN_FLOAT32 = 1 << 24
_MOST_VOXELS = 1 << 33
_NEGLIGIBLE_SHARE = 0.005
_LEAST_SIGMA = 0.2  # voxels; a narrower Gaussian changes nothing


def _rehearsals() -> list[dict[str, Any]]:
    return [{"image": phantom.head(), "target": 6, "interpolation": kind} for kind in _ORDERS]


@operator("filters.resample", command="resample", image="resampled", revision=2, rehearsals=_rehearsals)
def resample(
    image: Image,
    target: Annotated[Image | float, kinds.ImageOrNumber(), Flag("--target", "FILE|MM")],
    *,
    interpolation: Literal["auto", "nearest", "linear", "cubic"] = "auto",
    outside: Annotated[float | None, kinds.AnyNumber()] = None,
    antialias: bool = True,
    lazy: Annotated[bool, Supplied] = False,
    device: Device = "auto",
    progress: Reporter = None,
) -> Filtered:
    """Put an image on the grid of another, by their affines. Nothing is registered.

    Parameters
    ----------
    image
        2D, 3D or 4D. Each frame is resampled alone. The voxels of a plain array count as 1 mm.
    target
        The image whose grid is wanted; or a voxel size in mm, for the same axes, centre and field of view.
    interpolation
        auto is nearest for labels, masks, p values and directions, and otherwise linear. cubic is the B-spline.
    outside
        The value beyond the image's outermost voxels. It may be NaN. By default 1 for p values, and otherwise 0.
    antialias
        Smooth first where the new voxels are larger. Nearest neighbours are never smoothed.
    lazy
        Give a Dask array, in which a frame is computed when it is read. Dask input is always treated so.

    Returns
    -------
    The image in the form in which it was given. It is float32, but nearest neighbours keep an integer or boolean type.
    NaN and infinite voxels keep their extent and do not spread. Gradients keep their directions in the scanner, and
    slice times are dropped.

    Examples
    --------
    >>> resample(np.array([[0.0, 4.0]]), 0.5, device="cpu")[0]
    array([0., 1., 3., 4.], dtype=float32)
    """
    volume = as_volume(image)
    grid = _grid(volume, target)
    labels = interpolation == "auto" and (volume.data.dtype.kind == "b" or is_labels(volume))
    holds_p = is_p(volume)
    infer_coverage = outside is None and not (
        labels or holds_p or hasattr(image, "dtype")
    )  # a plain array keeps no record
    order = _ORDERS.get(interpolation, 0 if labels or holds_p or volume.known.kind == "direction" else 1)
    outside = float(holds_p) if outside is None else outside
    matrix = _REVERSED @ np.linalg.solve(volume.affine, grid.affine) @ _REVERSED
    sigma = (np.linalg.norm(matrix[:3, :3], axis=1) - 1) / 2
    sigma = np.where(antialias and order > 0, np.minimum(sigma, 1e6) * (sigma >= _LEAST_SIGMA), 0)
    regrid = Regrid(matrix, order, sigma, float(outside))
    source = volume.data[(None,) * (4 - volume.ndim)]
    shape = (1, *grid.shape)[-3:]
    if any(span.start == span.stop for span in regrid.box_read(tuple(slice(0, n) for n in shape), source.shape[1:])):
        raise MedGPUError(f"{volume.name} lies wholly outside {grid.name}. Register the two first.")

    dtype = type_of_output(volume, order, float(outside))
    if lazy or is_dask(source):
        compute.choose(device)  # a wrong one is refused now, and not when a frame is read
        data = _lazily(source, regrid, shape, dtype, device)
    else:
        data = _computed(source, regrid, shape, dtype, device, progress)
    output = _on_grid(volume, data if volume.ndim == 4 else data.reshape(grid.shape), grid)
    output = carried(volume, output, partial(_covered, regrid, grid, device), infer_coverage=infer_coverage)
    if holds_p and volume.known.meaning is None:  # its name, which said so, is not kept
        output = output.knowing(meaning=Meaning("p"))
    if order and holds_labels(output):
        output = replace(output, header=replace(output.header, intent_code=0)).knowing(meaning=None)
    return in_form_of(image, as_labels(output) if labels else output)


def _covered(regrid: Regrid, grid: Volume, device: str, covered: np.ndarray) -> np.ndarray:
    """The new voxels that are made only of voxels with data."""
    source = covered.reshape((1, 1, *covered.shape)[-4:]).astype(np.float32)
    shares = _computed(source, replace(regrid, outside=0.0), (1, *grid.shape)[-3:], np.dtype(np.float32), device)
    return np.asarray(np.abs(shares - 1) < _NEGLIGIBLE_SHARE).reshape(grid.shape)


def _grid(volume: Volume, target: Image | float) -> Volume:
    """One frame of the new grid, which takes no memory."""
    if not isinstance(target, Real):
        other = as_volume(target, "target")
        if lost := next((item for item in (volume, other) if not item.placed), None):
            raise MedGPUError(f"{lost.name} has no affine, so its place is unknown. Pass mg.Volume(array, affine).")
        return other.map_of(np.broadcast_to(False, other.grid_shape), other.name)
    size = check_amount("target", target, zero=False)
    n = len(volume.grid_shape)
    old = np.array(volume.grid_shape[::-1])
    steps = size / volume.spacing_mm[::-1]
    new = np.maximum(1, np.ceil(old / steps - 1e-3))
    if new.prod() > _MOST_VOXELS:
        raise MedGPUError(f"At {size:g} mm, {volume.name} would have {new.prod():.3g} voxels. Choose larger ones.")
    change = np.eye(4)
    change[range(n), range(n)] = steps
    change[:n, 3] = (old - 1 - steps * (new - 1)) / 2
    header = Header(volume.header.sform_code or volume.header.qform_code)
    return Volume(np.broadcast_to(False, new[::-1].astype(int).tolist()), volume.affine @ change, header=header)


def type_of_output(volume: Volume, order: int, outside: float) -> np.dtype:
    dtype = volume.data.dtype.newbyteorder("=")
    if order or dtype.kind == "f":
        return np.dtype(np.float32)
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not (outside.is_integer() and least <= outside <= most):
        raise MedGPUError(f"{volume.name} holds {dtype} values, and outside={outside:g} is none. Choose another.")
    return np.dtype(dtype)


def _computed(
    source: Array,
    regrid: Regrid,
    shape: tuple[int, ...],
    dtype: np.dtype,
    device: str,
    progress: ProgressCallback | None = None,
) -> Array:
    shape = (len(source), *shape)
    if dtype.kind in "iu" and max(abs(regrid.outside), dtype.itemsize > 2 and largest_size(source)) > _EXACT_IN_FLOAT32:
        names = np.union1d(to_host(source), np.array([regrid.outside], dtype))  # some atlases number into the millions
        if len(names) > _EXACT_IN_FLOAT32:
            raise MedGPUError(f"The image has {len(names):,} labels, which is too many. Convert it to float32.")
        by_rank = replace(regrid, outside=float(np.searchsorted(names, dtype.type(regrid.outside))))
        ranks = _computed(np.searchsorted(names, to_host(source)), by_rank, shape[1:], np.dtype("i4"), device, progress)
        return array_module(source).asarray(names[ranks])
    with compute.on(device) as backend:
        if is_cupy(source):
            data = compute.empty_beside(array_module(source).broadcast_to(source[:1, :1, :1, :1], shape), dtype)
        else:
            _check_room(math.prod(shape) * dtype.itemsize)
            data = np.empty(shape, dtype)
        regrid.run(backend, source, data, progress)
    return data


def _check_room(size: int) -> None:
    if size > (free := compute.free_memory()):
        problem = f"The resampled image would take {format_size(size)}, and {format_size(free)} of memory is free."
        raise MedGPUError(f"{problem} Choose a coarser grid or, for a 4D image, lazy=True.")


def _lazily(source: Array, regrid: Regrid, shape: tuple[int, ...], dtype: np.dtype, device: str) -> Array:
    import dask
    import dask.array

    def frame(values: Array) -> np.ndarray:
        return _in_turn(values, regrid, shape, dtype, device)

    tasks = [dask.delayed(frame, pure=False)(source[t : t + 1]) for t in range(len(source))]
    return dask.array.concatenate([dask.array.from_delayed(task, (1, *shape), dtype) for task in tasks])


def _in_turn(*arguments: Any) -> np.ndarray:
    with compute.turn("frame"):
        return to_host(_computed(*arguments))


def _on_grid(volume: Volume, data: Array, grid: Volume) -> Volume:
    place = {name: getattr(grid.header, name) for name in ("sform_code", "qform_code", "qform", "dim_info")}
    gradients = volume.gradients
    if gradients is not None and gradients.frame == "fsl":
        vectors = gradients.bvecs @ fsl_to_scanner(volume.affine).T
        gradients = in_fsl_frame(with_directions(gradients, vectors, "scanner"), grid.affine)
    details = {}
    if is_scanner_coded(volume):  # which shows a group test that subjects were resampled, and not registered
        details["scanner_grid"] = zlib.crc32((volume.affine.round(1) + 0.0).tobytes())
    return volume.after("resampled", "filters.resample", **details).with_data(
        data,
        affine=grid.affine,
        placed=True,
        header=replace(volume.header, **place),
        gradients=gradients,
        slice_times=None,
        name="resampled",
        filtered=("filters.resample", volume.name),
        notes=(),
    )


def in_form_of(image: Image, output: Volume) -> Image:
    if isinstance(image, Volume | str | os.PathLike):
        return output
    if not isinstance(image, nibabel.spatialimages.SpatialImage):
        return output.data
    data = output.data.astype(np.uint8) if output.data.dtype.kind == "b" else output.data
    kind = nibabel.Nifti2Image if isinstance(image, nibabel.Nifti2Image) else nibabel.Nifti1Image
    made = kind(data.T, output.affine, image.header, dtype=data.dtype)
    made.set_sform(output.affine, output.header.sform_code or output.header.qform_code or "aligned")
    made.set_qform(output.affine, 0)
    made.header["dim_info"] = made.header["slice_code"] = 0
    attach(made, output)
    return made
