"""`cluster.kmeans`: its options and checks, and its restarts."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from napari_medgpu import compute
from napari_medgpu.cluster.assignment import chooser_for
from napari_medgpu.cluster.coverage import voxels_to_cluster
from napari_medgpu.cluster.lloyd import Fit, lloyd
from napari_medgpu.cluster.metrics import Metric
from napari_medgpu.cluster.options import (
    AutoMask,
    Clusters,
    Components,
    Distance,
    Features,
    Iterations,
    PositionWeight,
    Restarts,
    Tolerance,
    Voxels,
)
from napari_medgpu.cluster.outcome import result_of
from napari_medgpu.cluster.seeding import seed_centres, split_centres
from napari_medgpu.cluster.subspaces import fit_subspaces, seed_subspaces
from napari_medgpu.cluster.voxels import LARGEST_VALUE, check_range, usable_points
from napari_medgpu.compute import Progress
from napari_medgpu.core import kinds, phantom
from napari_medgpu.core.markers import Label, Needs, Not, Rare, When
from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Record, Result, announce
from napari_medgpu.core.types import Device, Reporter, Seed
from napari_medgpu.errors import MedGPUError, check_count
from napari_medgpu.io import as_stack

_MOST_UNSETTLED = 0.02
_USUAL_TOL = 1e-4


_NOT_SUBSPACES = Needs(metric=Not("subspace"))
_WAYS = {"auto": "the faster way", "brute-force": "brute force"}


def _rehearsals() -> list[dict[str, Any]]:
    return [{"data": phantom.head(frames), "k": k} for frames, k in ((None, 3), (40, 16))]


@operator("cluster.kmeans", command="cluster", method="kmeans", revision=2, rehearsals=_rehearsals)
def kmeans(
    data: Features,
    k: Annotated[Clusters, Label("Clusters", start=3)],
    *,
    mask: Voxels = None,
    auto_mask: AutoMask = True,
    metric: Distance = "euclidean",
    components: Components = None,
    position_weight: PositionWeight = 0.0,
    max_iter: Iterations = 300,
    tol: Tolerance = None,
    init: Annotated[
        Literal["k-means++", "lbg"] | ArrayLike,
        kinds.ChoiceOrArray(("k-means++", "lbg")),
        _NOT_SUBSPACES,
        Rare,
        Label("Start", {"lbg": "by splitting"}),
    ] = "k-means++",
    restarts: Restarts = 1,
    assignment: Annotated[
        Literal["auto", "brute-force", "kd-tree"], When(metric=Not("subspace")), Rare, Label("Search by", _WAYS)
    ] = "auto",
    seed: Seed = 0,
    device: Device = "auto",
    progress: Reporter = None,
) -> Result:
    """Group voxels by their values in all frames and images, which are not rescaled.

    Parameters
    ----------
    init
        How the centres start: drawn far apart, or grown by splitting.
    assignment
        How the nearest centres are found, which changes the speed but no label.

    Returns
    -------
    Result
        The map ``labels`` (1 to k, and 0 where left out) and the table ``clusters``, with sizes and centres.
        Labels rise with the centres' means or, for correlation and axes, as their sizes fall; given centres keep their
        order. Subspaces also give the table ``components``.

    References
    ----------
    Arthur and Vassilvitskii 2007, "k-means++: the advantages of careful seeding".
    Linde, Buzo and Gray 1980, doi:10.1109/TCOM.1980.1094577.
    Hall and Hart 2004, "GPU acceleration of iterative clustering".

    Examples
    --------
    `init` may also be the centres themselves, as a row for each.

    >>> kmeans(np.array([[1, 2, 50], [1, 51, 52]]), 2, device="cpu")["labels"].data.tolist()
    [[1, 1, 2], [1, 2, 2]]
    """
    record = Record("cluster.kmeans")
    may_go_on = tol is None
    tol = _USUAL_TOL if tol is None else tol
    volume = as_stack(data, "data")
    inside = voxels_to_cluster(volume, mask, auto_mask, record)
    measure = Metric.checked(metric, volume.n_frames, position_weight, volume.name)
    start = _given_centres(init, k, measure, restarts)
    components = _checked_components(components, measure)
    announce(progress, ["labels"], ["clusters", "components"] if components else ["clusters"])
    if components and assignment == "kd-tree":
        raise MedGPUError("The subspace metric has an assignment of its own. Leave out assignment.")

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
        settings = {"init": init if start is None else start.tolist(), "assignment": used.pop() if used else None}
        return result_of(
            backend, record, volume, inside, measure, best, order, settings, {"iterations": best.iterations}
        )


def _checked_components(components: int | None, metric: Metric) -> int:
    if metric.name != "subspace":
        return 0
    if metric.frames < 2:
        raise MedGPUError("The subspace metric needs 2 features or more. Give a 4D image, or several images.")
    return check_count("components", components, 1, metric.frames - 1)


def _given_centres(init: object, k: int, metric: Metric, restarts: int) -> np.ndarray | None:
    if isinstance(init, str):
        return None
    try:
        centres = compute.to_host(init).astype(np.float64)
    except (TypeError, ValueError):
        raise MedGPUError("init must be 'k-means++', 'lbg' or an array of numbers.") from None
    centres = centres[:, None] if centres.ndim == 1 else centres
    if centres.shape != (k, metric.columns):
        position = ", the last three being x, y and z in mm," if metric.position_weight else ""
        raise MedGPUError(
            f"init has shape {centres.shape}, but {k} centres of {metric.columns} features{position} are needed."
        )
    if not (np.abs(metric.embedded(centres.T)) < LARGEST_VALUE).all():
        raise MedGPUError(f"init has a centre {metric.unusable.rstrip(',')}. Give another.")
    if restarts > 1:
        raise MedGPUError("Every restart from the given init would end alike. Leave out restarts or init.")
    return centres
