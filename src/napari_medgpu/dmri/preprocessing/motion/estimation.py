"""Estimating each volume's pose and eddy field, from coarse to fine (docs/methods/dwi-preprocessing.md)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from napari_medgpu.compute import Array
from napari_medgpu.core.gradients import Gradients, fsl_to_scanner
from napari_medgpu.core.volume import Volume
from napari_medgpu.dmri.preprocessing.frames import Frames
from napari_medgpu.dmri.preprocessing.motion import eddy, slices
from napari_medgpu.dmri.preprocessing.motion.dropouts import Dropouts
from napari_medgpu.dmri.preprocessing.motion.level import EDDY, RIGID, Level
from napari_medgpu.dmri.preprocessing.motion.prediction import Predictor
from napari_medgpu.dmri.preprocessing.motion.warps import Warps
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.gaussian import Gaussian
from napari_medgpu.filters.head_size import head_scale
from napari_medgpu.register.linear.fit import find_linear
from napari_medgpu.register.rigid.poses import small_movements


class _Round(NamedTuple):
    fwhm_mm: float
    """For a human head."""
    iterations: int
    has_eddy: bool = True
    by_process: bool = True
    """Whether the Gaussian process predicts the volumes, or their bands' means."""


_ROUNDS = (_Round(14, 4, False, False), _Round(8, 3, True, False), _Round(6, 4), _Round(4.2, 4))
N_STEPS = sum(own.iterations + 2 for own in _ROUNDS)
"""By which an estimate advances the progress."""

_LEAST_FWHM = 1.4  # voxels
_DAMPING = 0.5
_LARGEST_STEP_MM = 8.0
_AROUND_BRAIN_MM = 8.0
_LEAST_AROUND = 0.02  # of the brain's mask, smoothed by that
_LEAST_INSIDE = 0.75
_CLEARLY_MORE = 1.5


class Estimator:
    """Fits `warps` to the scan `acquired`, in which it replaces the dropped slices.

    `gradients` are in FSL's frame. `brain` is a float32 mask of the first reference, as corrected. `spare` is an array
    like the scan.
    """

    def __init__(
        self,
        frames: Frames,
        scan: Volume,
        gradients: Gradients,
        acquired: Array,
        spare: Array,
        warps: Warps,
        brain: Array,
        warn: Callable[[str], None],
    ) -> None:
        backend = frames.backend
        self._frames = frames
        self._scan = scan
        self._acquired = acquired
        self._spare = spare
        self._brain = brain
        self._warn = warn
        self._scale = head_scale(scan)
        self.warps = warps
        self.directions = gradients.bvecs @ fsl_to_scanner(scan.affine).T
        self.causes = self.directions * np.sqrt(gradients.bvals / gradients.bvals.max())[:, None]
        """The gradients, with the strongest as 1."""
        brightness = frames.sums(acquired, brain) / float(brain.sum())
        self.predictor = Predictor(gradients, self.directions, np.maximum(brightness, 1e-3 * brightness.max()))
        self.prediction = self.predictor.by_means()
        self._bvals = gradients.bvals
        smoothing = Gaussian(backend, warps.shape, _AROUND_BRAIN_MM * self._scale / scan.spacing_mm)
        shares = smoothing(brain[None])[0]
        self._around = shares > _LEAST_AROUND
        self._inner = shares > _LEAST_INSIDE

    def run(self, repair: slices.SliceRepair, other_axis: int | None) -> Dropouts:
        """If the phase-encoding axis is a guess, `other_axis` takes its place where that explains clearly more."""
        predictor = self.predictor
        progress = self._frames.progress
        for number, own in enumerate(_ROUNDS):
            fwhm_mm = max(own.fwhm_mm * self._scale, _LEAST_FWHM * self._scan.spacing_mm.min())
            level = Level(self._frames, self.warps, self._brain, fwhm_mm)
            groups = predictor.runs if own.by_process else predictor.bands
            for iteration in range(own.iterations):
                level.load(self._acquired, self._around, predictor)
                if own.by_process and iteration == 0:
                    predictor.learn(level.products(), self.warps.poses)
                self.prediction = predictor.by_process(self.warps.poses) if own.by_process else predictor.by_means()
                if own.has_eddy and other_axis is not None:
                    self._choose_axis(level, other_axis)
                    other_axis = None
                self._step(level, own.has_eddy, groups)
                progress.advance()
            del level
            if number % 2:
                self._align_bands(groups)
            progress.advance()
            dropouts = repair(self.warps, predictor, self.prediction, self._spare)
            progress.advance()
        return dropouts

    def _choose_axis(self, level: Level, other: int) -> None:
        gains = {}
        guess = self.warps.axis
        for self.warps.axis in guess, other:
            equations = level.equations(self.prediction, self.predictor)
            gain = equations.explained(EDDY.stop) - equations.explained(RIGID.stop)
            gains[self.warps.axis] = np.median(gain[self.predictor.weighted])
        self.warps.axis = other if gains[other] > _CLEARLY_MORE * gains[guess] else guess

    def _step(self, level: Level, has_eddy: bool, groups: list[np.ndarray]) -> None:
        warps = self.warps
        predictor = self.predictor
        weighted = predictor.weighted
        equations = level.equations(self.prediction, predictor)
        steps = equations.steps(RIGID.stop)
        if has_eddy:
            steps[weighted] = equations.steps(EDDY.stop)[weighted]
        # Each step also moves the predictions of the others. Without allowing for that, neighbours would trade places.
        coupling = self.prediction * predictor.scales / predictor.scales[:, None]
        steps = (1 + _DAMPING) * np.linalg.solve((1 + _DAMPING) * np.eye(len(steps)) - coupling, steps)
        if has_eddy:
            own = warps.eddy[weighted], steps[weighted], equations.curvatures[weighted], self.causes[weighted]
            steps[weighted] = eddy.drawn_to_model(*own)
        sizes_mm = np.linalg.norm(steps[:, : EDDY.stop] * np.r_[1, 1, 1, [warps.unit_mm / 2] * 3, [0.5] * 9], axis=1)
        steps /= np.maximum(sizes_mm / (_LARGEST_STEP_MM * self._scale), 1)[:, None]
        references, *bands = groups
        for band in bands:  # where a band lies as a whole is for `_align_bands` to say
            steps[band, RIGID] -= steps[band, RIGID].mean(axis=0)
        warps.poses = warps.poses @ small_movements(steps[:, RIGID])
        warps.poses[references] = warps.poses[references] @ np.linalg.inv(warps.poses[references[0]])
        if has_eddy:
            warps.eddy[weighted] += steps[weighted, EDDY]
            warps.eddy[weighted] = eddy.without_offsets(warps.eddy, self.causes, bands)[weighted]

    def _align_bands(self, bands: list[np.ndarray]) -> None:
        """Align the mean of each band with that of the one below, whose contrast is the nearest."""
        frames = self._frames
        backend = frames.backend
        slices.correct(frames, self.warps, self._acquired, self._spare)
        affine = self.warps.to_mm[:, [2, 1, 0, 3]]
        means = [Volume(backend.download(self._mean_of(band)), affine) for band in bands]
        # At b = 0 the fluid around the brain is bright, which moves its outline. The edges within it stay.
        mask = backend.download(self._inner)
        movement = np.eye(4)
        for band, fixed, moving in zip(bands[1:], means, means[1:], strict=False):
            try:
                fit = find_linear(backend, moving, fixed, model="rigid", fixed_mask=mask, start=np.eye(4), search=False)
            except MedGPUError:
                self._warn(
                    f"The volumes of {self._scan.name} at b = {np.median(self._bvals[band]):.0f} were aligned with one "
                    "another, but show too little to be aligned with the less weighted ones. Look at the result."
                )
            else:
                movement = fit.matrix @ movement
            self.warps.poses[band] = self.warps.poses[band] @ movement
            mask = backend.download(self._around)
            frames.progress.advance(0)

    def _mean_of(self, band: np.ndarray) -> Array:
        """NaN where most of its volumes saw nothing."""
        backend = self._frames.backend
        xp = backend.xp
        total = xp.zeros(self.warps.shape, np.float32)
        count = xp.zeros_like(total)
        for number in band.tolist():
            values = backend.upload(self._spare[number]) / np.float32(self.predictor.scales[number])
            is_seen = values == values
            total += xp.where(is_seen, values, np.float32(0))
            count += is_seen
        return xp.where(count > 0.75 * len(band), total / xp.maximum(count, 1), np.float32(np.nan))
