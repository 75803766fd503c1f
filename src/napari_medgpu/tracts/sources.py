"""What fibres are followed in: FODs, axes or samples of axes, from an image, a result or a bedpostx folder."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from napari_medgpu.compute import to_host
from napari_medgpu.core import harmonics
from napari_medgpu.core.gradients import fsl_to_scanner
from napari_medgpu.core.result import Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import as_volume, load, stem
from napari_medgpu.io.formats.parts import COLOUR_NOTE
from napari_medgpu.io.results.folder import is_result, read_result
from napari_medgpu.io.tables.text import as_path
from napari_medgpu.tracts.fod_check import check_fods

Method: TypeAlias = Literal["auto", "probabilistic", "deterministic", "peaks"]

_CUTOFF = 0.1
_STICKS_CUTOFF = 0.01  # probtrackx's fibthresh
_AXES = ("direction", "direction2", "direction3")
_WEIGHTS = ("fa", "ndi", "f1", "f2", "f3", "peak1", "peak2", "peak3")
_SIGNAL = "s0"
_ONE_SIGN = 0.9  # of the sum of the sizes
_DIAGONALS = {6: [(0, 3, 5), (0, 2, 5)], 9: [(0, 4, 8)]}  # of tensors that are not stored diagonal first
_FSL_AXES = re.compile(r"(?P<start>.*)_V1|dyads(?P<stick>\d)")
_HOW = "Give an FOD image, the folder of a deconvolution or a fit, or a bedpostx folder."


@dataclass(frozen=True, eq=False)
class Source:
    image: Volume
    """It gives the grid, the name and what is known."""
    kind: Literal["fod", "axes", "samples"]
    has_values: np.ndarray
    """On that grid."""
    values: np.ndarray
    """Of those voxels: (coefficients, voxels) for FODs, and else (voxels, samples, sticks, x y z and weight)."""
    cutoff: float = _CUTOFF
    is_weighted: bool = True
    """False for bare unit vectors, which nothing but a mask can stop."""
    signal: Volume | None = None
    """S0, of a fit that had no mask. In air it has directions and a high FA too."""


def source_of(given: Any, method: Method) -> Source:
    source = _read(given, method)
    if method == "probabilistic" and source.kind == "axes":
        raise MedGPUError(
            f"{source.image.name} has one direction for each fibre, so it can only be tracked deterministically. For "
            "probabilistic tracking, deconvolve the scan, or fit ball-sticks with sampler='mcmc' and keep='samples' "
            "(--mcmc --keep samples)."
        )
    if method == "peaks" and source.kind == "fod":
        raise MedGPUError(f"{source.image.name} has no maps of peaks. Give the deconvolution's folder.")
    if not source.has_values.any():
        raise MedGPUError(f"{source.image.name} is empty, so there are no fibres to follow. Check its mask.")
    return source


def _read(given: Any, method: Method) -> Source:
    if isinstance(given, str | os.PathLike):
        path = as_path(given)
        for folder in (path, path.parent) if path.name == "merged" else (path,):  # as probtrackx names the samples
            if _image_at(folder / "merged_th1samples"):
                return _of_bedpostx(folder, method)
        if not is_result(path):
            if os.path.isdir(path):  # noqa: PTH112 - it never raises
                raise MedGPUError(f"{path} holds neither a result nor bedpostx's samples. {_HOW}")
            return _of_image(load(path))
        given = _result_in(path, method)
    return _of_result(given, method) if isinstance(given, Result) else _of_image(as_volume(given, "source"))


def _result_in(folder: Path, method: Method) -> Result:
    """With only the maps that tracking needs."""
    if method != "peaks" and (result := read_result(folder, only=["fod"])).maps:
        return result
    names = [*_AXES, *_WEIGHTS, _SIGNAL]
    if method in ("auto", "probabilistic"):
        names += [f"{name}_samples" for name in names]
    return read_result(folder, only=names)


def _of_result(result: Result, method: Method) -> Source:
    if "fod" in result and method != "peaks":
        return _of_image(result["fod"])
    names = [name for name in _AXES if name in result]
    if not names:
        raise MedGPUError(f"The result of {result.operator} has neither FODs nor a map named direction. {_HOW}")
    suffix = "_samples" * (method in ("auto", "probabilistic") and all(f"{name}_samples" in result for name in names))
    image = replace(result[names[0]], name=f"the fit of {result.source}")
    if method == "auto" and not suffix and result.settings.get("sampler") == "mcmc":
        note = (
            f"The fit of {result.source} kept no samples, so its mean directions were tracked deterministically. "
            "For probabilistic tracking, fit with keep='samples' (--keep samples)."
        )
        image = replace(image, notes=(*image.notes, note))
    has_values = _is_filled(image)
    sticks = []
    for name in names:
        axes = to_host(result[name + suffix].gather(has_values))
        weight = result.maps[name].weight or ""
        weights = next((result[own] for own in (weight + suffix, weight) if own in result), None)
        sticks.append((axes.reshape(-1, 3, axes.shape[1]), None if weights is None else weights.gather(has_values)))
    cutoff = _STICKS_CUTOFF if suffix and result.maps[names[0]].weight == "f1" else _CUTOFF
    return replace(_of_sticks(image, has_values, sticks, cutoff), signal=_unmasked_signal(result))


def _unmasked_signal(result: Result | None) -> Volume | None:
    return result.get(_SIGNAL) if result and result.mask is None else None


def _of_image(image: Volume) -> Source:
    if image.gradients is not None:
        raise MedGPUError(f"{image.name} is a diffusion scan, and no FOD. Deconvolve it first, or fit the tensor.")
    if image.ndim == 4 and image.n_frames in (3, 6, 9, 12):
        return _of_vectors(image)
    order = harmonics.order_of(image.n_frames)
    if image.ndim < 4 or order is None or not 4 <= order <= 16:
        raise MedGPUError(
            f"{image.name} is no FOD: it has {image.n_frames} volume{'s' * (image.n_frames > 1)}, where an FOD has 15, "
            f"28, 45, 66, 91, 120 or 153. {_HOW}"
        )
    first = to_host(image.data[0])
    has_values = np.isfinite(first) & (first != 0)
    values = to_host(image.gather(has_values))
    if not np.isfinite(values.sum(axis=0)).all():
        values = np.where(np.isfinite(values.sum(axis=0)), values, np.float32(0))
    check_fods(values, order, image.name)
    return Source(image, "fod", has_values, values)


def _of_vectors(image: Volume) -> Source:
    """A map of directions, or MRtrix's peaks, whose lengths are their heights."""
    image = replace(image, notes=tuple(note for note in image.notes if COLOUR_NOTE not in note))  # as FSL marks vectors
    has_values = _is_filled(image)
    vectors = np.nan_to_num(to_host(image.gather(has_values)), posinf=0, neginf=0).reshape(
        image.n_frames // 3, 1, 3, -1
    )
    lengths = np.linalg.norm(vectors, axis=2)
    is_unsigned = (vectors.sum(axis=3) > _ONE_SIGN * np.abs(vectors).sum(axis=3)).ravel()
    diagonals = [(0, 1, 2), *_DIAGONALS.get(image.n_frames, ())]
    if image.known.kind != "direction" and any(is_unsigned[list(own)].all() for own in diagonals):
        raise MedGPUError(
            f"{image.name} is no FOD and no image of peaks: three of its volumes are not signed, as in a scan or a "
            f"tensor. {_HOW}"
        )
    if not np.allclose(lengths[0], 1, atol=0.02):
        return _of_sticks(image, has_values, list(zip(vectors, lengths, strict=True)))
    if image.known.kind == "direction":
        folder = image.path and image.path.parent
        is_saved = folder and image.name in _AXES and is_result(folder)
        result = read_result(folder, only=[image.name, *_WEIGHTS, _SIGNAL]) if folder and is_saved else None
        weight = result.maps[image.name].weight if result and image.name in result else None
        weights = result[weight].gather(has_values) if result and weight and weight in result else None
        return replace(_of_sticks(image, has_values, [(vectors[0], weights)]), signal=_unmasked_signal(result))
    if image.path and (named := _FSL_AXES.fullmatch(stem(image.path))):
        beside = f"mean_f{named['stick']}samples" if named["stick"] else f"{named['start']}_FA"
        file = _image_at(image.path.with_name(beside))
        weights = _rows_of(file, image, has_values) if file else None
        return _of_sticks(image, has_values, [(fsl_to_scanner(image.affine) @ vectors[0], weights)])
    raise MedGPUError(
        f"{image.name} holds unit vectors, and nothing says whether they are in the scanner's axes or in FSL's. Give "
        "the fit's folder, FSL's file under its own name, or vectors in RAS axes multiplied by FA."
    )


def _of_bedpostx(folder: Path, method: Method) -> Source:
    def rows(name: str) -> np.ndarray:
        if (file := _image_at(folder / name)) is None:
            raise MedGPUError(f"{folder} lacks {name}.nii.gz. Copy the whole bedpostx folder again.")
        return _rows_of(file, image, has_values)

    def sticks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for n in (n for n in range(1, 10) if _image_at(folder / f"merged_th{n}samples")):
            if method in ("deterministic", "peaks"):
                yield to_scanner @ rows(f"dyads{n}")[None], rows(f"mean_f{n}samples")
                continue
            theta, phi, weights = (rows(f"merged_{name}{n}samples") for name in ("th", "ph", "f"))
            if not len(theta) == len(phi) == len(weights) == image.n_frames:
                raise MedGPUError(f"The files in {folder} differ in their numbers of samples. Run bedpostx again.")
            axes = np.stack([np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi), np.cos(theta)], axis=1)
            yield to_scanner @ axes, weights

    image = replace(
        load(_image_at(folder / "merged_th1samples") or folder), name=folder.absolute().name, gradients=None
    )
    has_values = _is_filled(image)
    to_scanner = fsl_to_scanner(image.affine).astype(np.float32)
    is_sampled = method in ("auto", "probabilistic")
    return _of_sticks(image, has_values, list(sticks()), _STICKS_CUTOFF if is_sampled else _CUTOFF)


def _of_sticks(
    image: Volume, has_values: np.ndarray, sticks: list[tuple[np.ndarray, Any]], cutoff: float = _CUTOFF
) -> Source:
    """Each stick has (samples, 3, voxels) axes in RAS, and weights that are (samples or 1, voxels) or None."""
    samples, _, voxels = sticks[0][0].shape
    values = np.empty((voxels, samples, len(sticks), 4), np.float32)
    for stick, (axes, weights) in enumerate(sticks):
        lengths = np.sqrt(np.einsum("sav,sav->sv", axes, axes))
        with np.errstate(all="ignore"):
            values[:, :, stick, :3] = (axes / lengths[:, None]).transpose(2, 0, 1)
            values[:, :, stick, 3] = ((lengths > 0) * (np.float32(1) if weights is None else to_host(weights))).T
    np.nan_to_num(values, copy=False, posinf=0, neginf=0)
    return Source(image, "samples" if samples > 1 else "axes", has_values, values, cutoff, sticks[0][1] is not None)


def _is_filled(image: Volume) -> np.ndarray:
    first = to_host(image.data[:3] if image.ndim == 4 else image.data[None])
    return np.asarray(np.isfinite(first).all(axis=0) & (first != 0).any(axis=0))


def _rows_of(file: Path, grid: Volume, voxels: np.ndarray) -> np.ndarray:
    return np.asarray(grid.map_of(load(file).data_on_grid_of(grid), file.name).gather(voxels))


def _image_at(start: Path) -> Path | None:
    files = (Path(f"{start}{suffix}") for suffix in (".nii.gz", ".nii"))
    return next(filter(os.path.isfile, files), None)
