"""What a map is drawn on. No anatomy is better than a wrong one."""

import numpy as np

from napari_medgpu.anatomy.templates import template
from napari_medgpu.core.grid import Grid
from napari_medgpu.core.result import Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.figures.planes import single_frame
from napari_medgpu.io import load
from napari_medgpu.io.metadata.spaces import lies_in_mni_space

_ADULT_MNI = ("mni152", "ixi549")
_OWN_ANATOMY = ("anatomy", "s0")


def is_in_mni(volume: Volume) -> bool:
    """By its named space if it has one, since an infant's template has the adult's header; else by its grid."""
    if (space := volume.known.space) is not None:
        return volume.placed and (space.casefold() == "mni" or space.casefold().startswith(_ADULT_MNI))
    return lies_in_mni_space(volume)


def checked_underlay(underlay: Volume, volume: Volume, frame: int = 0) -> Volume:
    """The user's underlay as a 3D volume, unless it is known to lie in another space than `volume`.

    Of a series it is that `frame`, if there is one.
    """
    frame = frame if frame < underlay.n_frames else 0
    if not (underlay.placed and volume.placed):
        return single_frame(volume.map_of(underlay.data_on_grid_of(volume), underlay.name), frame)
    grids = [Grid.of(image) for image in (underlay, volume)]
    conflict = None if is_in_mni(underlay) and is_in_mni(volume) else grids[0].conflict_with(grids[1])
    if conflict is not None:
        raise MedGPUError(
            f"{underlay.name} cannot lie under {volume.name}: {conflict}. Register them, or choose another underlay."
        )
    return single_frame(underlay, frame)


def anatomy_for(volume: Volume, result: Result | None) -> Volume | None:
    """The template for a map in MNI space, else the result's own anatomy if it has one."""
    if is_in_mni(volume):
        return template()
    for name, item in result.maps.items() if result else ():
        if name != volume.name and (name in _OWN_ANATOMY or item.kind == "image"):
            anatomy = single_frame(item.volume)
            if name != "anatomy" or _has_baseline(anatomy.data):
                return anatomy
    return None


def _has_baseline(values: np.ndarray) -> bool:
    """The mean of a run that was demeaned is only noise."""
    return bool(np.count_nonzero(values < 0) < 0.05 * np.count_nonzero(values))


def fixed_image_of(aligned: Volume, result: Result | None) -> Volume | None:
    """What a registration aligned to, if that is the template or a file that is still as it was named and placed."""
    name = result.settings.get("fixed") if result and result.settings.get("fixed") != result.source else None
    for path in result.inputs[::-1] if result and name else ():
        try:
            image = load(path)
        except MedGPUError:
            continue
        is_fixed = image.name == name and image.n_frames == 1
        if is_fixed and image.grid_shape == aligned.grid_shape and np.allclose(image.affine, aligned.affine):
            return single_frame(image)
    return template() if is_in_mni(aligned) else None
