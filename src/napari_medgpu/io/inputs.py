"""The forms in which operators take images and give them back."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from napari_medgpu.compute import array_module, is_cupy, is_dask, to_host
from napari_medgpu.core.known import Known, of_stack
from napari_medgpu.core.result import Result
from napari_medgpu.core.types import Filtered, Image
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError, MedGPUWarning
from napari_medgpu.io.files import load, with_warnings
from napari_medgpu.io.formats.headers import volume_from
from napari_medgpu.io.formats.nifti_extension import attach, text_in
from napari_medgpu.io.formats.parts import split
from napari_medgpu.io.formats.voxels import Allocator
from napari_medgpu.io.images import with_files_beside
from napari_medgpu.io.metadata.known_text import with_known_text
from napari_medgpu.io.names import image_suffix, stem


def as_volume(image: Any, name: str = "image") -> Volume:
    """Any accepted form as a `Volume`. `name` stands in where the image has none."""
    if isinstance(image, Volume):
        return image
    if isinstance(image, str | os.PathLike):
        return with_warnings(load(image))
    if isinstance(image, nibabel.spatialimages.SpatialImage):
        return with_warnings(_from_nibabel(image, name))
    return Volume(image, name=name)


def _from_nibabel(image: Any, name: str) -> Volume:
    path = Path(image.get_filename()) if image.get_filename() else None
    name = stem(path) if path else name
    try:
        values = np.asanyarray(image.dataobj)
    except (OSError, EOFError) as error:
        raise MedGPUError(f"The voxels of {name} cannot be read: its file is missing or truncated.") from error
    time_first = isinstance(image, nibabel.Minc1Image) and values.ndim > 3
    if values.dtype.kind not in "biuf" or time_first or sum(length > 1 for length in values.shape[3:]) > 1:
        raise MedGPUError(f"{name} is no nibabel image of real values in (x, y, z, t). Give its file's name instead.")
    volume = split(values.T, name, partial(volume_from, image), Allocator())[0]
    volume = with_known_text(volume, text_in(image))
    return with_files_beside(volume, path) if path and image_suffix(path) else volume


def as_mask(mask: Image | None, volume: Volume) -> np.ndarray | None:
    """A mask in any form as booleans on the grid of `volume`. None stands for every voxel."""
    return volume.mask_from(None if mask is None else as_volume(mask, "given"))


def as_stack(images: Image | Sequence[Image], name: str) -> Volume:
    """One image as it is, or the frames of a list of them as one 4D image on the grid of the first."""
    if not isinstance(images, list | tuple):
        return as_volume(images, name)
    if not images:
        raise MedGPUError(f"No {name} were given.")
    volumes = [as_volume(image, f"{name}[{number}]") for number, image in enumerate(images)]
    first = volumes[0]
    if len(volumes) == 1:
        return first
    frames = [volume.data_on_grid_of(first).reshape(-1, *(1, *first.grid_shape)[-3:]) for volume in volumes]
    if not all(map(is_cupy, frames)):
        frames = [to_host(part) for part in frames]
    stack = first.map_of(array_module(frames[0]).concatenate(frames), f"{first.name} and {len(volumes) - 1} more")
    known = of_stack([member for volume in volumes for member in members_of(volume, stack)])
    return replace(stack, known=known, notes=tuple(note for volume in volumes for note in volume.notes))


def members_of(volume: Volume, grid: Volume) -> list[Known]:
    """What is known of each frame of `volume`, with its coverage in the voxel order of `grid`."""

    def reordered(known: Known) -> Known:
        covered = replace(volume, known=known).covered
        if covered is not None:
            covered = volume.map_of(covered, volume.name).data_on_grid_of(grid)
        return replace(known, covered=covered, mask=None, members=())

    if len(volume.known.members) == volume.n_frames:
        return [reordered(member) for member in volume.known.members]
    return [reordered(volume.known)] * volume.n_frames


def like(image: Any, filtered: Volume) -> Filtered:
    """The output of a filter in the form in which `image` came. A file name gives a `Volume`."""
    if isinstance(image, Volume | str | os.PathLike):
        return filtered
    if isinstance(image, nibabel.spatialimages.SpatialImage):
        kind = type(image) if isinstance(image, nibabel.AnalyzeImage) else nibabel.Nifti1Image
        output = kind(filtered.data.T.reshape(image.shape), image.affine, image.header)
        output.set_data_dtype(filtered.data.dtype)
        attach(output, filtered)
        return output
    if is_dask(image):
        import dask.array

        return dask.array.from_array(filtered.data, chunks=image.chunks, name=False)
    return filtered.data


def as_filter(call: Callable[..., Result], image: Image, **options: Any) -> Filtered:
    """Call an operator as scripts do a filter: its one map comes in the form of `image`, and its warnings as such."""
    volume = as_volume(image)
    issued = set(volume.notes)

    def warn(text: str) -> None:
        if text not in issued:
            issued.add(text)
            warnings.warn(text, MedGPUWarning, stacklevel=4)

    result = call(volume, **options, caution=warn)
    for text in result.warnings:
        warn(text)
    return like(image, *result.values())
