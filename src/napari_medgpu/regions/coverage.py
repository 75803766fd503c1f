"""Where an image has data: by its record, or else by its zeros (docs/methods/regions.md)."""

import numpy as np

from napari_medgpu.compute import to_host
from napari_medgpu.core.volume import Volume
from napari_medgpu.filters.zeros import coverage_by_zeros
from napari_medgpu.io.inputs import members_of


def is_series(volume: Volume) -> bool:
    """Whether the frames are of one scan, and not a stack of maps. Tools give a stack a TR of 1 s."""
    if volume.ndim < 4 or volume.known.members:
        return False
    return bool(volume.known.frames or volume.gradients or volume.tr not in (None, 1.0))


class Coverage:
    """Which of an image's voxels `places` have data, other than by being NaN."""

    def __init__(self, volume: Volume, places: np.ndarray, mask: np.ndarray | None, *, takes_all: bool) -> None:
        self._volume = volume
        self._places = places
        self._members = members_of(volume, volume) if volume.known.members and not takes_all else []
        self._judged: tuple[np.ndarray, np.ndarray] | None = None
        self._is_settled = takes_all
        self.has_guessed = False
        """Whether any zeros were taken to lie outside the image's mask."""
        self.possible = np.ones(len(places), bool) if mask is None else mask.ravel()[places]
        """The voxels that any frame may cover."""
        if takes_all or self._members:
            return
        if (covered := volume.covered) is not None:
            self.possible &= covered.ravel()[places]
            self._is_settled = True
        elif is_series(volume):
            empty = self._always_zero()
            self.possible[empty] = False
            self.has_guessed = len(empty) > 0
            self._is_settled = True

    def lacking(self, frame: int, values: np.ndarray, places: np.ndarray) -> np.ndarray | None:
        """Which of a frame's `values` at `places` are no data, beyond those that are not `possible`."""
        if self._is_settled:
            return None
        if self._members and (covered := self._members[frame].covered) is not None:
            return np.asarray(~covered.ravel()[places])
        if values.all():
            return None
        volume = self._volume
        whole = to_host(volume.data[frame] if volume.ndim == 4 else volume.data)
        zeros = whole == 0
        judged = self._judged
        if judged is None or not np.array_equal(zeros, judged[0]):
            covered = coverage_by_zeros(whole.reshape((1, *whole.shape)[-3:]), volume.name)
            judged = self._judged = zeros, ~covered.ravel()[places] & (values == 0)
        if judged[1].any():
            self.has_guessed = True
        return judged[1]

    def _always_zero(self) -> np.ndarray:
        """As indices of `places`."""
        empty = np.flatnonzero(self.possible)
        for frame in range(self._volume.n_frames):
            if not len(empty):
                break
            empty = empty[to_host(self._volume.data[frame]).ravel()[self._places[empty]] == 0]
        return empty
