"""`light`."""

import warnings

import numpy as np

from napari_medgpu.compute import Progress, ProgressCallback
from napari_medgpu.errors import MedGPUWarning, check_amount, check_choice, check_count
from napari_medgpu.io.inputs import ImageLike, as_mask, as_volume
from napari_medgpu.render.camera import FIRST_VIEW, Camera, View, directions
from napari_medgpu.render.cast import BACKGROUNDS, Look
from napari_medgpu.render.scene import Scene

LARGEST = 8192
SAMPLES = 2


def light(
    anatomy: ImageLike,
    activity: ImageLike,
    *,
    threshold: float | None = None,
    peak: float | None = None,
    glow: float = 1.0,
    opacity: float = 1.0,
    cut: tuple[str, float] | None = None,
    view: View = FIRST_VIEW,
    size: int | tuple[int, int] = 1024,
    background: str | None = "black",
    mask: ImageLike | None = None,
    strip_skull: bool = True,
    surface: float | None = None,
    device: str = "auto",
    progress: ProgressCallback | None = None,
) -> np.ndarray:
    """Picture a brain in which an activity map shines: warm where it is positive, and cool where it is negative.

    Each voxel gathers the map's light, and ambient light, along short rays that the tissue dims (local ambient
    occlusion; Nguyen et al., Volume Graphics 2010). Light spills past the active voxels, so read a cluster's extent
    from slices. The picture is never a mirror image.

    Parameters
    ----------
    anatomy, activity : Volume, file name, nibabel image or array
        A T1-weighted scan and a map, both 3D. Their grids may differ and be tilted, but they must be registered.
        A bare array must have the other's shape.
    threshold : float, optional
        Voxels shine from this absolute value on. By default it is the threshold of a test's map, or else 40% of `peak`.
    peak : float, optional
        The absolute value that shines brightest; by default the map's largest. Set it to compare pictures.
    glow : float
        The brightness of the activity's light.
    opacity : float
        The share of the light from behind that a surface stops. Lower it to see deep activity.
    cut : (str, float), optional
        An axis, "x", "y" or "z", and a place on it in RAS mm. What lies on the camera's side is removed.
    view : str or (float, float)
        "left", "right", "anterior", "posterior", "superior" or "inferior"; or the camera's degrees from the front
        towards the subject's right, and above the horizontal.
    size : int or (int, int)
        Pixels along a side, or the width and the height.
    background : {"black", "white", None}
        None is transparent.
    mask : image, optional
        The part of the anatomy to show, on its grid.
    strip_skull : bool
        Without a mask, whether to remove a scalp and skull if there are any.
    surface : float, optional
        The anatomy's value at the surface that is shown; by default near grey matter's. A higher one opens the sulci.
    device : {"auto", "cpu", "cuda", "cuda:N"}
    progress : callable, optional
        ``progress(done, total)``, which may raise to cancel.

    Returns
    -------
    (height, width, 4) uint8 array
        Red, green, blue and alpha.

    Examples
    --------
    >>> picture = mg.render.light("T1w.nii.gz", "z.nii.gz", threshold=3.1, view="left")  # doctest: +SKIP
    >>> PIL.Image.fromarray(picture).save("left.png")  # doctest: +SKIP
    """
    look, (forward, up) = Look(glow, opacity, cut), directions(view)
    sides = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    columns, rows = (check_count("size", side, most=LARGEST) for side in sides)
    check_choice("background", background, BACKGROUNDS)
    for name, value in (("threshold", threshold), ("peak", peak)):
        if value is not None:
            check_amount(name, value, zero=name == "threshold")
    anatomy, activity = as_volume(anatomy, "anatomy"), as_volume(activity, "activity")
    counter = Progress(progress, 3)

    def waiting(done: int, total: int) -> None:
        counter.advance(0)

    inside = as_mask(mask, anatomy)
    scene = Scene(anatomy, mask=inside, strip_skull=strip_skull, surface=surface, device=device, progress=waiting)
    counter.advance()
    scene.relight(activity, threshold=threshold, peak=peak, progress=waiting)
    if not scene.shining:
        warnings.warn(f"No voxel of {activity.name} reaches the threshold, so nothing shines.", MedGPUWarning, 2)
    counter.advance()
    camera = Camera.framing(scene.tissue.outline_mm, forward, up, (rows, columns))
    picture = scene.picture(camera, look, background=background, samples=SAMPLES, progress=waiting)
    counter.finish()
    return picture
