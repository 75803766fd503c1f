"""The reference at one scale, and the equations that differences in local phase give for a small movement.

Each of the three quadrature filters is a Gaussian times a one-sided band-pass along one axis. The Gaussian is round in
mm, so it does not matter that it is applied before the volume is turned: once, and not in every iteration.
"""

import math
from functools import cache
from pathlib import Path

import numpy as np

from napari_medgpu.compute import Array, Backend, blocks, read_source
from napari_medgpu.filters.affine import sample, spline_matrix, without_dust
from napari_medgpu.filters.separable import along_axes
from napari_medgpu.fmri.preprocessing.rigid import index_to_mm

_RADIUS = 3  # of the band-pass, in voxels
_CENTRE_FREQUENCY, _OCTAVES = np.pi / 3, 2.0
_BLUR = 0.65  # the Gaussian's standard deviation, in voxels of the mean size
_RIM = 1  # the voxels at each face that the blur has made unreliable
_WEIGHT_KEPT = 0.99  # the responses that make up the rest are mostly in air, and most of the work
_MOST_RESPONSES = 1 << 18
_THREADS = 256
_PAIRS = np.triu_indices(6)


@cache
def band_pass() -> np.ndarray:
    """Complex taps whose response is nearest to a log-normal for positive frequencies and to 0 for negative ones."""
    frequency = np.pi * (np.arange(-256, 256) + 0.5) / 256
    ideal = (frequency > 0) * np.exp(-4 * np.log(np.abs(frequency) / _CENTRE_FREQUENCY) ** 2 / _OCTAVES**2 / np.log(2))
    weight = np.abs(frequency) ** -0.5  # images have most of their energy at low frequencies
    # Each wave is taken less the middle tap's, which leaves no response at all to a constant.
    waves = np.exp(1j * np.outer(frequency, np.arange(-_RADIUS, _RADIUS + 1))) - 1
    taps = np.linalg.lstsq(waves * weight[:, None], ideal * weight, rcond=None)[0]
    taps[_RADIUS] -= taps.sum()
    return taps


def _blur_matrix(length: int, new_length: int, sigma: float) -> np.ndarray:
    """Blurs an axis and samples it anew. As a cosine series, it is a true Gaussian even where `sigma` is small."""
    frequency = np.pi * np.arange(length) / length
    gain = np.exp(-0.5 * (sigma * frequency) ** 2) * np.where(frequency > 0, 2, 1) / length
    old, new = np.arange(length) + 0.5, (np.arange(new_length) + 0.5) * length / new_length
    return (np.cos(np.outer(new, frequency)) * gain) @ np.cos(np.outer(frequency, old))


class Scale:
    """The strong filter responses of a reference, on a grid of `shape` that spans the same field of view.

    `flat` marks an axis that is too short to see movement along it.
    """

    def __init__(
        self, backend: Backend, reference: np.ndarray, axes_mm: np.ndarray, shape: tuple[int, ...], flat: np.ndarray
    ) -> None:
        self._backend, self._shape = backend, shape
        self._to_mm = index_to_mm(axes_mm * np.divide(reference.shape, shape), shape)
        self._to_index = np.linalg.inv(self._to_mm)
        self.voxel_mm = float(np.exp(np.log(np.linalg.norm(self._to_mm[:3, :3], axis=0))[~flat].mean()))
        sigmas = _BLUR * self.voxel_mm / np.linalg.norm(axes_mm, axis=0)
        blurs = [_blur_matrix(*axis) for axis in zip(reference.shape, shape, sigmas, strict=True)]
        self._to_splines = [backend.upload(without_dust(spline_matrix(len(blur)) @ blur)) for blur in blurs]
        # Half a voxel of slack, so that small movements do not change which responses are used.
        self._reach = np.where(flat, 0.5, 0.5 - _RIM).tolist()

        taps = (band_pass() / np.abs(reference).max()).astype(np.complex64)
        blurred = along_axes(reference[None], [without_dust(blur) for blur in blurs])[0]
        places, strides, responses, gradients = _strong_responses(blurred, taps, flat)
        needed = np.zeros(blurred.size, bool)
        needed[places + strides * np.arange(-_RADIUS, _RADIUS + 1)[:, None]] = True
        # How the phase changes with each translation, and with each rotation.
        points = self._to_mm[:3, :3] @ np.unravel_index(places, shape) + self._to_mm[:3, 3:]
        per_mm = self._to_index[:3, :3].T @ gradients
        slopes = backend.upload(np.vstack([per_mm, np.cross(points, per_mm, axis=0)]), np.float32)
        xp = backend.xp
        self._terms = xp.concatenate([slopes[row:] * slopes[row] for row in range(6)] + [slopes, slopes[:1] * 0 + 1])
        self._needed = backend.upload(needed.reshape(shape))
        self._filter = [backend.upload(part, np.int32) for part in (places, strides)]
        self._filter += [backend.upload(np.stack([part.real, part.imag]), np.float32) for part in (responses, taps)]
        self.nbytes = sum(array.nbytes for array in (self._terms, self._needed, *self._filter, *self._to_splines))
        self.bytes_per_volume = 4 * (3 * reference.size + 3 * len(places))

    def splines(self, volumes: Array) -> Array:
        """The volumes at this scale, ready to be resampled."""
        return along_axes(volumes, self._to_splines)

    def equations(self, splines: Array, chosen: np.ndarray, poses: np.ndarray) -> tuple[np.ndarray, ...]:
        """For the chosen volumes at these poses: A and h of the normal equations A step = h, and the agreement.

        That is 1 where all phases equal the reference's, about 0.5 where they are unrelated, and 0 for a blank.
        """
        backend, count = self._backend, len(chosen)
        matrices = self._to_index @ poses @ self._to_mm
        options = {"fill": np.nan, "reach": self._reach, "where": self._needed}
        moved = sample(backend, splines, matrices, self._shape, order=3, sources=chosen, **options)
        responses = self._terms.shape[1]
        compared = backend.empty((count, 3, responses))
        if backend.is_gpu:
            kernels = backend.load(read_source(Path(__file__).with_name("phase.cu")), RADIUS=_RADIUS)
            arguments = moved, math.prod(self._shape), *self._filter, responses, compared
            kernels.launch("compare_phases", (blocks(responses, _THREADS), count), _THREADS, *arguments)
        else:
            from napari_medgpu.fmri.preprocessing.phase_cpu import compare_phases

            compare_phases(moved.reshape(count, -1), *self._filter, compared)
        sums = backend.download(compared.reshape(-1, responses) @ self._terms.T).astype(np.float64)
        by_certainty, by_difference, by_strength = sums.reshape(count, 3, -1).transpose(1, 0, 2)
        normal = np.empty((count, 6, 6))
        normal[:, _PAIRS[0], _PAIRS[1]] = normal[:, _PAIRS[1], _PAIRS[0]] = by_certainty[:, :21]
        return normal, by_difference[:, 21:27], by_certainty[:, 27] / np.maximum(by_strength[:, 27], 1e-300)


def _strong_responses(image: np.ndarray, taps: np.ndarray, flat: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each response that counts: its voxel, its filter's stride, its value, and its phase's (3, n) gradient."""
    strides = np.array([image.shape[1] * image.shape[2], image.shape[2], 1])
    filtered = np.flatnonzero(np.array(image.shape) > 2 * (_RADIUS + _RIM))
    responses = np.zeros((len(filtered), *image.shape), np.complex64)
    strength = np.zeros(responses.shape, np.float32)
    for response, energy, axis in zip(responses, strength, filtered, strict=True):
        lines, length = np.moveaxis(image, axis, 0), image.shape[axis] - 2 * _RADIUS
        for first, tap in enumerate(taps):
            np.moveaxis(response, axis, 0)[_RADIUS:-_RADIUS] += tap * lines[first : first + length]
        rims = np.where(flat, 0, _RIM) + _RADIUS * (np.arange(3) == axis)
        inner = tuple(slice(rim, n - rim) for rim, n in zip(rims, image.shape, strict=True))
        energy[inner] = np.abs(response[inner]) ** 2 + np.float32(1e-30)
    ranked = np.sort(strength[strength > 0])
    running = np.cumsum(ranked, dtype=np.float64)
    kept = np.flatnonzero(strength >= ranked[np.searchsorted(running, (1 - _WEIGHT_KEPT) * running[-1])])
    kept = kept[:: blocks(len(kept), _MOST_RESPONSES)]

    values = responses.ravel()
    here = values[kept]
    gradients = np.zeros((3, len(kept)), np.float32)
    for axis in np.flatnonzero(~flat):
        gradients[axis] = np.angle(
            values[kept + strides[axis]] * here.conj() + here * values[kept - strides[axis]].conj()
        )
    return kept % image.size, strides[filtered][kept // image.size], here, gradients
