"""`cluster.sweep`."""

from collections.abc import Iterable
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np

from napari_medgpu import compute
from napari_medgpu.cluster.coverage import voxels_to_cluster
from napari_medgpu.cluster.operator import kmeans
from napari_medgpu.cluster.options import (
    MOST_CLUSTERS,
    AutoMask,
    Components,
    Counts,
    Distance,
    Features,
    Iterations,
    PositionWeight,
    Restarts,
    Tolerance,
    Voxels,
)
from napari_medgpu.cluster.prediction import predict
from napari_medgpu.cluster.presets import agreement
from napari_medgpu.cluster.presets.shared import STEPS, centres_in, stage
from napari_medgpu.cluster.voxels import positions_mm
from napari_medgpu.compute import Progress
from napari_medgpu.core.markers import (
    Between,
    Label,
    Rare,
)
from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Record, Result, announce
from napari_medgpu.core.types import Device, Reporter, Seed
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError, check_count
from napari_medgpu.io import as_stack

_MOST_CHOICES = 1000
_SAMPLES_PER_CLUSTER = 5  # with fewer, many are alone in their cluster, and count as 0
_LEAST_STABILITY = 0.5
_SHARE_OF_BUDGET = 0.2  # data up to this size stay on a GPU between the fits


_HALVES = {"voxels": "half the voxels", "frames": "half the run"}


@operator("cluster.sweep", command="cluster", method="sweep", revision=2)
def sweep(
    data: Features,
    k: Annotated[int | Iterable[int], Counts(), Label("Clusters")] = 10,
    *,
    mask: Voxels = None,
    auto_mask: AutoMask = True,
    metric: Distance = "euclidean",
    components: Components = None,
    position_weight: PositionWeight = 0.0,
    split: Annotated[Literal["voxels", "frames"], Rare, Label("Stability over", _HALVES)] = "voxels",
    samples: Annotated[int, Between(10, 20_000), Rare, Label("Sample", step=500)] = 2000,
    max_iter: Iterations = 300,
    tol: Tolerance = None,
    restarts: Restarts = 1,
    seed: Seed = 0,
    device: Device = "auto",
    progress: Reporter = None,
) -> Result:
    """Run k-means for several numbers of clusters, and measure each by its error, silhouette and stability.

    Parameters
    ----------
    k
        The numbers of clusters to try, such as 2-12 or 4,8,16. One number stands for all from 2 up to it.
    split
        The halves that are clustered apart to measure stability: random halves of the voxels, or the first and the
        second half of a run.
    samples
        The number of random voxels on which the silhouette is measured.

    Returns
    -------
    Result
        The table ``sweep`` with ``k``, ``squared_error``, ``silhouette`` and ``stability``, and what `kmeans` gives for
        ``best_k`` in the summary: the k with the largest silhouette.

    References
    ----------
    Rousseeuw 1987, doi:10.1016/0377-0427(87)90125-7. Lange et al. 2004, doi:10.1162/089976604773717621.

    Examples
    --------
    >>> image = np.arange(60).reshape(6, 10) % 3 * 10 + np.linspace(0, 1, 10)
    >>> sweep(image, 5, device="cpu").summary["best_k"]
    3
    """
    import pandas

    record = Record("cluster.sweep")
    choices = _choices(k)
    announce(progress, ["labels"], ["sweep", "clusters", "components"] if components else ["sweep", "clusters"])
    volume = as_stack(data, "data")
    inside = voxels_to_cluster(volume, mask, auto_mask, record)
    if split == "frames":
        volume.require_frames(6, "a split by frames", "Split by voxels instead.")
    options: dict[str, Any] = {"metric": metric, "components": components, "position_weight": position_weight}
    options |= {"max_iter": max_iter, "tol": tol, "restarts": restarts, "auto_mask": False, "device": device}
    counter = Progress(progress, STEPS * len(choices))
    rows: list[tuple[float, ...]] = []
    best = None
    rng = np.random.default_rng(seed)

    with compute.on(device) as backend:
        resident = volume
        if backend.is_gpu and 4 * volume.data.size <= _SHARE_OF_BUDGET * backend.budget:
            resident = volume.with_data(backend.upload(volume.data, np.float32))
        for count in reversed(choices):  # one that is too large is refused before the others are fitted
            fit: partial[Result] = partial(kmeans, k=count, **options)
            whole = fit(resident, mask=inside, seed=seed, progress=stage(counter, STEPS // 2))
            if best is None:
                usable = whole["labels"].data > 0
                half = _drawn(usable, (usable.sum() + 1) // 2, rng)
                sample = _drawn(usable, samples, rng)
                points = agreement.as_points(compute.to_host(resident.gather(sample, np.float64)).T, metric)
                if position_weight:
                    points = np.hstack([points, position_weight * positions_mm(volume, np.flatnonzero(sample)).T])
            own = whole["labels"].data[sample] - 1
            if metric == "subspace":
                means = centres_in(whole.tables.columns("clusters"))
                bases = centres_in(whole.tables.columns("components"), "value_").reshape(count, -1, volume.n_frames)
                silhouette = agreement.subspace_silhouette(backend, points, own, means, bases)
            else:
                silhouette = agreement.silhouette(backend, points, own)
            try:
                stability = _stability(fit, resident, usable, half if split == "voxels" else None, seed, counter)
            except MedGPUError as error:
                stability = np.nan
                record.warn(f"Stability is unknown for k = {count}, since a half could not be clustered: {error}")
            counter.advance(STEPS * (len(rows) + 1) - counter.done)
            rows.append((count, whole.summary["squared_error"], silhouette, stability, whole.summary["iterations"]))
            record.warnings += [text for text in whole.warnings if text not in record.warnings]
            if best is None or silhouette >= best[0] or np.isnan(best[0]):
                best = silhouette, whole

    if len(points) < min(usable.sum(), _SAMPLES_PER_CLUSTER * choices[-1]) and metric != "subspace":
        record.warn(f"{samples:,} voxels are too few for the silhouette of {choices[-1]} clusters. Raise samples.")
    assert best is not None
    chosen = best[1]
    table = pandas.DataFrame(rows[::-1], columns=["k", "squared_error", "silhouette", "stability", "iterations"])
    if (stability := rows[::-1][choices.index(chosen.settings["k"])][3]) < _LEAST_STABILITY:
        record.warn(
            f"k = {chosen.settings['k']} has the largest silhouette, but a stability of only {stability:.2f}: the two "
            "halves give other clusters. Choose k from the table."
        )
    return record.result(
        volume,
        chosen.maps.values(),
        tables={"sweep": table, **chosen.tables},
        device=chosen.device,
        settings={**chosen.settings, "k": choices, "best_k": chosen.settings["k"], "auto_mask": auto_mask},
        summary={"best_k": chosen.settings["k"], **chosen.summary},
        mask=usable,
    )


def _choices(k: object) -> list[int]:
    if isinstance(k, str) or not isinstance(k, Iterable):
        k = range(2, check_count("k", k, 2, MOST_CLUSTERS) + 1)
    choices = sorted({check_count("k", count, most=MOST_CLUSTERS) for count in k})
    if not 1 <= len(choices) <= _MOST_CHOICES:
        raise MedGPUError(f"k has {len(choices):,} values. Give from 1 to {_MOST_CHOICES:,} numbers of clusters.")
    return choices


def _drawn(inside: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """A mask of `count` random voxels of those `inside`, or of all if there are no more."""
    voxels = np.flatnonzero(inside)
    drawn = np.zeros(inside.shape, bool)
    drawn.flat[rng.choice(voxels, min(count, len(voxels)), replace=False, shuffle=False)] = True
    return drawn


def _stability(
    fit: "partial[Result]", volume: Volume, usable: np.ndarray, half: np.ndarray | None, seed: int, counter: Progress
) -> float:
    """The agreement of two fits that share no data: to a `half` of the voxels and the rest, or to halves of the run."""
    if half is None:
        middle = volume.n_frames // 2
        early, late = (volume.map_of(frames, volume.name) for frames in (volume.data[:middle], volume.data[middle:]))
        one = fit(early, mask=usable, seed=seed + 1, progress=stage(counter, STEPS // 5))
        other = fit(late, mask=usable, seed=seed + 2, progress=stage(counter, STEPS // 5))
    else:
        rest = usable & ~half
        learnt = fit(volume, mask=half, seed=seed + 1, progress=stage(counter, STEPS // 5))
        device = fit.keywords["device"]
        one = predict(volume, learnt, mask=rest, auto_mask=False, device=device, progress=stage(counter, STEPS // 20))
        other = fit(volume, mask=rest, seed=seed + 2, progress=stage(counter, STEPS // 5))
    first = one["labels"].data
    second = other["labels"].data
    both = (first > 0) & (second > 0)
    return agreement.adjusted_rand(first[both], second[both])
