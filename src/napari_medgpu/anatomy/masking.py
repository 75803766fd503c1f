"""`anatomy.brain_mask`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

import numpy as np

from napari_medgpu import compute
from napari_medgpu.anatomy.brain import STEPS, Method, find_brain, rehearsal_brain
from napari_medgpu.compute import Progress
from napari_medgpu.core.markers import Internal, Label, Rare
from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Map, Record, Result
from napari_medgpu.core.types import Device, Filtered, Image, Reporter
from napari_medgpu.io import as_volume, like
from napari_medgpu.io.inputs import as_filter

_OPERATOR = "anatomy.brain_mask"
_METHODS = {"auto": "automatic", "template": "fitting the template", "brightness": "brightness alone"}


def _rehearsals() -> list[dict[str, Any]]:
    return [{"image": rehearsal_brain()}]


def _for_scripts(call: Callable[..., Result], image: Image, **options: Any) -> Filtered:
    volume = as_volume(image)
    output = as_filter(call, volume, **options)
    if output.shape == volume.shape:
        return like(image, output)
    return output.data if hasattr(image, "dtype") else output


@operator(_OPERATOR, for_scripts=_for_scripts, command="brain-mask", image="mask", suffix="T1w", rehearsals=_rehearsals)
def brain_mask(
    image: Image,
    *,
    strip: Annotated[bool, Label("Give the brain itself")] = False,
    method: Annotated[Method, Rare, Label("Find it by", _METHODS)] = "auto",
    device: Device = "auto",
    progress: Reporter = None,
    caution: Annotated[Callable[[str], None] | None, Internal] = None,
) -> Result:
    """Find the brain in a head of any usual contrast, with or without skull and neck.

    Parameters
    ----------
    image
        A 3D scan, an fMRI run or a diffusion scan. Its header must give its voxel size and roughly its orientation.
    strip
        Give the image with everything but the brain set to 0, instead of the mask.
    method
        template fits a human brain, and fails if it finds none. brightness keeps the large bright parts, which suits
        EPI of any species but keeps a bright scalp. auto takes the template, or else brightness for single slices,
        small heads, and 4D scans that the template does not fit.
    caution
        Given each warning.

    Returns
    -------
    The mask as 0 and 1, in the form in which the image was given. A 4D image gives one 3D mask, which is a `Volume`
    unless the image was an array.

    Examples
    --------
    >>> image = np.zeros((40, 40))
    >>> image[10:30, 10:30] = 100
    >>> int(brain_mask(image, method="brightness", device="cpu").sum())
    400
    """
    record = Record(_OPERATOR)
    volume = as_volume(image)
    counter = Progress(progress, STEPS + 1)
    with compute.on(device) as backend:
        brain = find_brain(backend, volume, method=method, counter=counter)
    if brain.obstacle is not None:
        record.warn(
            f"The template was not used for {volume.name}, since {brain.obstacle}. "
            "The mask goes by brightness alone, and keeps any bright scalp. Check it."
        )
    volume_ml = int(np.count_nonzero(brain.mask)) * volume.voxel_mm3 / 1000
    summary: dict[str, Any] = {"method": brain.method, "volume_ml": round(volume_ml, 1)}
    description = "The brain, by its brightness"
    if brain.correlation is not None:
        summary["correlation"] = brain.correlation
        description = f"The brain, by the template, with which it correlates at {brain.correlation:.2f}"
    if strip:
        values = np.where(brain.mask, compute.to_host(volume.data), volume.data.dtype.type(0))
        stripped = volume.with_data(values, name="brain", filtered=(_OPERATOR, volume.name), notes=())
        details = {} if brain.correlation is None else {"correlation": brain.correlation}
        stripped = stripped.after("masked", _OPERATOR, **details).knowing(covered=brain.mask)
        output = Map(stripped, "image", description)
    else:
        output = Map(volume.map_of(brain.mask.astype(np.uint8), "mask"), "labels", description)
    counter.finish()
    return record.result(volume, [replace(output, primary=True)], device=backend.description, summary=summary)
