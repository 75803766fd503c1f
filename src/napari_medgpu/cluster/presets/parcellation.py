"""`cluster.parcels`."""

import math
from typing import Annotated, Any

import numpy as np

from napari_medgpu import compute
from napari_medgpu.cluster.coverage import voxels_to_cluster
from napari_medgpu.cluster.operator import kmeans
from napari_medgpu.cluster.options import (
    AutoMask,
    Clusters,
    Features,
    Iterations,
    Restarts,
    Tolerance,
    Voxels,
)
from napari_medgpu.cluster.outcome import cluster_table
from napari_medgpu.cluster.presets.connecting import connect
from napari_medgpu.cluster.presets.runs import detrended, head_of, may_drift
from napari_medgpu.cluster.presets.shared import STEPS, means_by_label, share_of_border, stage
from napari_medgpu.cluster.voxels import positions_mm
from napari_medgpu.compute import Progress
from napari_medgpu.core import phantom
from napari_medgpu.core.markers import (
    Label,
    Rare,
)
from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Map, Record, Result, announce
from napari_medgpu.core.types import (
    Device,
    Reporter,
    Seed,
)
from napari_medgpu.core.volume import Volume
from napari_medgpu.io import as_stack

_COMPACTNESS = 0.7  # the default position weight, times the width of a parcel


_DRIFTS = {None: "to suit the run", True: "ignore it", False: "keep it"}


def _rehearsals() -> list[dict[str, Any]]:
    return [{"data": phantom.head(40, tr=2), "k": 16}]


@operator("cluster.parcels", command="cluster", method="parcels", suffix="bold", revision=2, rehearsals=_rehearsals)
def parcels(
    data: Features,
    k: Annotated[Clusters, Label("Parcels", step=10, start=100)],
    *,
    mask: Voxels = None,
    auto_mask: AutoMask = True,
    position_weight: Annotated[float | None, Label(empty="automatic")] = None,
    connected: bool = False,
    detrend: Annotated[bool | None, Rare, Label("Drift", _DRIFTS)] = None,
    max_iter: Iterations = 300,
    tol: Tolerance = None,
    restarts: Restarts = 1,
    seed: Seed = 0,
    device: Device = "auto",
    progress: Reporter = None,
) -> Result:
    """Divide a run that was corrected for motion into parcels of nearby voxels whose time courses correlate.

    Parameters
    ----------
    position_weight
        A voxel's distance from a parcel is 1 - r, plus the square of this times the millimetres to its centroid.
        By default it is 0.7 over the width of an average parcel. With 0, parcels are networks.
    connected
        Make each parcel one piece: its smaller pieces join the touching parcel that they correlate with best.
    detrend
        Compare the time courses without their cubic trends. By default this is done for an fMRI run that has not been
        detrended, and not for a short series or one that a contrast agent changes. The tables keep the trends.

    Returns
    -------
    Result
        The map ``labels``, the table ``clusters`` with sizes, centroids and means, and the table ``time_courses`` with
        a row for each frame and a column for each parcel, in the data's own units.

    Examples
    --------
    >>> run = np.array([[1, 3, 9, 7], [2, 4, 5, 3], [6, 8, 4, 2]]).reshape(3, 1, 1, 4)
    >>> sorted(parcels(run, 2, device="cpu").tables["time_courses"].iloc[0, 1:].tolist())
    [2.0, 8.0]
    """
    import pandas

    record = Record("cluster.parcels")
    volume = as_stack(data, "data")
    volume.require_frames(3, "a parcellation", "Give a run of time points, or use tissues.")
    announce(progress, ["labels"], ["clusters", "time_courses"])
    inside = voxels_to_cluster(volume, mask, auto_mask, record)
    if auto_mask and mask is None and (head := head_of(volume)) is not None:
        inside = head if inside is None else head & inside
    detrend = may_drift(volume) if detrend is None else detrend
    if detrend:
        volume.require_frames(6, "removing a cubic trend", "Do not detrend it.")
    if position_weight is None:
        position_weight = _COMPACTNESS / _parcel_width_mm(volume, inside, k)
    counter = Progress(progress, STEPS)
    compared = volume
    if detrend:
        with compute.on(device) as backend:
            compared = detrended(backend, volume, inside, counter)
    fit = kmeans(
        compared,
        k,
        mask=inside,
        auto_mask=False,
        metric="correlation",
        position_weight=position_weight,
        max_iter=max_iter,
        tol=tol,
        restarts=restarts,
        seed=seed,
        device=device,
        progress=stage(counter, STEPS * 9 // 10),
    )
    del compared
    record.warnings += fit.warnings
    labels = fit["labels"].data
    summary = {"iterations": fit.summary["iterations"]}
    if inside is None and share_of_border(labels > 0) > 0.5:
        record.warn("No mask was given and no air was left out, so any that there is gets parcels. Give a brain mask.")
    with compute.on(device) as backend:
        sizes, means = means_by_label(backend, volume, labels, k, counter)
        if connected:
            before = labels
            labels = connect(backend, volume, labels, means, counter)
            summary["moved_voxels"] = int(np.count_nonzero((labels != before) & (labels > 0)))
            if lost := np.count_nonzero(before) - np.count_nonzero(labels):
                record.warn(f"{lost:,} voxels lie in islands that touch no parcel, and have the label 0.")
            sizes, means = means_by_label(backend, volume, labels, k, counter)
    counter.finish()

    voxels = np.flatnonzero(labels)
    centroids = {
        name: np.bincount(labels.ravel()[voxels] - 1, along, k) / np.where(sizes, sizes, np.nan)
        for name, along in zip(("x_mm", "y_mm", "z_mm"), positions_mm(volume, voxels), strict=True)
    }
    courses = pandas.DataFrame(means.T, columns=[f"parcel_{label}" for label in range(1, k + 1)])
    courses.insert(0, "frame", range(volume.n_frames))
    if volume.tr is not None:
        courses.insert(1, "time_s", (volume.start_time or 0) + volume.tr * np.arange(volume.n_frames))
    return record.result(
        volume,
        [
            Map(
                volume.map_of(labels, "labels").knowing(covered=labels > 0),
                "labels",
                "The parcel of each voxel",
                primary=True,
            )
        ],
        tables={"clusters": cluster_table(volume, sizes, means, names=None, **centroids), "time_courses": courses},
        device=backend.description,
        settings={"detrend": detrend, "position_weight": float(position_weight)},
        summary={"voxels": len(voxels)} | summary,
        mask=labels > 0,
    )


def _parcel_width_mm(volume: Volume, inside: np.ndarray | None, k: int) -> float:
    """The side of a cube, or in a single slice of a square, that holds a k-th of the voxels with signal."""
    if inside is None:
        frames = (compute.to_host(volume.data[at]) for at in (0, volume.n_frames // 2, -1))
        inside = np.logical_or.reduce([np.isfinite(frame) & (frame != 0) for frame in frames])
    if np.count_nonzero(inside) < 2:
        inside = np.ones(volume.grid_shape, bool)
    spread = [np.ptp(indices) > 0 for indices in np.nonzero(inside)]
    size = np.count_nonzero(inside) * math.prod(volume.spacing_mm[spread]) / k
    return float(size ** (1 / max(1, sum(spread))))
