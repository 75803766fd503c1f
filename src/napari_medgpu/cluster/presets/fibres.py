"""`cluster.directions`."""

import numpy as np

from napari_medgpu.cluster.operator import kmeans
from napari_medgpu.cluster.presets.shared import centres_in
from napari_medgpu.compute import ProgressCallback, to_host
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import ImageLike, as_stack
from napari_medgpu.result import Map, Record, Result, announce
from napari_medgpu.volume import Volume


def directions(
    data: ImageLike | Result,
    k: int,
    *,
    mask: ImageLike | None = None,
    auto_mask: bool = True,
    position_weight: float = 0.0,
    max_iter: int = 300,
    tol: float | None = None,
    restarts: int = 1,
    seed: int = 0,
    device: str = "auto",
    progress: ProgressCallback | None = None,
) -> Result:
    """Group voxels by the direction of their fibres, where v and -v are the same.

    Parameters
    ----------
    data : 4D image of three frames, a list of three images, or the result of `dmri.fit`
        The x, y and z of a vector in each voxel. Its length plays no part.
    k : int
        The number of clusters.
    mask : image, optional
        The voxels to cluster, such as ``fit["fa"].data > 0.25``. Zero and NaN vectors are always left out.
    position_weight : float
        Per mm. A voxel's distance from a cluster is the squared sine of their angle, plus the square of this times the
        millimetres to its centroid. At 0.02, 25 mm count as much as 30 degrees.
    auto_mask, max_iter, tol, restarts, seed
        As for `kmeans`.
    device : "auto", "cpu", "cuda" or "cuda:N"
        Where to compute.
    progress : callable, optional
        Called as ``progress(done, total)``; it may raise to cancel.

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
    table, inside = fit.tables["clusters"].copy(), fit["labels"].data > 0
    own = fit["labels"].data[inside] - 1
    vectors, axes = to_host(volume.gather(inside, np.float64)), centres_in(table).T.take(own, axis=1)
    across, along = np.linalg.norm(np.cross(vectors, axes, axis=0), axis=0), np.einsum("iv,iv->v", vectors, axes)
    angles = np.degrees(np.arctan2(across, abs(along)))
    table.insert(3, "mean_angle_deg", np.bincount(own, angles, len(table)) / table["voxels"])
    maps = [
        fit.maps["labels"],
        Map(volume.scatter(axes.astype(np.float32), inside, "direction"), "direction", "The axis of the cluster"),
        Map(volume.scatter(angles.astype(np.float32), inside, "angle"), "scalar", "The angle from that axis", "deg"),
    ]
    settings = {name: fit.settings[name] for name in ("k", "max_iter", "tol", "restarts", "seed", "auto_mask")}
    settings["position_weight"] = float(position_weight)
    tables = {"clusters": table}
    return record.result(
        volume, maps, tables=tables, device=fit.device, settings=settings, summary=fit.summary, mask=inside
    )


def _vectors(data: ImageLike | Result) -> Volume:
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
