"""`cluster.tissues`: its background, scaling, options and result."""

from typing import Annotated, Any

import numpy as np

from napari_medgpu import compute
from napari_medgpu.anatomy import bias
from napari_medgpu.anatomy.bias import may_be_shaded
from napari_medgpu.cluster import loops_cuda
from napari_medgpu.cluster.coverage import known_coverage, within_coverage
from napari_medgpu.cluster.operator import kmeans
from napari_medgpu.cluster.options import AutoMask, Features, Iterations, Voxels
from napari_medgpu.cluster.outcome import cluster_table
from napari_medgpu.cluster.presets.mixture import Field, classes_of
from napari_medgpu.cluster.presets.raw_head import brain_in_head, without_bias
from napari_medgpu.cluster.presets.scalp import has_scalp
from napari_medgpu.cluster.presets.shared import STEPS, centres_in, share_of_border, stage, sums_by_label
from napari_medgpu.cluster.voxels import LARGEST_VALUE
from napari_medgpu.compute import Array, Backend, Progress, count_true
from napari_medgpu.core import phantom
from napari_medgpu.core.markers import (
    Between,
    Label,
    Rare,
)
from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Map, Record, Result, announce
from napari_medgpu.core.types import Device, Reporter, Seed
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.brain_mask import brain_in
from napari_medgpu.filters.zeros import coverage_by_zeros
from napari_medgpu.io import as_mask, as_stack

_MOST_CLASSES = 32
_MOST_FEATURES = 64
_SAMPLE = 1 << 16  # voxels, from which the scales and the start are taken
_STARTS = 3


def _rehearsals() -> list[dict[str, Any]]:
    return [{"data": phantom.head()}]


@operator("cluster.tissues", command="cluster", method="tissues", suffix="T1w", revision=3, rehearsals=_rehearsals)
def tissues(
    data: Features,
    k: Annotated[int, Between(2, _MOST_CLASSES), Label("Tissues")] = 3,
    *,
    mask: Voxels = None,
    auto_mask: AutoMask = True,
    correct_bias: Annotated[bool | None, Rare, Label(empty="in a whole head")] = None,
    smoothness: Annotated[float, Between(0, 10)] = 0.7,
    max_iter: Iterations = 300,
    tol: Annotated[float, Rare, Label("Tolerance")] = 1e-3,
    seed: Seed = 0,
    device: Device = "auto",
    progress: Reporter = None,
) -> Result:
    """Find soft tissue classes with a spatial prior, from a T1 or from several images such as FA and MD.

    Parameters
    ----------
    data
        Such as a T1, a T1 and a T2, or fitted diffusion maps. Each is scaled, so their units do not matter.
    k
        The number of tissues, not counting the background.
    mask
        The voxels to classify. Without one, the brain if the first image is a whole human head. Otherwise the
        background is where every image is 0 or else, if the first image has a dark surround, that surround.
    auto_mask
        Also leave out the voxels that an input does not cover and, without a mask, all of a head but its brain.
    correct_bias
        First remove each image's shading, as `anatomy.correct_bias` does. By default only from a single MR scan of a
        whole head that comes without a mask.
    smoothness
        What a neighbour that is sure of its class adds to that class's log odds. Lower it to keep thin structures.
    tol
        Stop when an iteration moves at most this share of the volume between classes.

    Returns
    -------
    Result
        ``labels`` (rising with the mean of the first image, and 0 for background), the maps ``membership_1`` to
        ``membership_k``, and the table ``clusters`` with sizes and means.

    References
    ----------
    Celeux, Forbes and Peyrard 2003, Pattern Recognition 36.

    Examples
    --------
    >>> tissues(np.array([[0, 80, 81, 20], [0, 79, 21, 19]]), 2, device="cpu")["labels"].data.tolist()
    [[0, 2, 2, 1], [0, 2, 1, 1]]
    """
    record = Record("cluster.tissues")
    announce(progress, ["labels", *(f"membership_{label}" for label in range(1, k + 1))], ["clusters"])
    record.shared_settings = {"k": k, "smoothness": smoothness}
    volume = as_stack(data, "data")
    if volume.n_frames > _MOST_FEATURES:
        problem = f"{volume.name} has {volume.n_frames} frames, but tissues takes at most {_MOST_FEATURES}"
        raise MedGPUError(f"{problem}. Give its mean or fitted maps, or use parcels for time courses.")
    inside = as_mask(mask, volume)

    with compute.on(device) as backend:
        if backend.is_gpu:  # they compile meanwhile
            loops_cuda.load_kernels(backend, volume.n_frames)
            bias.load_kernels(backend)
        counter = Progress(progress, STEPS)
        brain = brain_in_head(backend, volume) if auto_mask and inside is None else None
        if inside is None:
            inside = _foreground(volume, record) if brain is None else brain
        if auto_mask and inside.any():
            inside = _covered(backend, volume, inside, mask is not None or brain is not None, record)
        if correct_bias is None:
            correct_bias = brain is not None and may_be_shaded(volume)
        if correct_bias:
            volume = without_bias(backend, volume, inside)
        count = int(np.count_nonzero(inside))
        backend.how_many_fit(1, reserved=Field.resident_bytes(inside.shape, volume.n_frames, count, k))
        values, inside = _usable_values(backend, volume, inside, k, record)
        scaled, sample = _scaled(backend, values, volume.name, np.random.default_rng(seed), record)
        points = Volume(sample[:, None, None], name=volume.name)
        report = stage(counter, STEPS // 10)
        fitted = kmeans(points, k, restarts=_STARTS, seed=seed, device=device, progress=report)
        start = fitted.tables.columns("clusters")
        classes = classes_of(start["voxels"].astype(float), centres_in(start), _scatter(backend, sample))
        scatter = _scatter(backend, scaled)
        field = Field(backend, scaled, inside, volume.spacing_mm, k, counter)
        del scaled
        report = stage(counter, STEPS - counter.done - 1)
        iterations = 0
        moved = np.inf
        while iterations < max_iter and moved > tol:
            classes, moved = field.update(classes, smoothness, scatter)
            iterations += 1
            report(iterations, max_iter)
        likeliest = field.likeliest()
        labels = backend.download(likeliest[backend.upload(inside)]) - 1
        sizes = np.bincount(labels, minlength=k)
        means = sums_by_label(backend, values, labels, k, counter) / np.where(sizes, sizes, np.nan)[:, None]
        order = np.lexsort(means.T[::-1])
        renumbered = backend.download(backend.upload(np.r_[0, np.argsort(order) + 1], np.int32).take(likeliest))
        placed = volume.map_of(renumbered, "labels").knowing(covered=inside)
        maps = [Map(placed, "labels", "The likeliest tissue of each voxel", primary=True)]
        for label, old in enumerate(order.tolist(), 1):
            shares = volume.map_of(backend.download(field.memberships(old)), f"membership_{label}")
            maps.append(Map(shares.knowing(covered=inside), "fraction", f"The probability of tissue {label}"))
        counter.finish()

    if moved > tol:
        record.warn(f"The tissues were still changing after {max_iter} iterations. Raise max_iter to let them settle.")
    if not sizes.all():
        record.warn(f"{(sizes == 0).sum()} of the {k} tissues are the likeliest nowhere. Lower k or smoothness.")
    soft = classes.weights[order] * volume.voxel_mm3
    return record.result(
        volume,
        maps,
        tables={"clusters": cluster_table(volume, sizes[order], means[order], membership_mm3=soft)},
        device=backend.description,
        settings={"correct_bias": correct_bias},
        summary={"voxels": len(labels), "iterations": iterations} | ({} if brain is None else {"brain_found": True}),
        mask=inside,
    )


def _covered(backend: Backend, volume: Volume, inside: np.ndarray, has_mask: bool, record: Record) -> np.ndarray:
    """The voxels that every image covers. Among several images, one that does not say is judged by its zeros."""
    frames = volume.data if volume.ndim == 4 else volume.data[None]
    coverage = known_coverage(volume)
    if len(coverage) > 1 and volume.placed:
        coverage = [
            coverage_by_zeros(compute.to_host(frame)) if covered is None else covered
            for frame, covered in zip(frames, coverage, strict=True)
        ]
    covered = within_coverage(volume, inside, coverage, record)
    assert covered is not None
    if not has_mask and has_scalp(backend, volume, compute.to_host(frames[0]), covered):
        record.warn(
            f"{volume.name} shows a whole head, so the classes hold its scalp and neck too, and their volumes are not "
            "the brain's. For the brain's tissues, give a brain mask."
        )
    return covered


def _foreground(volume: Volume, record: Record) -> np.ndarray:
    """The voxels that are not 0 throughout. If the border is among them but dark, the bright part instead."""
    frames = [compute.to_host(frame) for frame in (volume.data if volume.ndim == 4 else [volume.data])]
    inside = np.logical_or.reduce([abs(frame) > 0 if frame.dtype.kind == "f" else frame != 0 for frame in frames])
    if share_of_border(inside) > 0.5:
        bright = brain_in(frames[0], volume)
        if bright.any() and share_of_border(bright) < 0.2:
            record.warn("No mask was given, so the dark surround was taken as background. A brain mask is safer.")
            return bright
        record.warn("No mask was given and no background was found, so any air counts as a tissue. Give a brain mask.")
    return inside


def _usable_values(
    backend: Backend, volume: Volume, inside: np.ndarray, k: int, record: Record
) -> tuple[Array, np.ndarray]:
    values = backend.upload(volume.gather(inside))
    usable = (abs(values) < LARGEST_VALUE).all(axis=0)
    count = count_true(usable)
    if count < k:
        raise MedGPUError(f"k is {k}, but {volume.name} has {count} usable voxels. Lower k or check it.")
    if count == len(usable):
        return values, inside
    record.warn(
        f"{len(usable) - count:,} voxels with NaN, infinite or huge (1e15) values were left out, and have the label 0."
    )
    inside = volume.scatter(backend.download(usable), inside, "mask").data
    return values.take(backend.xp.flatnonzero(usable), axis=1), inside


def _scaled(
    backend: Backend, values: Array, name: str, rng: np.random.Generator, record: Record
) -> tuple[Array, Array]:
    """The features that vary, with mean 0 and variance 1 and their far outliers drawn in; and a sample of them."""
    xp = backend.xp
    count = values.shape[1]
    least, most = (backend.download(extreme) for extreme in (values.min(axis=1), values.max(axis=1)))
    if (least == most).all():
        raise MedGPUError(f"{name} is constant in the voxels to classify, so it shows no tissues. Check the image.")
    if (least == most).any():
        constant = ", ".join(map(str, np.flatnonzero(least == most)))
        record.warn(f"Frame(s) {constant} of {name}, counted from 0, are constant and played no part.")
    varying = np.flatnonzero(least < most)
    values = values.take(backend.upload(varying), axis=0)
    least = least[varying]
    most = most[varying]
    drawn = np.arange(min(count, _SAMPLE))
    if count > _SAMPLE:  # with the extremes, so that the sample varies too
        extremes = map(backend.download, (values.argmin(axis=1), values.argmax(axis=1)))
        drawn = np.concatenate([rng.choice(count, _SAMPLE, replace=False), *extremes])
    chosen = backend.upload(drawn)
    sample = backend.download(values.take(chosen, axis=1)).astype(np.float64)
    low, high = np.quantile(sample, [0.005, 0.995], axis=1)
    low, high = np.where(low < high, [2 * low - high, 2 * high - low], [least, most])[..., None]
    sample = sample.clip(low, high)
    terms = low, high, sample.mean(axis=1, keepdims=True), sample.std(axis=1, keepdims=True)
    low, high, mean, spread = backend.upload(np.array(terms), np.float32)
    xp.minimum(xp.maximum(values, low, out=values), high, out=values)
    values -= mean
    values /= spread
    return values, values.take(chosen, axis=1)


def _scatter(backend: Backend, values: Array) -> np.ndarray:
    """The mean outer product of (features, voxels) values."""
    pieces = (values[:, part].astype(np.float64) for part in compute.spans(values.shape[1], 4 * _SAMPLE))
    return np.asarray(sum(backend.download(piece @ piece.T) for piece in pieces) / values.shape[1])
