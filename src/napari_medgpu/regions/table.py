"""The tidy table of measures: a row for each image, frame and region."""

import numpy as np

from napari_medgpu.core.known import Known
from napari_medgpu.core.volume import Volume
from napari_medgpu.regions.coverage import is_series
from napari_medgpu.regions.placing import Placed
from napari_medgpu.regions.statistics import Statistics

REGIONS = "regions"
"""The table's name."""
UNKNOWN = "n/a"
OK = "ok"

_STATUSES = np.array([OK, "no data", "between voxels", "outside the image"], object)


def columns_of(volume: Volume, name: str, frames: range, regions: Placed, found: Statistics) -> dict[str, np.ndarray]:
    """The rows of these frames of one image."""
    shape = found.mean.shape
    members = volume.known.members if len(volume.known.members) == volume.n_frames else [volume.known] * volume.n_frames
    numbers = np.array(frames)
    seconds = numbers * (volume.tr if volume.tr and is_series(volume) and not volume.gradients else np.nan)
    cause = np.where(regions.sizes > 0, 1, np.where(regions.in_view > 0, 2, 3))
    columns = {
        "image": np.array(name, object),
        "subject": np.array([_subject(members[frame]) for frame in frames], object)[:, None],
        "frame": numbers[:, None],
        "time_s": seconds[:, None],
        "label": regions.labels,
        "name": np.array(regions.names, object),
        "volume_mm3": regions.volumes_mm3,
        "voxels": found.voxels,
        "coverage": regions.in_view * found.voxels / np.maximum(regions.sizes, 1),
        "mean": found.mean,
        "median": found.median,
        "sd": found.sd,
        "status": _STATUSES[np.where(found.voxels > 0, 0, cause)],
        "quantity": np.array([members[frame].quantity or UNKNOWN for frame in frames], object)[:, None],
    }
    return {heading: np.broadcast_to(column, shape).ravel() for heading, column in columns.items()}


def _subject(known: Known) -> str:
    return f"sub-{known.entities['sub']}" if "sub" in known.entities else UNKNOWN
