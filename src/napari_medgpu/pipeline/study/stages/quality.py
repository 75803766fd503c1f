"""A run's dummy volumes, reference volume, tissue signals, spikes and measures of quality."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import ndimage

from napari_medgpu.core.volume import Volume

SPIKE_MM = 0.9
"""A volume with a larger framewise displacement is a spike (Siegel et al. 2014, doi 10.1002/hbm.22307)."""
SPIKE_DVARS = 1.5
"""So is one whose DVARS is more than this many times the run's median."""
DUMMY = "non_steady_state_outlier"
SPIKE = "motion_outlier"

_FIRST_VOLUMES = 40
_MOST_DUMMIES = 10
_LEAST_EXCESS = 0.01  # of the steady signal
_REFERENCE_CANDIDATES = 11
_FEWEST_TISSUE_VOXELS = 5
_VENTRICLE_DEPTH_MM = 20
_MARGIN_MM = 3.0
_CARPET_ROWS = {"grey": 260, "white": 90, "fluid": 30}
_VOXELS_AT_ONCE = 1 << 14


def count_dummies(run: Volume) -> int:
    """How many volumes at the start are brighter than those that follow, as they are before the signal has settled."""
    first = np.nan_to_num(np.asarray(run.data[:_FIRST_VOLUMES, :, ::2, ::2], np.float32), posinf=0, neginf=0)
    bright = first[-1] > first[-1].mean()
    if not bright.any():
        return 0
    signal = first[:, bright].mean(axis=1, dtype=np.float64)
    most = min(_MOST_DUMMIES, len(signal) // 3)
    steady = np.median(signal[most:])
    spread = 1.4826 * np.median(np.abs(signal[most:] - steady))
    is_bright = signal[:most] - steady > max(5 * spread, _LEAST_EXCESS * abs(steady))
    return int(np.cumprod(is_bright).sum())


def typical_volume(run: Volume, dummies: int) -> int:
    """The number of a volume that is most like the others, and so was spoilt by no movement."""
    numbers = np.unique(np.linspace(dummies, run.n_frames - 1, _REFERENCE_CANDIDATES).astype(int))
    volumes = np.nan_to_num(np.stack([np.asarray(run.data[number, :, ::2, ::2], np.float32) for number in numbers]))
    return int(numbers[np.abs(volumes - np.median(volumes, axis=0)).mean(axis=(1, 2, 3)).argmin()])


@dataclass(frozen=True)
class Quality:
    mean: np.ndarray
    tsnr: np.ndarray
    """Both for each voxel of the mask, over the steady volumes. The noise is taken about a quadratic drift."""
    dvars: np.ndarray
    """The root mean square change from the volume before, in percent of the mean signal."""
    global_signal: np.ndarray

    @classmethod
    def of(cls, series: np.ndarray, dummies: int) -> "Quality":
        """`series` is (volumes, voxels)."""
        frames, voxels = series.shape
        drift = np.linalg.qr(np.vander(np.linspace(-1, 1, frames - dummies), 3))[0].astype(np.float32)
        mean = series[dummies:].mean(axis=0, dtype=np.float64).astype(np.float32)
        noise = np.empty(voxels, np.float32)
        changes = np.zeros(frames - 1)
        for start in range(0, voxels, _VOXELS_AT_ONCE):
            part = slice(start, start + _VOXELS_AT_ONCE)
            centred = series[:, part] - mean[part]
            changes += (np.diff(centred, axis=0) ** 2).sum(axis=1, dtype=np.float64)
            steady = centred[dummies:]
            noise[part] = (steady - drift @ (drift.T @ steady)).std(axis=0)
        dvars = np.r_[np.nan, 100 * np.sqrt(changes / voxels) / abs(mean.mean())]
        dvars[: dummies + 1] = np.nan
        tsnr = np.divide(mean, noise, out=np.zeros_like(mean), where=noise > 0)
        return cls(mean, tsnr, dvars, series.mean(axis=1, dtype=np.float64))


def tissue_signals(series: np.ndarray, brain: np.ndarray, tissues: Volume) -> dict[str, np.ndarray]:
    """The mean of the white matter and of the ventricles, away from the grey matter, whose activity they would hold."""
    labels = np.asarray(tissues)
    spacing = tissues.spacing_mm
    is_clear = ndimage.distance_transform_edt(labels != 2, spacing) > max(_MARGIN_MM, 1.01 * spacing.min())
    is_deep = ndimage.distance_transform_edt(ndimage.binary_fill_holes(labels > 0), spacing) > _VENTRICLE_DEPTH_MM
    ventricles = (labels == 1) & is_deep
    cores = {"white_matter": (labels == 3) & is_clear & is_deep, "csf": ndimage.binary_erosion(ventricles)}
    if np.count_nonzero(cores["csf"] & brain) < _FEWEST_TISSUE_VOXELS:  # a young brain's are narrow
        cores["csf"] = ventricles
    return {
        name: series[:, core[brain]].mean(axis=1, dtype=np.float64)
        for name, core in cores.items()
        if np.count_nonzero(core & brain) >= _FEWEST_TISSUE_VOXELS
    }


def spikes_in(displacement: np.ndarray, dvars: np.ndarray) -> list[int]:
    usual = np.nanmedian(dvars) if np.isfinite(dvars).any() else np.inf
    return np.flatnonzero((displacement > SPIKE_MM) | (dvars > SPIKE_DVARS * usual)).tolist()


def marking(volumes: Any, frames: int, name: str) -> dict[str, np.ndarray]:
    """A confound for each of these volumes, named as fMRIPrep does."""
    return {f"{name}{place:02}": np.eye(1, frames, volume, dtype=int)[0] for place, volume in enumerate(volumes)}


def carpet(series: np.ndarray, labels: np.ndarray | None) -> dict[str, np.ndarray]:
    """Some voxels' time courses for each tissue. `labels` are the voxels' tissues, if those are known."""
    if labels is None:
        return {"brain": series[:, :: 1 + series.shape[1] // sum(_CARPET_ROWS.values())]}
    chosen = {name: np.flatnonzero(labels == label) for name, label in zip(_CARPET_ROWS, (2, 3, 1), strict=True)}
    return {name: series[:, own[:: 1 + len(own) // _CARPET_ROWS[name]]] for name, own in chosen.items() if len(own)}
