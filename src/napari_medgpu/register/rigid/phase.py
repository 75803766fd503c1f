"""The reference at one scale, and the equations that differences in local phase give for a small movement.

Each of the three quadrature filters is a Gaussian times a one-sided band-pass along one axis. The Gaussian is round in
mm, so it does not matter that it is applied before the volume is turned: once, and not in every iteration.
"""

from functools import cache

import numpy as np

from napari_medgpu.compute import Backend, blocks
from napari_medgpu.filters.affine import spline_matrix, without_tiny_weights
from napari_medgpu.filters.separable import Separable, along_axes
from napari_medgpu.register.rigid.poses import index_to_mm

MOST_ITERATIONS = 12
"""At each scale."""
LONGEST_STEP = 1.5
"""In voxels of the scale."""
DAMPING = 1e-4
"""Keeps still what the image says nothing about, such as the turning of a ball."""
RADIUS = 3  # of the band-pass, in voxels
_CENTRE_FREQUENCY = np.pi / 3
_OCTAVES = 2.0
_BLUR = 0.65  # the Gaussian's standard deviation, in voxels of the mean size
_RIM = 1  # the voxels at each face that the blur has made unreliable
_WEIGHT_KEPT = 0.99  # the responses that make up the rest are mostly in air, and most of the work
_MOST_RESPONSES = 1 << 18
_FEWEST_RESPONSES = 1000
_TAINT = 0.02  # the share of a blurred voxel that may come from beyond a mask's edge


@cache
def band_pass() -> np.ndarray:
    """Complex taps whose response is nearest to a log-normal for positive frequencies and to 0 for negative ones."""
    frequency = np.pi * (np.arange(-256, 256) + 0.5) / 256
    ideal = (frequency > 0) * np.exp(-4 * np.log(np.abs(frequency) / _CENTRE_FREQUENCY) ** 2 / _OCTAVES**2 / np.log(2))
    weight = np.abs(frequency) ** -0.5  # images have most of their energy at low frequencies
    # Each wave is taken less the middle tap's, which leaves no response at all to a constant.
    waves = np.exp(1j * np.outer(frequency, np.arange(-RADIUS, RADIUS + 1))) - 1
    taps = np.linalg.lstsq(waves * weight[:, None], ideal * weight, rcond=None)[0]
    taps[RADIUS] -= taps.sum()
    return taps


def _blur_matrix(length: int, new_length: int, sigma: float) -> np.ndarray:
    """Blurs an axis and samples it anew. As a cosine series, it is a true Gaussian even where `sigma` is small."""
    frequency = np.pi * np.arange(length) / length
    gain = np.exp(-0.5 * (sigma * frequency) ** 2) * np.where(frequency > 0, 2, 1) / length
    old = np.arange(length) + 0.5
    new = (np.arange(new_length) + 0.5) * length / new_length
    return (np.cos(np.outer(new, frequency)) * gain) @ np.cos(np.outer(frequency, old))


class Scale:
    """The strong filter responses of a reference, on a grid of `shape` that spans the same field of view.

    `flat` marks an axis that is too short to see movement along it. The six columns of `freedom` are the movements that
    a step is made of, and a volume is done after a step shorter than `tolerance` voxels. Responses that reach the
    `cleared` voxels are left out, where enough others remain.
    """

    def __init__(
        self,
        backend: Backend,
        reference: np.ndarray,
        axes_mm: np.ndarray,
        shape: tuple[int, ...],
        flat: np.ndarray,
        freedom: np.ndarray,
        tolerance: float,
        cleared: np.ndarray | None = None,
    ) -> None:
        self.shape = shape
        self.freedom = freedom
        self.tolerance = tolerance
        self.to_mm = index_to_mm(axes_mm * np.divide(reference.shape, shape), shape)
        self.to_index = np.linalg.inv(self.to_mm)
        self.voxel_mm = float(np.exp(np.log(np.linalg.norm(self.to_mm[:3, :3], axis=0))[~flat].mean()))
        sigmas = _BLUR * self.voxel_mm / np.linalg.norm(axes_mm, axis=0)
        blurs = [_blur_matrix(*axis) for axis in zip(reference.shape, shape, sigmas, strict=True)]
        self.splines = Separable(backend, [without_tiny_weights(spline_matrix(len(blur)) @ blur) for blur in blurs])
        """Brings volumes to this scale, ready to be resampled."""
        # Half a voxel of slack, so that small movements do not change which responses are used.
        self.reach = np.where(flat, 0.5, 0.5 - _RIM).tolist()

        taps = (band_pass() / np.abs(reference).max()).astype(np.complex64)
        blurred = along_axes(reference[None], [without_tiny_weights(blur) for blur in blurs])[0]
        tainted = None
        if cleared is not None:
            tainted = (
                along_axes(cleared[None].astype(np.float32), [without_tiny_weights(blur) for blur in blurs])[0] > _TAINT
            )
        places, strides, responses, gradients = _strong_responses(blurred, taps, flat, tainted)
        needed = np.zeros(blurred.size, bool)
        needed[places + strides * np.arange(-RADIUS, RADIUS + 1)[:, None]] = True
        # How the phase changes with each translation and each rotation, and so with each freedom.
        points = self.to_mm[:3, :3] @ np.unravel_index(places, shape) + self.to_mm[:3, 3:]
        per_mm = self.to_index[:3, :3].T @ gradients
        self.slopes = backend.upload(freedom.T @ np.vstack([per_mm, np.cross(points, per_mm, axis=0)]), np.float32)
        self.needed = backend.upload(needed.reshape(shape))
        self.filter = [backend.upload(part, np.int32) for part in (places, strides)]
        self.filter += [backend.upload(np.stack([part.real, part.imag]), np.float32) for part in (responses, taps)]
        self.nbytes = sum(array.nbytes for array in (self.slopes, self.needed, *self.filter, self.splines))
        self.bytes_per_volume = 4 * (3 * reference.size + 3 * len(places))


def _strong_responses(
    image: np.ndarray, taps: np.ndarray, flat: np.ndarray, tainted: np.ndarray | None
) -> tuple[np.ndarray, ...]:
    """For each response that counts: its voxel, its filter's stride, its value, and its phase's (3, n) gradient."""
    strides = np.array([image.shape[1] * image.shape[2], image.shape[2], 1])
    filtered = np.flatnonzero(np.array(image.shape) > 2 * (RADIUS + _RIM))
    responses = np.zeros((len(filtered), *image.shape), np.complex64)
    strength = np.zeros(responses.shape, np.float32)
    for response, energy, axis in zip(responses, strength, filtered, strict=True):
        lines = np.moveaxis(image, axis, 0)
        length = image.shape[axis] - 2 * RADIUS
        for first, tap in enumerate(taps):
            np.moveaxis(response, axis, 0)[RADIUS:-RADIUS] += tap * lines[first : first + length]
        rims = np.where(flat, 0, _RIM) + RADIUS * (np.arange(3) == axis)
        inner = tuple(slice(rim, n - rim) for rim, n in zip(rims, image.shape, strict=True))
        energy[inner] = np.abs(response[inner]) ** 2 + np.float32(1e-30)
    if tainted is not None:
        from scipy import ndimage

        clean = strength * [~ndimage.maximum_filter1d(tainted, 2 * RADIUS + 1, axis) for axis in filtered]
        strength = clean if np.count_nonzero(clean) >= _FEWEST_RESPONSES else strength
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
