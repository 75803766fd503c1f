"""A warp applied to a 1 mm brain and to a run, forwards and backwards."""

from functools import partial

import nibabel
import numpy as np
from scipy import ndimage

import napari_medgpu as mg
from benchmarks.timing import Row, measure, noise


def _image(shape: tuple[int, ...], size_mm: float) -> mg.Volume:
    corner = -size_mm * (np.array(shape[:-4:-1]) - 1) / 2
    return mg.Volume(noise(shape), nibabel.affines.from_matvec(np.eye(3) * size_mm, corner))


def brain_and_warp(size_mm: int) -> tuple[mg.Volume, mg.Transform]:
    brain = _image(tuple(length // size_mm for length in (192, 224, 192)), size_mm)
    coarse = np.random.default_rng(0).normal(0, 2, (3, 12, 14, 12)).astype(np.float32)
    displacement = np.array([ndimage.zoom(part, 16 // size_mm, order=1) for part in coarse])
    return brain, mg.Transform.deformable(np.eye(4), displacement, brain.affine, fixed=brain)


def run(device: str, quick: bool) -> list[Row]:
    size_mm = 2 if quick else 1
    brain, warp = brain_and_warp(size_mm)
    bold = _image((20 if quick else 200, 48, 64, 64), 3)
    apply = partial(mg.register.apply, transform=warp, outside=0, device=device)
    jobs = {
        f"`register.apply`, a warp at {size_mm} mm": partial(apply, brain),
        "The same, cubic": partial(apply, brain, interpolation="cubic"),
        "Its inverse": partial(apply, brain, like=brain, inverse=True),
        f"A run of 64x64x48x{bold.n_frames} to 2 mm": partial(apply, bold, like=_image((96, 112, 96), 2)),
        f"`register.jacobian` at {size_mm} mm": partial(mg.register.jacobian, brain, warp, device=device),
    }
    return [{"job": name} | measure(job, repeats=3) for name, job in jobs.items()]
