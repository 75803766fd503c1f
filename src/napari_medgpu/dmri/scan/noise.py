"""Which noise a scan has, by its history and its values.

A magnitude image has a floor: where there is no signal, its mean is 1.25 sigma. A fit must allow for that once.
- In a scan as it was acquired, the scatter about the fit gives sigma, so the likelihood is Rician.
- Denoising or averaging takes away the scatter and leaves the floor, whose sigma must then be found elsewhere.
- Real-valued scans, and those whose floor was removed, have none, and the likelihood is Gaussian.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from napari_medgpu.core.known import Known
from napari_medgpu.dmri.scan.survey import Survey
from napari_medgpu.filters import rician

_SMOOTH_FLOOR = 3.0  # a floor's mean over its standard deviation, which is 1.91 as acquired
_LEAST_FLOOR = 1.0  # the same, below which values must have been cut off at 0, or lie on both sides of it
_HIGH_FLOOR = 2.0  # its mean over the scatter in the object, which is 1.25 as acquired
_ABOVE_SCATTER = 1.3  # its sigma over that scatter, which is up to 1.25 in a noisy scan as acquired
_AGREEING = 1.6  # air whose sigma is further from the recorded one was suppressed, or is no air
_FAR_HIGHER = 2.5  # a floor's sigma over the recorded one, which interpolation leaves below 2
_LITTLE_REMOVED = 0.65  # the scatter that is left over the recorded sigma; a first denoiser leaves less
_DENOISED_SCATTER = 0.5  # of sigma; a floor as acquired has 0.66
_LOWEST_PERCENT = 2.33  # standard deviations below the mean
_UNEVEN = 1.15  # the floor where it is measured, over its lowest in the object
_MOST_OVER_AIR = 2.0  # parallel imaging raises the floor in the middle of a head by less
_MANY_ZEROS = 0.05  # of the values without signal; rounding and interpolation give a magnitude image about 0.01
_MANY_NEGATIVE = 0.2
_LEAST_VOXELS = 5
_LEAST_AIR = 0.1  # of the sample
_WATER = 3.0e-3  # mm^2/s
LEAST_WATER = 2.7e-3  # the least diffusivity that is taken for free water's
_TELLING_B = 500  # s/mm^2; from here on, a shell tells free water from tissue
_HIGHEST_FLOOR = 0.2  # of free water's unweighted signal
_FADED_B = 1400  # s/mm^2; from here on, free water has 1.5% of its signal or less
_NEGLIGIBLE = 0.003  # a floor's share of the unweighted signal
_SIGNED = 1e-3  # the share of values below 0 that interpolation does not reach


@dataclass(frozen=True)
class Noise:
    likelihood: str
    """Either "gaussian" or "rician"."""
    reason: str = ""
    floor_sigma: float | None = None
    """With a Gaussian likelihood: the sigma of a floor that is left in the scan."""
    warning: str = ""

    @property
    def described(self) -> str:
        floor = "" if self.floor_sigma is None else f" above a floor of sigma {self.floor_sigma:.4g}"
        return f"{self.likelihood.capitalize()}{floor}" + (f" ({self.reason})" if self.reason else "")


class _Floor(NamedTuple):
    """The mean and the standard deviation of the most weighted volumes, where they hold no signal."""

    level: float
    scatter: float
    zeros: float
    """The share of the values that are 0 or less, beyond those that a magnitude loses by being cut to whole numbers."""
    signed: bool
    """Whether many are below 0."""

    @classmethod
    def of(cls, level: float, values: np.ndarray) -> "_Floor":
        scatter = float(np.median(values.std(axis=0)))
        below_one = 1 - math.exp(-0.5 * (rician.FLOOR / (max(level, 0) + 0.5)) ** 2)
        zeros = float(np.mean(values <= 0)) - below_one * bool((values % 1 == 0).all())
        return cls(level, scatter, zeros, bool(np.mean(values < 0) > _MANY_NEGATIVE))


def as_values_show(known: Known, survey: Survey) -> Known:
    """Without what a denoiser recorded of the noise, if a far higher floor shows that another had been there before."""
    recorded = recorded_sigma(known)
    if not 0 < _LITTLE_REMOVED * recorded < (survey.sigma or 0):
        return known
    in_water, in_air = _floors(survey, known)
    floor = in_air or in_water
    if not floor or floor.level < _FAR_HIGHER * recorded * rician.FLOOR:
        return known
    steps = (replace(step, details={}) if step.action == "denoised" else step for step in known.history)
    return replace(known, history=tuple(steps))


def noise_of(survey: Survey, known: Known, asked: str, sigma: float | None) -> Noise:
    """The noise for `asked`, which is "auto" or "rician"."""
    in_water, in_air = _floors(survey, known)
    if known.floor_removed or (sigma is None and _lacks_floor(survey, known, in_water, in_air)):
        reason = "the denoiser left no floor" if known.floor_removed else "the values show no floor"
        warning = f"The noise is taken to be Gaussian, since {reason}. A Rician fit would remove one that is not there."
        return Noise("gaussian", reason, warning=warning * (asked == "rician" or sigma is not None))
    if sigma is not None:
        return Noise("gaussian", floor_sigma=sigma)
    steps = known.steps("denoised")
    recorded = recorded_sigma(known)
    if in_water and in_air:  # large voxels of water hold some tissue, which passes for a floor
        in_water = in_water._replace(level=min(in_water.level, _MOST_OVER_AIR * in_air.level))
    floor = in_water or in_air
    if recorded and not (in_water or (in_air and 1 / _AGREEING < in_air.level / rician.FLOOR / recorded < _AGREEING)):
        return Noise("gaussian", "as the denoiser recorded", min(recorded, _lowest_level(survey) / rician.FLOOR))
    if floor and (known.steps("denoised", "smoothed") or _is_smooth(floor, survey)):
        if floor.level < _NEGLIGIBLE * np.median(survey.unweighted[survey.is_bright]):
            return Noise("gaussian", "the values show no floor")
        return Noise("gaussian", f"measured in {'free water' if in_water else 'air'}", floor.level / rician.FLOOR)
    if not steps:
        return Noise("rician")
    warning = (
        "The scan was denoised, and has neither air nor free water in which to measure its noise floor. If its weakest "
        "signals are near the floor, give the noise's standard deviation before denoising as sigma (--sigma)."
    )
    return Noise("gaussian" if asked == "auto" else "rician", "denoised", warning=warning)


def recorded_sigma(known: Known) -> float:
    """The noise that the first denoiser found, or 0."""
    steps = known.steps("denoised")
    return float(steps[0].details.get("sigma") or 0) if steps else 0.0


def sigma_before_denoising(survey: Survey, known: Known) -> float:
    """Interpolation hides some noise from a denoiser, which then leaves that part of the floor in free water."""
    in_water = _floor_left(survey, known) if known.floor_removed else None
    recorded = recorded_sigma(known)
    return math.hypot(recorded, min(in_water.level / rician.FLOOR, recorded) if in_water else 0)


def with_floor_left(noise: Noise, survey: Survey, known: Known) -> Noise:
    """With the floor that free water shows, where `noise` would allow for too little of it. Kurtosis needs that.

    Interpolation or a few coils raise a floor above its scatter, and a denoiser then removes only a part.
    """
    in_water = _floor_left(survey, known) if known.floor_removed else _floors(survey, known)[0]
    if not in_water or in_water.level <= _LEAST_FLOOR * in_water.scatter:
        return noise
    sigma = in_water.level / rician.FLOOR
    if known.floor_removed and (recorded := recorded_sigma(known)):
        return replace(noise, reason="left by the denoiser", floor_sigma=min(sigma, recorded))
    if noise.likelihood == "rician" and survey.sigma and sigma > _ABOVE_SCATTER * survey.sigma:
        return Noise("gaussian", "measured in free water", min(sigma, _HIGH_FLOOR * survey.sigma))
    return noise


def with_noise(signals: np.ndarray, noise: Noise, scatter: float) -> np.ndarray:
    """Simulated measurements of these signals, with the floor of `noise` and a standard deviation of `scatter`."""
    real, imaginary = np.random.default_rng(0).standard_normal((2, *signals.shape))
    sigma = scatter if noise.likelihood == "rician" else noise.floor_sigma
    if not sigma:
        return np.asarray(signals + scatter * real)
    means = sigma * rician.mean(signals / sigma)
    return np.asarray(means + (np.hypot(signals + sigma * real, sigma * imaginary) - means) * scatter / sigma)


def _lacks_floor(survey: Survey, known: Known, in_water: _Floor | None, in_air: _Floor | None) -> bool:
    """Free water tells best. Scanners and tools may suppress the air, so a low level there tells nothing."""
    if in_water:
        return in_water.level < _LEAST_FLOOR * in_water.scatter or in_water.zeros > _MANY_ZEROS
    sigma = max(survey.sigma or 0, recorded_sigma(known))
    if in_air and in_air.scatter < min(in_air.level / _SMOOTH_FLOOR, _DENOISED_SCATTER * sigma):
        return False  # denoising has left the floor, and may have left a few values below 0
    return bool(in_air and in_air.signed) or _reaches_zero(survey)


def _reaches_zero(survey: Survey) -> bool:
    """Whether the object has about as many values of 0 or less as Gaussian noise gives. Interpolation makes a few."""
    if survey.sigma is None:
        return bool(np.count_nonzero(survey.bright < 0) > _SIGNED * survey.bright.size)
    if not (found := np.count_nonzero(survey.bright <= 0)):
        return False
    # The logistic curve is within 0.01 of the normal distribution, and the cubic keeps its tail as thin.
    z = np.clip(survey.smooth / np.maximum(survey.sigma * np.sqrt(survey.freedoms[:, None]), 1e-30), -6, 6)
    expected = (1 / (1 + np.exp(z * (1.5976 + 0.070566 * z * z)))).sum()
    return bool(found > expected / 2)


def _is_smooth(floor: _Floor, survey: Survey) -> bool:
    """Whether the floor is higher than the scatter explains, as after denoising or a sum of squares over coils."""
    return floor.level > _SMOOTH_FLOOR * floor.scatter and floor.level > _HIGH_FLOOR * (survey.sigma or 0)


def _floors(survey: Survey, known: Known) -> tuple[_Floor | None, _Floor | None]:
    """In free water and in air. Tissue in the one and fat in the other pass for a floor, but no signal is below one."""
    floors = _floor_in_water(survey), _floor_in_air(survey)
    if not any(floors):
        return floors
    values = survey.bright[_most_weighted(survey)]
    lowest = np.quantile(values, 0.01) + _LOWEST_PERCENT * (survey.sigma or math.inf)

    def plausible(floor: _Floor | None) -> _Floor | None:
        if not floor or floor.level < max(
            _SMOOTH_FLOOR * floor.scatter, _UNEVEN * rician.FLOOR * recorded_sigma(known)
        ):
            return floor
        if floor.level > _UNEVEN * lowest:
            return None
        return floor._replace(level=min(floor.level, _UNEVEN * float(np.quantile(values.mean(axis=0), 0.01))))

    return plausible(floors[0]), plausible(floors[1])


def _floor_left(survey: Survey, known: Known) -> _Floor | None:
    """By a denoiser that removed one. Water outside its mask has all of its floor, and all of its scatter too."""
    in_water = _floor_in_water(survey)
    return in_water if in_water and in_water.scatter < _DENOISED_SCATTER * recorded_sigma(known) else None


def _floor_in_air(survey: Survey) -> _Floor | None:
    if survey.gradients is None or len(survey.groups) < 2 or not survey.bright.size:
        return None
    values = survey.values[_most_weighted(survey)]
    means = values.mean(axis=0)
    scatters = values.std(axis=0)
    is_air = ~survey.is_bright & (survey.unweighted < 1.3 * np.abs(means) + 2 * scatters)
    if np.count_nonzero(is_air) < max(_LEAST_VOXELS, _LEAST_AIR * len(means)):
        return None
    return _Floor.of(min(float(np.median(means[is_air])), _lowest_level(survey)), values[:, is_air])


def _floor_in_water(survey: Survey) -> _Floor | None:
    """In the voxels whose lowest shell has decayed as far as free water's, the highest holds next to no signal."""
    if survey.gradients is None or len(survey.groups) < 3 or not survey.bright.size:
        return None
    bvals = survey.gradients.bvals
    top = _most_weighted(survey)
    highest = bvals[top].min()
    lower = [group for group in survey.groups[1:] if _TELLING_B <= bvals[group].max() < 0.8 * highest]
    if highest < _FADED_B or not lower:
        return None
    unweighted = survey.unweighted[survey.is_bright]
    means = survey.bright[top].mean(axis=0)
    squares = np.square(survey.bright[lower[0]].mean(axis=0)) - np.square(means)
    is_water = squares < np.square(unweighted * math.exp(-LEAST_WATER * bvals[lower[0]].mean()))
    is_water &= means < _HIGHEST_FLOOR * unweighted
    if np.count_nonzero(is_water) < _LEAST_VOXELS:
        return None
    left = unweighted[is_water] * math.exp(-_WATER * highest)
    levels = np.sqrt(np.maximum(np.square(means[is_water]) - np.square(left), 0))
    values = survey.bright[top][:, is_water]
    # Tissue in a voxel only adds to its level, so the lower quintile is taken, less what noise lowers that by.
    level = np.quantile(levels, 0.2) + 0.84 * np.median(values.std(axis=0)) / math.sqrt(len(top))
    return _Floor.of(float(min(level, np.median(levels))), values)


def _most_weighted(survey: Survey) -> np.ndarray:
    """The highest shells, as far as they make six volumes."""
    groups = survey.groups[:0:-1]
    count = int(np.searchsorted(np.cumsum([len(group) for group in groups]), 6)) + 1
    return np.concatenate(groups[:count])


def _lowest_level(survey: Survey) -> float:
    """A little more than the object's weakest signals, above which no floor can lie."""
    if not survey.bright.size:
        return math.inf
    weakest = survey.bright[_most_weighted(survey)].mean(axis=0) if len(survey.groups) > 1 else survey.bright
    return 1.2 * max(float(np.quantile(weakest, 0.05)), 0)
