"""What the presets share: nested progress, sums by label, and the table of clusters."""

import re

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress, ProgressCallback, spans
from napari_medgpu.core.tables import AnyTable, as_columns
from napari_medgpu.core.volume import Volume

STEPS = 1000
"""The total of a preset's progress."""
_VALUES_ON_CPU, _VALUES_ON_GPU = 1 << 17, 1 << 24  # in one part of a job


def stage(counter: Progress, steps: int) -> ProgressCallback:
    """A callback for an inner job, whose whole work counts as the next `steps` of `counter`."""
    start = counter.done

    def report(done: int, total: int) -> None:
        counter.advance(start + steps * done // total - counter.done)

    report.note = counter.note  # type: ignore[attr-defined]
    return report


def parts(
    backend: Backend, count: int, values_each: int, bytes_per_value: int, reserved: float = 0, scale: int = 1
) -> list[slice]:
    """`count` items in parts that suit the device's caches, and of which all workers' fit in its budget.

    `scale` makes a CPU's parts larger, for work that has much to do once a part.
    """
    most = max(1, (_VALUES_ON_GPU if backend.is_gpu else scale * _VALUES_ON_CPU) // values_each)
    each = values_each * bytes_per_value * max(1, min(count, backend.workers))
    return spans(count, backend.how_many_fit(each, reserved=reserved, most=most))


def sums_by_label(backend: Backend, values: Array, labels: np.ndarray, count: int, progress: Progress) -> np.ndarray:
    """The (count, features) float64 sums of (features, voxels) values, for labels from 0."""
    sizes = np.bincount(labels, minlength=count)
    used = np.flatnonzero(sizes)
    order = backend.xp.argsort(backend.upload(labels))
    starts = backend.upload((np.cumsum(sizes) - sizes)[used])
    sums = np.zeros((count, len(values)))

    def add(part: slice) -> None:
        rows = backend.upload(values[part]).take(order, axis=1).astype(np.float64)
        sums[used, part] = backend.download(backend.xp.add.reduceat(rows, starts, axis=1)).T

    backend.each(add, parts(backend, len(values), len(labels), 40, order.nbytes), lambda _: progress.advance(0))
    return sums


def means_by_label(
    backend: Backend, volume: Volume, labels: np.ndarray, k: int, progress: Progress
) -> tuple[np.ndarray, np.ndarray]:
    """The sizes and (k, frames) means of labels 1 to k of an image. An empty one has NaN."""
    inside = labels > 0
    own = labels[inside] - 1
    sizes = np.bincount(own, minlength=k)
    sums = sums_by_label(backend, volume.gather(inside), own, k, progress)
    return sizes, sums / np.where(sizes, sizes, np.nan)[:, None]


def centres_in(table: AnyTable, prefix: str = "centre_") -> np.ndarray:
    """The numbered columns of a table, as an array."""
    numbered = [values for name, values in as_columns(table).items() if re.fullmatch(rf"{prefix}\d+", name)]
    return np.array(numbered, np.float64).T


def share_of_border(inside: np.ndarray) -> float:
    """Of the faces along the two longest axes, since a thin slab's other faces cut through the head."""
    faces = [inside.take([0, -1], axis).ravel() for axis in np.argsort(inside.shape, kind="stable")[-2:]]
    return float(np.concatenate(faces).mean())
