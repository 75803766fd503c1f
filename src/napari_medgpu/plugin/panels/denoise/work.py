"""What the denoising panel computes besides its run. It knows nothing of Qt."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import dask.array
import numpy as np

from napari_medgpu.compute import Array, ProgressCallback, to_host
from napari_medgpu.core.operator import declaration_of
from napari_medgpu.core.read_only import ReadOnly
from napari_medgpu.core.result import Map, Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.denoise.diffusion import noise_map
from napari_medgpu.denoise.monomial.structure import structure_tensor
from napari_medgpu.denoise.operator import Denoised, adaptive_result

_NOT_OF_THE_NOISE = ("image", "method", "strength", "refine", "convolution", "device")


class Previews:
    """Filters parts of a scan, and measures its noise again only if something that bears on that has changed."""

    def __init__(self) -> None:
        self._last: tuple[object, dict[str, Any], Denoised] | None = None

    def forget(self) -> None:
        self._last = None

    def __call__(
        self, identity: object, arguments: Mapping[str, Any], part: tuple[slice, ...], progress: ProgressCallback
    ) -> Result:
        """The maps lie on the whole scan, and are NaN outside `part`. `identity` tells scans apart."""
        scan = arguments["image"]
        last = self._last
        options = {name: value for name, value in arguments.items() if name not in _NOT_OF_THE_NOISE}
        first = last[2] if last is not None and last[0] == identity and _are_equal(last[1], options) else None
        found = adaptive_result(
            **arguments, part=part, estimate=None if first is None else first.estimate, progress=progress
        )
        self._last = identity, options, first or found
        after = to_host(found["denoised"].data)
        denoised = scan.with_data(_in_place(after, part, scan.shape), name="denoised", notes=())
        difference = _in_place(_less(to_host(scan.data[part]), after), part, scan.shape)
        preview = _holding(found, _removed(scan, difference), replace(found.maps["denoised"], volume=denoised))
        return replace(preview, warnings=(*(first.warnings if first else ()), *found.warnings))


def removed(arguments: Mapping[str, Any], result: Result, progress: ProgressCallback) -> Result:
    scan = arguments["image"]
    after = result["denoised"].data
    difference = np.empty(scan.shape, np.float32)
    for index in range(len(difference)):
        difference[index] = _less(to_host(scan.data[index]), to_host(after[index]))
        progress(index + 1, len(difference))
    return _holding(replace(result, operator="denoise.removed", warnings=()), _removed(scan, difference))


def dimensions_of(scan: Volume) -> list[int]:
    """The numbers of dimensions in which it can be filtered."""
    return [
        n for n in range(2, scan.ndim + 1) if sum(length > 1 for length in scan.shape[-n:]) > 1 and scan.shape[-n] > 1
    ]


def _dimensions_run(arguments: Mapping[str, Any], result: Result) -> int:
    if isinstance(result, Denoised) and result.axes.spares_fmri:
        return 3
    return int(arguments["dimensions"] or dimensions_of(arguments["image"])[-1])


def in_each_dimension(arguments: Mapping[str, Any], result: Result, progress: ProgressCallback) -> Result:
    """A map for 2D, 3D and 4D filtering, as far as the scan has them. The run's own is not computed again."""
    scan = arguments["image"]
    maps = []
    warnings = list[str]()
    counts = dimensions_of(scan)
    for place, count in enumerate(counts):

        def own_progress(done: int, total: int, place: int = place) -> None:
            progress(place * total + done, len(counts) * total)

        found = result
        if count != _dimensions_run(arguments, result):
            axes = {"dimensions": count, "fourth_axis": "auto"}
            found = adaptive_result(**{**arguments, **axes}, progress=own_progress)
            warnings += found.warnings
        maps.append(Map(replace(found["denoised"], name=f"{count}D"), "image", f"The scan, denoised in {count}D"))
    return _holding(replace(result, operator="denoise.dimensions", warnings=tuple(warnings)), *maps)


def structure(arguments: Mapping[str, Any], result: Result, progress: ProgressCallback) -> Result:
    """Of the scan as it was, which is what steers the monomial method."""
    options = {name: arguments[name] for name in ("dimensions", "fourth_axis", "device") if name in arguments}
    return structure_tensor(arguments["image"], **options, progress=progress)


def noise(arguments: Mapping[str, Any], result: Result, progress: ProgressCallback) -> Result:
    options = {name: arguments[name] for name in ("mask", "device") if name in arguments}
    return declaration_of(noise_map).result(arguments["image"], **options, progress=progress)


def _less(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):  # an infinite voxel stays as it is
        return np.subtract(before, after).astype(np.float32, copy=False)


def _removed(scan: Volume, difference: Array) -> Map:
    return Map(scan.with_data(difference, name="removed", notes=()), "scalar", "The scan less the denoised scan")


def _holding(result: Result, *maps: Map) -> Result:
    return replace(result, maps=ReadOnly({item.volume.name: item for item in maps}))


def _in_place(values: np.ndarray, part: tuple[slice, ...], shape: tuple[int, ...]) -> Array:
    """Lazy, since a whole grid for each move of the slider could take gigabytes."""
    array = dask.array.from_array(values, chunks=-1, name=False)
    for axis, (span, length) in enumerate(zip(part, shape, strict=True)):
        start, stop, _ = span.indices(length)
        before, after = (
            dask.array.full((*array.shape[:axis], size, *array.shape[axis + 1 :]), np.nan, dtype=np.float32, chunks=-1)
            for size in (start, length - stop)
        )
        array = dask.array.concatenate([before, array, after], axis)
    return array


def _are_equal(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return first.keys() == second.keys() and all(np.array_equal(first[name], second[name]) for name in first)
