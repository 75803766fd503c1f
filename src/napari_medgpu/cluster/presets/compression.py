"""`cluster.compress`."""

import math
from dataclasses import replace
from typing import Annotated

import numpy as np

from napari_medgpu import compute
from napari_medgpu.cluster.operator import kmeans
from napari_medgpu.cluster.options import AutoMask, Clusters, Features, Iterations, Restarts, Tolerance, Voxels
from napari_medgpu.cluster.presets.shared import STEPS, centres_in, parts, stage
from napari_medgpu.compute import Array, Backend, Progress
from napari_medgpu.core.known import Known
from napari_medgpu.core.markers import (
    Between,
    Label,
)
from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Map, Record, Result, announce
from napari_medgpu.core.types import (
    Device,
    Reporter,
    Seed,
)
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import as_stack

_OPERATOR = "cluster.compress"
_BITS = 32  # of a value, in the data and in what stands for them


@operator(_OPERATOR, command="cluster", method="compress", revision=2)
def compress(
    data: Features,
    k: Annotated[Clusters, Label("Clusters", start=32)],
    *,
    components: Annotated[int, Between(0)] = 0,
    mask: Voxels = None,
    auto_mask: AutoMask = True,
    max_iter: Iterations = 300,
    tol: Tolerance = None,
    restarts: Restarts = 1,
    seed: Seed = 0,
    device: Device = "auto",
    progress: Reporter = None,
) -> Result:
    """Rebuild each voxel from its cluster's mean and, if asked, a few of that cluster's principal components.

    Parameters
    ----------
    components
        The components of each cluster: 0 is vector quantisation, and more is clustered PCA.
    mask
        The voxels to keep. The others, and those with a NaN or infinite value, become 0.

    Returns
    -------
    Result
        The maps ``reconstruction``, ``error`` and ``labels`` and the table ``clusters``; with components also the map
        ``weights`` and the table ``components``. The summary has ``rms_error``, ``explained_variance`` and ``ratio``.

    References
    ----------
    Kambhatla and Leen 1997, doi:10.1162/neco.1997.9.7.1493.

    Examples
    --------
    >>> compress(np.array([[1, 3], [50, 52]]), 2, device="cpu")["reconstruction"].data.tolist()
    [[2.0, 2.0], [51.0, 51.0]]
    """
    record = Record(_OPERATOR)
    volume = as_stack(data, "data")
    features = volume.n_frames
    if components >= features:
        problem = f"{volume.name} has {features} frame(s), so {components} component(s) would not compress it"
        raise MedGPUError(f"{problem}. Lower components.")
    announce(progress, ["reconstruction", "error", "labels"], ["clusters"])
    if components:
        announce(progress, ["weights"], ["components"])
    counter = Progress(progress, STEPS)
    fit = kmeans(
        volume,
        k,
        mask=mask,
        auto_mask=auto_mask,
        metric="subspace" if components else "euclidean",
        components=components or None,
        max_iter=max_iter,
        tol=tol,
        restarts=restarts,
        seed=seed,
        device=device,
        progress=stage(counter, STEPS * 9 // 10),
    )
    record.warnings += fit.warnings
    table = fit.tables["clusters"].copy()
    inside = fit["labels"].data > 0
    own = fit["labels"].data[inside] - 1
    means = centres_in(table)
    k = len(means)
    count = len(own)
    bases = centres_in(fit.tables["components"], "value_") if components else np.empty(0)
    with compute.on(device) as backend:
        rebuilt, weights, errors, scatter = _rebuild(
            backend, volume.gather(inside), own, means, bases.reshape(k, components, features), counter
        )
    counter.finish()

    image = volume.scatter(rebuilt, inside, "reconstruction").data.reshape(volume.shape)
    rms = np.sqrt(errors / features).astype(np.float32)
    maps = [
        Map(_reconstruction(volume, image, inside, k, components), "image", "The data as rebuilt", primary=True),
        Map(volume.scatter(rms, inside, "error"), "scalar", "The root mean square difference from the data"),
        Map(fit["labels"], "labels", "The cluster of each voxel"),
    ]
    if components:
        maps.append(Map(volume.scatter(weights, inside, "weights"), "scalar", "The weight of each component"))
    table.insert(3, "rms_error", np.sqrt(np.bincount(own, errors, k) / (features * table["voxels"])))
    bits = count * (math.ceil(math.log2(k)) + _BITS * components) + _BITS * k * (components + 1) * features
    summary = {
        "voxels": count,
        "iterations": fit.summary["iterations"],
        "rms_error": math.sqrt(errors.mean() / features),
        "explained_variance": float(1 - errors.sum() / scatter) if scatter > 0 else 1.0,
        "ratio": _BITS * count * features / bits,
    }
    tables = dict(fit.tables) | {"clusters": table}
    return record.result(volume, maps, tables=tables, device=fit.device, summary=summary, mask=inside)


def _reconstruction(volume: Volume, image: np.ndarray, inside: np.ndarray, k: int, components: int) -> Volume:
    """The rebuilt scan. It has lost most of its noise, but not the noise's floor, and has data only `inside`."""

    def rebuilt(known: Known) -> Known:
        known = known.after("denoised", _OPERATOR, clusters=k, components=components)
        if not inside.all():
            known = known.after("masked", _OPERATOR)
        return replace(known, covered=inside, members=tuple(map(rebuilt, known.members)))

    return volume.with_data(image, name="reconstruction", notes=(), known=rebuilt(volume.known))


def _rebuild(
    backend: Backend, values: Array, labels: np.ndarray, means: np.ndarray, bases: np.ndarray, progress: Progress
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """The (features, voxels) reconstruction, the (components, voxels) weights, each voxel's squared error, and the
    data's summed squared distance from their mean."""
    xp = backend.xp
    features, count = values.shape
    k, components = bases.shape[:2]
    middle = backend.upload(np.bincount(labels, minlength=k) @ means / count, np.float32)
    means = backend.upload(means, np.float32)
    bases = backend.upload(bases, np.float32)
    rebuilt = np.empty(values.shape, np.float32)
    weights = np.empty((components, count), np.float32)
    errors, spreads = np.empty((2, count))

    def work(part: slice) -> None:
        order = np.argsort(labels[part], kind="stable")  # so that each cluster's voxels make one matrix
        own = labels[part][order]
        order = backend.upload(order)
        rows = xp.ascontiguousarray(backend.upload(values[:, part]).T).take(order, axis=0)
        guesses = means.take(backend.upload(own), axis=0)
        loads = backend.empty((len(own), components))
        if components:
            residuals = rows - guesses
            for label, start, size in zip(*np.unique(own, return_index=True, return_counts=True), strict=True):
                run = slice(int(start), int(start + size))
                basis = bases[int(label)]
                loads[run] = residuals[run] @ basis.T
                guesses[run] += loads[run] @ basis
        back = xp.argsort(order)
        for target, source in ((rebuilt, guesses), (weights, loads))[: 1 + bool(components)]:
            target[:, part] = backend.download(xp.ascontiguousarray(source.take(back, axis=0).T))
        for total, centre in ((errors, guesses), (spreads, middle)):
            total[part] = backend.download(xp.square((rows - centre).astype(np.float64)).sum(axis=1).take(back))

    pieces = parts(backend, count, features, 40, means.nbytes + bases.nbytes, scale=8)
    backend.each(work, pieces, lambda _: progress.advance(0))
    return rebuilt, weights, errors, float(spreads.sum())
