"""From a raw volume to the aligned, smoothed values of the mask's voxels."""

from dataclasses import dataclass

import numpy as np

from napari_medgpu.compute import Array, Backend, Work
from napari_medgpu.filters.gaussian import FWHM_PER_SIGMA, MaskedGaussian
from napari_medgpu.filters.separable import MOST_WITHOUT_BLAS
from napari_medgpu.fmri.realtime.plan import Plan
from napari_medgpu.register.rigid.motion import MotionCorrector

_LARGEST_FEATURE = np.float32(1e4)  # the classifier keeps its examples as float16


@dataclass(frozen=True, eq=False)
class Cleaned:
    """The arrays are on the device, and last until the next volume."""

    pose: np.ndarray | None
    raw: Array
    """The mask's voxels as they came."""
    smoothed: Array
    """Those of the aligned volume, less the reference's values, which spares float32 the image's brightness."""
    features: Array | None
    """If there is a classifier."""


class Cleaner:
    """Aligns as `preprocess` does, and smooths within the mask as `subject_test` does.

    That is over a hundred kernels, most of which take less time than Python takes to launch one. So they are recorded.
    """

    def __init__(self, backend: Backend, plan: Plan) -> None:
        steps = _Steps(backend, plan)
        self._still = plan.reference.volume.data[None]
        self._corrector = steps.corrector
        self.smooth = steps.smooth
        self.level = steps.level
        """What has been taken off the smoothed values."""

        def ready(work: Work, *examples: np.ndarray) -> Work:
            return backend.recorded(work, *examples) if is_recorded(backend, plan) else backend.unrecorded(work)

        if self._corrector is None:
            self._as_it_is = ready(steps.as_it_is, self._still)
        else:
            self._as_it_is = backend.unrecorded(steps.as_it_is)
            self._aligned = ready(steps.aligned, self._still, self._corrector.spike_limits(self._still))

    def __call__(self, values: np.ndarray) -> Cleaned | None:
        """None if the volume cannot be aligned."""
        volumes = values[None]
        if self._corrector is None:
            return Cleaned(None, *self._as_it_is(volumes))
        if np.array_equal(volumes, self._still):  # as in `preprocess`, the reference has not moved at all
            return Cleaned(np.eye(4), *self._as_it_is(volumes))
        found, *arrays = self._aligned(volumes, self._corrector.spike_limits(volumes))
        poses, trusted = self._corrector.poses_and_validity(found)
        return Cleaned(poses[0], *arrays) if trusted[0] else None


def is_recorded(backend: Backend, plan: Plan) -> bool:
    """Larger volumes are filtered by BLAS, which cannot be recorded."""
    return backend.is_gpu and plan.mask.size <= MOST_WITHOUT_BLAS


class _Steps:
    """The work on the device, from a (1, z, y, x) array to the arrays of a `Cleaned`."""

    def __init__(self, backend: Backend, plan: Plan) -> None:
        reference = plan.reference.volume
        mask = plan.mask
        name = f"The reference {reference.name}"
        sigmas = plan.fwhm / FWHM_PER_SIGMA / reference.spacing_mm
        self.corrector = MotionCorrector(backend, reference.data, reference.affine, name) if plan.motion else None
        self._gaussian = MaskedGaussian(backend, mask, sigmas) if plan.fwhm else None
        self._places = backend.upload(np.flatnonzero(mask))
        self._reference = backend.upload(reference.data[mask])
        self.level = backend.download(self.smooth(self._reference))
        self._features = _Features(backend, reference.data, self.level) if plan.classes else None

    def as_it_is(self, volumes: Array) -> tuple[Array, ...]:
        return volumes.take(self._places), *self._measured(volumes)

    def aligned(self, volumes: Array, limits: Array) -> tuple[Array, ...]:
        """With what the search has found in front."""
        assert self.corrector is not None
        image, found = self.corrector.align(volumes, limits)
        return found, volumes.take(self._places), *self._measured(image)

    def _measured(self, image: Array) -> tuple[Array, Array | None]:
        smoothed = self.smooth(image.take(self._places) - self._reference)
        return smoothed, None if self._features is None else self._features(image, smoothed)

    def smooth(self, values: Array) -> Array:
        return values if self._gaussian is None else self._gaussian(values[None])[0]


class _Features:
    """For a classifier: each voxel's change, less its share of the whole image's, over the image's brightness."""

    def __init__(self, backend: Backend, reference: np.ndarray, level: np.ndarray) -> None:
        self._xp = backend.xp
        self._mean = np.float32(reference.mean(dtype=np.float64))
        self._scale = np.float32(1 / (np.abs(level).mean(dtype=np.float64) or 1))
        has_brightness = self._mean > np.abs(reference).mean(dtype=np.float64) / 2  # not if its mean was removed
        self._share = backend.upload(level / self._mean if has_brightness else 0 * level)

    def __call__(self, image: Array, smoothed: Array) -> Array:
        change = smoothed - (image.mean() - self._mean) * self._share
        return self._xp.clip(change * self._scale, -_LARGEST_FEATURE, _LARGEST_FEATURE)
