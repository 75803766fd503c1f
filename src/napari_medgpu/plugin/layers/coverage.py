"""Drawing a map only where it has values. The layer's array stays as it was computed."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from napari_medgpu.compute import to_host
from napari_medgpu.core.result import Map, Result
from napari_medgpu.plugin.layers.placement import Placement

COVERAGE_KEY = "medgpu coverage"


@dataclass(frozen=True, eq=False)
class Coverage:
    """Both masks are in the layer's order."""

    analysed: np.ndarray
    """Elsewhere the map is clear."""
    determined: np.ndarray
    """Elsewhere within `analysed` it is drawn as 0, as is the tissue's density in free water."""


def coverage_of(item: Map, result: Result | None, placement: Placement) -> Coverage | None:
    """None if all of the map is to be drawn."""
    volume = item.volume
    if item.kind not in ("fraction", "scalar", "statistic", "direction"):
        return None
    if volume.ndim != 3 + (item.kind == "direction"):
        return None
    determined = None if volume.covered is None else to_host(volume.covered)
    analysed = determined
    if result is not None and "status" in result and result["status"].grid_shape == volume.grid_shape:
        analysed = to_host(result["status"].data) != 0
    elif result is not None and result.mask is not None and result.mask.grid_shape == volume.grid_shape:
        analysed = to_host(result.mask.data) != 0
    if analysed is None:
        return None
    determined = analysed if determined is None else determined
    if determined.all():
        return None
    return Coverage(placement.to_layer(analysed | determined), placement.to_layer(determined))


def as_drawn(layer: Any, data: Any) -> Any:
    """What to slice in place of a layer's array `data`."""
    coverage = layer.metadata.get(COVERAGE_KEY)
    if coverage is None or not isinstance(data, np.ndarray) or data.shape[: layer.ndim] != coverage.analysed.shape:
        return data
    return _Drawn(data, coverage) if data.ndim == 3 or data.shape[-1] == 3 else data


class _Drawn:
    """An array whose slices are NaN, or transparent if they are colours, where the map has no value."""

    def __init__(self, data: np.ndarray, coverage: Coverage) -> None:
        self._data = data
        self._coverage = coverage
        self.ndim = data.ndim
        self.shape = data.shape if data.ndim == 3 else (*data.shape[:3], 4)
        self.dtype = np.result_type(data.dtype, np.float32) if data.ndim == 3 else data.dtype

    def __getitem__(self, key: tuple[Any, ...]) -> np.ndarray:
        key = key[:3]
        analysed = self._coverage.analysed[key]
        determined = self._coverage.determined[key]
        if self.ndim == 3:
            return np.where(determined, self._data[key], np.where(analysed, 0, np.nan)).astype(self.dtype)
        opacity = np.where(analysed, 255, 0).astype(self.dtype)
        return np.concatenate([self._data[key] * determined[..., None], opacity[..., None]], axis=-1)
