"""ITK's and ANTs's transforms as text, MATLAB and NIfTI files. They map fixed points to moving points, in LPS mm."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np

from napari_medgpu.core.displacement import Field
from napari_medgpu.core.grid import Grid
from napari_medgpu.core.transform import Part, Transform
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.transforms.tabulating import displacement_on

VECTOR_INTENT = 1007
COMPOSITE = "CompositeTransform"
_DISPLACEMENT_INTENT = 1006  # which ITK takes to be in RAS
_LPS = np.diag([-1.0, -1, 1, 1])
_SIGNS = np.array([-1, -1, 1], np.float32)
_MATRICES = ("AffineTransform", "MatrixOffsetTransformBase", "Rigid3DTransform")


class Entry(NamedTuple):
    """One transform as ITK stores it."""

    kind: str
    """Such as AffineTransform_double_3_3."""
    parameters: np.ndarray
    fixed_parameters: np.ndarray


def transforms_of(entries: Sequence[Entry]) -> list[Transform]:
    """A composite as one transform, in which the last entry acts first; or else each entry as a transform."""
    if not entries:
        raise ValueError("it has no entry")
    if not entries[0].kind.startswith(COMPOSITE):
        return [_transform_of(entry) for entry in entries]
    parts = [part for entry in reversed(entries[1:]) for part in _transform_of(entry).parts]
    return [_on_own_grid(Transform.of_parts(parts or [np.eye(4)]))]


def entry_of(part: Part) -> Entry:
    if isinstance(part, np.ndarray):
        matrix = _LPS @ part @ _LPS
        return Entry("AffineTransform_double_3_3", np.append(matrix[:3, :3], matrix[:3, 3]), np.zeros(3))
    assert not part.inverted, "ITK has no inverse of a field"
    displacement = part.displacement
    affine = _LPS @ part.affine
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    geometry = displacement.shape[:0:-1], affine[:3, 3], spacing, (affine[:3, :3] / spacing).ravel()
    vectors = np.empty((*displacement.shape[1:], 3), np.float32)
    for axis, sign in enumerate(_SIGNS):
        np.multiply(displacement[axis], sign, out=vectors[..., axis])
    return Entry("DisplacementFieldTransform_double_3_3", vectors.ravel(), np.concatenate(geometry))


def _transform_of(entry: Entry) -> Transform:
    name, _, *sizes = entry.kind.split("_")
    if sizes not in (["2", "2"], ["3", "3"]):
        raise MedGPUError(f"It holds a {entry.kind[:60]}. Give a transform of 2 or 3 dimensions.")
    n = int(sizes[0])
    if name.endswith("DisplacementFieldTransform"):
        shape, origin, spacing, direction = np.split(entry.fixed_parameters, [n, 2 * n, 3 * n])
        affine = _LPS @ _padded(direction.reshape(n, n) * spacing, origin)
        return _of_vectors(entry.parameters.reshape(*(1, *shape[::-1].astype(int))[-3:], n), affine)
    matrix, shift = _linear_parts(name, n, entry.parameters.astype(np.float64), entry.fixed_parameters)
    centre = entry.fixed_parameters[:n] if len(entry.fixed_parameters) else np.zeros(n)
    if len(shift) != n:
        raise ValueError(f"its {name} has {len(entry.parameters)} parameters")
    return Transform.linear(_LPS @ _padded(matrix, shift + centre - matrix @ centre) @ _LPS)


def _linear_parts(name: str, n: int, values: np.ndarray, fixed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The matrix about the centre, and the shift."""
    from scipy.spatial.transform import Rotation

    if name in _MATRICES:
        return values[: n * n].reshape(n, n), values[n * n :]
    if name == "IdentityTransform":
        return np.eye(n), np.zeros(n)
    if name == "TranslationTransform":
        return np.eye(n), values
    if name in ("Euler2DTransform", "Rigid2DTransform"):
        return Rotation.from_euler("z", values[0]).as_matrix()[:2, :2], values[1:]
    if name == "Euler3DTransform":
        is_zyx = len(fixed) > 3 and fixed[3]
        turn = Rotation.from_euler("xyz", values[:3]) if is_zyx else Rotation.from_euler("yxz", values[[1, 0, 2]])
        return turn.as_matrix(), values[3:]
    if name in ("VersorRigid3DTransform", "Similarity3DTransform"):
        turn = Rotation.from_quat([*values[:3], np.sqrt(max(0, 1 - values[:3] @ values[:3]))])
        return turn.as_matrix() * (values[6] if name.startswith("Similarity") else 1), values[3:6]
    raise MedGPUError(f"ITK's {name[:60]} is not read. Convert it to a displacement field, as antsApplyTransforms can.")


def _padded(matrix: np.ndarray, shift: np.ndarray) -> np.ndarray:
    whole = np.eye(4)
    whole[: len(shift), : len(shift)] = matrix
    whole[: len(shift), 3] = shift
    return whole


def _of_vectors(vectors: np.ndarray, affine: np.ndarray) -> Transform:
    """From (z, y, x, 2 or 3) displacements in LPS."""
    displacement = np.zeros((3, *vectors.shape[:3]), np.float32)
    for axis in range(vectors.shape[3]):
        displacement[axis] = vectors[..., axis] * _SIGNS[axis]
    return _on_own_grid(Transform.deformable(np.eye(4), displacement, affine))


def _on_own_grid(transform: Transform) -> Transform:
    """A field that acts first lies on the fixed grid."""
    first = transform.parts[0]
    fixed = Grid(first.displacement.shape[1:], first.affine) if isinstance(first, Field) else None
    return Transform.of_parts(transform.parts, fixed=fixed)


def parse_text(text: str) -> list[Transform]:
    entries = []
    for block in re.split(r"(?m)^\s*Transform:", text)[1:]:
        numbers = {}
        for key in ("Parameters", "FixedParameters"):
            line = re.search(rf"(?m)^\s*{key}:(.*)", block)
            if line is None and not block.strip().startswith(COMPOSITE):
                raise ValueError(f"its line of {key} is missing")
            numbers[key] = np.array(line[1].split() if line else [], np.float64)
        entries.append(Entry(block.split()[0], *numbers.values()))
    return transforms_of(entries)


def text_of(transform: Transform) -> str:
    entry = entry_of(transform.matrix)
    parameters = " ".join(map(repr, entry.parameters.tolist()))
    lines = "#Insight Transform File V1.0", "#Transform 0", f"Transform: {entry.kind}", f"Parameters: {parameters}"
    return "\n".join([*lines, "FixedParameters: 0 0 0\n"])


def is_matlab(path: Path) -> bool:
    """Whether it is MATLAB's version 4, in which the first name follows five integers."""
    with path.open("rb") as file:
        start = file.read(100)
    return b"\0" in start[:4] and re.match(rb"\w*Transform\w*\0", start[20:]) is not None


def read_matlab(path: Path) -> Transform:
    from scipy.io import loadmat

    with path.open("rb") as file:
        arrays = loadmat(file)
    kind = next(iter(arrays))
    return _transform_of(Entry(kind, arrays[kind].ravel(), arrays["fixed"].ravel().astype(np.float64)))


def write_matlab(transform: Transform, path: Path) -> None:
    from scipy.io import savemat

    entry = entry_of(transform.matrix)
    with path.open("wb") as file:
        savemat(file, {entry.kind: entry.parameters, "fixed": entry.fixed_parameters}, format="4", oned_as="column")


def read_warp(image: nibabel.Nifti1Image) -> Transform:
    if image.ndim != 5 or image.shape[3] != 1 or image.shape[4] not in (2, 3):
        raise MedGPUError(f"It is an image of shape {image.shape}, with no vector in each voxel. Give a warp's file.")
    vectors = np.asarray(image.dataobj, np.float32)[:, :, :, 0].transpose(2, 1, 0, 3)
    if image.header["intent_code"] == _DISPLACEMENT_INTENT:
        vectors = vectors * _SIGNS[: image.shape[4]]
    return _of_vectors(vectors, image.affine)


def warp_image(transform: Transform) -> nibabel.Nifti1Image:
    """The whole transform as one of ANTs's warps, on the fixed grid."""
    assert transform.fixed is not None
    vectors = displacement_on(transform, transform.fixed).T * _SIGNS
    image = nibabel.Nifti1Image(vectors[:, :, :, None], transform.fixed.affine)
    image.set_sform(transform.fixed.affine, "scanner")
    image.set_qform(transform.fixed.affine, "scanner")
    image.header.set_intent(VECTOR_INTENT)
    image.header.set_xyzt_units("mm")
    return image
