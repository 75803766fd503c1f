"""`fit`: from a scan to its maps."""

import math
import os
from collections.abc import Callable
from functools import partial
from typing import Literal, TypeAlias

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array, Progress, ProgressCallback
from napari_medgpu.compute.memory import shortage
from napari_medgpu.dmri import quality
from napari_medgpu.dmri.batches import Batch, cancellable, in_batches
from napari_medgpu.dmri.estimator import Estimate, Estimator, Status
from napari_medgpu.dmri.noddi import Noddi
from napari_medgpu.dmri.protocol import doubts_about, protocol_of
from napari_medgpu.dmri.tensor import Tensor
from napari_medgpu.errors import MedGPUError, check_choice
from napari_medgpu.gradients import Gradients, fsl_to_scanner
from napari_medgpu.io import ImageLike, as_mask, as_volume
from napari_medgpu.io.gradient_files import check_length, gradient_fault, read_gradients
from napari_medgpu.result import Map, Record, Result
from napari_medgpu.volume import Volume

GradientsLike: TypeAlias = Gradients | tuple[str | os.PathLike[str], str | os.PathLike[str]]

MODELS: dict[str, type[Estimator]] = {"tensor": Tensor, "noddi": Noddi}


def fit(
    dwi: ImageLike,
    model: Literal["tensor", "noddi"],
    *,
    gradients: GradientsLike | None = None,
    mask: ImageLike | None = None,
    device: str = "auto",
    progress: ProgressCallback | None = None,
) -> Result:
    """Fit a diffusion model to each voxel.

    Parameters
    ----------
    dwi : Volume, file name, nibabel image or array
        A diffusion scan, corrected for motion and eddy currents. An array is in the order ``(t, z, y, x)``.
    model : {"tensor", "noddi"}
        The diffusion tensor by weighted least squares, or NODDI with a Watson distribution by Levenberg-Marquardt
        least squares. NODDI needs two or more shells.
    gradients : Gradients, or the names of a .bval and a .bvec file, optional
        By default those that were found beside the scan.
    mask : Volume, file name, nibabel image or array, optional
        The voxels to fit. By default every voxel that has signal.
    device : {"auto", "cpu", "cuda", "cuda:N"}
        Where to compute.
    progress : callable, optional
        Called as ``progress(done, total)``. It may raise to cancel.

    Returns
    -------
    Result
        For the tensor ``fa``, ``md``, ``ad`` and ``rd`` (in mm^2/s); for NODDI ``ndi``, ``odi``, ``fiso``,
        ``neurite_fraction`` and ``residual``;
        for both ``s0``, ``direction`` and ``status``. Directions are unit vectors in RAS axes, or in
        the gradients' own frame if the scan has no affine.

    References
    ----------
    Veraart et al. 2013, doi:10.1016/j.neuroimage.2013.05.028.
    Zhang et al. 2012, doi:10.1016/j.neuroimage.2012.03.072.

    Examples
    --------
    >>> import numpy as np, napari_medgpu as mg
    >>> bvecs = np.random.default_rng(0).normal(size=(31, 3))
    >>> table = mg.dmri.Gradients([0] + [1000] * 30, bvecs / np.linalg.norm(bvecs, axis=1, keepdims=True))
    >>> signal = np.exp(-table.bvals * (table.bvecs**2 @ [1.7e-3, 0.3e-3, 0.3e-3]))
    >>> result = mg.dmri.fit(signal.reshape(31, 1, 1, 1), "tensor", gradients=table)
    >>> round(result["fa"].data.item(), 3)
    0.799
    """
    record = Record("dmri.fit")
    check_choice("model", model, MODELS)
    volume = as_volume(dwi, "dwi")
    volume.require_frames(7, "a diffusion fit", "Give the whole scan, with a volume for each gradient.")
    table = _gradients_for(volume, gradients)
    protocol = protocol_of(table, volume.name)
    estimator = MODELS[model](protocol, volume.name)
    inside = as_mask(mask, volume)

    counter = Progress(progress, math.prod(volume.grid_shape) if inside is None else int(np.count_nonzero(inside)))
    signals = _gathered(volume, inside, counter)  # first, since the budget is taken from the memory that is left
    with compute.on(device) as backend:
        cancellable(partial(estimator.build, backend.is_gpu), counter)
        to_scanner = fsl_to_scanner(volume.affine) if volume.placed else np.eye(3)
        blank = Status.OUTSIDE if inside is None else Status.NOT_FITTED
        job = partial(_rows, estimator, estimator.on(backend), to_scanner, blank)
        rows = in_batches(backend, signals, job, len(estimator.quantities) + 4, counter)

    status = rows[-1].astype(np.uint8)
    counts = {value: int(np.count_nonzero(status == int(value))) for value in Status}
    fitted = (status != int(Status.OUTSIDE)) & (status != int(Status.NOT_FITTED))
    if not (voxels := int(np.count_nonzero(fitted))):
        raise MedGPUError(
            f"No voxel of {volume.name} can be fitted: each is constant, without signal, or holds NaN or infinity. "
            "Check the scan and the mask."
        )
    if not volume.header.has_orientation:
        record.warn(
            f"The header of {volume.name} gives no orientation, so left and right in the directions are a guess."
        )
    record.warnings += doubts_about(table, protocol)
    record.warnings += quality.doubts_about_levels(signals, fitted, protocol)
    record.warnings += quality.doubts_about_counts(counts, voxels)
    return record.result(
        volume,
        _maps(estimator, volume, inside, [*rows[:-4], rows[-4:-1], status]),
        device=backend.description,
        settings={"model": model, **estimator.settings},
        summary={
            "voxels": voxels,
            "measurements": len(table),
            **{value.name.lower(): counts[value] for value in (*estimator.statuses, Status.NOT_FITTED)},
        },
    )


def _gradients_for(volume: Volume, given: GradientsLike | None) -> Gradients:
    gradients = volume.gradients if given is None else given
    if gradients is None:
        raise MedGPUError(
            gradient_fault(volume)
            or f"{volume.name} has no gradients. Put its .bval and .bvec files beside it, with the same name, "
            "or give them as the gradients."
        )
    if isinstance(gradients, tuple | list) and len(gradients) == 2:
        is_named = all(isinstance(part, str | os.PathLike) for part in gradients)
        gradients = read_gradients(*gradients) if is_named else gradients
    if not isinstance(gradients, Gradients):
        raise MedGPUError("gradients must be Gradients(bvals, bvecs), or the names of a .bval and a .bvec file.")
    check_length(gradients, volume)
    return gradients


def _gathered(volume: Volume, inside: np.ndarray | None, progress: Progress) -> Array:
    gather, on_gpu = partial(volume.gather, inside), compute.is_cupy(volume.data)
    try:
        return gather() if on_gpu else cancellable(gather, progress)  # a CuPy array stays on its caller's stream
    except MemoryError as error:
        raise shortage(f"a float32 copy of the voxels of {volume.name} does not fit", is_gpu=on_gpu) from error


def _rows(
    estimator: Estimator, job: Callable[[Batch], Estimate], to_scanner: np.ndarray, blank: Status, batch: Batch
) -> Array:
    """A batch's scalars, direction and status as one array. `blank` is the status of a voxel that is all zeros."""
    estimate = job(batch)
    xp, fitted = compute.array_module(estimate.peak), estimate.peak > 0
    values = [estimate.scalars[quantity.name] for quantity in estimator.quantities]
    values += _direction(estimate.axis, to_scanner)
    status = xp.where(fitted, estimate.status, xp.where(estimate.peak < 0, int(Status.NOT_FITTED), int(blank)))
    return xp.concatenate([xp.where(fitted, xp.stack(values), np.float32(0)), status.astype(np.float32)[None]])


def _direction(axis: Array, to_scanner: np.ndarray) -> list[Array]:
    """An axis in the scanner, as the unit vector whose largest component is positive."""
    xp = compute.array_module(axis)
    x, y, z = (axis[0] * a + axis[1] * b + axis[2] * c for a, b, c in to_scanner.tolist())
    largest = xp.where(abs(x) >= abs(y), x, y)
    largest = xp.where(abs(largest) >= abs(z), largest, z)
    length = xp.copysign(xp.maximum(xp.sqrt(x * x + y * y + z * z), 1e-30), largest)
    return [x / length, y / length, z / length]


def _maps(estimator: Estimator, volume: Volume, inside: np.ndarray | None, values: list[np.ndarray]) -> list[Map]:
    names = [*(quantity.name for quantity in estimator.quantities), "direction", "status"]
    *scalars, direction, status = compute.in_threads(
        lambda index: volume.scatter(values[index], inside, names[index]), range(len(names))
    )
    meanings = {
        Status.OUTSIDE: "outside the mask or, without one, all zeros",
        Status.NOT_FITTED: "not fitted (NaN, infinite, constant or without signal)",
        **estimator.statuses,
    }
    frame = "RAS axes" if volume.placed else "the gradients' frame"
    return [
        *(
            Map(scalar, quantity.kind, quantity.description, quantity.unit, primary=scalar is scalars[0])
            for scalar, quantity in zip(scalars, estimator.quantities, strict=True)
        ),
        Map(direction, "direction", f"{estimator.direction}, in {frame}", weight=estimator.direction_weight),
        Map(status, "labels", "; ".join(f"{value:d}: {meanings[value]}" for value in sorted(meanings))),
    ]
