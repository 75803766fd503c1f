"""A tilted run and a tilted anatomy, resampled to a 1 mm grid."""

from functools import partial

import nibabel
import numpy as np
from scipy.spatial.transform import Rotation

import napari_medgpu as mg
from benchmarks.timing import Row, measure, noise, peer, seconds


def _image(shape: tuple[int, ...], size_mm: float, degrees: float) -> nibabel.Nifti1Image:
    axes = Rotation.from_euler("x", degrees, degrees=True).as_matrix() * size_mm
    affine = nibabel.affines.from_matvec(axes, -axes @ (np.array(shape[:-4:-1]) - 1) / 2)
    return nibabel.Nifti1Image(noise(shape).T, affine)


def run(device: str, quick: bool) -> list[Row]:
    side, nilearn = 128 if quick else 256, peer("nilearn.image")
    target = _image((side,) * 3, 256 / side, 0)
    anatomy, bold = _image((side,) * 3, 256 / side, 17), _image((4, 48, 80, 80), 3, 17)
    rows = []
    for image, ours, theirs in (
        (anatomy, "linear", "linear"),
        (anatomy, "cubic", "continuous"),
        (bold, *["linear"] * 2),
    ):
        row: Row = {"job": f"`filters.resample`, {'x'.join(map(str, image.shape))} to {side}^3, {ours}"}
        row |= measure(partial(mg.filters.resample, image, target, interpolation=ours, device=device), repeats=3)
        if nilearn is not None:
            row |= {"peer": "nilearn", "peer_seconds": seconds(partial(nilearn.resample_to_img, image, target, theirs))}
        rows.append(row)
    return rows
