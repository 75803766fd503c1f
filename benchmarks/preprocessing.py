"""fMRI preprocessing, and the time and error of motion correction beside SimpleITK's.

The head is the sample brain, or the first volume of the image that BENCHMARK_EPI names.
"""

import os
import time
from unittest.mock import patch

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

import napari_medgpu as mg
from benchmarks.timing import Row, measure, noise, peer
from napari_medgpu.compute import in_threads
from napari_medgpu.fmri.preprocessing import preprocess
from napari_medgpu.samples import head

_UNITS = np.repeat([1, np.pi / 180], 3)  # from mm and degrees


def head_at(shape: tuple[int, ...], spacing_mm: tuple[float, ...]) -> mg.Volume:
    step = np.array(spacing_mm) / head.GRID.spacing_mm
    fine = ndimage.gaussian_filter(np.tensordot([1250, 950, 700], head.tissues(), 1), 0.4 * step)
    offset = (np.array(fine.shape) - 1) / 2 - step * (np.array(shape) - 1) / 2
    return mg.Volume(ndimage.affine_transform(fine, step, offset, shape, order=1), np.diag([*spacing_mm[::-1], 1]))


def moving_run(still: mg.Volume, motion: np.ndarray, frames: int) -> mg.Volume:
    """The head at each of these poses in turn, moved by SciPy's quintic splines, with noise of 1% of its tissue."""
    image = np.asarray(still.data, float).reshape(-1, *still.grid_shape)[0]
    axes, middle = still.affine[:3, 2::-1], (np.array(image.shape) - 1) / 2

    def move(pose: np.ndarray) -> np.ndarray:
        back = np.linalg.inv(axes) @ Rotation.from_euler("xyz", pose[3:]).as_matrix().T
        offset = middle - back @ (axes @ middle + pose[:3])
        return ndimage.affine_transform(image, back @ axes, offset, order=5, mode="nearest").astype(np.float32)

    poses, data = in_threads(move, motion), noise((frames, *image.shape))
    sigma = 0.01 * float(np.median(image[image > image.mean()]))
    in_threads(lambda t: np.add(sigma * data[t], poses[t % len(poses)], out=data[t]), range(frames))
    return mg.Volume(data, still.affine, tr=2)


def known_motion(count: int, most: float) -> np.ndarray:
    return np.vstack([np.zeros(6), np.random.default_rng(0).uniform(-most, most, (count - 1, 6))]) * _UNITS


def _error(found: np.ndarray, motion: np.ndarray) -> str:
    error = ((found - np.resize(motion, found.shape)) / _UNITS)[1:]
    mm, degrees = np.median(np.linalg.norm(error.reshape(-1, 2, 3), axis=2), axis=0)
    return f"{mm:.3f} mm and {degrees:.3f} degrees"


def _simpleitk(run: mg.Volume) -> np.ndarray:
    """Least squares of a fifth of the intensities at two scales, then one cubic resampling; one thread."""
    import SimpleITK as sitk

    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    axes, spacing = run.affine[:3, :3], run.spacing_mm[::-1]

    def image(values: np.ndarray) -> sitk.Image:
        made = sitk.GetImageFromArray(values)
        made.SetSpacing(spacing.tolist())
        made.SetDirection((axes / spacing).ravel().tolist())
        made.SetOrigin((-axes @ (np.array(values.shape[::-1]) - 1) / 2).tolist())
        return made

    reference, found = image(run.data[0]), []
    for moving in map(image, run.data):
        method, transform = sitk.ImageRegistrationMethod(), sitk.Euler3DTransform()
        transform.SetComputeZYX(True)
        method.SetMetricAsMeanSquares()
        method.SetInterpolator(sitk.sitkLinear)
        method.SetOptimizerAsRegularStepGradientDescent(2.0, 0.002, 300, 0.7, gradientMagnitudeTolerance=1e-8)
        method.SetMetricSamplingStrategy(method.REGULAR)
        method.SetMetricSamplingPercentage(0.2, seed=1)
        method.SetOptimizerScalesFromPhysicalShift()
        method.SetShrinkFactorsPerLevel([2, 1])
        method.SetSmoothingSigmasPerLevel([4, 0])
        method.SetInitialTransform(transform, inPlace=True)
        method.Execute(reference, moving)
        sitk.Resample(moving, reference, transform, sitk.sitkBSpline)
        found.append(np.roll(transform.GetParameters(), 3))
    return np.array(found)


def _name(run: mg.Volume) -> str:
    return "x".join(map(str, run.shape[::-1]))


def _everything(run: mg.Volume, device: str, repeats: int, multiband: int = 1) -> Row:
    row = measure(lambda: preprocess(run, slice_order="interleaved", multiband=multiband, device=device), repeats)
    return {"job": f"`fmri.preprocess`, all steps, {_name(run)}"} | row


def _motion_alone(still: mg.Volume, frames: int, device: str) -> Row:
    motion = known_motion(20, 5)
    run = moving_run(still, motion, frames)

    def correct() -> mg.Result:
        return preprocess(run, steps=["motion"], reference=0, device=device)

    row: Row = {"job": f"motion correction of up to 5 mm and 5 degrees, {_name(run)}"} | measure(correct, 3)
    row["note"] = f"median error {_error(correct().tables['motion'].to_numpy()[:, :6], motion)}"
    if peer("SimpleITK"):
        start = time.process_time()
        found = _simpleitk(run.with_data(run.data[: len(motion)]))
        row["peer"], row["peer_seconds"] = "SimpleITK, one core", (time.process_time() - start) * frames / len(motion)
        row["note"] = f"{row['note']}; the peer's {_error(found, motion)}, timed on {len(motion)} volumes"
    return row


def run(device: str, quick: bool) -> list[Row]:
    still, frames = head_at((22, 64, 64), (6, 3.75, 3.75)), 40 if quick else 200
    rows = [_everything(moving_run(still, known_motion(20, 2), frames), device, 3)]
    epi = os.environ.get("BENCHMARK_EPI")
    rows.append(_motion_alone(mg.load(epi) if epi else still, frames, device))
    if not quick:
        large = moving_run(head_at((72, 90, 104), (2, 2, 2)), known_motion(8, 2), 1200)
        with patch.dict(os.environ, MEDGPU_MEMORY_LIMIT="4GB"):
            rows.append(_everything(large, device, 1, multiband=8) | {"note": "within 4 GB"})
    return rows
