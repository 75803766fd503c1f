"""A GPU's copies to the host wait for no kernel, which the emulated device cannot show."""

from types import SimpleNamespace

import numpy as np

from napari_medgpu.compute import Backend, Progress
from napari_medgpu.dmri.preprocessing.frames import Frames


class LateBackend(Backend):
    """Makes a contiguous copy only when it is waited for."""

    def __init__(self):
        super().__init__()
        self.budget = 1
        self.xp = SimpleNamespace(ascontiguousarray=self._launch)
        self._pending = []

    def _launch(self, values):
        self._pending.append((np.zeros(values.shape), values))
        return self._pending[-1][0]

    def synchronise(self):
        while self._pending:
            np.copyto(*self._pending.pop())


def test_a_strided_array_is_complete_before_it_is_copied_to_the_host():
    values = np.arange(16.0).reshape(2, 2, 2, 2).T
    frames = Frames(LateBackend(), values.shape, Progress(None, 1))
    target = frames.empty()
    frames.write(values, target)
    np.testing.assert_array_equal(target, values)
