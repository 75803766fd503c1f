"""Telling from a scan's values whether its frames are a time series or channels, such as diffusion directions."""

import numpy as np

from napari_medgpu.compute import in_threads
from napari_medgpu.core.volume import Volume
from napari_medgpu.denoise.sample import take_sample

_MOST_FRAMES = 96
_BLOCK_VOXELS = 512
_SAMPLE_VOXELS = 1_000_000
_VOXELS_PER_FRAME = 10  # the least, for a regression of each frame on the others
_EMPTY = 1e-3  # of the brightest frame
_BRIGHT = 0.7  # of the brightest frame
_JUMP = 1.4  # diffusion weighting of b = 500 dims a brain by more
_TOP = 0.9  # the quantile of the brightest voxels
_DIMMED = 1.15  # the least factor by which they fall at such a jump
_LARGEST_SETTLING = 2.0  # by which the first frames of an fMRI run can be brighter
_LEAST_DIRECTIONS = 6
_CONTRAST = (
    0.05  # of the brightness; frames of fMRI differ by 1 to 3% beyond their noise, and directions by 10% or more
)
_STEADY = 0.1  # of the brightness, with the noise
_ABOVE_NOISE = 0.5  # of its variance
_UNORDERED = 0.7  # squared distance of adjacent frames over that of frames two apart: 0.25 if smooth, 1 with no order
_LONG_SERIES = 20  # frames
_BOLUS = 0.1  # of the brightness


def bright_voxels(volume: Volume, mask: np.ndarray | None) -> np.ndarray | None:
    """Sample the brighter voxels of the first frames, as (frames, voxels). None unless the image is a magnitude."""
    frames = min(volume.n_frames, _MOST_FRAMES)
    sample = take_sample(volume.data, mask, frames, _BLOCK_VOXELS, _SAMPLE_VOXELS, first_frames=frames)
    series = sample.values.reshape(frames, -1)
    roughness = _roughness(sample.values)
    missing = np.isnan(series)
    if missing.any():
        live = ~missing.all(axis=1)
        series = series[live][:, ~missing[live].any(axis=0)]
        roughness = roughness[live]
    if not series.size:
        return None
    image = series.mean(axis=0, dtype=float)
    # The plain mean is high where a noisy frame happens to be, so in its bright voxels that frame would seem to jump.
    steady = (1 / roughness) @ series if roughness.all() else image
    bright = steady >= steady.mean()
    if not bright.any():  # by rounding, in a constant image
        return None
    brightness = image[bright].mean()
    if not (brightness > 0 and image.mean() > 0 and np.minimum(image, 0).mean() > -0.1 * brightness):
        return None
    series = series[:, bright].astype(float) / brightness
    means = series.mean(axis=1)
    series = series[means > _EMPTY * means.max()]
    return series if len(series) > 1 else None


def _roughness(values: np.ndarray) -> np.ndarray:
    """Each frame's sum of squared differences between neighbours along x, which grows with its noise's variance."""
    return np.array(in_threads(lambda frame: np.nansum(np.diff(frame.astype(float), axis=2) ** 2), values))


def are_channels(series: np.ndarray) -> bool:
    """Whether the brightness of `bright_voxels` jumps, or their contrast changes in no order."""
    means = series.mean(axis=1)
    jump = _largest_jump(series)
    if jump >= _LARGEST_SETTLING or _alternates(means):
        return True
    series = series[: series.shape[1] // _VOXELS_PER_FRAME]
    if len(series) < _LEAST_DIRECTIONS:
        return jump >= _JUMP
    adjacent, two_apart, noise = _distances(series)
    scale = float(np.median(means)) ** 2
    has_contrast = adjacent > _CONTRAST**2 * scale
    if jump >= _JUMP:
        return has_contrast or adjacent + 2 * noise > _STEADY**2 * scale
    return has_contrast and adjacent > _ABOVE_NOISE * noise and adjacent > _UNORDERED * two_apart


def has_references(series: np.ndarray) -> bool:
    """Whether channels are a diffusion scan's: some outshine the next as b = 0 does, and they do not just fade."""
    means = series.mean(axis=1)
    return _largest_jump(series) >= _JUMP and bool((np.diff(means) > 0).any()) and not _alternates(means)


def _largest_jump(series: np.ndarray) -> float:
    """The factor by which a bright frame outshines the next, as one with b = 0 does. It may also come last.

    Weighting dims even the brightest voxels. An object that moves out of some of the sample leaves those as they are.
    """
    means = series.mean(axis=1)
    tops = np.quantile(series, _TOP, axis=1)
    drops = means[:-1] / means[1:]
    is_dimmed = tops[:-1] >= _DIMMED * tops[1:]
    jump = drops[is_dimmed & (means[:-1] >= _BRIGHT * means.max())].max(initial=1)
    if len(means) > _LEAST_DIRECTIONS and tops[-1] >= _DIMMED * np.median(tops):
        jump = max(jump, means[-1] / means[:-1].max())
    return float(jump)


def _alternates(means: np.ndarray) -> bool:
    """Whether the frames are bright and dim by turns, as the controls and labels of arterial spin labelling are."""
    steps = np.diff(means)
    return len(means) >= _LONG_SERIES and bool(np.mean(steps[1:] * steps[:-1] < 0) > 0.95)


def _distances(series: np.ndarray) -> tuple[float, float, float]:
    """The typical mean square difference, beyond noise, of frames one and two apart, and the noise's variance.

    A frame's noise is what a regression on the other frames leaves of it, whatever its level or spatial correlation.
    It is fitted in half of the voxels and tried in the rest, since correlated noise would be fitted too well.
    """
    count, voxels = series.shape
    gram = series @ series.T / voxels
    fitted, others = np.array_split(series, 2, axis=1)
    precision = np.linalg.inv(fitted @ fitted.T + 1e-9 * voxels * np.trace(gram) / count * np.eye(count))
    residuals = precision @ others / np.diag(precision)[:, None]
    noise = (1 - (count - 1) / fitted.shape[1]) * np.mean(residuals**2, axis=1)
    power = np.diag(gram) - noise
    distances = power[:, None] + power - 2 * gram
    return float(np.median(np.diag(distances, 1))), float(np.median(np.diag(distances, 2))), float(noise.mean())


def has_bolus(series: np.ndarray) -> bool:
    """Whether the brightness changes for several frames on end, as when a contrast agent passes."""
    means = series.mean(axis=1)
    if len(means) < _LONG_SERIES:
        return False
    settled = np.median(np.lib.stride_tricks.sliding_window_view(means[3:], 5), axis=1)
    return bool(np.ptp(settled) > _BOLUS * np.median(settled))
