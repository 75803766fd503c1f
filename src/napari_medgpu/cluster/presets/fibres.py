"""`cluster.directions`."""

import os
from pathlib import Path
from typing import Annotated

import numpy as np

from napari_medgpu.cluster.operator import kmeans
from napari_medgpu.cluster.options import AutoMask, Clusters, Features, Iterations, Restarts, Tolerance, Voxels
from napari_medgpu.cluster.presets.shared import centres_in
from napari_medgpu.compute import to_host
from napari_medgpu.core import kinds
from napari_medgpu.core.markers import (
    FromStep,
    Label,
)
from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Map, Record, Result, announce
from napari_medgpu.core.types import (
    Device,
    Images,
    Reporter,
    Seed,
)
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import as_stack
from napari_medgpu.io.results.folder import is_result, read_result


class _ImagesOrFit(kinds.ImageFiles):
    def reading(self, text: str) -> kinds.Reading | None:
        return "name" if is_result(Path(text)) else "image"


@operator("cluster.directions", command="cluster", method="directions", suffix="direction", revision=2)
def directions(
    data: Annotated[Features | Result, _ImagesOrFit(), FromStep("direction")],
    k: Annotated[Clusters, Label("Clusters", start=3)],
    *,
    mask: Voxels = None,
    auto_mask: AutoMask = True,
    position_weight: float = 0.0,
    max_iter: Iterations = 300,
    tol: Tolerance = None,
    restarts: Restarts = 1,
    seed: Seed = 0,
    device: Device = "auto",
    progress: Reporter = None,
) -> Result:
    """Group voxels by the direction of their fibres, as a fit gives it. Keep to an FA above about 0.25.

    Parameters
    ----------
    data
        The x, y and z of a vector in each voxel, as three frames or images, or a fit's result.
        Its length and sign play no part.
    position_weight
        A voxel's distance from a cluster is the squared sine of their angle, plus the square of this times the
        millimetres to its centroid. At 0.02, 25 mm count as much as 30 degrees.

    Returns
    -------
    Result
        The maps ``labels``, ``direction`` (the axis of each voxel's cluster) and ``angle`` (from that axis), and the
        table ``clusters`` with sizes, axes and ``mean_angle_deg``.

    Examples
    --------
    >>> vectors = np.array([[1, -1, 0, 0], [0, 0, 1, -1], [0, 0, 0, 0]]).reshape(3, 1, 1, 4)
    >>> directions(vectors, 2, device="cpu").tables["clusters"]["voxels"].tolist()
    [2, 2]
    """
    record = Record("cluster.directions")
    volume = _vectors(data)
    announce(progress, ["labels", "direction", "angle"], ["clusters"])
    fit = kmeans(
        volume,
        k,
        mask=mask,
        auto_mask=auto_mask,
        metric="axial",
        position_weight=position_weight,
        max_iter=max_iter,
        tol=tol,
        restarts=restarts,
        seed=seed,
        device=device,
        progress=progress,
    )
    record.warnings += fit.warnings
    table = fit.tables["clusters"].copy()
    inside = fit["labels"].data > 0
    own = fit["labels"].data[inside] - 1
    vectors = to_host(volume.gather(inside, np.float64))
    axes = centres_in(table).T.take(own, axis=1)
    across = np.linalg.norm(np.cross(vectors, axes, axis=0), axis=0)
    along = np.einsum("iv,iv->v", vectors, axes)
    angles = np.degrees(np.arctan2(across, abs(along)))
    table.insert(3, "mean_angle_deg", np.bincount(own, angles, len(table)) / table["voxels"])
    maps = [
        fit.maps["labels"],
        Map(volume.scatter(axes.astype(np.float32), inside, "direction"), "direction", "The axis of the cluster"),
        Map(volume.scatter(angles.astype(np.float32), inside, "angle"), "scalar", "The angle from that axis", "deg"),
    ]
    tables = {"clusters": table}
    return record.result(volume, maps, tables=tables, device=fit.device, summary=fit.summary, mask=inside)


def _vectors(data: Images | Result) -> Volume:
    only = data[0] if isinstance(data, list | tuple) and len(data) == 1 else data
    if isinstance(only, str | os.PathLike) and is_result(Path(only)):
        data = read_result(Path(only))
    if isinstance(data, Result):
        found = [item.volume for item in data.maps.values() if item.kind == "direction"]
        if not found:
            raise MedGPUError(f"The result of {data.operator} has no map of directions. Fit a model that has an axis.")
        return found[0].with_data(found[0].data, name=data.source)
    volume = as_stack(data, "data")
    if volume.n_frames != 3:
        problem = f"{volume.name} has {volume.n_frames} frame(s), but directions need three: x, y and z"
        raise MedGPUError(f"{problem}. Give the direction map of a diffusion fit.")
    return volume
