"""What was taken out of a run's time series before the test: drift, confounds or fast changes.

Regressing a time course out of every voxel leaves a direction in time along which no voxel varies. With those
directions as nuisance columns, the fit is that of the uncleaned run with the confounds in its design.
"""

import math

import numpy as np

from napari_medgpu.compute import in_threads, spans
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.fmri.subject.design import DRIFTS, Recipe, Timing, drift_columns
from napari_medgpu.fmri.subject.prewhitening import orthonormal

_SOUGHT_IN, _CHECKED_IN = 0.65, 0.2  # shares of the voxels; those between keep smoothing from joining the two
_EMPTY = 0.03  # of the variance along a direction of the upper quartile; the slowest AR(1) noise leaves 0.15
_STOPPED = 0.01  # of the power in the pass band; from one band to that two octaves up, AR(1) noise keeps 0.06
_LOWEST_PASS_HZ = 0.04
_HIGHEST_STOP_HZ = 0.035
_WEAKENED, _MUCH_WEAKENED = 0.6, 0.3  # of the power in the cosines just above
_COSINES_ABOVE = 8
_TRANSITION = 1.25  # how far a filter reaches beyond the last cosine that it clearly weakens
_FEWEST_VOXELS = 20
_VOXELS_FOR_SPECTRUM = 256
_FRAMES_PER_TASK = 128
_VALUES_PER_TASK = 1 << 17
_DOMINANT = 0.15  # of the variance
_NEW = 0.02  # the share of a direction that must lie outside the design
_MOSTLY_NEW = 0.2  # the same, where the direction was only weakened
_EXACT = 1e-6  # the same, where the direction is known exactly


def refuse_low_pass(run: Volume, timing: Timing, series: np.ndarray) -> None:
    """`series` are the (frames, voxels) time series of some noisy voxels."""
    if run.known.steps("band-passed"):
        evidence = "was band-pass filtered"
    elif series.size and _lacks_high_frequencies(series, timing.tr):
        evidence = "lacks fast changes, as after a low-pass or band-pass filter"
    else:
        return
    raise MedGPUError(
        f"{run.name} {evidence}, so its noise cannot be modelled and the p values would be too small. "
        "Test the unfiltered run: the test removes the drift itself."
    )


def _lacks_high_frequencies(series: np.ndarray, tr: float) -> bool:
    frames = len(series)
    trends = orthonormal(np.polynomial.legendre.legvander(np.linspace(-1, 1, frames), 3))

    def power_of(part: slice) -> np.ndarray:
        own = series[:, part]
        tapered = _unit(own - trends @ (trends.T @ own)) * np.hanning(frames)[:, None]
        spectra = np.fft.rfft(tapered, axis=0)
        return np.asarray((spectra.real**2 + spectra.imag**2).sum(axis=1))

    power = np.sum(in_threads(power_of, spans(series.shape[1], max(1, _VALUES_PER_TASK // frames))), axis=0)
    fifth = len(power) // 5
    if power[-fifth:].mean() < _STOPPED * np.median(power[: 2 * fifth]):
        return True
    edge = max(4, round(_LOWEST_PASS_HZ * frames * tr))
    while 2 * edge < len(power) - fifth:
        if np.median(power[2 * edge : 4 * edge]) < _STOPPED * np.median(power[edge // 2 : edge + 1]):
            return True
        edge = math.ceil(1.25 * edge)
    return False


def removed_columns(
    run: Volume, timing: Timing, series: np.ndarray, nuisance: np.ndarray, has_confounds: bool
) -> np.ndarray:
    """(frames, columns): what was removed from these (frames, voxels) series, and the basis `nuisance` lacks."""
    series = _unit(series - series.mean(axis=0))
    constant = _drift(timing, "none")
    recorded = orthonormal(np.hstack([constant, *_recorded_drifts(run, timing)]))
    empty = _empty_directions(series)
    if run.known.steps("cleaned") and not has_confounds and not _beyond(empty, _drift(timing, "cubic"), _NEW).size:
        raise MedGPUError(
            f"{run.name} was cleaned of confounds, and its values do not show which, so the p values could be too "
            "small. Test the run from before the cleaning, or give the confounds that were removed."
        )
    weakened = _weakened_cosines(series, timing, orthonormal(np.hstack([recorded, _beyond(empty, recorded, _NEW)])))
    columns = np.empty((timing.volumes, 0))
    for directions, least in ((recorded, _EXACT), (empty, _NEW), (weakened, _MOSTLY_NEW)):
        present = orthonormal(np.hstack([nuisance, constant, columns]))
        columns = np.hstack([columns, _beyond(directions, present, least)])
    return columns


def _beyond(directions: np.ndarray, basis: np.ndarray, least: float) -> np.ndarray:
    """The mixtures of orthonormal `directions` of which at least this share lies outside the space of `basis`."""
    outside = directions - basis @ (basis.T @ directions)
    shares, mixtures = np.linalg.eigh(outside.T @ outside)
    return np.asarray(directions @ mixtures[:, shares > least])


def _drift(timing: Timing, kind: str, high_pass: float = 0.0) -> np.ndarray:
    columns = drift_columns(timing, Recipe(drift=kind, high_pass=high_pass))
    return orthonormal(_unit(np.column_stack([values for _, values in columns])))


def _recorded_drifts(run: Volume, timing: Timing) -> list[np.ndarray]:
    details = [step.details for step in run.known.steps("detrended")]
    return [_drift(timing, own["drift"], own.get("high_pass") or 0.0) for own in details if own.get("drift") in DRIFTS]


def _empty_directions(series: np.ndarray) -> np.ndarray:
    """The orthonormal directions in time along which the voxels hardly vary.

    They are sought in the first voxels and checked in the last, since among few voxels some are empty by chance.
    """
    frames, voxels = series.shape
    first = series[:, : round(_SOUGHT_IN * voxels)]
    last = series[:, voxels - round(_CHECKED_IN * voxels) :]
    if first.shape[1] < frames:
        return np.empty((frames, 0))
    blocks = spans(frames, _FRAMES_PER_TASK)
    products = np.zeros((frames, frames))

    def multiply(rows: slice) -> None:  # only the lower triangle is read
        products[rows, : rows.stop] = first[rows] @ first[: rows.stop].T

    in_threads(multiply, reversed(blocks))
    directions = np.linalg.eigh(products, "L")[1]
    along = in_threads(lambda part: directions[:, part].T @ last, blocks)
    variances = np.concatenate([(own**2).sum(axis=1) for own in along])
    usual = np.quantile(variances, 0.75)
    if usual < _EXACT * variances.mean():  # a few time courses and no noise
        return np.empty((frames, 0))
    return np.asarray(directions[:, variances < _EMPTY * usual])


def _weakened_cosines(series: np.ndarray, timing: Timing, gone: np.ndarray) -> np.ndarray:
    """The slow cosines that a high-pass filter has weakened, beyond the loss of the directions that are `gone`.

    Unfiltered noise has most power at its lowest frequencies.
    """
    frames = timing.volumes
    highest = min(math.floor(2 * frames * timing.tr * _HIGHEST_STOP_HZ), frames // 3)
    cosines = _unit(
        np.cos(np.pi / frames * np.outer(np.arange(frames) + 0.5, np.arange(1, highest + _COSINES_ABOVE + 1)))
    )
    # One strong time course, such as the global signal, would give all voxels the same chance dips.
    series = series[:, :: series.shape[1] // _VOXELS_FOR_SPECTRUM + 1]
    courses, singular, _ = np.linalg.svd(series, full_matrices=False)
    gone = orthonormal(np.hstack([gone, courses[:, singular**2 > _DOMINANT * (singular**2).sum()]]))
    series = series - gone @ (gone.T @ series)
    left = 1 - ((gone.T @ cosines) ** 2).sum(axis=0)
    numbers = np.flatnonzero(left > _MOSTLY_NEW)
    count = 0
    if series.shape[1] >= _FEWEST_VOXELS:
        power = ((cosines[:, numbers].T @ series) ** 2).sum(axis=1) / left[numbers]
        for place in np.flatnonzero(numbers[:-1] < highest).tolist():
            above = np.median(power[place + 1 : place + 1 + _COSINES_ABOVE])
            below = power[: place + 1]
            if max(below[-1], np.median(below)) < _WEAKENED * above and below.min() < _MUCH_WEAKENED * above:
                count = round(_TRANSITION * (numbers[place] + 1))
    return cosines[:, :count]


def _unit(columns: np.ndarray) -> np.ndarray:
    return np.asarray(columns / np.maximum(np.sqrt(np.einsum("tv,tv->v", columns, columns)), math.ulp(0)))
