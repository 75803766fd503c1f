"""Any Image or Labels layer as a `Volume`."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, overload

import napari
import numpy as np
from napari.layers import Image, Labels, Layer, Vectors

from napari_medgpu.compute import Array, is_cupy, is_dask
from napari_medgpu.core.known import Known
from napari_medgpu.core.streamlines import Streamlines
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.layers.geometry import Geometry
from napari_medgpu.plugin.layers.placement import AXIS_LABELS, BESIDE_KEY, METADATA_KEY, Placement
from napari_medgpu.plugin.layers.streamlines import has_lines, lines_in

VECTORS_KEY = "medgpu vectors"
"""In the metadata of direction colours: the vectors themselves, as three frames in the layer's order."""

# napari's new Labels layer copies a scan's geometry but not its metadata, and a writer is given no viewer. So the
# grids that have been shown are remembered, which also serves a mask whose scan has been closed.
_shown: deque[Placement] = deque(maxlen=1000)


@overload
def from_layer(layer: Image | Labels, *, like: Layer | None = None) -> Volume: ...
@overload
def from_layer(layer: Vectors) -> Streamlines: ...  # type: ignore[overload-cannot-match]
def from_layer(layer: Layer, *, like: Layer | None = None) -> Volume | Streamlines:
    """An Image or Labels layer as it is now, in the voxel order of its source, with its affine, TR and gradients.

    A layer that was drawn on a scan gets the grid of that scan. Any other layer keeps its array as it is and is
    placed where it is shown. Direction colours give their vectors, and other colour images their channels as frames.
    A layer of streamlines gives all of them, as `Streamlines`.

    Parameters
    ----------
    layer : napari.layers.Image or napari.layers.Labels
        Labels are copied, so painting on does not change the volume. An image's array is shared.
    like : napari.layers.Image, optional
        The scan that `layer` is a mask for. Without it, the scan is found by its grid.
    """
    if isinstance(layer, Vectors) and has_lines(layer):
        return lines_in(unwrapped(layer).as_layer_data_tuple()[1])
    volume = locate(layer, like)[0]
    if isinstance(layer, Labels) and isinstance(volume.data, np.ndarray):
        return volume.with_data(np.array(volume.data, order="C"))
    return volume


def locate(layer: Layer, like: Layer | None = None) -> tuple[Volume, Placement]:
    """A layer's volume, and the placement that puts other volumes on its grid exactly over it."""
    if not isinstance(layer, Image | Labels):
        raise MedGPUError(f"An Image or Labels layer is needed, not {type(unwrapped(layer)).__name__}.")
    data, state, _ = unwrapped(layer).as_layer_data_tuple()
    return locate_data(data, state, None if like is None else locate(like)[1])


def place_of(layer: Layer) -> Placement | None:
    """The placement of a layer whose place in the scanner is known."""
    placement = layer.metadata.get(BESIDE_KEY)
    if isinstance(layer, Image | Labels):
        with suppress(MedGPUError):
            placement = locate(layer)[1]
    return placement if placement is not None and placement.is_anatomical else None


def locate_data(data: Any, state: Mapping[str, Any], like: Placement | None = None) -> tuple[Volume, Placement]:
    """`locate` for the data and settings that napari hands to a writer."""
    name = state["name"]
    array = _as_array(data[0] if state["multiscale"] else data)
    colour = bool(state.get("rgb"))
    shape = tuple(array.shape[: -1 if colour else None])
    if len(shape) + colour > 4:
        raise MedGPUError(f"{name} has {len(shape) + colour} axes, and at most 4 are supported. Split it into parts.")
    geometry = Geometry.of_layer(shape, state)
    origin = _own_origin(state, geometry) or _scan_beneath(name, geometry, like)
    if origin is None:
        origin = Placement.of(Volume(np.broadcast_to(0, geometry.shape), name=name))
    placement = replace(origin, scan=replace(origin.scan, name=name)).moved_to(geometry, shape[0])
    if like is not None and placement.scan.placed != like.scan.placed and (placement.reorders or like.reorders):
        # One with no place would be matched to the other by its shape alone, perhaps as a mirror image.
        raise MedGPUError(f"{name} does not lie over {like.scan.name}. Give both the same scale and translate.")
    if colour:
        vectors = state["metadata"].get(VECTORS_KEY)
        array = vectors if np.shape(vectors) == (3, *shape) else array.transpose(-1, *range(len(shape)))
    return placement.to_volume(array), placement


def remember(placement: Placement) -> None:
    if placement.scan.placed:
        _shown.append(placement)


def unwrapped(thing: Any) -> Any:
    """What stands behind the proxy in which napari hands a viewer, and all that it holds, to a plugin."""
    return getattr(thing, "__wrapped__", thing)


def _as_array(data: Any) -> Array:
    if isinstance(data, np.ndarray) or is_cupy(data) or is_dask(data):
        return data
    if hasattr(data, "chunks") and isinstance(data.dtype, np.dtype) and not hasattr(data, "dims"):
        import dask.array

        return dask.array.from_array(data, name=False)  # Zarr and HDF5 stay on disk until they are needed
    return np.asarray(data)


def _own_origin(state: Mapping[str, Any], geometry: Geometry) -> Placement | None:
    """napari and other plugins copy metadata to projections and slices, which it no longer describes."""
    origin = state["metadata"].get(METADATA_KEY)
    if not isinstance(origin, Placement):
        return None
    return origin if geometry.shape == origin.geometry.shape or geometry.labels == origin.geometry.labels else None


def _scan_beneath(name: str, geometry: Geometry, like: Placement | None) -> Placement | None:
    """The grid of the scan that a layer with no history of its own lies on."""
    if like is not None:
        return _grid_only(like) if like.geometry.coincides_with(geometry) else None
    for pool in (_open_scans(), _shown if geometry.labels == AXIS_LABELS else ()):
        found = [scan for scan in pool if scan.scan.placed and scan.geometry.coincides_with(geometry)]
        found = [scan for scan in found if name.startswith(f"{scan.scan.name} - Labels")] or found
        if any(not np.allclose(scan.tilt, found[-1].tilt, atol=1e-4) for scan in found):
            raise MedGPUError(
                f"{name} lies over scans with different tilts. "
                f"Name it after the one it was drawn on, as in '{found[-1].scan.name} - Labels'."
            )
        if found:
            return _grid_only(found[-1])
    return None


def _open_scans() -> Iterator[Placement]:
    viewer = napari.current_viewer()
    for layer in () if viewer is None else viewer.layers:
        if isinstance(layer, Image | Labels) and METADATA_KEY in layer.metadata:
            data, state, _ = layer.as_layer_data_tuple()
            with suppress(MedGPUError):
                if _own_origin(state, Geometry.of_layer(tuple(layer.level_shapes[0][: layer.ndim]), state)):
                    yield locate_data(data, state)[1]


def _grid_only(placement: Placement) -> Placement:
    scan = placement.scan
    header = replace(scan.header, intent_code=0, intent_parameters=(0.0, 0.0, 0.0))
    known = Known(entities=scan.known.entities)
    grid = replace(scan, header=header, known=known, gradients=None, slice_times=None, path=None, notes=())
    return replace(placement, scan=grid)
