"""Diffusion scans, which are denoised by local PCA: when that method is chosen, and the map of their noise."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

from napari_medgpu import compute
from napari_medgpu.compute import Backend, Progress
from napari_medgpu.core import phantom
from napari_medgpu.core.markers import Internal, Label, Rare
from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Map, Record, Result
from napari_medgpu.core.types import Device, Image, Mask, Reporter
from napari_medgpu.core.volume import Volume
from napari_medgpu.denoise.axes import Axes, told_by_file
from napari_medgpu.denoise.estimate import Request
from napari_medgpu.denoise.frame_order import bright_voxels, has_references
from napari_medgpu.denoise.noise import Noise
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.local_pca.noise import Floor, measure_noise, obstacle_to_pca
from napari_medgpu.io import as_mask, as_volume
from napari_medgpu.io.inputs import as_filter
from napari_medgpu.io.metadata.gradient_files import gradient_fault


def uses_pca(method: str, volume: Volume, axes: Axes, fourth_axis: str, request: Request) -> bool:
    """Whether local PCA is named, or suits the scan and the options."""
    if method not in ("auto", "pca"):
        return False
    obstacle = _obstacle(volume, axes, request)
    if method == "pca" and obstacle:
        raise MedGPUError(f"{volume.name} cannot be denoised by local PCA, since {obstacle}. Choose another method.")
    if method == "pca" or obstacle or volume.known.steps("denoised", "smoothed"):
        return method == "pca"
    if volume.gradients is not None or gradient_fault(volume) or volume.known.frames == "diffusion":
        return True
    if fourth_axis != "auto" or told_by_file(volume) != "time":
        return False
    series = bright_voxels(volume, request.mask)
    return series is not None and has_references(series)


def pca_noise(backend: Backend, volume: Volume, request: Request, progress: Progress) -> Noise:
    floor: Floor | None = None
    if request.model == "rician":
        floor = "rician"
    elif volume.known.steps("denoised", "smoothed"):
        floor = "other"
    found = measure_noise(backend, volume, progress, mask=request.mask, sigma=request.sigma, floor=floor)
    if request.model == "gaussian" and found.floor == "rician":
        found = replace(found, floor="other")  # it stays, and the level is still that of the complex signal
    if request.varying is False:
        found = found.even()
    is_real_valued = found.floor == "none"
    return Noise(
        found.sigma, "rician" if found.floor == "rician" else "gaussian", is_real_valued=is_real_valued, pca=found
    )


def _obstacle(volume: Volume, axes: Axes, request: Request) -> str | None:
    if axes.fourth != "channels":
        return "its frames are not filtered as channels"
    given = {
        "noise='poisson'": request.model == "poisson",
        "correlated": request.correlated,
        "per_frame": request.per_frame,
        "noise_region": request.region is not None,
    }
    if option := next(filter(given.get, given), None):
        return f"that method does not take {option}"
    return obstacle_to_pca(volume, request.mask)


def _rehearsals() -> list[dict[str, Any]]:
    return [{"dwi": phantom.head(12)}]


@operator(
    "denoise.noise_map",
    for_scripts=lambda call, dwi, **options: as_filter(call, as_volume(dwi, "dwi"), **options),
    command="noise-map",
    image="noise",
    suffix="dwi",
    rehearsals=_rehearsals,
)
def noise_map(
    dwi: Annotated[Image, Label("Raw scan")],
    *,
    mask: Annotated[Mask, Rare] = None,
    device: Device = "auto",
    progress: Reporter = None,
    caution: Annotated[Callable[[str], None] | None, Internal] = None,
) -> Result:
    """Map the noise of a diffusion scan, as denoising finds it.

    Parameters
    ----------
    dwi
        A scan of 10 or more volumes, as it was acquired.
    mask
        Only these voxels are measured.
    caution
        Given each warning.

    Returns
    -------
    The standard deviation in each voxel, as a `Volume`. For a magnitude image it is that of the complex signal, which
    is what a fit takes as its sigma.

    Examples
    --------
    >>> import numpy as np
    >>> scan = np.random.default_rng(0).normal(100, 5, (20, 12, 12, 12))
    >>> round(float(noise_map(scan, device="cpu").data.mean()))
    5
    """
    record = Record("denoise.noise_map")
    volume = as_volume(dwi, "dwi")
    volume.require_frames(2, "a noise map", "Give the whole diffusion scan.")
    if volume.known.steps("denoised", "smoothed", "resampled", "registered", "motion-corrected", "unwarped"):
        record.warn(
            f"{volume.name} has been filtered or interpolated, so it shows less noise than it was acquired with."
        )
    counter = Progress(progress, 1)
    with compute.on(device) as backend:
        found = measure_noise(backend, volume, counter, mask=as_mask(mask, volume))
        level = backend.download(found.level_in(backend))
    counter.finish()
    output = Map(volume.map_of(level, "noise"), "scalar", "The noise's standard deviation", primary=True)
    return record.result(volume, [output], device=backend.description, summary={"sigma": found.sigma})
