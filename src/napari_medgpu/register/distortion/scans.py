"""Checking an echo-planar scan, and choosing the one image that stands for a run."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from nibabel.spatialimages import SpatialImage

from napari_medgpu.compute import Array, Backend
from napari_medgpu.core.types import Image
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.inputs import as_volume
from napari_medgpu.io.metadata.known_elsewhere import ANOTHER_TOOL
from napari_medgpu.register.distortion.correction import finite
from napari_medgpu.register.distortion.encoding import Warn

_ACQUIRED_SPACES = (None, "orig", "scanner", "native")
_SHORTEST_COLUMN = 8
_MOST_FRAMES = 9
_UNWEIGHTED = 50.0  # s/mm^2 above the lowest b-value


def with_its_file(image: Image, name: str) -> Volume:
    """An image as a `Volume`. One that nibabel opened keeps its file's name, so that its sidecars are found."""
    volume = as_volume(image, name)
    if isinstance(image, SpatialImage) and (filename := image.get_filename()):
        return replace(volume, origin=Path(filename).absolute())
    return volume


def check_as_acquired(scan: Volume, warn: Warn) -> None:
    """Refuse a scan whose columns are no longer those that were phase-encoded."""
    if scan.ndim < 3:
        raise MedGPUError(f"{scan.name} is 2D, but distortion is corrected in 3D or 4D images. Give the whole scan.")
    if scan.known.steps("unwarped"):
        raise MedGPUError(f"The distortion of {scan.name} has been corrected already. Give the scan as acquired.")
    remedy = "so its axes are not those that were acquired. Correct the distortion first, and resample afterwards."
    if scan.known.steps("resampled", "registered"):
        raise MedGPUError(f"{scan.name} has been resampled, {remedy}")
    if scan.known.space not in _ACQUIRED_SPACES:
        raise MedGPUError(f"{scan.name} has been resampled to the space {scan.known.space}, {remedy}")
    if any(step.by == ANOTHER_TOOL for step in scan.known.steps("motion-corrected")):
        warn(f"Another tool has preprocessed {scan.name}. Check that it has not corrected the distortion already.")


def check_columns(scan: Volume, axis: int) -> None:
    if scan.grid_shape[axis] < _SHORTEST_COLUMN:
        raise MedGPUError(
            f"{scan.name} has only {scan.grid_shape[axis]} voxels along its phase-encoding axis, {'kji'[axis]}. "
            "Check the phase direction, and give the whole scan."
        )


def typical_frame(backend: Backend, scan: Volume, axis: int = 0) -> Array:
    """The median of a few evenly spread frames, with `axis` first. Of a diffusion scan, only those at b = 0 count."""
    xp = backend.xp
    if scan.ndim == 3:
        image = finite(backend, scan.data, scan.name)
    else:
        frames = xp.stack([finite(backend, scan.data[number], scan.name) for number in _typical_numbers(scan)])
        frames = xp.sort(frames, axis=0)
        image = (frames[(len(frames) - 1) // 2] + frames[len(frames) // 2]) / 2
    if float(image.min()) == float(image.max()):
        raise MedGPUError(f"{scan.name} is blank. Give an image of the head.")
    return xp.ascontiguousarray(xp.moveaxis(image, axis, 0))


def _typical_numbers(scan: Volume) -> list[int]:
    numbers = np.arange(scan.n_frames)
    if scan.gradients is not None and len(scan.gradients) == scan.n_frames:
        numbers = numbers[scan.gradients.bvals <= scan.gradients.bvals.min() + _UNWEIGHTED]
    elif scan.known.frames == "diffusion":
        numbers = numbers[:1]
    chosen = np.linspace(0, len(numbers) - 1, min(len(numbers), _MOST_FRAMES)).round().astype(int)
    return [int(number) for number in numbers[chosen]]
