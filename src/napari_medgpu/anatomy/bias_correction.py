"""`anatomy.correct_bias`."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np

from napari_medgpu import compute
from napari_medgpu.anatomy import bias
from napari_medgpu.anatomy.brain import STEPS, by_template, obstacle_to_template, reference_image, rehearsal_brain
from napari_medgpu.compute import Array, Backend, Progress
from napari_medgpu.core import kinds
from napari_medgpu.core.markers import Between, Internal, Label, Rare
from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Map, Record, Result
from napari_medgpu.core.types import Device, Image, Mask, Reporter
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.brain_mask import brain_in
from napari_medgpu.io import as_mask, as_volume
from napari_medgpu.io.inputs import as_filter

_OPERATOR = "anatomy.correct_bias"
_REGIONS = {kinds.AUTO: "the brain, or else the tissue", kinds.ALL: "every voxel above 0"}
_SAMPLE = 1 << 14


def _rehearsals() -> list[dict[str, Any]]:
    return [{"image": rehearsal_brain()}]


@operator(
    _OPERATOR, for_scripts=as_filter, command="correct-bias", image="corrected", suffix="T1w", rehearsals=_rehearsals
)
def correct_bias(
    image: Image,
    *,
    mask: Annotated[Mask, kinds.MaskFile((kinds.AUTO, kinds.ALL)), Label(titles=_REGIONS)] = kinds.AUTO,
    levels: Annotated[int, Between(1, 6), Rare] = bias.LEVELS,
    device: Device = "auto",
    progress: Reporter = None,
    caution: Annotated[Callable[[str], None] | None, Internal] = None,
) -> Result:
    """Remove the smooth shading that coils leave in an MR image, by the N4 method.

    Parameters
    ----------
    image
        2D, 3D or 4D, of any part of the body. All volumes are divided by one field, which comes from their mean or,
        in a diffusion scan, from that of the least weighted.
    mask
        The voxels from which the field is estimated; the whole image is corrected. auto takes the brain or, where
        there is none, the large bright parts.
    levels
        The field is a spline with knots about 200 mm apart, and each further level halves that. Lower it to keep
        broad differences that are real, such as a large lesion's.
    caution
        Given each warning.

    Returns
    -------
    The corrected image as float32, in the form in which it was given. Its geometric mean in the mask is kept.

    References
    ----------
    Tustison et al. 2010, doi 10.1109/TMI.2010.2046908.

    Examples
    --------
    >>> shaded = np.linspace(80, 120, 64) * np.ones((64, 1))
    >>> bool(correct_bias(shaded, mask="all", device="cpu").std() < 0.1 * shaded.std())
    True
    """
    record = Record(_OPERATOR)
    volume = as_volume(image)
    shape = (1, *volume.grid_shape)[-3:]
    counter = Progress(progress, STEPS + levels + volume.n_frames)
    data = compute.empty_beside(volume.data, np.float32)
    with compute.on(device) as backend:
        reference = backend.upload(reference_image(volume), np.float32)
        if bias.is_ct(volume, reference):
            raise MedGPUError(f"{volume.name} is a CT, which has no bias field. Use it as it is.")
        inside, region = _region(backend, volume, reference, mask, counter, record)
        counter.advance(STEPS - counter.done)
        inside = inside.reshape(shape)
        spacing_mm = np.r_[0.0, volume.spacing_mm][-3:].clip(1e-6)
        found = bias.find_field(backend, reference.reshape(shape), inside, spacing_mm, levels=levels, counter=counter)
        if found is None:
            raise MedGPUError(
                f"{volume.name} has too few voxels above 0 to show a bias field. Check the image and the mask."
            )
        field = found.on_grid(backend, shape).reshape(volume.grid_shape)
        for frame in range(volume.n_frames):
            index = frame if volume.ndim == 4 else ...
            values = backend.upload(volume.data[index], np.float32) if volume.ndim == 4 else reference
            values = values / field
            backend.synchronise()
            backend.copy(values, data[index])
            counter.advance()
        places = np.flatnonzero(inside)
        sampled = backend.download(field.reshape(-1).take(backend.upload(places[:: 1 + len(places) // _SAMPLE])))
    low, high = np.quantile(sampled, [0.01, 0.99]).astype(float).round(3).tolist()
    corrected = volume.with_data(data, name="corrected", filtered=(_OPERATOR, volume.name), notes=())
    output = Map(corrected.after("bias-corrected", _OPERATOR), "image", "The scan without its bias field", primary=True)
    summary = {"estimated_in": region, "lowest_field": low, "highest_field": high}
    return record.result(volume, [output], device=backend.description, summary=summary)


def _region(
    backend: Backend, volume: Volume, reference: Array, mask: Mask, counter: Progress, record: Record
) -> tuple[np.ndarray, str]:
    """The voxels that show the field, and what they are."""
    word = mask if isinstance(mask, str) else kinds.AUTO if mask is None else None
    if word == kinds.ALL:
        return backend.download(reference > 0), "all voxels"
    if word != kinds.AUTO:
        inside = as_mask(mask, volume)
        assert inside is not None
        return inside, "the mask"
    if obstacle_to_template(volume) is None:
        if (brain := by_template(backend, reference, volume, counter)) is not None:
            return brain.mask, "the brain"
        record.warn(f"No brain was found in {volume.name}, so the field comes from all of its bright tissue.")
    return brain_in(backend.download(reference), volume), "bright tissue"
