"""`cluster.kmeans`: its options, checks and result."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from napari_medgpu import compute
from napari_medgpu.cluster.lloyd import Fit, Points, lloyd
from napari_medgpu.cluster.seeding import seed_centres
from napari_medgpu.compute import Array, Backend, Progress, ProgressCallback
from napari_medgpu.errors import MedGPUError, check_amount, check_choice, check_count
from napari_medgpu.io import ImageLike, as_mask, as_stack
from napari_medgpu.result import Map, Record, Result
from napari_medgpu.volume import Volume

MOST_CLUSTERS = 65_535
_LARGEST_VALUE = 1e15  # squares of larger ones could overflow float32; they are markers for "no data"


def kmeans(
    data: ImageLike | Sequence[ImageLike],
    k: int,
    *,
    mask: ImageLike | None = None,
    max_iter: int = 300,
    tol: float = 1e-4,
    init: Literal["k-means++"] | ArrayLike = "k-means++",
    restarts: int = 1,
    seed: int = 0,
    device: str = "auto",
    progress: ProgressCallback | None = None,
) -> Result:
    """Group voxels into `k` clusters by the Euclidean distance between their values.

    Parameters
    ----------
    data : image, or a list of images on one grid
        A voxel's features are its values along the first axis of a 4D image, or its value in each image of a list. A
        2D or 3D image has one feature. Features are not rescaled.
    k : int
        The number of clusters.
    mask : image, optional
        The voxels to cluster. Those with a NaN or infinite feature are always left out.
    max_iter : int
        The most iterations of one start.
    tol : float
        Stop when the centres' summed squared movement is at most this share of the features' mean variance.
    init : "k-means++" or a (k, features) array
        How the centres start. Label i + 1 grows from row i of an array; otherwise labels rise with the centres' means.
    restarts : int
        The number of starts, of which the one with the least error is kept.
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

    References
    ----------
    Arthur and Vassilvitskii 2007, "k-means++: the advantages of careful seeding".

    Examples
    --------
    >>> kmeans(np.array([[1, 2, 50], [1, 51, 52]]), 2, device="cpu")["labels"].data.tolist()
    [[1, 1, 2], [1, 2, 2]]
    """
    import pandas

    record = Record("cluster.kmeans")
    k, max_iter = check_count("k", k, most=MOST_CLUSTERS), check_count("max_iter", max_iter)
    restarts, seed, tol = check_count("restarts", restarts), check_count("seed", seed, 0), check_amount("tol", tol)
    volume = as_stack(data, "data")
    inside = as_mask(mask, volume)
    start = _given_centres(init, k, volume.n_frames, restarts)

    with compute.on(device) as backend:
        counter = Progress(progress, restarts * max_iter)
        points, inside = _usable_points(backend, volume, inside, k, record, counter)
        best: Fit | None = None
        for attempt in range(restarts):
            rng = np.random.default_rng([seed, attempt])
            centres = seed_centres(points, k, rng, counter) if start is None else backend.upload(start)
            fit = lloyd(points, centres, max_iter, tol, counter)
            counter.advance(max_iter - fit.iterations)
            best = fit if best is None or fit.error < best.error else best
        assert best is not None
        order = np.argsort(best.centres.mean(axis=1), kind="stable") if start is None else np.arange(k)
        labels = backend.download(backend.upload(np.argsort(order) + 1, np.int32).take(best.labels))

    if not best.converged:
        record.warn(f"The clusters were still changing after {max_iter} iterations. Raise max_iter to let them settle.")
    if not best.sizes.all():
        record.warn(f"{(best.sizes == 0).sum()} of the {k} clusters ended empty.")
    sizes = best.sizes[order]
    columns = {"label": np.arange(1, k + 1), "voxels": sizes, "volume_mm3": sizes * volume.voxel_mm3}
    centre_table = pandas.DataFrame(best.centres[order]).add_prefix("centre_")
    return record.result(
        volume,
        [Map(volume.scatter(labels, inside, "labels"), "labels", "The cluster of each voxel", primary=True)],
        tables={"clusters": pandas.concat([pandas.DataFrame(columns), centre_table], axis=1)},
        device=backend.description,
        settings={
            "k": k,
            "max_iter": max_iter,
            "tol": tol,
            "init": init if start is None else start.tolist(),
            "restarts": restarts,
            "seed": seed,
        },
        summary={"voxels": len(labels), "iterations": best.iterations, "squared_error": best.error},
    )


def _given_centres(init: object, k: int, features: int, restarts: int) -> np.ndarray | None:
    if isinstance(init, str):
        check_choice("init", init, ["k-means++"])
        return None
    try:
        centres = compute.to_host(init).astype(np.float64)
    except (TypeError, ValueError):
        raise MedGPUError("init must be 'k-means++' or an array of numbers.") from None
    centres = centres[:, None] if centres.ndim == 1 else centres
    if centres.shape != (k, features):
        raise MedGPUError(f"init has shape {centres.shape}, but {k} centres of {features} features are needed.")
    if not (np.abs(centres) < _LARGEST_VALUE).all():
        raise MedGPUError("init holds NaN or infinite values. Give finite centres.")
    if restarts > 1:
        raise MedGPUError("Every restart from the given init would end alike. Leave out restarts or init.")
    return centres


def _usable_points(
    backend: Backend, volume: Volume, inside: np.ndarray | None, k: int, record: Record, progress: Progress
) -> tuple[Points, np.ndarray | None]:
    """The voxels inside the mask whose features are all finite, and the mask of those."""

    def points_of(values: Array) -> Points:
        if values.shape[1] < k:
            raise MedGPUError(f"k is {k}, but {volume.name} has {values.shape[1]} usable voxels. Lower k or check it.")
        return Points(backend, values, k, progress)

    values = volume.gather(inside)
    points = points_of(values)
    if points.largest < _LARGEST_VALUE:
        return points, inside
    del points
    usable = np.ones(values.shape[1], bool)
    for feature in values:
        usable &= compute.to_host(abs(feature) < _LARGEST_VALUE)
    record.warn(f"{(~usable).sum():,} voxels with NaN or infinite values were left out, and have the label 0.")
    inside = volume.scatter(usable, inside, "mask").data
    return points_of(volume.gather(inside)), inside
