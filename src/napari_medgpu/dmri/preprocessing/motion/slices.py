"""The scan's predictions at full resolution: they replace its dropped slices, and fill in what a volume did not see."""

import numpy as np

from napari_medgpu.compute import Array
from napari_medgpu.dmri.preprocessing.frames import Frames
from napari_medgpu.dmri.preprocessing.motion import warps as warping
from napari_medgpu.dmri.preprocessing.motion.dropouts import Dropouts, find_dropouts
from napari_medgpu.dmri.preprocessing.motion.prediction import Predictor
from napari_medgpu.dmri.preprocessing.motion.warps import Warps

REACH = 0.5
"""A voxel sees this far beyond its centre."""

_FILLING_ROUNDS = 2
_BYTES_PER_VALUE = 28


def correct(frames: Frames, warps: Warps, acquired: Array, target: Array) -> None:
    """Resample the scan into `target`, with NaN where a volume saw nothing."""

    def resample(part: slice) -> None:
        frames.write(warps.corrected(frames.backend.upload(acquired[part]), part, reach=REACH), target[part])

    frames.by_volumes(resample, warping.BYTES_PER_VALUE)


def fill(
    frames: Frames, corrected: Array, predictor: Predictor, prediction: np.ndarray, *, predict: bool
) -> np.ndarray:
    """Replace the NaN in a corrected scan by predictions, or with `predict` every value.

    Returns the share of the volumes that saw each voxel.
    """
    backend = frames.backend
    xp = backend.xp
    matrix = backend.upload(prediction, np.float32)
    means = backend.upload(predictor.by_means(), np.float32)
    shares = backend.upload(predictor.by_means() * predictor.scales / predictor.scales[:, None], np.float32)
    seen = np.empty(frames.shape[1:], np.float32)

    def work(part: slice) -> None:
        slab = backend.upload(corrected[:, part])
        values = slab.reshape(len(slab), -1)
        is_seen = values == values
        seen[part] = backend.download(is_seen.mean(axis=0, dtype=np.float32)).reshape(slab.shape[1:])
        if seen[part].min() < 1:
            values = xp.where(is_seen, values, np.float32(0))
            start = means @ values / xp.maximum(shares @ is_seen.astype(np.float32), np.float32(1e-3))
            values = xp.where(is_seen, values, start)
            for _ in range(_FILLING_ROUNDS):  # half steps, since the missing values predict one another
                values = xp.where(is_seen, values, (values + matrix @ values) / 2)
        frames.write((matrix @ values if predict else values).reshape(slab.shape), corrected[:, part])

    frames.by_slices(work, _BYTES_PER_VALUE)
    return seen


class SliceRepair:
    """Replaces dropped slices in `acquired` itself. A slice that later proves sound is put back."""

    def __init__(self, frames: Frames, acquired: Array, brain: Array, axis: int, groups: np.ndarray) -> None:
        """`axis`, of (z, y, x), is the one along which the slices are stacked."""
        self._frames = frames
        self._acquired = acquired
        self._brain = brain
        self._axis = axis
        self._groups = groups
        self._originals: dict[tuple[int, int], Array] = {}

    def __call__(self, warps: Warps, predictor: Predictor, prediction: np.ndarray, spare: Array) -> Dropouts:
        """`spare` is overwritten."""
        frames = self._frames
        backend = frames.backend
        xp = backend.xp
        correct(frames, warps, self._acquired, spare)
        fill(frames, spare, predictor, prediction, predict=True)
        self.restore()
        sums = np.empty((3, frames.shape[0], frames.shape[1 + self._axis]))
        within = tuple(axis for axis in (1, 2, 3) if axis != 1 + self._axis)

        def compare(part: slice) -> None:
            predicted = warps.as_acquired(backend.upload(spare[part]), part, reach=REACH)
            frames.write(predicted, spare[part])
            is_counted = warps.mask_as_acquired(self._brain, part) & (predicted == predicted)
            for row, values in zip(sums, (backend.upload(self._acquired[part]), predicted, np.float32(1)), strict=True):
                row[part] = backend.download(xp.where(is_counted, values, np.float32(0)).sum(axis=within))

        frames.by_volumes(compare, warping.BYTES_PER_VALUE + 8)
        dropouts = find_dropouts(sums[0], sums[1], sums[2], predictor.bands, self._groups)
        for volume, number in np.argwhere(dropouts.found).tolist():
            index = self._index(volume, number)
            original = self._originals[volume, number] = backend.upload(self._acquired[index]).copy()
            predicted = backend.upload(spare[index])
            frames.write(xp.where(predicted == predicted, xp.maximum(predicted, 0), original), self._acquired[index])
        return dropouts

    def restore(self) -> None:
        """Put back the slices as they were measured."""
        for place, original in self._originals.items():
            self._frames.write(original, self._acquired[self._index(*place)])
        self._originals.clear()

    def _index(self, volume: int, number: int) -> tuple[int | slice, ...]:
        return volume, *[slice(None)] * self._axis, number
