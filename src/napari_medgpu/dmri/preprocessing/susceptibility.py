"""The susceptibility field, which `register.unwarp` measures on the scan's first reference volume."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress, to_host
from napari_medgpu.core.result import Record
from napari_medgpu.core.volume import Volume
from napari_medgpu.dmri.preprocessing.motion.warps import Distortion
from napari_medgpu.filters.values import LARGEST_VALUE
from napari_medgpu.register.distortion.correction import Correction
from napari_medgpu.register.distortion.encoding import Encoding


class Field(NamedTuple):
    hz: np.ndarray
    encoding: Encoding
    settings: dict[str, Any]
    summary: dict[str, Any]

    def distortion(self, backend: Backend) -> Distortion:
        xp = backend.xp
        axis = self.encoding.axis
        shifts = np.moveaxis(self.hz * self.encoding.voxels_per_hz, axis, 0)
        correction = Correction(backend, backend.upload(shifts, np.float32))

        def with_stretch(own: Array) -> Array:
            both = xp.stack([own, 1 + xp.gradient(own, axis=0)])
            return xp.ascontiguousarray(xp.moveaxis(both, 1, 1 + axis), np.float32)

        return Distortion(with_stretch(correction.shifts), with_stretch(correction.inverse_shifts()))


def measure_field(scan: Volume, reference: int, record: Record, progress: Progress, **options: Any) -> Field:
    """`options` are those of `unwarp`. The field is that of the head as it lay in the volume `reference`."""
    from napari_medgpu.register.distortion.operator import unwarp

    values = to_host(scan.data[reference])
    values = np.where(abs(values) < LARGEST_VALUE, values, 0)
    image = replace(scan, data=values, gradients=None, notes=())
    found = unwarp(image, **options, progress=lambda *_: progress.advance(0))
    record.warnings += found.warnings
    record.inputs += found.inputs
    settings = {name: found.settings[name] for name in ("phase_direction", "readout_time")}
    summary = {"largest_distortion_mm": found.summary["largest_shift_mm"]}
    return Field(found["field"].data, Encoding(*settings.values()), settings, summary)
