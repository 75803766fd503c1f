"""FLIRT's matrices and FNIRT's warps. They are in scaled voxels, so they mean nothing without their images' grids."""

from pathlib import Path

import nibabel
import numpy as np

from napari_medgpu.core.grid import Grid
from napari_medgpu.core.transform import Transform
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.tables.text import parse_numbers

_DISPLACEMENTS = 2006
_CUBIC_SPLINES = 2007
INTENTS = range(2006, 2010)


def parse_matrix(text: str, path: Path, moving: Grid | None, fixed: Grid | None) -> Transform:
    numbers = parse_numbers(text.split("\n"), path, 4)
    if numbers.shape != (4, 4):
        raise MedGPUError(f"{path} holds no 4x4 matrix, and no transform of ITK's. Check that it is the right file.")
    if moving is None or fixed is None:
        raise _without_images(path, "matrix")
    backwards = Transform.linear(numbers).inverse.matrix
    return Transform.linear(
        np.linalg.solve(_to_scaled(moving), backwards @ _to_scaled(fixed)), fixed=fixed, moving=moving
    )


def matrix_text(transform: Transform) -> str:
    assert transform.fixed is not None
    assert transform.moving is not None
    matrix = _to_scaled(transform.fixed) @ transform.inverse.matrix @ np.linalg.inv(_to_scaled(transform.moving))
    return "".join("  ".join(f"{value:.10f}" for value in row) + "\n" for row in matrix)


def read_warp(image: nibabel.Nifti1Image, path: Path, moving: Grid | None, fixed: Grid | None) -> Transform:
    intent = image.header["intent_code"]
    if image.shape[3:] != (3,):
        raise MedGPUError(
            f"{path} is an image of shape {image.shape}, with no vector in each voxel. Give a warp's file."
        )
    if intent in INTENTS and intent not in (_DISPLACEMENTS, _CUBIC_SPLINES):
        raise MedGPUError(
            f"{path} holds coefficients that are not cubic splines. Convert it with fnirtfileutils --withaff."
        )
    if intent != _CUBIC_SPLINES:
        own = Grid(image.shape[2::-1], image.affine, code=int(image.header["sform_code"] or image.header["qform_code"]))
        fixed = (
            fixed if fixed and fixed.shape == own.shape and np.allclose(fixed.affine, own.affine, atol=1e-3) else own
        )
    if moving is None or fixed is None:
        raise _without_images(path, "warp")
    values = np.asarray(image.dataobj, np.float32).T
    scaled = _mapped(_to_scaled(fixed) @ fixed.affine, np.indices(fixed.shape_3d, np.float32)[::-1])
    if intent == _CUBIC_SPLINES:
        targets = _mapped(np.linalg.inv(image.header.get_sform()), scaled) + _from_splines(image, values, path, fixed)
    else:
        # No header says whether a field is relative or absolute. As in FSL, the reading with less spread is taken.
        is_absolute = (values - scaled).std(axis=(1, 2, 3)).sum() < values.std(axis=(1, 2, 3)).sum()
        targets = values if is_absolute else values + scaled
    return _through(_mapped(np.linalg.inv(_to_scaled(moving)), targets), moving, fixed)


def _from_splines(image: nibabel.Nifti1Image, coefficients: np.ndarray, path: Path, fixed: Grid) -> np.ndarray:
    """The displacement at each fixed voxel. The header holds the knots' spacing, and the fixed grid's size."""
    header = image.header
    shape = tuple(int(header[f"qoffset_{axis}"]) for axis in "zyx")
    spacing = [header[f"intent_p{axis}"] for axis in "123"]
    if shape != fixed.shape_3d or not np.allclose(spacing, np.linalg.norm(fixed.affine[:3, :3], axis=0), rtol=1e-3):
        raise MedGPUError(
            f"{path} was found for a fixed image on another grid. Give the reference that FNIRT was given."
        )
    if np.linalg.det(fixed.affine) > 0:
        raise MedGPUError(
            f"{path} holds coefficients, which are read only for a reference in FSL's own left-right order. "
            "Convert it with fnirtfileutils --withaff."
        )
    field = coefficients
    for axis, (length, knot_step) in enumerate(zip(shape, header["pixdim"][3:0:-1], strict=True), 1):
        first_knot = -1 if knot_step > 1 else 0
        distance = np.abs(np.arange(length)[:, None] / knot_step - first_knot - np.arange(field.shape[axis]))
        weights = (np.maximum(2 - distance, 0) ** 3 - 4 * np.maximum(1 - distance, 0) ** 3) / 6
        field = np.moveaxis(np.tensordot(weights.astype(np.float32), field, (1, axis)), 0, axis)
    return field


def _through(targets: np.ndarray, moving: Grid, fixed: Grid) -> Transform:
    """The transform that takes the fixed voxels to these points: the nearest affine, and a field for the rest."""
    points = _mapped(fixed.affine, np.indices(fixed.shape_3d, np.float32)[::-1])
    some = (slice(None), *(slice(None, None, max(1, length // 16)) for length in fixed.shape_3d))
    design = np.vstack([points[some].reshape(3, -1), np.ones(points[some][0].size)]).T
    matrix = np.eye(4)
    if not np.isfinite(targets).all():
        raise ValueError("it holds NaN or infinite values")
    matrix[:3] += np.linalg.lstsq(design, (targets - points)[some].reshape(3, -1).T)[0].T
    rest = _mapped(np.linalg.inv(matrix), targets) - points
    return Transform.deformable(matrix, rest, fixed.affine, fixed=fixed, moving=moving)


def _to_scaled(grid: Grid) -> np.ndarray:
    """From RAS mm to FSL's coordinates: voxels times their sizes, with i reversed if the determinant is positive."""
    scaling = np.diag([*np.linalg.norm(grid.affine[:3, :3], axis=0), 1])
    if np.linalg.det(grid.affine) > 0:
        scaling[0] = -scaling[0, 0], 0, 0, scaling[0, 0] * (grid.shape[-1] - 1)
    return np.asarray(scaling @ np.linalg.inv(grid.affine))


def _mapped(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    single = matrix.astype(np.float32)
    return np.asarray(np.tensordot(single[:3, :3], points, 1) + single[:3, 3, None, None, None])


def _without_images(path: Path, what: str) -> MedGPUError:
    return MedGPUError(
        f"{path} is FSL's {what}, which depends on the grids of its images. "
        "Load it with mg.load(path, moving=..., fixed=...), or apply it to FSL's input with its reference as --like."
    )
