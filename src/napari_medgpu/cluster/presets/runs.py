"""What a run needs before its time courses are compared: its air left out, and its drift removed."""

import numpy as np

from napari_medgpu.cluster.presets.shared import parts, share_of_border
from napari_medgpu.compute import Backend, Progress, to_host
from napari_medgpu.core.volume import Volume
from napari_medgpu.filters.brain_mask import brain_in
from napari_medgpu.filters.trends import cubic_trends

_SAMPLED_FRAMES = 16
_FEWEST_FRAMES = 40  # in a shorter series, a cubic would take much of the signal
_MOST_FMRI_CHANGE = 0.1  # of the whole image's brightness; a bolus of contrast agent changes it by more


def head_of(volume: Volume) -> np.ndarray | None:
    """The bright part of a run that has a dark surround, other than one of zeros."""
    frames = _sampled_frames(volume)
    mean = frames.mean(axis=0)
    has_brightness = np.abs(mean).mean(dtype=np.float64) > np.abs(frames).mean(dtype=np.float64) / 2
    if not has_brightness or share_of_border(mean != 0) <= 0.5:
        return None
    bright = brain_in(mean, volume)
    return bright if bright.any() and share_of_border(bright) < 0.2 else None


def may_drift(volume: Volume) -> bool:
    """Whether it is an fMRI run whose history shows no removal of drift."""
    if volume.tr is None or volume.n_frames < _FEWEST_FRAMES or volume.known.steps("detrended", "band-passed"):
        return False
    brightness = _sampled_frames(volume).mean(axis=(1, 2, 3), dtype=np.float64)
    return bool(np.ptp(brightness) < _MOST_FMRI_CHANGE * brightness.mean())


def detrended(backend: Backend, volume: Volume, inside: np.ndarray | None, progress: Progress) -> Volume:
    """The voxels `inside`, each without its cubic trend."""
    values = volume.gather(inside)
    trends = backend.upload(cubic_trends(volume.n_frames), np.float32)
    found = np.empty(values.shape, np.float32)

    def work(part: slice) -> None:
        courses = backend.upload(values[:, part])
        with np.errstate(invalid="ignore", over="ignore"):
            found[:, part] = backend.download(courses - trends @ (trends.T @ (courses - courses[0])))

    backend.each(work, parts(backend, values.shape[1], volume.n_frames, 20), lambda _: progress.advance(0))
    return volume.scatter(found, inside, volume.name)


def _sampled_frames(volume: Volume) -> np.ndarray:
    frames = to_host(volume.data[:: max(1, volume.n_frames // _SAMPLED_FRAMES)])
    with np.errstate(over="ignore"):
        values = frames.astype(np.float32)
    values[~np.isfinite(values)] = 0
    return values
