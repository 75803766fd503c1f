"""`denoise.adaptive`: its options and checks."""

import warnings
from typing import Literal

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import ProgressCallback
from napari_medgpu.denoise.multiscale import filter_image
from napari_medgpu.denoise.noise import estimate_sigma
from napari_medgpu.errors import MedGPUError, MedGPUWarning, check_amount, check_choice
from napari_medgpu.io import ImageLike, as_volume, like
from napari_medgpu.io.gradient_files import gradient_fault
from napari_medgpu.result import Map, Record, Result
from napari_medgpu.volume import Volume


def adaptive(
    image: ImageLike,
    *,
    method: Literal["multiscale"] = "multiscale",
    sigma: float | None = None,
    dimensions: Literal[2, 3, 4] | None = None,
    fourth_axis: Literal["auto", "time", "cyclic"] = "auto",
    device: str = "auto",
    progress: ProgressCallback | None = None,
) -> ImageLike:
    """Remove noise from a 2D, 3D or 4D image, smoothing along its structures but not across them.

    Parameters
    ----------
    image : Volume, file name, nibabel image, or NumPy, CuPy or Dask array in the order (t, z, y, x)
        The scan. Its voxel size is taken into account.
    method : {"multiscale"}
        The adaptive filter.
    sigma : float, optional
        The standard deviation of the noise, in the image's units. By default it is estimated, which assumes that the
        noise is independent from voxel to voxel.
    dimensions : {2, 3, 4}, optional
        How many axes are filtered together: 2 takes each slice alone, 3 each frame. By default, all.
    fourth_axis : {"auto", "time", "cyclic"}
        With "cyclic" the last frame is followed by the first, as in a heartbeat. "auto" means time, except that the
        frames of a diffusion scan are filtered one by one.
    device : "auto", "cpu", "cuda" or "cuda:N"
        Where to compute.
    progress : callable, optional
        Called as ``progress(done, total)``; it may raise to cancel.

    Returns
    -------
    The filtered image as float32, in the form in which it was given. NaN and infinite voxels stay as they are.

    References
    ----------
    Eklund, Andersson and Knutsson 2011, doi 10.1155/2011/952819, on adaptive filtering in 4D.

    Examples
    --------
    >>> noisy = np.random.default_rng(0).normal(100, 5, (8, 16, 16, 16))
    >>> bool(adaptive(noisy, device="cpu").std() < 1.5)
    True
    """
    result = adaptive_result(
        image,
        method=method,
        sigma=sigma,
        dimensions=dimensions,
        fourth_axis=fourth_axis,
        device=device,
        progress=progress,
    )
    for text in result.warnings:
        warnings.warn(text, MedGPUWarning, stacklevel=2)
    return like(image, result["denoised"])


def adaptive_result(
    image: ImageLike,
    *,
    method: Literal["multiscale"] = "multiscale",
    sigma: float | None = None,
    dimensions: Literal[2, 3, 4] | None = None,
    fourth_axis: Literal["auto", "time", "cyclic"] = "auto",
    device: str = "auto",
    progress: ProgressCallback | None = None,
) -> Result:
    """`adaptive`, with the noise level, device and time that a panel or a command reports."""
    record = Record("denoise.adaptive")
    check_choice("method", method, ["multiscale"])
    check_choice("dimensions", dimensions, [2, 3, 4, None])
    check_choice("fourth_axis", fourth_axis, ["auto", "time", "cyclic"])
    sigma = None if sigma is None else check_amount("sigma", sigma)
    volume = as_volume(image)
    axes = _filtered_axes(volume, dimensions, fourth_axis, record)
    step = np.ones(volume.ndim)  # of one voxel along each axis, in the finest spatial steps; a frame counts as one
    spatial = [axis for axis in axes if axis >= volume.ndim - 3]
    step[spatial] = volume.spacing_mm[np.subtract(spatial, volume.ndim)]
    step[spatial] /= step[spatial].min()

    data = compute.empty_beside(volume.data, np.float32)  # first, since the budget comes from what is left
    with compute.on(device) as backend:
        level = estimate_sigma(volume.data, axes, volume.name) if sigma is None else sigma
        if level == 0 and sigma is None:
            record.warn(f"No noise was found in {volume.name}, so it is unchanged.")
        n_missing = filter_image(
            backend, volume.data, data, axes, step[axes], level, cyclic=fourth_axis == "cyclic", progress=progress
        )
    if n_missing == data.size:
        raise MedGPUError(f"Every voxel of {volume.name} is NaN or infinite. Check the image.")
    if n_missing:
        record.warn(f"{n_missing:,} voxels of {volume.name} are NaN or infinite; they were left as they are.")
    denoised = volume.with_data(data, name="denoised", filtered=(record.operator, volume.name), notes=())
    return record.result(
        volume,
        [Map(denoised, "image", "The denoised scan", primary=True)],
        device=backend.description,
        settings={
            "method": method,
            "sigma": sigma,
            "dimensions": dimensions and int(dimensions),
            "fourth_axis": fourth_axis,
        },
        summary={"sigma": level, "dimensions": len(axes)},
    )


def _filtered_axes(volume: Volume, dimensions: int | None, fourth_axis: str, record: Record) -> list[int]:
    """The axes that are filtered together. One of length 1 is left out, so a cine slice is filtered in (t, y, x)."""
    if dimensions == 4 or fourth_axis != "auto":
        purpose = "filtering in 4D" if fourth_axis == "auto" else f"fourth_axis={fourth_axis!r}"
        volume.require_frames(2, purpose, "Choose a time series, or leave that option at its default.")
        if dimensions not in (4, None):
            raise MedGPUError(f"{purpose} filters across frames, but dimensions={dimensions} does not. Drop one.")
    elif dimensions is None and volume.ndim == 4 and (volume.gradients is not None or gradient_fault(volume)):
        record.warn(f"{volume.name} is a diffusion scan, so its frames were filtered one by one in 3D.")
        dimensions = 3
    if (dimensions or 0) > volume.ndim:
        raise MedGPUError(f"{volume.name} is {volume.ndim}D, so it cannot be filtered in {dimensions}D.")
    axes = [axis for axis in range(volume.ndim - (dimensions or volume.ndim), volume.ndim) if volume.shape[axis] > 1]
    if len(axes) < 2:
        raise MedGPUError(f"{volume.name} has shape {volume.shape}, but the filter needs two axes longer than 1.")
    return axes
