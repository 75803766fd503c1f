"""`regions.atlas`: labels with their names, from whatever stands for them."""

import os
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from napari_medgpu.compute import to_host
from napari_medgpu.core.known import Meaning
from napari_medgpu.core.result import Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import as_volume
from napari_medgpu.io.formats.intents import holds_colour
from napari_medgpu.io.images import as_labels
from napari_medgpu.io.metadata.atlas_names import distinct_values, names_beside, with_names
from napari_medgpu.io.results.folder import is_result, read_result
from napari_medgpu.io.tables.text import as_path
from napari_medgpu.regions.fetching import FETCHERS, fetch, is_atlas_name

CLUSTER_LABELS = "cluster_labels"
"""How the name of a test's image of clusters ends."""

_LEAST_PROBABILITY = 0.25  # as in FSL's usual summary images
_ROUNDING = 1e-3  # of whole numbers that a file stores scaled


def atlas(source: Any, names: Any = None) -> Volume:
    """Load an atlas: an image of whole-number labels, with its regions' names in ``known.label_names``.

    A probabilistic atlas gives each voxel its likeliest region, where that has at least 25%.

    Parameters
    ----------
    source : image, file, name or Result
        An image of labels; FSL's XML file; a result with labels or clusters; or a name that nilearn fetches on first
        use: aal, aal3, destrieux, harvard-oxford, harvard-oxford-subcortical, juelich, schaefer-100 to schaefer-1000,
        yeo-7 or yeo-17.
    names : file or mapping, optional
        BIDS's dseg.tsv, FreeSurfer's or ITK-SNAP's table, FSL's XML, a CSV file, or ``{label: name}``.
        By default such a file beside the image.

    Examples
    --------
    >>> atlas(np.array([[[0, 1, 2]]]), {1: "left", 2: "right"}).known.label_names
    {1: 'left', 2: 'right'}
    """
    volume, own_names = _image_of(source)
    names = own_names if names is None else names
    if names is None and volume.path is not None and (found := names_beside(volume.path)):
        names = found[0]
    if isinstance(names, str | os.PathLike):
        volume, named = _by_file(volume, as_path(names))
        volume = with_names(_whole(volume), named, as_path(names).name)
    else:
        volume = _whole(volume) if names is None else with_names(_whole(volume), _checked(names), "the list")
    if volume.known.kind != "labels":
        volume = volume.knowing(meaning=Meaning("labels", "Regions"))
    return as_labels(volume)


def _image_of(source: Any) -> tuple[Volume, Any]:
    """The image, and its names or their file if the source has them."""
    if isinstance(source, str | os.PathLike):
        path = as_path(source)
        if is_atlas_name(str(source)) and not path.is_file():
            return fetch(str(source))
        if path.suffix.lower() == ".xml":
            return _listed_image(path), path
        if is_result(path):
            return _labels_in(read_result(path)), None
        if not path.suffix and not os.path.exists(path):  # noqa: PTH110 - it never raises
            raise MedGPUError(f"{source} is neither a file nor an atlas's name. The names are {', '.join(FETCHERS)}.")
    if isinstance(source, Result):
        return _labels_in(source), None
    return as_volume(source, "labels"), None


def _listed_image(path: Path) -> Volume:
    from napari_medgpu.io.tables.label_names import read_fsl_atlas

    listed = sorted(read_fsl_atlas(path).images, key=lambda name: ("-prob" in name, "1mm" not in name))
    for name in (*listed, path.stem):
        for file in (path.parent / f"{name}{suffix}" for suffix in (".nii.gz", ".nii", "")):
            if file.is_file():
                return as_volume(file)
    raise MedGPUError(f"None of the images that {path} lists is beside it. Give the image, with this file as names.")


def _labels_in(result: Result) -> Volume:
    """A test's clusters by its last kind of inference, or any other result's labels."""
    clusters = [name for name in result if name.endswith(CLUSTER_LABELS)]
    if len({name.rpartition("/")[0] for name in clusters}) > 1:
        raise MedGPUError(f"The result has several contrasts. Give one of its maps: {', '.join(clusters)}.")
    if not clusters and "labels" not in result:
        raise MedGPUError(
            f"The result of {result.operator} has no image of labels or clusters. "
            "For a test, fmri.list_clusters or `medgpu list-clusters` adds one."
        )
    return result[clusters[-1] if clusters else "labels"]


def _by_file(volume: Volume, path: Path) -> tuple[Volume, dict[int, str]]:
    """The names in a file, and the image as the labels that they name."""
    from napari_medgpu.io.tables.label_names import read_fsl_atlas, read_label_names

    names = read_label_names(path)
    if volume.n_frames > 1 and path.suffix.lower() == ".xml" and read_fsl_atlas(path).is_probabilistic:
        if volume.n_frames != len(names):
            raise MedGPUError(
                f"The names in {path} do not match {volume.name}: they are {len(names)}, and it has "
                f"{volume.n_frames} frames. Give this atlas's own."
            )
        volume = _likeliest(volume)
    return volume, names


def _likeliest(volume: Volume) -> Volume:
    """Labels from 1 for the frames of a probabilistic atlas, which holds fractions or percentages."""
    best = np.zeros(volume.grid_shape, np.float32)
    labels = np.zeros(volume.grid_shape, np.int32)
    for label in range(1, volume.n_frames + 1):
        frame = to_host(volume.data[label - 1])
        is_likelier = frame > best
        best[is_likelier] = frame[is_likelier]
        labels[is_likelier] = label
    labels[best < _LEAST_PROBABILITY * (100 if best.max() > 1 + _ROUNDING else 1)] = 0
    return volume.map_of(labels, volume.name)


def _unpacked(volume: Volume) -> Volume:
    """NiiVue packs the two likeliest labels of a voxel, and their probabilities of 255, into its four colours."""
    if volume.n_frames == 4:
        first, second, probability, second_probability = to_host(volume.data)
        if (second_probability <= probability).all() and not second[first == 0].any():
            return volume.map_of(first * (probability >= _LEAST_PROBABILITY * 255), volume.name)
    raise MedGPUError(f"{volume.name} holds colours, not labels. Give an image with a whole number for each region.")


def _whole(volume: Volume) -> Volume:
    """The labels as integers on the host. NaN is background."""
    if holds_colour(volume):
        volume = _unpacked(volume)
    data = to_host(volume.data)
    values = distinct_values(data).astype(np.float64)
    values = values[~np.isnan(values)]
    is_label = (values > -_ROUNDING) & (values < 2**31)
    is_label[is_label] = np.abs(values[is_label] - values[is_label].round()) <= _ROUNDING
    is_label &= (values == 0) | (values.round() != 0) | (values.max(initial=0) > 0.5)
    if not is_label.all():
        raise MedGPUError(
            f"Labels must be whole numbers from 0, but {volume.name} holds {values[~is_label][0]:.6g}. Threshold a map "
            "of probabilities first, and resample labels by the nearest voxel."
        )
    if not values.any():
        raise MedGPUError(f"{volume.name} has no region: all its voxels are 0. Give labels that mark some voxels.")
    if data.dtype.kind not in "iu":
        data = np.rint(np.nan_to_num(data.astype(np.float64 if data.itemsize > 4 else np.float32))).astype(np.int32)
    return replace(volume, data=data)


def _checked(names: Any) -> dict[int, str]:
    if not isinstance(names, Mapping) or not names or not all(isinstance(label, Integral) for label in names):
        raise MedGPUError('names must be a file, or a mapping from whole numbers such as {1: "left", 2: "right"}.')
    return {int(label): str(name) for label, name in names.items()}
