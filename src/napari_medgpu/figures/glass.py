"""A glass brain: the strongest value along each line of sight, within nilearn's drawings of the MNI brain.

The drawings are read from their files, since importing nilearn's plotting takes seconds and loads pyplot.
"""

import json
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import PathPatch
from matplotlib.path import Path as Curve
from scipy import ndimage

from napari_medgpu.anatomy.templates import MNI_SPACE
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.figures.layers import Values
from napari_medgpu.figures.picture import Picture
from napari_medgpu.figures.planes import Space
from napari_medgpu.figures.underlays import is_in_mni

BOX_MM = np.array([(-80.0, -114, -78), (80, 82, 90)])

_DRAWINGS = (  # for each normal: the file, and the scale and shift that take it to MNI mm
    ("side", (0.38, 0.38), (-108, -70)),
    ("back", (0.39, 0.39), (-73, -73)),
    ("top", (0.36, 0.37), (-71, -107)),
)
_CODES = {2: Curve.LINETO, 3: Curve.CURVE3, 4: Curve.CURVE4}
_POINTS_PER_WIDTH = 0.3


def overlay_of(picture: Picture) -> Values:
    """The thresholded map of a picture, on a grid along the scanner's axes."""
    layer = picture.layers[-1]
    is_on_template = picture.beneath is not None and picture.beneath.known.space == MNI_SPACE
    if not (is_on_template or is_in_mni(picture.interest)):
        raise MedGPUError(
            f"A glass brain shows MNI space, and the map ({picture.title}) is not known to lie in it. "
            "Register it to mni, or choose another layout. If it does lie there, give the underlay mni."
        )
    if picture.peak is None or not isinstance(layer, Values):
        raise MedGPUError("A glass brain shows a thresholded map. Give a threshold, or choose another layout.")
    return replace(layer, volume=_upright(layer.volume))


def projected(layer: Values, normal: int) -> Values:
    """One slice at 0 mm that holds the strongest painted value along `normal`, with its sign."""
    volume = layer.volume
    values = volume.data
    is_painted = np.zeros(values.shape, bool)
    for low, high in (scale.span for scale in layer.scales if scale.span):
        is_painted |= (values >= low) & (values <= high)
    is_p = any(scale.colormap == "hot_r" for scale in layer.scales)
    strength = np.where(is_painted, -values if is_p else np.abs(values), -np.inf)
    along = int(np.abs(volume.affine[normal, :3]).argmax())
    strongest = strength.argmax(axis=2 - along, keepdims=True)
    affine = volume.affine.copy()
    affine[normal, 3] = 0
    return replace(layer, volume=Volume(np.take_along_axis(values, strongest, 2 - along), affine))


def draw_outlines(axes: Axes, normal: int) -> None:
    """Onto axes whose data are MNI mm."""
    for curve, colour, width in _drawing(normal):
        axes.add_patch(PathPatch(curve, fill=False, edgecolor=colour, linewidth=width, capstyle="round"))


def _upright(volume: Volume) -> Volume:
    space = Space(np.eye(3))
    if space.is_along(volume):
        return volume
    step = volume.spacing_mm.min() / 2  # so that no voxel falls between the samples
    box = space.box(volume)
    affine = np.diag([step, step, step, 1.0])
    affine[:3, 3] = box[0] + step / 2
    shape = tuple(np.ceil((box[1] - box[0]) / step).astype(int) + 1)
    to_old = np.linalg.solve(volume.affine, affine)
    data = ndimage.affine_transform(
        volume.data.T, to_old, output_shape=shape, order=0, mode="grid-constant", cval=np.nan
    )
    return Volume(data.T, affine)


@cache
def _drawing(normal: int) -> list[tuple[Curve, str, float]]:
    name, scale, shift = _DRAWINGS[normal]
    package = find_spec("nilearn")
    folder = Path(package.origin or "").parent if package else Path()
    try:
        strokes = json.loads((folder / f"plotting/glass_brain_files/brain_schematics_{name}.json").read_bytes())[
            "paths"
        ]
    except (OSError, ValueError, KeyError) as error:
        raise MedGPUError("The glass brain comes with nilearn, but was not found there. Install it again.") from error
    drawing = []
    for stroke in strokes:
        pieces = [item["pts"] for item in stroke["items"]]
        codes = [code for points in pieces for code in (Curve.MOVETO, *[_CODES[len(points)]] * (len(points) - 1))]
        curve = Curve(np.concatenate(pieces) * scale + shift, codes)
        drawing.append((curve, stroke["edgecolor"], _POINTS_PER_WIDTH * stroke["linewidth"]))
    return drawing
