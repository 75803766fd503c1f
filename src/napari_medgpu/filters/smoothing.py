"""`filters.smooth`."""

from typing import Annotated, Any

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Progress, Tile, all_true
from napari_medgpu.core import phantom
from napari_medgpu.core.markers import (
    Label,
    Unit,
)
from napari_medgpu.core.operator import operator
from napari_medgpu.core.types import (
    Device,
    Filtered,
    Image,
    Mask,
    Reporter,
)
from napari_medgpu.filters.coverage import carried, known_coverage
from napari_medgpu.filters.gaussian import FWHM_PER_SIGMA, Gaussian
from napari_medgpu.filters.values import LARGEST_VALUE
from napari_medgpu.io import as_mask, as_volume, like

_OPERATOR = "filters.smooth"
_TILE_VOXELS = {False: 1 << 21, True: 1 << 25}  # by whether the device is a GPU


def _rehearsals() -> list[dict[str, Any]]:
    return [{"image": phantom.head(), "fwhm": 12}]


@operator(_OPERATOR, command="smooth", image="smoothed", rehearsals=_rehearsals)
def smooth(
    image: Image,
    fwhm: Annotated[float, Unit("mm"), Label("FWHM")],
    *,
    mask: Mask = None,
    device: Device = "auto",
    progress: Reporter = None,
) -> Filtered:
    """Smooth each volume with a Gaussian that is `fwhm` mm wide.

    Parameters
    ----------
    image
        2D, 3D or 4D. Nothing is smoothed along time. The voxels of a plain array count as 1 mm.
    fwhm
        The full width at half maximum.
    mask
        Only voxels inside it contribute, so the brain's edge is not darkened. The others become 0.
        Voxels where the image is known to have no data never contribute.

    Returns
    -------
    The smoothed image as float32, in the form in which it was given. NaN and infinite voxels do not contribute, and
    stay as they are unless they are outside the mask.

    Examples
    --------
    >>> point = np.zeros((21, 21))
    >>> point[10, 10] = 1
    >>> blob = smooth(point, 4, device="cpu")
    >>> round(float(blob[10, 12] / blob[10, 10]), 3)
    0.5
    """
    volume = as_volume(image)
    shape = (1, 1, *volume.shape)[-4:]
    given = as_mask(mask, volume)
    known = known_coverage(volume)
    inside = given if known is None else known if given is None else known & given
    if inside is not None:
        inside = np.broadcast_to(inside.reshape(-1, *shape[1:]), shape)
    differs_by_frame = known is not None and known.ndim == 4
    sigma = np.r_[0, np.minimum(fwhm / FWHM_PER_SIGMA / volume.spacing_mm, 1e9)][-3:]
    halo = [0, *np.minimum(4 * sigma + 0.5, shape[1:]).astype(int).tolist()]
    data = compute.empty_beside(volume.data, np.float32)
    source = volume.data[(None,) * (4 - volume.ndim)]
    target = data.reshape(shape)

    with compute.on(device) as backend:
        xp = backend.xp

        def work(tile: Tile) -> None:
            values = backend.upload(source[tile.padded], np.float32)
            gaussian = Gaussian(backend, tile.shape[1:], sigma)
            wanted = None
            if inside is not None:
                wanted = backend.upload(inside[tile.padded][: None if differs_by_frame else 1])
            finite = abs(values) <= LARGEST_VALUE
            if all_true(finite):
                smoothed = gaussian(values, wanted)
            else:
                wanted = xp.ones_like(finite) if wanted is None else wanted
                smoothed = xp.where(wanted & ~finite, values, gaussian(values, wanted & finite))
            if known is not None and given is None:  # such as the 1 around a map of p values
                smoothed = xp.where(wanted, smoothed, values)
            smoothed = xp.ascontiguousarray(smoothed[tile.inner])
            backend.synchronise()
            backend.copy(smoothed, target[tile.core])

        per_voxel = Gaussian.BYTES_PER_VOXEL * backend.workers
        tiles = compute.plan_tiles(shape, halo, backend, per_voxel, _TILE_VOXELS[backend.is_gpu])
        counter = Progress(progress, len(tiles))
        backend.each(work, tiles, lambda _: counter.advance())
    smoothed = volume.with_data(data, name="smoothed", filtered=(_OPERATOR, volume.name), notes=())
    if fwhm:
        smoothed = smoothed.after("smoothed", _OPERATOR, fwhm_mm=fwhm, **({} if given is None else {"in_mask": True}))
    infer_coverage = not hasattr(image, "dtype")  # a plain array keeps no record
    smoothed = carried(
        volume, smoothed, lambda covered: covered if given is None else covered & given, infer_coverage=infer_coverage
    )
    if given is not None and smoothed.covered is None:
        smoothed = smoothed.knowing(covered=given)
    return like(image, smoothed)
