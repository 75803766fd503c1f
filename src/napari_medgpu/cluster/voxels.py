"""From an image's voxels to the engine's points."""

import numpy as np

from napari_medgpu import compute
from napari_medgpu.cluster.metrics import Metric
from napari_medgpu.cluster.points import Points
from napari_medgpu.compute import Array, Backend, Progress
from napari_medgpu.core.result import Record
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError

LARGEST_VALUE = 1e15  # squares of larger ones could overflow float32; they are markers for "no data"
_GPU_VALUES, _CPU_VALUES = 1 << 25, 1 << 18  # that are embedded at a time
_BYTES_PER_VALUE = 48
_LEAST_DISTINCT = 8
_COARSEST_STEP = 1e-3
_LEAST_MARKER = 1e6  # below it, so wide a range is a map that tails off towards 0, such as one of probabilities


def usable_points(
    backend: Backend,
    volume: Volume,
    inside: np.ndarray | None,
    metric: Metric,
    k: int,
    record: Record,
    progress: Progress,
    *,
    least: int,
) -> tuple[Points, np.ndarray | None]:
    """The voxels inside the mask that the metric can use, of which there must be `least`, and the mask of those."""

    def points_of(values: Array, is_ours: bool) -> Points:
        if (count := values.shape[1]) < least:
            cause = f" Those {metric.unusable.rstrip(',')} do not count." if is_ours else ""
            raise MedGPUError(f"k is {k}, but {volume.name} has {count} usable voxels.{cause} Lower k or check it.")
        return Points(backend, values, k, progress, is_ours=is_ours)

    values = (
        compute.cancellable(lambda: volume.gather(inside), progress)
        if compute.is_dask(volume.data)
        else volume.gather(inside)
    )
    if metric.is_plain:
        points = points_of(values, False)
        if points.largest < LARGEST_VALUE:
            return points, inside
        del points
    positions = None
    if metric.position_weight:
        positions = positions_mm(volume, np.arange(values.shape[1]) if inside is None else np.flatnonzero(inside))
    values, usable = _embedded(backend, values, metric, positions)
    if left_out := np.count_nonzero(~usable):
        record.warn(f"{left_out:,} voxels {metric.unusable} were left out, and have the label 0.")
        inside = volume.scatter(usable, inside, "mask").data
    return points_of(values, True), inside


def check_range(points: Points, name: str) -> None:
    """Refuse values so far from the rest that sums which reach them could not tell the rest apart."""
    widest = int(points.reach.argmax())
    if points.reach[widest] < _LEAST_MARKER:
        return
    sample = np.unique(points.sample_of(widest))
    if len(sample) < _LEAST_DISTINCT:
        return
    spread = float(sample[3 * len(sample) // 4] - sample[len(sample) // 4])
    if points.steps[widest] > _COARSEST_STEP * spread:
        raise MedGPUError(
            f"{name} has values up to {points.largest:.3g}, too far from the rest, which differ by about {spread:.3g}. "
            "If those mark missing data or failed fits, mask them or set them to NaN."
        )


def positions_mm(volume: Volume, voxels: np.ndarray) -> np.ndarray:
    """The (3, n) RAS positions of voxels, given by their flat indices."""
    indices = np.unravel_index(voxels, (1, *volume.grid_shape)[-3:])[::-1]
    return volume.affine[:3, :3] @ np.array(indices) + volume.affine[:3, 3:]


def _embedded(
    backend: Backend, values: Array, metric: Metric, positions: np.ndarray | None
) -> tuple[Array, np.ndarray]:
    """The usable voxels' features, on the device if there is room, and which voxels those are."""
    xp = backend.xp
    count = values.shape[1]
    rows = metric.columns + 3 * (metric.name == "axial")
    stays = backend.is_gpu and 4 * rows * count <= 0.2 * backend.budget
    most = max(1, (_GPU_VALUES if backend.is_gpu else _CPU_VALUES) // rows)
    size = backend.how_many_fit(2 * backend.workers * _BYTES_PER_VALUE * rows, most=most)
    usable = np.empty(count, bool)
    pieces = {}

    def embed(part: slice) -> None:
        columns = backend.upload(values[:, part]).astype(np.float64)
        is_usable = (abs(columns) < LARGEST_VALUE).all(axis=0)
        if positions is not None:
            columns = xp.concatenate([columns, backend.upload(positions[:, part])])
        features = metric.embedded(columns)
        is_usable &= (abs(features) < LARGEST_VALUE).all(axis=0)
        piece = features.take(xp.flatnonzero(is_usable), axis=1).astype(np.float32)
        usable[part] = backend.download(is_usable)
        pieces[part.start] = piece if stays else backend.download(piece)

    backend.each(embed, compute.spans(count, size))
    return (xp if stays else np).concatenate([pieces.pop(start) for start in sorted(pieces)], axis=1), usable
