"""An estimator's maps as one (rows, voxels) array: computing it, and taking it apart.

After the maps come rows of flags, with a bit for each map that can be undetermined, and last the status.
"""

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array, Backend, Executor, Part, Progress, cancellable
from napari_medgpu.core.result import Map
from napari_medgpu.core.volume import Volume
from napari_medgpu.dmri.solvers import components
from napari_medgpu.dmri.solvers.batches import Batch, in_batches
from napari_medgpu.dmri.solvers.estimator import Estimate, Estimator, Status

_BITS = 24  # in a float32


def fit_rows(
    executor: Executor,
    estimator: Estimator,
    signals: Array,
    to_scanner: np.ndarray,
    *,
    is_masked: bool,
    progress: Progress,
) -> np.ndarray:
    """Fit (measurements, voxels) `signals`, a share of the voxels for each of the executor."""
    blank = Status.NOT_FITTED if is_masked else Status.OUTSIDE
    parts = []
    for share in executor.split(signals.shape[1], signals.nbytes):
        work = partial(_fit_share, estimator.of_voxels(share), to_scanner, blank)
        parts.append(Part(work, [signals[:, share]], share.stop - share.start))
    rows = executor.run(parts, progress)
    return np.hstack(rows) if len(rows) > 1 else rows[0]


def _fit_share(
    estimator: Estimator, to_scanner: np.ndarray, blank: Status, backend: Backend, progress: Progress, signals: Array
) -> np.ndarray:
    cancellable(partial(estimator.build, backend.is_gpu), progress)
    job = partial(_rows, estimator, estimator.on(backend), to_scanner, blank)
    count = sum(quantity.frames for quantity in estimator.quantities) + _flag_rows(estimator) + 1
    return in_batches(
        backend, signals, job, count, progress, working_bytes=estimator.working_bytes, effort=estimator.effort
    )


def _flag_rows(estimator: Estimator) -> int:
    return compute.blocks(len(estimator.uncertain), _BITS) if estimator.uncertain else 0


def _rows(
    estimator: Estimator, job: Callable[[Batch], Estimate], to_scanner: np.ndarray, blank: Status, batch: Batch
) -> Array:
    """A batch's maps and status as one array. `blank` is the status of a voxel that is all zeros."""
    with np.errstate(all="ignore"):  # voxels that cannot be fitted, and branches not taken, may hold anything
        estimate = job(batch)
        values = []
        xp = compute.array_module(estimate.peak)
        fitted = estimate.peak > 0
        maps = estimate.maps
        if components.QUANTITIES[0] in estimator.quantities:
            maps = maps | components.of_tensor(maps, to_scanner)
        for quantity in estimator.quantities:
            value = maps[quantity.name]
            value = _directions(value.reshape(-1, 3, batch.voxels), to_scanner) if quantity.holds_axes else value
            values.append(value.reshape(-1, batch.voxels))
    flags = xp.zeros((_flag_rows(estimator), batch.voxels), np.float32)
    for index, name in enumerate(estimator.uncertain):
        flags[index // _BITS] += estimate.undetermined[name] * np.float32(2 ** (index % _BITS))
    values.append(flags)
    status = xp.where(fitted, estimate.status, xp.where(estimate.peak < 0, int(Status.NOT_FITTED), int(blank)))
    return xp.concatenate([xp.where(fitted, xp.concatenate(values), np.float32(0)), status.astype(np.float32)[None]])


def _directions(axes: Array, to_scanner: np.ndarray) -> Array:
    """(axes, 3, voxels) in the scanner, as the unit vectors whose largest components are positive."""
    xp = compute.array_module(axes)
    x, y, z = (axes[:, 0] * a + axes[:, 1] * b + axes[:, 2] * c for a, b, c in to_scanner.tolist())
    largest = xp.where(abs(x) >= abs(y), x, y)
    largest = xp.where(abs(largest) >= abs(z), largest, z)
    length = xp.copysign(xp.maximum(xp.sqrt(x * x + y * y + z * z), 1e-30), largest)
    return xp.stack([x / length, y / length, z / length], axis=1)


def is_fitted(status: np.ndarray) -> np.ndarray:
    return (status != int(Status.OUTSIDE)) & (status != int(Status.NOT_FITTED))


def maps_from(
    estimator: Estimator, volume: Volume, inside: np.ndarray | None, rows: np.ndarray, status: np.ndarray
) -> list[Map]:
    quantities = estimator.quantities
    edges = itertools.pairwise(itertools.accumulate((quantity.frames for quantity in quantities), initial=0))
    values = [*(rows[first] if last == first + 1 else rows[first:last] for first, last in edges), status]
    names = [*(quantity.name for quantity in quantities), "status"]
    fitted = is_fitted(status)
    flags = rows[len(rows) - 1 - _flag_rows(estimator) : -1].astype(np.uint32)
    is_all_fitted = inside is not None and fitted.all()
    usual = np.asarray(volume.scatter(fitted, inside, "covered").data)

    def covered(name: str) -> np.ndarray:
        if name in estimator.uncertain:
            row, bit = divmod(estimator.uncertain.index(name), _BITS)
            if (is_open := flags[row] & (1 << bit)).any():
                return np.asarray(volume.scatter(fitted & (is_open == 0), inside, "covered").data)
        return usual

    def image_of(index: int) -> Volume:
        image = volume.scatter(values[index], inside, names[index])
        if values[index] is status or ((own := covered(names[index])) is usual and is_all_fitted):
            return image
        return image.knowing(covered=own)

    *images, labels = compute.in_threads(image_of, range(len(names)))
    meanings = {
        Status.OUTSIDE: "outside the mask or, without one, all zeros",
        Status.NOT_FITTED: "not fitted (NaN, infinite, constant or without signal)",
        **estimator.statuses,
    }
    frame = ", in RAS axes" if volume.placed else ", in the gradients' frame"
    return [
        *(
            Map(
                image,
                quantity.kind,
                quantity.description + frame * quantity.holds_axes,
                quantity.unit,
                weight=quantity.weight,
                primary=image is images[0],
            )
            for image, quantity in zip(images, quantities, strict=True)
        ),
        Map(labels, "labels", "; ".join(f"{value:d}: {meanings[value]}" for value in sorted(meanings))),
    ]
