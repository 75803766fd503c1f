"""Responses from the scan itself: single fibres as Tournier (2013) finds them, and tissues after Dhollander (2019).

Voxels are chosen by their signals alone, so the order in which they are stored does not matter.
"""

from dataclasses import dataclass

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress, to_host
from napari_medgpu.core import harmonics
from napari_medgpu.core.gradients import HIGHEST_REFERENCE_B
from napari_medgpu.dmri.deconvolution.peaks import Peaks
from napari_medgpu.dmri.deconvolution.responses import HIGHEST_ORDER, Responses
from napari_medgpu.dmri.deconvolution.shelled import Shells, per_voxel
from napari_medgpu.dmri.deconvolution.solvers import OneShell
from napari_medgpu.errors import MedGPUError

_RIM_MM = 6.0  # of the mask, where the signal is of the skull, or distorted
_LEAST_INTERIOR = 0.3  # of the mask
_DARK = 0.15  # of the brightest voxels' unweighted signal
_FIBRES = 300
_FEWEST_FIBRES = 10
_SHARES_OF_FIBRES = (0.1, 0.01)  # for one tissue; and for several, where they must be free of the others
_CANDIDATES = 2000
_ROUNDS = 3
_SHARP = np.array([1.0, -1, 1, 0, 0])
_SHARE_OF_CSF = 0.005
_SHARE_OF_GREY = 0.1  # of the voxels that are neither anisotropic nor fluid
_FEWEST = 3
_FLUID = 1.8  # CSF's diffusivity is at least so many times that of the fibres
_GREY = 0.4  # grey matter's anisotropy is at most so much of the fibres'
_LEAST_ANISOTROPY = 0.01  # a response's second coefficient over its first


@dataclass(frozen=True, eq=False)
class Sketch:
    """What tells tissues apart, for each voxel."""

    means: np.ndarray
    """(shells, voxels)"""
    anisotropy: np.ndarray
    """The size of the main shell's harmonics of order 2."""

    @classmethod
    def of(cls, backend: Backend, signals: Array, shells: Shells, progress: Progress) -> "Sketch":
        count = len(shells.members)
        matrix = np.zeros((count + 5, len(signals)))
        for shell, own in enumerate(shells.members):
            matrix[shell, own] = 1 / len(own)
        main = shells.members[shells.main]
        matrix[count:, main] = np.linalg.pinv(harmonics.basis(shells.vectors[main], 2))[1:]
        on_device = backend.upload(matrix, np.float32)
        rows = per_voxel(backend, lambda batch: on_device @ batch, signals, len(matrix), 0, progress)
        with np.errstate(all="ignore"):
            return cls(rows[:count], np.sqrt(np.square(rows[count:], dtype=np.float64).sum(axis=0)))

    @property
    def has_signal(self) -> np.ndarray:
        return np.asarray(np.isfinite(self.means).all(axis=0) & np.isfinite(self.anisotropy) & (self.means[0] > 0))


def interior(mask: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """For each voxel of a mask, whether it lies away from the rim. Of a thin mask, less is taken off."""
    depths = np.rint(_RIM_MM / spacing_mm).astype(int)
    inner = mask
    for depth in range(min(depths.max(), 8)):
        eroded = inner.copy()
        for axis in np.flatnonzero(depths > depth):
            before = np.moveaxis(inner, axis, 0)
            after = np.moveaxis(eroded, axis, 0)
            after[1:] &= before[:-1]
            after[:-1] &= before[1:]
        if np.count_nonzero(eroded) < _LEAST_INTERIOR * np.count_nonzero(mask):
            break
        inner = eroded
    return np.asarray(inner[mask])


def estimated(
    backend: Backend, signals: Array, shells: Shells, sketch: Sketch, is_interior: np.ndarray, tissues: int, scan: str
) -> tuple[Responses, int]:
    """The responses of so many tissues, or of the fibres alone if the others are not there; and the fibres' voxels."""
    is_usable = sketch.has_signal & (sketch.means > 0).all(axis=0)
    if is_usable.any():
        is_usable &= sketch.means[0] > _DARK * np.quantile(sketch.means[0, is_usable], 0.9)
    usable = np.flatnonzero(is_usable & is_interior if (is_usable & is_interior).any() else is_usable)
    fault = MedGPUError(
        f"{scan} shows no fibres from which to estimate a response. Check the gradients, and that the mask holds "
        "white matter, or give the responses."
    )
    if not (sketch.anisotropy[usable] > _LEAST_ANISOTROPY * sketch.means[shells.main, usable]).any():
        raise fault
    count = int(np.clip(_SHARES_OF_FIBRES[tissues > 1] * len(usable), _FEWEST_FIBRES, _FIBRES))
    candidates = usable[_highest(sketch.anisotropy[usable], min(_CANDIDATES, 20 * count))]
    values = to_host(signals[:, candidates])
    chosen, axes = _single_fibres(backend, values, shells, count)
    fibre = np.array([_fibre_response(values[:, chosen], axes, shells, shell) for shell in range(len(shells.members))])
    if not fibre[shells.main, 1] < -_LEAST_ANISOTROPY * fibre[shells.main, 0]:
        raise fault
    others = _isotropic(sketch, shells, usable, candidates[chosen]) if tissues > 1 else {}
    wanted = ("gm", "csf")[3 - tissues :]
    if tissues == 1 or not others.keys() >= set(wanted):
        return Responses([shells.main], {"wm": fibre[[shells.main]]}), len(chosen)
    return Responses(list(range(len(fibre))), {"wm": fibre} | {name: others[name] for name in wanted}), len(chosen)


def _highest(values: np.ndarray, count: int) -> np.ndarray:
    return np.argpartition(-values, count)[:count] if count < len(values) else np.arange(len(values))


def _single_fibres(backend: Backend, values: np.ndarray, shells: Shells, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The voxels whose FODs are most like one high peak, and their axes. Each round's response is from the last's."""
    main = shells.members[shells.main]
    signals = backend.upload(values[main])
    peaks = Peaks(backend, HIGHEST_ORDER, least_share=0.02)
    response = _SHARP * float(np.median(values[main].mean(axis=0)) or 1) * np.sqrt(4 * np.pi)
    for _ in range(_ROUNDS):
        found = backend.download(peaks(OneShell(backend, shells.vectors[main], response, HIGHEST_ORDER)(signals)))
        first = np.maximum(found[0, 3], 1e-30)
        chosen = _highest(np.sqrt(first) * (1 - found[1, 3] / first) ** 2, count)
        axes = found[0, :3][:, chosen]
        response = _fibre_response(values[:, chosen], axes, shells, shells.main)
    return chosen, axes


def _fibre_response(values: np.ndarray, axes: np.ndarray, shells: Shells, shell: int) -> np.ndarray:
    """Least squares of the signals on their angles to the voxels' axes, with the voxels at one brightness.

    A fibre's coefficients alternate in sign and shrink. On a lesser shell, the orders that do not are noise.
    """
    own = shells.members[shell]
    levels = values[shells.members[shells.main]].mean(axis=0, dtype=np.float64)
    signals = (values[own] * (levels.mean() / levels)).ravel()
    design = harmonics.zonal_basis((shells.vectors[own] @ axes).ravel(), HIGHEST_ORDER)
    response = np.zeros(design.shape[1])
    if shells.bvals[shell] > HIGHEST_REFERENCE_B:
        normal = design.T @ design
        side = signals @ design
        for count in range(len(response), 1, -1):
            found = np.linalg.lstsq(normal[:count, :count], side[:count], rcond=1e-8)[0]
            if shell == shells.main or ((found[1:] * found[:-1] < 0) & (np.diff(np.abs(found)) < 0)).all():
                response[:count] = found
                return response
    response[0] = signals.mean() * np.sqrt(4 * np.pi)
    return response


def _isotropic(sketch: Sketch, shells: Shells, usable: np.ndarray, fibres: np.ndarray) -> dict[str, np.ndarray]:
    """The responses of those of grey matter and CSF that are found."""

    def response(voxels: np.ndarray) -> np.ndarray:
        means = sketch.means[:, voxels].mean(axis=1, dtype=np.float64)
        return np.pad(means[:, None] * np.sqrt(4 * np.pi), ((0, 0), (0, HIGHEST_ORDER // 2)))

    def first_fall(voxels: np.ndarray) -> float:
        return float(np.log(sketch.means[0, voxels].mean() / sketch.means[1, voxels].mean()))

    def anisotropy(voxels: np.ndarray) -> np.ndarray:
        return np.asarray(sketch.anisotropy[voxels] / sketch.means[0, voxels])

    found = {}
    sizes = np.array([len(own) for own in shells.members[1:]], np.float32)
    decay = sizes @ np.log(sketch.means[0, usable] / sketch.means[1:, usable]) / sizes.sum()
    fluid = usable[_highest(decay, max(_FEWEST, int(_SHARE_OF_CSF * len(usable))))]
    if first_fall(fluid) > _FLUID * first_fall(fibres):
        found["csf"] = response(fluid)
    flatness = anisotropy(usable)
    is_flat = flatness <= min(np.median(flatness), _GREY * np.median(anisotropy(fibres)))
    if np.count_nonzero(is_flat) >= 2 * _FEWEST:
        grey = np.flatnonzero(is_flat & (decay < _threshold(decay[is_flat])))
        if len(grey) >= _FEWEST:
            typical = _highest(
                -np.abs(decay[grey] - np.median(decay[grey])), max(_FEWEST, int(_SHARE_OF_GREY * len(grey)))
            )
            if first_fall(usable[grey[typical]]) < first_fall(fluid) / 1.3:
                found["gm"] = response(usable[grey[typical]])
    return found


def _threshold(values: np.ndarray) -> float:
    """The value that parts two classes best (Otsu 1979)."""
    ranked = np.sort(values).astype(np.float64)
    below = np.arange(1, len(ranked))
    excess = np.cumsum(ranked - ranked.mean())[:-1]
    return float(ranked[1 + np.argmax(excess**2 / (below * (len(ranked) - below)))])
