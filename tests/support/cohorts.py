"""Small scans with a known truth, written by nibabel."""

from pathlib import Path

import nibabel
import numpy as np

BVALS = np.repeat([0, 1000], [2, 18])
_VECTORS = np.random.default_rng(0).normal(size=(20, 3))
BVECS = _VECTORS / np.linalg.norm(_VECTORS, axis=1, keepdims=True) * (BVALS > 0)[:, None]


def write_image(path, values, tr=None):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    image = nibabel.Nifti1Image(values, np.diag([-3.0, 3, 3, 1]))
    if tr:
        image.header.set_zooms((3, 3, 3, tr))
        image.header.set_xyzt_units("mm", "sec")
    nibabel.save(image, path)
    return path


def write_table(start, scale=1):
    np.savetxt(f"{start}.bval", BVALS[None] * scale, "%g")
    np.savetxt(f"{start}.bvec", BVECS.T, "%.8f")


def write_dwi(path, md=1e-3, *, table=True, shape=(6, 5, 4), noise=0):
    """A tensor with this mean diffusivity in every voxel."""
    signal = 1000 * np.exp(-BVALS * (BVECS**2 @ [2 * md, md / 2, md / 2]))
    values = signal + np.random.default_rng(0).normal(0, noise, (*shape, len(BVALS)))
    path = write_image(path, values.astype(np.float32))
    if table:
        write_table(str(path).removesuffix(".gz").removesuffix(".nii"))
    return path


def read_image(path):
    return np.asarray(nibabel.load(path).dataobj)
