"""Whether a scan's noise lets its kurtosis be measured (docs/methods/diffusion.md)."""

import math
from collections.abc import Callable
from dataclasses import astuple

import numpy as np

from napari_medgpu.compute import choose
from napari_medgpu.core.known import Known
from napari_medgpu.dmri.scan.noise import Noise, sigma_before_denoising, with_noise
from napari_medgpu.dmri.scan.protocol import UNIT, Protocol
from napari_medgpu.dmri.scan.survey import Survey, spread
from napari_medgpu.dmri.solvers.kurtosis import TOP_SHELL, Reach, is_determined_by, maps_of, model_of, weakest_signals
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.rician import FLOOR

_CHECKED_VOXELS = 600
_LEAST_SNR = 15  # as acquired; below it, a fit is too far off to simulate from
_LEAST_JOINT_SNR = 180  # white matter's, times the root of the weighted volumes; below it, denoising takes much of rk
_MOST_TISSUE_MD = 1.2e-3  # mm^2/s, in an adult; free water lies on the floor, and its kurtosis is of no interest
_FASTEST_TISSUE_MD = 2.0e-3  # as a newborn's white matter seems above a floor
_MOST_ON_FLOOR = 0.1  # of the tissue; of a larger part, only the voxels that err upwards would be left
_MOST_BIAS = {1.0: 0.05, 0.5: 0.075}
"""Of mk and mkt, with all of the fitted kurtosis and with half. The second shows a fit that takes the floor for it."""
_LEAST_OF_TISSUE = 0.3  # a lower mkt may be all bias, as in a liquid, so the check takes a kurtosis of 0 too
_MOST_FALSE_AK = 0.075
_DENOISE = "Fit the output of medgpu denoise or medgpu dwi-preprocess."
_OVERRULE = "To fit all the same, give noise='rician' (--noise rician)."


def floor_as_acquired(survey: Survey, noise: Noise, known: Known) -> float:
    """Its mean, or 0. Whatever removes a floor leaves too large an error in a signal that lay below it."""
    scatter = survey.sigma if noise.likelihood == "rician" else 0
    removed = sigma_before_denoising(survey, known) if known.floor_removed else 0
    return FLOOR * max(scatter or 0, noise.floor_sigma or 0, removed)


def checked_reach(
    protocol: Protocol, survey: Survey, noise: Noise, known: Known, name: str, warn: Callable[[str], object]
) -> Reach:
    """Refuse a scan whose noise would bias the fit, as a simulation with a sample's own fit for its truth shows."""
    floor = floor_as_acquired(survey, noise, known)
    if not (survey.bright.size and is_determined_by(protocol)):
        return Reach(floor)
    sample = _Sample(protocol, survey, noise)
    sigma = max(sample.scatter, noise.floor_sigma or 0, sigma_before_denoising(survey, known), 1e-30)
    snr = float(np.median(survey.unweighted[survey.is_bright])) / sigma
    too_noisy = f"{name} was acquired at an SNR of {snr:.0f}, where noise biases its kurtosis"
    if snr < _LEAST_SNR:
        raise MedGPUError(f"{too_noisy}, with or without denoising. Fit the tensor or NODDI instead. {_OVERRULE}")
    if sample.share_below(floor) > _MOST_ON_FLOOR:
        is_lower = protocol.b < TOP_SHELL * protocol.b.max()
        lower = Protocol(*(values[is_lower] for values in astuple(protocol)))
        remedy = "Leave that shell out with shells (--shells)" if is_determined_by(lower) else "Fit the tensor instead"
        raise MedGPUError(
            f"Much of {name} lies below the noise floor in its highest shell, so its kurtosis cannot be measured. "
            f"{remedy}."
        )
    if sample.is_biased():
        if known.steps("denoised"):
            raise MedGPUError(f"{too_noisy}, even after denoising. Fit the tensor or NODDI instead. {_OVERRULE}")
        raise MedGPUError(f"{too_noisy}. {_DENOISE} {_OVERRULE}")
    if obstacle := _obstacle_to_ak_and_rk(protocol, sample, sigma, known, name):
        warn(f"ak and rk are left at 0 and count as not covered. {obstacle} {_OVERRULE}")
    return Reach(floor, has_axial_and_radial=not obstacle)


def _obstacle_to_ak_and_rk(protocol: Protocol, sample: "_Sample", sigma: float, known: Known, name: str) -> str | None:
    needed = _LEAST_JOINT_SNR / math.sqrt(np.count_nonzero(~protocol.is_reference))
    if (snr := sample.white_level / sigma) < needed:
        return (
            f"With these volumes they need an SNR of {needed:.1f} in white matter as acquired, "
            f"and {name} had {snr:.1f}."
        )
    if (excess := sample.false_excess_of_ak()) > _MOST_FALSE_AK:
        remedy = "" if known.steps("denoised") else f" {_DENOISE}"
        return f"The noise of {name} would raise ak by {excess:.2f} in grey matter.{remedy}"
    return None


class _Sample:
    """The fit of some of the object's voxels. The most anisotropic third of their tissue stands for white matter."""

    def __init__(self, protocol: Protocol, survey: Survey, noise: Noise) -> None:
        self._protocol = protocol
        self._noise = noise
        self._model = model_of(choose("cpu").backend, protocol)
        chosen = spread(survey.bright.shape[1], _CHECKED_VOXELS)
        self._solutions, self._scales, scatters = self._fit(survey.bright[:, chosen].T)
        self._maps = maps = maps_of(self._solutions.T)[0]
        self._tissue = tissue = np.flatnonzero(maps["md"] <= max(_MOST_TISSUE_MD, 1.5 * np.quantile(maps["md"], 0.25)))
        self._white = np.resize(tissue[maps["fa"][tissue] >= np.quantile(maps["fa"][tissue], 2 / 3)], _CHECKED_VOXELS)
        scatter = float(np.median(scatters[tissue]))
        self.scatter = min(scatter, survey.sigma or scatter)  # misfit adds to the one, and anisotropy to the other
        self.white_level = float(np.median(survey.unweighted[survey.is_bright][chosen][self._white]))

    def share_below(self, floor: float) -> float:
        """Of the tissue, in the highest shell."""
        voxels = np.union1d(self._tissue, np.flatnonzero(self._maps["md"] <= _FASTEST_TISSUE_MD))
        weakest = weakest_signals(self._protocol, self._model, self._solutions) * self._scales
        return float(np.mean(weakest[voxels] < floor))

    def is_biased(self) -> bool:
        may_be_liquid = np.median(self._maps["mkt"][self._tissue]) < _LEAST_OF_TISSUE
        limits = _MOST_BIAS | ({0: _MOST_BIAS[1]} if may_be_liquid else {})
        return not all(self._bias(share) <= most for share, most in limits.items())

    def false_excess_of_ak(self) -> float:
        """In the same tissue made isotropic, where noise chooses the main axis and raises the kurtosis along it."""
        voxels = np.resize(self._tissue, _CHECKED_VOXELS)
        decays = np.outer(self._maps["md"][voxels] / UNIT, self._protocol.b)
        kurtosis = np.median(self._maps["mkt"][voxels])
        signals = np.exp(self._solutions[voxels, 6:7] - decays + kurtosis / 6 * decays**2) * self._scales[voxels, None]
        found = maps_of(self._fit(with_noise(signals, self._noise, self.scatter))[0].T)[0]
        return float(np.median(found["ak"]) - kurtosis)

    def _bias(self, share: float) -> float:
        """With that share of the kurtosis that was fitted."""
        truths = self._solutions[self._white]
        truths[:, 7:] *= share
        measured = with_noise(self._model.predict(truths) * self._scales[self._white, None], self._noise, self.scatter)
        truth, found = (maps_of(own.T)[0] for own in (truths, self._fit(measured)[0]))
        return float(max(abs(np.median(found[kind] - truth[kind])) for kind in ("mk", "mkt")))

    def _fit(self, measured: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The solutions, the voxels' scales, and the scatter about each fit in the scan's units."""
        model = self._model
        scales = np.abs(measured).max(axis=1)
        signals = measured / scales[:, None]
        floors = None if self._noise.likelihood == "rician" else (self._noise.floor_sigma or 0) / scales
        fit = model.refined(signals, model.weighted(signals), floors)
        scatters = fit.sigma if floors is None else np.sqrt(fit.cost / model.freedom)
        return fit.solution, scales, scatters * scales
