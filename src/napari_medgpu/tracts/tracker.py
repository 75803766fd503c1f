"""Tracking again and again in one source, as when a seed follows the mouse."""

import threading
from typing import Any

from napari_medgpu import compute
from napari_medgpu.core.operator import declaration_of
from napari_medgpu.core.result import Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.tracts.following.field import Field
from napari_medgpu.tracts.operator import track
from napari_medgpu.tracts.sources import Method, source_of


class Tracker:
    """A source that is read, checked and put on the device once. Any thread may use it.

    Parameters
    ----------
    source, method, device
        As for `track`.

    Examples
    --------
    >>> import numpy as np
    >>> tracker = Tracker(np.full((3, 12, 12, 12), -0.5), device="cpu")
    >>> [len(tracker.track((x, 6, 6, 1), select=50).outputs["tracks"]) for x in (5, 6)]
    [50, 50]
    """

    def __init__(self, source: Any, *, method: Method = "auto", device: str = "auto") -> None:
        self.method = declaration_of(track).options["method"].checked(method)
        fibres = source_of(source, method)
        with compute.on(device) as backend:
            self._field = Field(backend, fibres)
        self._lock = threading.Lock()

    @property
    def image(self) -> Volume:
        """The source's image, on whose grid the densities lie."""
        return self._field.source.image

    def track(self, seeds: Any = None, **options: Any) -> Result:
        """What `track` gives for this source. It takes the same options, but for the method and the device."""
        with self._lock:
            return track(self._field, seeds, method=self.method, device=self._field.device, **options)
