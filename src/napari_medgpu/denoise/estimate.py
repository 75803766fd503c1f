"""Learning a scan's noise from the scan alone (docs/methods/denoising.md)."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from napari_medgpu.compute import in_threads
from napari_medgpu.core.volume import Volume
from napari_medgpu.denoise import correlation, floor, levels, rician, texture
from napari_medgpu.denoise.background import find_background
from napari_medgpu.denoise.channels import find_components
from napari_medgpu.denoise.ct import STORED_OFFSET, is_ct
from napari_medgpu.denoise.frame_levels import find_frame_levels
from napari_medgpu.denoise.noise import Noise
from napari_medgpu.denoise.sample import (
    Sample,
    axes_with_room,
    local_means,
    normal_blocks,
    second_differences,
    spread,
    take_sample,
    thinning,
)
from napari_medgpu.errors import MedGPUError

_SAMPLE_VOXELS = 1_200_000
_CHANNEL_SAMPLE_VOXELS = 12_000_000  # principal components need many more voxels than there are channels
_FRAME_SAMPLE_VOXELS = 600_000
_VOXELS_PER_FRAME = 6000
_SMALL_BLOCK = 5, 1728  # frames, and voxels in each
_LARGE_BLOCK, _LARGE_PATCH = (11, 9261), (11, 2304)  # for correlation, in a volume and in a slice
_ENOUGH = 20_000  # usable voxels, for an error of about 1%
_LARGEST_SAMPLE = 30_000_000
_NEARBY = 7  # voxels along each axis
_FEW_ZEROS, _MANY_ZEROS = 0.02, 0.25  # shares; rounding to integers makes at most 13% where sigma is 0.5 or more
_EDGES_ALONE = 0.1  # if no more than this share of the differences that are not zero is left, all are edges
_CORRELATED = 1.3  # differences over two voxels that exceed those over one by this factor are not of white noise
_WHITE = 1.15
_PLAINLY_CORRELATED = 2.5
_NOT_FLAT = 0.7  # of `texture.flattest_patches`: brains at 1 to 2 mm give 0.1 to 0.65, and noise 0.8 or more
_NOT_FLAT_IN_CT = 0.4  # whose noise varies much over the image
_ABOVE_FLATTEST = 1.05  # times the level that the flattest patches allow; more is taken for texture
_AIR = 2.1  # a magnitude's mean is 1.91 of its standard deviations without any signal, and hardly more with a little
_VARYING = 0.15  # the standard deviation of the level's logarithm from which a map is better than one level


@dataclass(frozen=True)
class Request:
    """What the user said of the noise; see `adaptive`."""

    model: str
    sigma: float | None
    correlated: bool | None
    varying: bool | None
    per_frame: bool | None
    region: np.ndarray | None
    mask: np.ndarray | None


def estimate_noise(
    volume: Volume, axes: list[int], request: Request, *, channels: bool, warn: Callable[[str], None]
) -> Noise:
    """`axes`, of (t, z, y, x), are those along which the noise is measured."""
    return _Estimate(volume, axes, request, channels, warn).run()


class _Estimate:
    def __init__(
        self, volume: Volume, axes: list[int], request: Request, channels: bool, warn: Callable[[str], None]
    ) -> None:
        self.volume = volume
        self.request = request
        self.channels = channels
        self.warn = warn
        self.axes = [axis for axis in axes if (1, 1, *volume.shape)[axis - 4] >= 3]
        self.is_quiet = channels or 0 in self.axes  # whether differences between frames remove most anatomy
        self.has_whole_numbers = False
        self.is_ct = False
        self.may_be_ct = False
        self.most_sigma = math.inf
        self.emptiness = 1  # by which a mostly empty image needs larger samples
        self.most_voxels = _CHANNEL_SAMPLE_VOXELS if channels else _SAMPLE_VOXELS
        self.noise = Noise(request.sigma or 0.0, "gaussian" if request.model == "auto" else request.model)

    def run(self) -> Noise:
        request = self.request
        sample = self._survey()
        if request.per_frame or (request.per_frame is None and request.sigma is None):
            self._measure_frames(sample)
        if self.channels:
            self.noise = replace(self.noise, components=find_components(self._equalised(sample)))
        if request.region is not None:
            self._measure_region(request.region)
        wanted = request.correlated and request.region is None
        if (request.sigma is None and request.region is None) or wanted or request.varying:
            self._measure(sample)
        noise = self.noise if request.sigma is None else replace(self.noise, sigma=request.sigma)
        ramps = {"poisson": levels.poisson_ramp(noise.sigma), "rician": rician.RAMP}
        is_real_valued = self._is_real_valued(sample, noise.sigma)
        return replace(noise, ramp=ramps.get(noise.model, noise.ramp), is_real_valued=is_real_valued)

    def _is_real_valued(self, sample: Sample, sigma: float) -> bool:
        if self.volume.n_frames < 2 or self.noise.model != "gaussian":
            return False
        frames = floor.typical_frames(sample.values, np.ones(len(sample.values)))
        return floor.is_real_valued(frames, [axis for axis in self.axes if axis], sigma)

    def _take(self, frames: int, block_voxels: int) -> Sample:
        frames = self.volume.n_frames if self.channels else frames
        return take_sample(self.volume.data, self.request.mask, frames, block_voxels, self.most_voxels * self.emptiness)

    def _survey(self) -> Sample:
        """Find the background and the typical value. In the sample that is returned, background is NaN."""
        while True:
            sample = self._take(*_SMALL_BLOCK)
            values = sample.values
            has_missing = bool(np.isnan(values.min()))
            background = find_background(values)
            if background:
                values[background.where(values)] = np.nan
            usable = values[~np.isnan(values)] if has_missing or background else values.ravel()
            if len(usable) >= 5 * _ENOUGH or sample.is_whole or self.most_voxels * self.emptiness * 5 > _LARGEST_SAMPLE:
                break
            self.emptiness *= 5
        usable = usable[thinning(len(usable), _ENOUGH)]
        self.has_whole_numbers = bool((usable % 1 == 0).all())
        self.is_ct = is_ct(self.volume, usable)
        self.may_be_ct = is_ct(self.volume, usable - STORED_OFFSET)
        if self.noise.model == "rician" and np.count_nonzero(usable < 0) > 0.05 * len(usable):
            raise MedGPUError(
                f"{self.volume.name} has many negative values, so it is no magnitude image with Rician noise. "
                "Choose Gaussian or automatic noise."
            )
        self.noise = replace(
            self.noise,
            background=background,
            has_missing=has_missing,
            typical_value=float(np.median(usable)) if len(usable) else 0.0,
        )
        return sample

    def _without_background(self, sample: Sample) -> Sample:
        if self.noise.background:
            sample.values[self.noise.background.where(sample.values)] = np.nan
        return sample

    def _equalised(self, sample: Sample) -> np.ndarray:
        """The values, with the same noise level in every frame."""
        if self.noise.frame_levels is None:
            return sample.values
        factors = self.noise.frame_levels[sample.frames].astype(np.float32)
        if 0 not in self.axes:
            return np.asarray(sample.values / factors)
        # What stands still stays as it is, so that differences between frames go on removing it.
        weights = ~np.isnan(sample.values) / factors**2
        still = np.nansum(sample.values * weights, axis=0) / np.maximum(weights.sum(axis=0), 1e-30)
        return np.asarray(still + (sample.values - still) / factors)

    def _noisy_part(self, sample: Sample) -> np.ndarray:
        values = self._equalised(sample)
        return values if self.noise.components is None else self.noise.components.noisy_part(values)

    def _measure_frames(self, sample: Sample) -> None:
        n_frames = self.volume.n_frames
        axes = [axis for axis in self.axes if axis]
        if n_frames < 2 or not axes:
            return
        most = min(max(_FRAME_SAMPLE_VOXELS, _VOXELS_PER_FRAME * n_frames) * self.emptiness, _LARGEST_SAMPLE)
        if len(sample.values) < n_frames or sample.values.size > 3 * most:
            sample = take_sample(self.volume.data, self.request.mask, n_frames, _SMALL_BLOCK[1], most)
            sample = self._without_background(sample)
        if self.noise.has_missing:
            axes = axes_with_room(sample.values, axes)
        keep_noise = partial(_keep_noise, axes=axes)
        always = bool(self.request.per_frame)
        found = find_frame_levels(sample.values, axes, keep_noise, self._variance_by_intensity, always=always)
        self.noise = replace(self.noise, frame_levels=found)

    def _variance_by_intensity(self, differences: np.ndarray, means: np.ndarray) -> np.ndarray | None:
        """The relative variance that the noise model gives each local mean. None if it is the same for all."""
        if self.noise.model == "poisson":
            return levels.poisson_ramp(levels.poisson_sigma(differences, means))(means)
        if self.noise.model == "rician":
            sigma = levels.rician_sigma(differences, means)
            return rician.variance(means / sigma) if sigma else None
        if self.request.model == "auto" and self.request.varying is not False:
            ramp = levels.fit_ramp(differences, means)
            return None if ramp is None else ramp(means)
        return None

    def _measure_region(self, region: np.ndarray) -> None:
        found, sigma, means = correlation.from_region(self.volume.data, region, self.axes, self.noise.frame_levels)
        if not sigma > 0:
            raise MedGPUError(f"The noise region of {self.volume.name} is constant. Mark one that shows the noise.")
        if self.noise.model == "poisson":
            if not means.mean() > 0:
                raise MedGPUError(f"The noise region of {self.volume.name} holds no counts. Mark a brighter one.")
            sigma /= math.sqrt(means.mean())
        elif self.noise.model == "rician" and 0 < means.mean() < _AIR * sigma:
            sigma = float(means.mean()) / rician.FLOOR
        elif self.noise.model == "rician":
            observed = sigma
            for _ in range(20):
                sigma = observed / math.sqrt(rician.variance(means / sigma).mean())
        self.noise = replace(self.noise, sigma=sigma, correlation={} if self.request.correlated is False else found)

    def _measure(self, sample: Sample) -> None:
        name = self.volume.name
        request = self.request
        if not self.axes:
            raise MedGPUError(f"{name} is too small for its noise level to be estimated. Give sigma.")
        values = self._noisy_part(sample)
        if self.noise.has_missing and len(axes := axes_with_room(values, self.axes)) < len(self.axes):
            self.axes = axes
            self.is_quiet = self.channels or 0 in axes
            self.warn(
                f"So few usable voxels of {name} lie together that its noise was measured along fewer axes, where "
                "anatomy may raise it. If too much was removed, give sigma."
            )
        lags = dict.fromkeys(self.axes, 1)
        wide_lags = correlation.probe_lags(values.shape, self.axes)
        brightness = values
        if self.noise.components:
            brightness = sample.values[self.noise.components.live].mean(axis=0, keepdims=True)
        differences, wide, means = in_threads(
            lambda job: job[0](*job[1:]),
            [
                (second_differences, values, lags),
                (second_differences, values, wide_lags),
                (local_means, brightness, lags),
            ],
        )
        if np.isnan(differences).all():
            if self.noise.background and not self.noise.has_missing:
                return  # nothing but background, or too little to show noise
            cause = "NaN" if request.mask is None else "outside the mask or NaN"
            raise MedGPUError(
                f"Too much of {name} is {cause} for its noise level to be estimated. Check it, or give sigma."
            )
        if not _keep_noise(differences, self.axes):
            return
        _keep_noise(wide, self.axes)
        growth = levels.find_growth(differences, means, lambda: (wide, local_means(brightness, wide_lags)))
        if request.region is None and request.correlated is not False:
            has_white_part = growth is not None and growth.where_quietest < _WHITE
            self._measure_correlation(spread(wide) / spread(differences), has_white_part=has_white_part)
        if self.noise.correlation and (short := [axis for axis in self.axes if axis and wide_lags[axis] == 1]):
            # Correlation along these is unknown, so differences along them would take an unknown share of the noise.
            wide_lags = {axis: lag for axis, lag in wide_lags.items() if axis not in short} or wide_lags
            wide = second_differences(values, wide_lags)
        if self.noise.correlation and _keep_noise(wide, self.axes):
            differences = wide / correlation.share_kept(self.noise.correlation, wide_lags)
            lags = wide_lags
            means = local_means(brightness, lags)
            if not self.is_quiet:
                differences[..., ~normal_blocks(differences, levels.TAIL)[0]] = np.nan
                differences = texture.limited(differences, self.most_sigma)
        elif growth and not self.noise.correlation:
            differences = growth.without_texture(differences, means)
        self._measure_levels(differences, means, sample.centres)
        if self.noise.components and self.noise.model != "poisson" and request.sigma is None:
            weights = np.square(self.noise.components.quiet_rows).sum(axis=0)
            channels = floor.typical_frames(self._equalised(sample), weights)
            found = floor.complex_sigma(differences, local_means(channels, lags))
            sigma = self.noise.sigma
            if self.noise.model == "rician" and found > 0:  # it was found as if every channel had the mean of all
                sigma *= found / levels.rician_sigma(differences, means)
            self.noise = replace(self.noise, sigma=sigma, complex_sigma=found)

    def _measure_correlation(self, growth: float, *, has_white_part: bool) -> None:
        asked = self.request.correlated
        if not asked and not (growth > _CORRELATED and self.request.sigma is None):
            return
        if not asked and self.volume.known.steps("denoised"):
            return  # what a denoiser leaves is smooth, and mostly anatomy
        sample = self._without_background(self._take(*(_LARGE_BLOCK if {1, 2, 3} <= set(self.axes) else _LARGE_PATCH)))
        values = self._noisy_part(sample)
        found = correlation.from_differences(values, self.axes, is_quiet=self.is_quiet)
        # Where the quietest part, such as air, has white noise, what is correlated elsewhere is anatomy.
        if asked or (not has_white_part and self._is_noise(found, values)):
            self.noise = replace(self.noise, correlation=found.rows)
        elif growth > _PLAINLY_CORRELATED:
            self.warn(
                f"The noise of {self.volume.name} is very weak, or correlated in a way that cannot be told from its "
                "anatomy. If too little was removed, mark a flat part as the noise region."
            )

    def _is_noise(self, found: correlation.Correlation, values: np.ndarray) -> bool:
        """Whether a correlation is the noise's rather than the anatomy's. It also bounds the noise's level."""
        is_typical = self.is_ct or (found.is_normal and (found.levels_off or self.may_be_ct))
        if self.is_quiet:
            return is_typical
        if not is_typical or texture.stands_still(values, self.axes):
            return False
        flattest = texture.flattest_patches(values, found, self.axes)
        if self.is_ct:
            return flattest > _NOT_FLAT_IN_CT
        kept = correlation.share_kept(found.rows, correlation.probe_lags(values.shape, self.axes))
        self.most_sigma = _ABOVE_FLATTEST * flattest * found.level / kept
        return flattest > _NOT_FLAT

    def _measure_levels(self, differences: np.ndarray, means: np.ndarray, centres: tuple[np.ndarray, ...]) -> None:
        model = self.request.model
        varying = self.request.varying
        if self.request.sigma is not None or model == "poisson":
            varying = bool(varying)
        ramp = None
        level_map = None
        alike = math.prod(1 + float(row @ row) for row in self.noise.correlation.values())
        if model == "poisson":
            sigma = levels.poisson_sigma(differences, means)
            if self.has_whole_numbers and sigma < 1.3 and not self.noise.correlation:
                sigma = 1.0  # plain counts, which are too far from normal for the median where they are few
            relative = differences / np.sqrt(levels.poisson_ramp(sigma)(means))
        elif model == "rician":
            sigma = levels.rician_sigma(differences, means)
            relative = differences / np.sqrt(rician.RAMP(means / sigma))
        else:
            ramp = levels.fit_ramp(differences, means) if model == "auto" and varying is not False else None
            relative = differences if ramp is None else differences / np.sqrt(ramp(means), dtype=np.float32)
            sigma = spread(relative)
        if varying is not False:
            above = -1.0 if varying or model == "rician" else _VARYING
            level_map, variation = levels.fit_level_map(relative, centres, alike, above=above)
            if ramp and variation > _VARYING:  # the level may only have seemed to follow the intensity
                alone, _ = levels.fit_level_map(differences, centres, alike)
                if alone and not levels.fit_ramp(differences / alone.factors.ravel().astype(np.float32), means):
                    ramp = None
                    level_map = alone
                    sigma = spread(differences)
            if model == "rician" and level_map:
                for _ in range(3):  # the local level decides how far above the floor a mean is
                    relative = differences / np.sqrt(rician.variance(means / (sigma * level_map.factors.ravel())))
                    level_map = levels.fit_level_map(relative, centres, alike)[0] or level_map
                    sigma = spread(relative)
            if not varying and variation <= _VARYING:
                level_map = None
        self.noise = replace(self.noise, sigma=sigma, ramp=ramp, levels=level_map)


def _keep_noise(differences: np.ndarray, axes: list[int]) -> bool:
    """Set to NaN the differences that noise cannot explain, and tell whether any noise is left.

    Exact zeros come from padded or noise-free regions, and what lies among many of them is an edge.
    """
    zero = differences == 0
    if np.count_nonzero(zero) <= _FEW_ZEROS * np.count_nonzero(~np.isnan(differences)):
        return not np.isnan(differences).all()
    from scipy import ndimage

    others = np.count_nonzero(np.abs(differences) > 0)
    known = ndimage.uniform_filter((~np.isnan(differences)).astype(np.float32), _NEARBY, axes=axes)
    among_zeros = ndimage.uniform_filter(zero.astype(np.float32), _NEARBY, axes=axes) >= _MANY_ZEROS * known
    differences[among_zeros] = np.nan
    return bool(np.count_nonzero(np.abs(differences) > 0) > _EDGES_ALONE * others)
