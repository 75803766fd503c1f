"""One scan on its way through the steps. Each method is a step, and changes the scan that the job holds."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from napari_medgpu.anatomy import bias
from napari_medgpu.anatomy import brain as brains
from napari_medgpu.compute import Array, Backend, Progress, all_true, any_true
from napari_medgpu.core.gradients import HIGHEST_REFERENCE_B
from napari_medgpu.core.volume import Volume
from napari_medgpu.dmri.preprocessing import unringing
from napari_medgpu.dmri.preprocessing.acquisition import Axes, slice_groups
from napari_medgpu.dmri.preprocessing.frames import Frames
from napari_medgpu.dmri.preprocessing.motion import estimation, slices
from napari_medgpu.dmri.preprocessing.motion.dropouts import Dropouts
from napari_medgpu.dmri.preprocessing.motion.warps import Distortion, Warps
from napari_medgpu.dmri.preprocessing.weighting import Weighting
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.brain_mask import brain_in
from napari_medgpu.filters.gaussian import Gaussian
from napari_medgpu.filters.local_pca.denoiser import Denoiser
from napari_medgpu.filters.local_pca.noise import Floor, ScanNoise, measure_noise
from napari_medgpu.filters.values import LARGEST_VALUE

WORK = {"denoise": 14, "unring": 8, "motion": estimation.N_STEPS, "resample": 2, "mask": 2, "bias": 1}
"""By which each step advances the progress."""

_LEAST_SEEN = 0.5  # of the volumes
_FEWEST_BRAIN_VOXELS = 500
_SAMPLE = 500  # voxels
_BIAS_LEVELS = 2  # finer ones take the bright fluid of a b = 0 image for shading


class Motion(NamedTuple):
    estimator: estimation.Estimator
    dropouts: Dropouts
    brain: np.ndarray
    """The voxels by which the head was followed."""


class Job:
    """It holds the scan with each volume divided by its gain."""

    def __init__(
        self,
        backend: Backend,
        scan: Volume,
        weighting: Weighting,
        axes: Axes,
        progress: Progress,
        warn: Callable[[str], None],
    ) -> None:
        self.backend = backend
        self._scan = scan
        self._gradients = weighting.gradients
        self._gains = weighting.gains[:, None, None, None]
        self._axes = axes
        self._progress = progress
        self._warn = warn
        self._frames = Frames(backend, scan.shape, progress)
        self._values = self._frames.empty()
        self._spare = self._frames.empty()
        self._is_signed = False
        bvals = self._gradients.bvals
        self._references = np.flatnonzero(bvals <= max(HIGHEST_REFERENCE_B, bvals.min()))
        self.usable = np.ones(scan.grid_shape, bool)
        """The voxels that have values of their own."""
        self._read()

    def measure_noise(self) -> ScanNoise:
        floor: Floor | None = "other" if self._scan.known.steps("denoised", "smoothed") else None
        return measure_noise(self.backend, self._scan.with_data(self._values), self._progress, floor=floor)

    def noise_without_motion(self, noise: ScanNoise, motion: Motion) -> ScanNoise:
        """Motion passes for noise, and denoising by so high a level would flatten the anisotropy.

        So the noise is measured again on an aligned copy, and the lower level holds.
        """
        warps = motion.estimator.warps.without_distortion()
        slices.correct(self._frames, warps, self._values, self._spare)
        some = np.argwhere(motion.brain)[:: 1 + np.count_nonzero(motion.brain) // _SAMPLE].T
        known: dict[str, Any] = {"mask": motion.brain, "floor": noise.floor, "variance_left": warps.variance_left(some)}
        try:
            aligned = measure_noise(self.backend, self._scan.with_data(self._spare), self._progress, **known)
        except MedGPUError:  # too little of the brain stayed in view
            return noise
        return replace(noise, levels=np.minimum(noise.levels, aligned.levels), sigma=min(noise.sigma, aligned.sigma))

    def denoise(self, noise: ScanNoise) -> None:
        Denoiser(noise).of_scan(self.backend, self._values, self._spare, self._progress, WORK["denoise"])
        self._swap()

    def unring(self) -> None:
        backend = self.backend
        xp = backend.xp
        axis = self._axes.slices
        rows, columns = np.delete(self._scan.grid_shape, axis).tolist()
        unringer = unringing.Unringer(backend, (rows, columns))

        def work(part: slice) -> None:
            stacks = xp.moveaxis(backend.upload(self._values[part]), 1 + axis, 1)
            unrung = unringer(stacks.reshape(-1, rows, columns)).reshape(stacks.shape)
            self._frames.write(xp.moveaxis(unrung, 1, 1 + axis), self._values[part])

        self._frames.by_volumes(work, unringing.BYTES_PER_VALUE)
        self._progress.advance(WORK["unring"])

    def warps(self, distortion: Distortion | None) -> Warps:
        return Warps(self.backend, self._scan, self._axes.phase, distortion)

    def estimate_motion(self, warps: Warps, mask: np.ndarray | None, *, replace_slices: bool) -> Motion:
        backend = self.backend
        scan = self._scan
        if mask is None:
            first = slice(self._references[0], self._references[0] + 1)
            image = warps.corrected(backend.upload(self._values[first]), first, reach=np.inf)[0]
            mask = brain_in(backend.download(image), scan)
        if np.count_nonzero(mask) < _FEWEST_BRAIN_VOXELS:
            raise MedGPUError(
                f"Volume {self._references[0]} of {scan.name}, its first at b = 0, shows too little brain to follow "
                "its motion. Check that volume, the order of the b-values, and any mask."
            )
        brain = backend.upload(mask, np.float32)
        arrays = self._values, self._spare
        estimator = estimation.Estimator(self._frames, scan, self._gradients, *arrays, warps, brain, self._warn)
        groups = slice_groups(scan, self._axes.slices)
        repair = slices.SliceRepair(self._frames, self._values, brain, self._axes.slices, groups)
        dropouts = estimator.run(repair, self._axes.other)
        if not replace_slices:
            repair.restore()
        return Motion(estimator, dropouts, mask)

    def resample(self, warps: Warps, motion: Motion | None) -> None:
        """The one interpolation. What a volume did not see is predicted if there is a prediction, and else 0."""
        backend = self.backend
        slices.correct(self._frames, warps, self._values, self._spare)
        self._swap()
        if motion is None:
            first = backend.upload(self._values[0])
            self.usable &= backend.download(first == first)
        else:
            estimator = motion.estimator
            seen = slices.fill(self._frames, self._values, estimator.predictor, estimator.prediction, predict=False)
            self.usable &= seen >= _LEAST_SEEN
        least = np.float32(-np.inf if self._is_signed else 0)
        self._change(lambda values: backend.xp.maximum(backend.xp.where(values == values, values, 0), least))
        self._progress.advance(WORK["resample"])

    def find_brain(self) -> brains.Brain:
        """In the mean of the references, as a 4D scan, whose scalp is known to be dim."""
        image = self.backend.download(self._frames.mean(self._values, self._references))
        scan = Volume(image[None], self._scan.affine, name=self._scan.name, placed=self._scan.placed)
        cancelling = Progress(lambda *_: self._progress.advance(0), brains.STEPS)
        brain = brains.find_brain(self.backend, scan, counter=cancelling)
        self._progress.advance(WORK["mask"])
        if brain.method != "template":
            self._warn(f"The mask of {scan.name} goes by brightness alone, since {brain.obstacle}. Check it.")
        return replace(brain, mask=brain.mask & (image > 0))

    def usable_part(self, mask: np.ndarray) -> np.ndarray:
        if not (mask & self.usable).any():
            raise MedGPUError(f"No voxel in the mask of {self._scan.name} has values. Check the scan and the mask.")
        return np.asarray(mask & self.usable)

    def mean_signals(self, mask: np.ndarray) -> np.ndarray:
        """Of each volume, in the mask."""
        return self._frames.sums(self._values, self.backend.upload(mask, np.float32)) / np.count_nonzero(mask)

    def remove_bias(self, mask: np.ndarray) -> np.ndarray:
        """Returns the field by which the scan was divided."""
        backend = self.backend
        image = self._frames.mean(self._values, self._references)
        found = bias.find_field(backend, image, mask, self._scan.spacing_mm, levels=_BIAS_LEVELS)
        if found is None:
            raise MedGPUError(
                f"{self._scan.name} has too few voxels above 0 to show a bias field. Check it and any mask."
            )
        field = found.on_grid(backend, image.shape)
        self._change(lambda values: values / field)
        self._progress.advance(WORK["bias"])
        return backend.download(field)

    def finish(self, target: Array) -> None:
        """Copy the scan into the user's array, at the gains that it came with."""

        def work(part: slice) -> None:
            self._frames.send(self._scaled(self.backend.upload(self._values[part]), self._gains[part]), target[part])

        self._frames.by_volumes(work, 8)

    def _scaled(self, values: Array, factors: np.ndarray) -> Array:
        return values if (factors == 1).all() else values * self.backend.upload(factors, np.float32)

    def _swap(self) -> None:
        self._values, self._spare = self._spare, self._values

    def _change(self, function: Callable[[Array], Array]) -> None:
        def work(part: slice) -> None:
            self._frames.write(function(self.backend.upload(self._values[part])), self._values[part])

        self._frames.by_volumes(work, 16)

    def _read(self) -> None:
        """Take the scan's values. Those that are missing are filled in from their neighbours."""
        backend = self.backend
        xp = backend.xp
        scan = self._scan
        gaps: list[np.ndarray] = []

        def work(part: slice) -> None:
            with np.errstate(over="ignore"):
                values = self._scaled(backend.upload(scan.data[part], np.float32), 1 / self._gains[part])
            is_sound = abs(values) < LARGEST_VALUE
            if not all_true(is_sound):
                gaps.append(backend.download((~is_sound).sum(axis=0)))
                values = xp.where(is_sound, values, np.float32(0))
                smoothing = Gaussian(backend, scan.grid_shape, np.full(3, 0.7))
                nearby = smoothing(values) / xp.maximum(smoothing(is_sound.astype(np.float32)), np.float32(1e-3))
                values = xp.where(is_sound, values, nearby)
            if any_true(values < 0):
                self._is_signed = True
            self._frames.write(values, self._values[part])

        self._frames.by_volumes(work, Gaussian.BYTES_PER_VOXEL + 16)
        if not gaps:
            return
        missing = np.sum(gaps, axis=0)
        self.usable &= missing <= (1 - _LEAST_SEEN) * scan.n_frames
        if not self.usable.any():
            raise MedGPUError(f"Most values of {scan.name} are NaN or infinite. Check the image.")
        self._warn(
            f"{missing.sum():,} values of {scan.name} are NaN or infinite. Each was given the mean of its neighbours, "
            "and voxels that lack most of their values are left out of the mask."
        )
