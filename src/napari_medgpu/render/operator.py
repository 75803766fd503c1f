"""`light`."""

import warnings
from typing import Annotated

import numpy as np

from napari_medgpu.compute import Progress
from napari_medgpu.core import kinds
from napari_medgpu.core.markers import (
    Above,
    Between,
    Label,
    NoField,
    Rare,
)
from napari_medgpu.core.operator import operator
from napari_medgpu.core.types import (
    Device,
    Image,
    Mask,
    Reporter,
)
from napari_medgpu.errors import MedGPUWarning, check_count
from napari_medgpu.io.inputs import as_mask, as_volume
from napari_medgpu.render.camera import FIRST_VIEW, Camera, View, directions
from napari_medgpu.render.cast import BACKGROUNDS, Look
from napari_medgpu.render.scene import Scene

LARGEST = 8192
SAMPLES = 2


@operator("render.light", in_batch=False)
def light(
    anatomy: Image,
    activity: Image,
    *,
    threshold: Annotated[float | None, Label(empty="auto")] = None,
    peak: Annotated[float | None, Above(0), Rare, Label("Brightest at", empty="the map's peak")] = None,
    glow: Annotated[float, Between(0, 1000)] = 1.0,
    opacity: Annotated[float, Between(0, 1)] = 1.0,
    cut: Annotated[tuple[str, float] | None, kinds.Other("axis and place")] = None,
    view: Annotated[View, kinds.Other("name or two angles"), NoField] = FIRST_VIEW,
    size: Annotated[
        int | tuple[int, int], kinds.Other("one or two whole numbers"), Rare, Label("Picture size", step=256)
    ] = 1024,
    background: Annotated[
        str | None, kinds.Choice(tuple(BACKGROUNDS)), Rare, Label(titles={None: "transparent"})
    ] = "black",
    mask: Annotated[Mask, Rare] = None,
    strip_skull: Annotated[bool, Rare, Label("Remove skull")] = True,
    surface: Annotated[float | None, kinds.AnyNumber(), Rare, Label("Surface at", empty="grey matter")] = None,
    device: Device = "auto",
    progress: Reporter = None,
) -> np.ndarray:
    """Picture a brain in which an activity map shines: warm where it is positive, and cool where it is negative.

    Each voxel gathers the map's light, and ambient light, along short rays that the tissue dims (local ambient
    occlusion; Nguyen et al., Volume Graphics 2010). Light spills past the active voxels, so read a cluster's extent
    from slices. The picture is never a mirror image.

    Parameters
    ----------
    anatomy
        A 3D T1-weighted scan that the map is registered to, on any grid.
    activity
        A 3D map, such as t or z. A bare array must have the anatomy's shape.
    threshold
        Voxels shine from this absolute value on. By default a test's own threshold, or else 40% of the peak.
    peak
        The absolute value that shines brightest; by default the map's largest. Set it to compare pictures.
    glow
        The brightness of the activity's light.
    opacity
        The share of the light from behind that a surface stops. Lower it to see deep activity.
    cut
        An axis, x (sagittal), y (coronal) or z (axial), and a place on it in RAS mm. The camera's side is removed.
    view
        left, right, anterior, posterior, superior or inferior; or the camera's degrees from the front towards the
        subject's right, and above the horizontal.
    size
        A picture's pixels along a side, or its width and height.
    background
        That of a picture. None is transparent.
    mask
        The part of the anatomy to show, on its grid.
    strip_skull
        Without a mask, remove a scalp and skull if there are any.
    surface
        The anatomy's value at the surface that is shown; by default near grey matter's. A higher one opens the sulci.

    Returns
    -------
    (height, width, 4) uint8 array
        Red, green, blue and alpha.

    Examples
    --------
    >>> picture = mg.render.light("T1w.nii.gz", "z.nii.gz", threshold=3.1, view="left")  # doctest: +SKIP
    >>> PIL.Image.fromarray(picture).save("left.png")  # doctest: +SKIP
    """
    look = Look(glow, opacity, cut)
    forward, up = directions(view)
    sides = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    columns, rows = (check_count("size", side, most=LARGEST) for side in sides)
    anatomy = as_volume(anatomy, "anatomy")
    activity = as_volume(activity, "activity")
    counter = Progress(progress, 3)

    def waiting(done: int, total: int) -> None:
        counter.advance(0)

    inside = as_mask(mask, anatomy)
    scene = Scene(anatomy, mask=inside, strip_skull=strip_skull, surface=surface, device=device, progress=waiting)
    counter.advance()
    scene.relight(activity, threshold=threshold, peak=peak, progress=waiting)
    if not scene.shining:
        warnings.warn(f"No voxel of {activity.name} reaches the threshold, so nothing shines.", MedGPUWarning, 4)
    counter.advance()
    camera = Camera.framing(scene.tissue.outline_mm, forward, up, (rows, columns))
    picture = scene.picture(camera, look, background=background, samples=SAMPLES, progress=waiting)
    counter.finish()
    return picture
