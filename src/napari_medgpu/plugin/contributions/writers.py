"""Saving layers: napari's writer contributions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import save
from napari_medgpu.io.atomic import writing
from napari_medgpu.io.images import as_labels, write_volume
from napari_medgpu.io.names import image_suffix, safe_names, stem
from napari_medgpu.io.results.folder import is_result, map_path, read_result
from napari_medgpu.io.streamlines import tck, trx
from napari_medgpu.io.streamlines.files import write_streamlines
from napari_medgpu.io.transforms import itk_hdf5
from napari_medgpu.plugin.layers.edited_result import with_edit
from napari_medgpu.plugin.layers.fibres import DIRECTION_KEY
from napari_medgpu.plugin.layers.from_layers import locate_data
from napari_medgpu.plugin.layers.placement import LINES_KEY
from napari_medgpu.plugin.layers.streamlines import lines_in
from napari_medgpu.plugin.layers.warp_grid import TRANSFORM_KEY

FullLayerData = tuple[Any, Mapping[str, Any], str]


def write_image(path: str, data: Any, meta: Mapping[str, Any]) -> list[str]:
    return _write_one(Path(path), (data, meta, "image"))


def write_labels(path: str, data: Any, meta: Mapping[str, Any]) -> list[str]:
    return _write_one(Path(path), (data, meta, "labels"))


def write_lines(path: str, data: Any, meta: Mapping[str, Any]) -> list[str]:
    """All the streamlines, and not only those that are drawn."""
    if LINES_KEY in meta["metadata"]:
        write_streamlines(lines_in(meta), Path(path))
        return [path]
    if path.endswith(".tck"):  # napari adds that to the bare name of a folder, for any one Vectors layer
        return write_folder(path.removesuffix(".tck"), [(data, meta, "vectors")])
    raise MedGPUError(f"{meta['name']} holds no streamlines. Save it as a folder of NIfTI files.")


def write_folder(path: str, layers: Sequence[FullLayerData]) -> list[str]:
    """One file a layer. If any cannot be written, none is."""
    names = safe_names((stem(Path(meta["name"].replace("/", " "))) for _, meta, _ in layers), "layer")
    files = {Path(path) / f"{name}{_suffix_for(layer)}": layer for name, layer in zip(names, layers, strict=True)}
    return _write(Path(path), files)


def _suffix_for(layer: FullLayerData) -> str:
    if (drawn := layer[1]["metadata"].get(LINES_KEY)) is not None:
        return ".trx" if drawn.lines.per_line or drawn.lines.per_point or drawn.lines.groups else ".tck"
    return ".h5" if TRANSFORM_KEY in layer[1]["metadata"] else ".nii.gz"


def _write_one(path: Path, layer: FullLayerData) -> list[str]:
    if not image_suffix(path):  # not every system's save dialog adds the suffix
        path = path.with_name(f"{path.name}.nii.gz")
        if path.exists():
            raise MedGPUError(f"{path} exists. To replace it, give its whole name.")
    if layer[2] == "labels" and _edit_saved_result(path, locate_data(*layer[:2])[0]):
        return [str(path)]
    return _write(path, {path: layer})


def _edit_saved_result(path: Path, labels: Volume) -> bool:
    """If `path` is a saved result's labels, save the result again with these, so that its tables follow them."""
    folder = path.parent
    name = stem(path)
    if not (path == map_path(folder, name) and path.exists() and is_result(folder / "result.json")):
        return False
    result = read_result(folder)
    if name not in result or result.maps[name].kind != "labels":
        return False
    if not np.array_equal(labels.data_on_grid_of(result[name]), result[name].data):
        save(with_edit(result, name, labels), folder)
    return True


def _write(destination: Path, files: Mapping[Path, FullLayerData]) -> list[str]:
    volumes = {}
    transforms = {}
    bundles = {}
    for path, (data, meta, layer_type) in files.items():
        if LINES_KEY in meta["metadata"]:
            bundles[path] = lines_in(meta)
            continue
        if TRANSFORM_KEY in meta["metadata"]:
            transforms[path] = meta["metadata"][TRANSFORM_KEY]
            continue
        if layer_type == "vectors" and DIRECTION_KEY not in meta["metadata"]:
            raise MedGPUError(f"{meta['name']} holds vectors that are on no grid. Leave that layer out.")
        volume = meta["metadata"][DIRECTION_KEY] if layer_type == "vectors" else locate_data(data, meta)[0]
        volumes[path] = as_labels(volume) if layer_type == "labels" else volume
    with writing(destination) as stage:
        for path, volume in volumes.items():
            write_volume(volume, path, stage)
        for path, transform in transforms.items():
            itk_hdf5.write(transform, stage(path))
        for path, lines in bundles.items():
            (trx if path.suffix == ".trx" else tck).write(lines, stage(path))
    return [str(path) for path in files]
