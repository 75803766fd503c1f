"""Activity as light: relighting, new frames, and a whole picture from the user's arrays."""

from functools import partial

import numpy as np
from scipy import ndimage

import napari_medgpu as mg
from benchmarks.timing import Row, measure, noise
from napari_medgpu.filters.gaussian import bounding_box
from napari_medgpu.render import light
from napari_medgpu.render.camera import Camera, directions
from napari_medgpu.render.cast import Look
from napari_medgpu.render.scene import Scene


def mni_template() -> mg.Volume:
    from nilearn.datasets import load_mni152_template

    image = load_mni152_template()
    return mg.Volume(image.get_fdata(dtype=np.float32).T, image.affine)


def _cube(template: mg.Volume) -> mg.Volume:
    """The template's brain stretched to fill 256^3 voxels."""
    brain = template.data[bounding_box(template.data > 0.2)]
    affine = np.diag([0.7, 0.7, 0.7, 1])
    affine[:3, 3] = -90, -108, -80
    return mg.Volume(ndimage.zoom(brain, 256 / np.array(brain.shape), order=1), affine)


def smooth_activity() -> mg.Volume:
    """Smooth noise as z values on a 3 mm grid. Above 2.3, its clusters light over half of the grid."""
    values = ndimage.gaussian_filter(noise((64, 76, 64)), 2, mode="wrap")
    affine = np.diag([3.0, 3, 3, 1])
    affine[:3, 3] = -95, -130, -85
    return mg.Volume(values / values.std(), affine)


def run(device: str, quick: bool) -> list[Row]:
    template, activity = mni_template(), smooth_activity()
    anatomy, size = (template, 512) if quick else (_cube(template), 1024)
    grid, scene = "x".join(map(str, anatomy.shape[::-1])), Scene(anatomy, device=device)
    camera = Camera.framing(scene.tissue.outline_mm, *directions((120, 35)), (size, size))
    preview = partial(light, template, activity, threshold=2.3, device=device)
    jobs = {
        f"Relighting {grid} with a new 3 mm map, all of which shines": partial(scene.relight, activity, threshold=0),
        "The same above a threshold": partial(scene.relight, activity, threshold=2.3),
        f"A {size}x{size} frame of it, with its download": partial(scene.picture, camera, Look()),
        "The same at an opacity of 0.3": partial(scene.picture, camera, Look(opacity=0.3)),
        "`render.light`, the 1 mm MNI template, 256x256": partial(preview, size=256),
        "`render.light`, the 1 mm MNI template, 1024x1024": preview,
    }
    return [{"job": name} | measure(job, repeats=3 if device == "cpu" else 9) for name, job in jobs.items()]
