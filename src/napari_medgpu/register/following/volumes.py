"""Each label's volume over time, and its ejection fraction."""

from typing import TYPE_CHECKING

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.core.volume import Volume

if TYPE_CHECKING:
    from pandas import DataFrame

_MM3_PER_ML = 1000


def count_voxels(backend: Backend, labels: Array, values: Array) -> np.ndarray:
    """How many voxels have each of the sorted `values`, which are all the labels but 0. Both are on the device."""
    marked = labels[labels != 0]
    if not marked.size:
        return np.zeros(len(values), np.int64)
    return backend.download(backend.xp.bincount(backend.xp.searchsorted(values, marked), minlength=len(values)))


def volume_table(series: Volume, values: np.ndarray, voxels: np.ndarray) -> "DataFrame":
    """A row for each frame and label, from (frames, labels) counts."""
    from pandas import DataFrame

    frames = np.repeat(np.arange(len(voxels)), len(values))
    times = {} if series.tr is None else {"time_s": (frames * series.tr).round(6)}
    volume_mm3 = voxels.ravel() * series.voxel_mm3
    sizes = {"voxels": voxels.ravel(), "volume_mm3": volume_mm3, "volume_ml": volume_mm3 / _MM3_PER_ML}
    return DataFrame({"frame": frames, **times, "label": np.tile(values, len(voxels)), **sizes})


def ejection_table(series: Volume, values: np.ndarray, voxels: np.ndarray) -> "DataFrame":
    """A row for each label. Its end of diastole is the frame in which it is largest, and of systole, smallest."""
    from pandas import DataFrame

    largest = voxels.max(axis=0) * series.voxel_mm3 / _MM3_PER_ML
    smallest = voxels.min(axis=0) * series.voxel_mm3 / _MM3_PER_ML
    columns = {
        "label": values,
        "end_diastolic_frame": voxels.argmax(axis=0),
        "end_systolic_frame": voxels.argmin(axis=0),
        "end_diastolic_ml": largest,
        "end_systolic_ml": smallest,
        "stroke_volume_ml": largest - smallest,
        "ejection_fraction_percent": 100 * (1 - smallest / largest),
    }
    return DataFrame(columns)
