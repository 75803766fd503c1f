"""Frames with no order, such as diffusion directions or echoes, are filtered as their principal components."""

import math
from dataclasses import dataclass

import numpy as np

from napari_medgpu.compute import Array, is_cupy
from napari_medgpu.denoise.method import Task
from napari_medgpu.denoise.pointwise import pointwise
from napari_medgpu.denoise.scales import SCALES, gaussian_taps, variance_after

_LEAST_CHANNELS = 8  # for the median component to be taken for noise
_QUIET_COMPONENTS = 5
_FAINT = 10.0  # times the power of the noise
_GENTLER = 0.28
"""Smoothing flattens the faintest signal most, which in a diffusion scan is the anisotropy. Such components are
filtered with this much less strength."""
_STANDS_OUT = 3.0
"""In a component that looks like noise alone, what stands this far above the noise that the filter leaves is halved.
Less is dropped, and more, such as a small lesion unlike any other tissue, is kept."""


@dataclass(frozen=True, eq=False)
class Components:
    rows: np.ndarray
    """Orthonormal, the strongest first."""
    means: np.ndarray
    strengths: np.ndarray
    n_signal: int
    """The rest vary no more than noise alone would."""
    live: np.ndarray
    """Which channels have any usable voxel."""
    rank: int

    @property
    def quiet_rows(self) -> np.ndarray:
        """A few components that hold little but noise. The very weakest would understate it."""
        return self.rows[self.rank // 2 : max(1, self.rank)][:_QUIET_COMPONENTS] * self.live

    def noisy_part(self, values: np.ndarray) -> np.ndarray:
        """The quiet components of `values`."""
        quiet = self.quiet_rows[:, self.live].astype(np.float32)
        return np.tensordot(quiet, values if self.live.all() else values[self.live], 1)


def find_components(values: np.ndarray) -> Components:
    """From a `Sample`'s values."""
    count = len(values)
    voxels = values.reshape(len(values), -1)
    missing = np.isnan(voxels)
    live = ~missing.all(axis=1) | missing.all()
    if missing.any():
        voxels = np.nan_to_num(voxels[:, ~missing[live].any(axis=0)], copy=False)
    if voxels.shape[1] < 2:
        return Components(np.eye(count), np.zeros(count), np.ones(count), count, live, count)
    gram = np.zeros((count, count))
    mean = voxels.mean(axis=1, dtype=float)
    for part in np.array_split(voxels, 1 + voxels.size // 500_000, axis=1):
        centred = part - mean[:, None]
        gram += centred @ centred.T
    powers, columns = np.linalg.eigh(gram)
    rows, rank = columns.T[::-1], int(np.count_nonzero(powers > 1e-14 * powers[-1]))  # less for repeated channels
    if rank < _LEAST_CHANNELS or voxels.shape[1] < 4 * count:
        return Components(rows, rows @ mean, np.ones(count), count, live, rank)
    # The largest power that noise alone reaches, by the Marchenko-Pastur law.
    ratios = powers[::-1] / np.median(powers[-rank:])
    edge = 1.02 * (1 + math.sqrt(count / voxels.shape[1])) ** 2
    faintness = np.clip(10 * (ratios - edge), 0, 1) * _FAINT / np.maximum(ratios, _FAINT)
    return Components(rows, rows @ mean, 1 - _GENTLER * faintness, int(np.count_nonzero(ratios > edge)), live, rank)


class Rotation:
    """Between channels and components, on a device. Each method fills and returns `out`."""

    def __init__(self, task: Task, components: Components, levels: np.ndarray | None) -> None:
        """`components` are those of the channels divided by their noise's `levels`."""
        self._xp = task.backend.xp
        self._n_signal = components.n_signal
        rows = components.rows
        strengths = components.strengths[:, None]
        levels = np.ones(len(rows)) if levels is None else levels
        # Scaling a component up has the effect of a lower strength.
        forward = rows / strengths / levels
        back = (rows * strengths * levels).T
        matrices = forward, (rows / levels) ** 2, back, components.means[self._n_signal :, None, None, None]
        self._forward, self._squares, self._back, self._means = (task.backend.upload(m, np.float32) for m in matrices)
        left = math.prod(map(variance_after, gaussian_taps(SCALES[-1], task.rates), task.correlation))
        self._threshold = _STANDS_OUT * task.sigma * math.sqrt(left + 0.002)  # edges that noise feigns leave a little

    def components(self, channels: Array, out: Array) -> Array:
        return self._product(self._forward, channels, out)

    def variance(self, of_channels: Array, out: Array) -> Array:
        return self._product(self._squares, of_channels, out)

    def channels(self, filtered: Array, variance: Array | None, spare: Array, out: Array) -> Array:
        """`filtered` is overwritten. `variance` and `spare` have its shape."""
        weak = slice(self._n_signal, None)
        pointwise(self._shrink, filtered[weak], self._means, None if variance is None else variance[weak], spare[weak])
        return self._product(self._back, filtered, out)

    def _shrink(self, weak: Array, means: Array, variance: Array | None, factor: Array) -> None:
        xp = self._xp
        weak -= means
        xp.clip(weak, -1e6 * self._threshold, 1e6 * self._threshold, out=factor)
        factor /= max(self._threshold, 1e-30)
        factor *= factor
        if variance is not None:
            factor /= variance
        factor += 1
        weak -= xp.divide(weak, factor, out=factor)
        weak += means

    def _product(self, matrix: Array, fields: Array, out: Array) -> Array:
        # NumPy's `dot` cannot fill some columns of an array.
        product = self._xp.dot if is_cupy(out) else np.matmul
        columns = fields.reshape(len(fields), -1)
        pointwise(lambda part, into: product(matrix, part, out=into), columns, out.reshape(len(out), -1), whole_axes=1)
        return out
