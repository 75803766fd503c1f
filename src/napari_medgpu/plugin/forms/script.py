"""A panel's settings as Python."""

import ast
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
from napari.layers import Layer

from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import load, stem
from napari_medgpu.plugin.layers.from_layers import locate

_FROM_LAYER = "mg.from_layer("

Code: TypeAlias = str | Callable[[], str]
"""An argument's code, or a function that works it out from files, which is slow and touches no layer or widget."""


def script(function: str, given: Mapping[str, Code], *, positional: int, destination: str) -> str:
    """A script that calls `mg.<function>`. The arguments are code, and the first `positional` go without a name."""
    call = call_code(function, given, positional=positional)
    needs_viewer = any(isinstance(node, ast.Name) and node.id == "viewer" for node in ast.walk(ast.parse(call)))
    return (
        ("# This reads layers, so run it in napari's console.\n" if needs_viewer else "")
        + f"import napari_medgpu as mg\n\nresult = {call}\n"
        + f"# mg.save(result, {destination!r})\n# mg.show(result, viewer)\n"
    )


def call_code(function: str, given: Mapping[str, Code], *, positional: int) -> str:
    arguments = {name: worked_out(code) for name, code in given.items()}
    lines = [code if place < positional else f"{name}={code}" for place, (name, code) in enumerate(arguments.items())]
    return f"mg.{function}(\n" + "".join(f"    {line},\n" for line in lines) + ")"


def worked_out(code: Code) -> str:
    return code if isinstance(code, str) else code()


def layer_code(layer: Layer, like: Layer | None = None) -> Callable[[], str]:
    """Code for a layer's volume: from its file if that still holds the same, since that runs without napari."""
    volume, placement = locate(layer, like)
    path = placement.scan.path
    scan = "" if like is None else f", like=viewer.layers[{like.name!r}]"
    from_layer = f"{_FROM_LAYER}viewer.layers[{layer.name!r}]{scan})"
    return lambda: f"mg.load({str(path)!r})" if path is not None and _file_holds(path, volume) else from_layer


def layers_code(layers: Sequence[Layer]) -> Code:
    """Code for a list of volumes. Files serve only if all are named as their layers, since names match table rows."""
    codes = [layer_code(layer) for layer in layers]
    paths = [locate(layer)[1].scan.path for layer in layers]
    renamed = any(path is None or stem(path) != layer.name for path, layer in zip(paths, layers, strict=True))
    from_layers = list_code(f"{_FROM_LAYER}viewer.layers[{layer.name!r}])" for layer in layers)

    def from_files() -> str:
        found = [code() for code in codes]
        return from_layers if any(code.startswith(_FROM_LAYER) for code in found) else list_code(found)

    return from_layers if renamed else from_files


def file_of(layer: Layer) -> Path | None:
    """The file that a layer was read from, if that still holds the same."""
    volume, placement = locate(layer)
    path = placement.scan.path
    return path if path is not None and _file_holds(path, volume) else None


def list_code(items: Iterable[str]) -> str:
    return "[\n" + "".join(f"        {item},\n" for item in items) + "    ]"


def _file_holds(path: Path, volume: Volume) -> bool:
    """Only the values can tell: an array changed in place sends no event, and a file can be replaced."""
    try:
        stored = load(path)
    except MedGPUError:
        return False
    if _facts(stored) != _facts(volume):
        return False
    return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(stored.data, volume.data, strict=True))


def _facts(volume: Volume) -> tuple[object, ...]:
    table = None if volume.gradients is None else (volume.gradients.bvals.tobytes(), volume.gradients.bvecs.tobytes())
    return volume.shape, volume.affine.tolist(), volume.tr, volume.slice_times, volume.start_time, table
