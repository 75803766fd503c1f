"""`cluster.kmeans`: its options and checks, and its restarts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from napari_medgpu import compute
from napari_medgpu.cluster.assignment import WAYS, chooser_for
from napari_medgpu.cluster.coverage import voxels_to_cluster
from napari_medgpu.cluster.lloyd import Fit, lloyd
from napari_medgpu.cluster.metrics import Metric
from napari_medgpu.cluster.outcome import result_of
from napari_medgpu.cluster.seeding import seed_centres, split_centres
from napari_medgpu.cluster.subspaces import fit_subspaces, seed_subspaces
from napari_medgpu.cluster.voxels import LARGEST_VALUE, check_range, usable_points
from napari_medgpu.compute import Progress, ProgressCallback
from napari_medgpu.errors import MedGPUError, check_amount, check_choice, check_count
from napari_medgpu.io import ImageLike, as_stack
from napari_medgpu.result import Record, Result, announce

MOST_CLUSTERS = 65_535
_MOST_UNSETTLED = 0.02
_USUAL_TOL = 1e-4


def kmeans(
    data: ImageLike | Sequence[ImageLike],
    k: int,
    *,
    mask: ImageLike | None = None,
    auto_mask: bool = True,
    metric: Literal["euclidean", "correlation", "axial", "subspace"] = "euclidean",
    components: int | None = None,
    position_weight: float = 0.0,
    max_iter: int = 300,
    tol: float | None = None,
    init: Literal["k-means++", "lbg"] | ArrayLike = "k-means++",
    restarts: int = 1,
    assignment: Literal["auto", "brute-force", "kd-tree"] = "auto",
    seed: int = 0,
    device: str = "auto",
    progress: ProgressCallback | None = None,
) -> Result:
    """Group voxels into `k` clusters by the distance between their values.

    Parameters
    ----------
    data : image, or a list of images on one grid
        A voxel's features are its values along the first axis of a 4D image, or its value in each image of a list. A
        2D or 3D image has one feature. Features are not rescaled.
    k : int
        The number of clusters.
    mask : image, optional
        The voxels to cluster. Those with a NaN or infinite feature are always left out.
    auto_mask : bool
        Also leave out the voxels that an input does not cover, such as those outside the mask of a fit.
    metric : "euclidean", "correlation", "axial" or "subspace"
        The distance: squared Euclidean; 1 - r, for time courses; 1 - (v.c)^2, for three frames that hold a direction
        whose sign means nothing; or the squared residual from a cluster's own principal components (clustered PCA).
    components : int, optional
        How many of those each cluster has. The subspace metric needs it.
    position_weight : float
        Adds to the distance the square of this times a voxel's distance in mm from the cluster's centroid.
    max_iter : int
        The most iterations of one start.
    tol : float, optional
        Stop when the centres' summed squared movement is at most this share of the features' mean variance.
        Subspaces stop when the error falls by at most this share. By default 1e-4, which is lowered for as long as it
        stops the fit while over 2% of the voxels are changing cluster.
    init : "k-means++", "lbg" or a (k, features) array
        How the centres start: drawn far apart, grown by splitting, or as given. Label i + 1 grows from row i of an
        array. Otherwise labels rise with the centres' means or, for correlation and axes, as their sizes fall.
    restarts : int
        The number of starts, of which the one with the least error is kept.
    assignment : "auto", "brute-force" or "kd-tree"
        How the nearest centres are found, which changes the speed but no label.
    seed : int
        The same seed gives the same labels on any device.
    device : "auto", "cpu", "cuda" or "cuda:N"
        Where to compute.
    progress : callable, optional
        Called as ``progress(done, total)``; it may raise to cancel.

    Returns
    -------
    Result
        The map ``labels`` (1 to k, and 0 where left out) and the table ``clusters``, with sizes and centres.
        Subspaces also give the table ``components``. `predict` labels other data by this result.

    References
    ----------
    Arthur and Vassilvitskii 2007, "k-means++: the advantages of careful seeding".
    Linde, Buzo and Gray 1980, doi:10.1109/TCOM.1980.1094577.
    Hall and Hart 2004, "GPU acceleration of iterative clustering".

    Examples
    --------
    >>> kmeans(np.array([[1, 2, 50], [1, 51, 52]]), 2, device="cpu")["labels"].data.tolist()
    [[1, 1, 2], [1, 2, 2]]
    """
    record = Record("cluster.kmeans")
    k, max_iter = check_count("k", k, most=MOST_CLUSTERS), check_count("max_iter", max_iter)
    restarts, seed = check_count("restarts", restarts), check_count("seed", seed, 0)
    may_go_on = tol is None
    tol = _USUAL_TOL if tol is None else check_amount("tol", tol)
    check_choice("assignment", assignment, WAYS)
    volume = as_stack(data, "data")
    inside = voxels_to_cluster(volume, mask, auto_mask, record)
    measure = Metric.checked(metric, volume.n_frames, position_weight, volume.name)
    start, components = _given_centres(init, k, measure, restarts), _checked_components(components, measure)
    announce(progress, ["labels"], ["clusters", "components"] if components else ["clusters"])
    if components and (start is not None or init != "k-means++" or assignment == "kd-tree"):
        raise MedGPUError(
            "The subspace metric has a seeding and an assignment of its own. Leave out init and assignment."
        )

    with compute.on(device) as backend:
        counter = Progress(progress, restarts * max_iter)
        points, inside = usable_points(backend, volume, inside, measure, k, record, counter, least=k)
        if points.count <= components:
            raise MedGPUError(f"{volume.name} has only {points.count} usable voxels. Ask for fewer components.")
        check_range(points, volume.name)
        used = set()

        def attempt(rng: np.random.Generator) -> Fit:
            if components:
                return fit_subspaces(points, seed_subspaces(points, k, components, rng), max_iter, tol)
            if start is not None:
                centres = backend.upload(measure.embedded(start.T).T)
            else:
                centres = split_centres(points, measure, k, tol, rng) if init == "lbg" else seed_centres(points, k, rng)
            chooser = chooser_for(points, k, assignment)
            used.add(chooser.name)
            fit = lloyd(points, measure, chooser, centres, max_iter, tol)
            finer = tol
            while may_go_on and fit.unsettled > _MOST_UNSETTLED and fit.iterations < max_iter and finer:
                finer = finer / 100 if finer > 1e-12 else 0
                more = lloyd(points, measure, chooser, backend.upload(fit.centres), max_iter - fit.iterations, finer)
                fit = replace(more, iterations=fit.iterations + more.iterations)
            return fit

        best: Fit | None = None
        for number in range(restarts):
            fit = attempt(np.random.default_rng([seed, number]))
            counter.advance(max_iter - fit.iterations)
            # With a margin, so that equal fits are not ranked by the order in which a device adds.
            best = fit if best is None or fit.error < best.error * (1 - 1e-12) else best
        assert best is not None
        if not best.converged:
            record.warn(
                f"The clusters were still changing after {max_iter} iterations. Raise max_iter to let them settle."
            )
        elif best.unsettled > _MOST_UNSETTLED:
            record.warn(
                f"tol stopped the fit while {best.unsettled:.0%} of the voxels were still changing cluster, as happens "
                "when outliers or a background swell the variance. Mask those, or lower tol."
            )
        if not best.sizes.all():
            record.warn(f"{(best.sizes == 0).sum()} of the {k} clusters ended empty.")
        rank = -best.sizes if measure.is_constrained else best.centres[:, : measure.frames].mean(axis=1)
        order = np.argsort(rank, kind="stable") if start is None else np.arange(k)
        settings: dict[str, Any] = {"components": components} if components else {"assignment": used.pop()}
        settings |= {"max_iter": max_iter, "tol": None if may_go_on else tol}
        settings |= {"init": init if start is None else start.tolist(), "restarts": restarts, "seed": seed}
        settings |= {"auto_mask": bool(auto_mask)}
        return result_of(
            backend, record, volume, inside, measure, best, order, settings, {"iterations": best.iterations}
        )


def _checked_components(components: int | None, metric: Metric) -> int:
    if metric.name != "subspace":
        if components is not None:
            raise MedGPUError("components is an option only of metric='subspace'. Leave it out.")
        return 0
    if metric.frames < 2:
        raise MedGPUError("The subspace metric needs 2 features or more. Give a 4D image, or several images.")
    return check_count("components", components, 1, metric.frames - 1)


def _given_centres(init: object, k: int, metric: Metric, restarts: int) -> np.ndarray | None:
    if isinstance(init, str):
        check_choice("init", init, ["k-means++", "lbg"])
        return None
    try:
        centres = compute.to_host(init).astype(np.float64)
    except (TypeError, ValueError):
        raise MedGPUError("init must be 'k-means++', 'lbg' or an array of numbers.") from None
    centres = centres[:, None] if centres.ndim == 1 else centres
    if centres.shape != (k, metric.columns):
        position = ", the last three being x, y and z in mm," * bool(metric.position_weight)
        raise MedGPUError(
            f"init has shape {centres.shape}, but {k} centres of {metric.columns} features{position} are needed."
        )
    if not (np.abs(metric.embedded(centres.T)) < LARGEST_VALUE).all():
        raise MedGPUError(f"init has a centre {metric.unusable.rstrip(',')}. Give another.")
    if restarts > 1:
        raise MedGPUError("Every restart from the given init would end alike. Leave out restarts or init.")
    return centres
