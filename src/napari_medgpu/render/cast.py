"""From a lit volume to a picture: casting the rays, and turning their light into colours."""

import math
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress, array_module, blocks, in_threads, read_source, spans
from napari_medgpu.errors import MedGPUError, check_amount
from napari_medgpu.render.blocks import BLOCK
from napari_medgpu.render.camera import Camera
from napari_medgpu.render.tissue import Tissue

STRIDE = 2
"""In voxels."""
BACKGROUNDS = {"black": 0.0, "white": 1.0, None: None}

_FINE_STEPS = 3
_THREADS = (8, 16)
_ROWS_PER_TASK = 16
_BORDER = 2.0  # voxels that rays keep from the grid's faces, since a normal reads its neighbours
_VECTORS = ("corner", "across", "down", "forward", "lamp", "halfway", "low", "high")
_NUMBERS = ("cut_axis", "level", "opacity", "haze", "stride", "fill", "key", "gloss", "shininess", "rim", "face_glow")
SHOT = np.dtype([*((name, np.float32, 3) for name in _VECTORS), *((name, np.float32) for name in _NUMBERS)])

_MATERIAL = {"fill": 0.035, "key": 0.4, "gloss": 0.3, "shininess": 30, "rim": 0.35, "face_glow": 0.75}
_LAMP = (-0.55, 0.65, 0.5)  # to the right, up, and towards the camera
_HAZE_PER_MM = (0.025, 0.055)  # at no opacity, when a ray passes through whole clusters, and at full opacity
_WHITE = (0.72, 0.83, 1.0)
_WARM = (1.0, 0.11, 0.012)
_COOL = (0.018, 0.17, 1.0)
_BRIGHTNESS = 4.5
_HEAT = 1.2  # strong light grows faster, so that a cluster's core stands out from its glow
_DIMMING = 5.0  # white light gives way to the activity's, whose colours it would wash out


@dataclass(frozen=True)
class Look:
    """The options that need no relighting. See `light`."""

    glow: float = 1.0
    opacity: float = 1.0
    cut: tuple[str, float] | None = None

    def __post_init__(self) -> None:
        if check_amount("glow", self.glow) > 1000:
            raise MedGPUError(f"glow must be a number from 0 to 1000, not {self.glow!r}.")
        if check_amount("opacity", self.opacity) > 1:
            raise MedGPUError(f"opacity must be a number from 0 to 1, not {self.opacity!r}.")
        match self.cut:
            case None:
                pass
            case ("x" | "y" | "z", place) if isinstance(place, Real) and math.isfinite(place):
                pass
            case _:
                raise MedGPUError(
                    f"cut must be 'x', 'y' or 'z' and a place in mm, such as ('z', 40), not {self.cut!r}."
                )


def cast(
    backend: Backend,
    tissue: Tissue,
    volumes: tuple[Array, Array, Array, Array],
    camera: Camera,
    look: Look,
    progress: Progress,
) -> Array:
    """(4, rows, columns) of white, warm and cool light, and cover.

    `volumes` are the ambient and the emitted light, and the blocks that are near a surface and that are lit.
    """
    shot = _shot(tissue, camera, look)
    rows, columns = camera.shape
    out = backend.empty((4, rows, columns))
    if backend.is_gpu:
        kernels = backend.load(read_source(Path(__file__).with_name("cast.cu")), BLOCK=BLOCK, FINE_STEPS=_FINE_STEPS)
        grid = blocks(columns, _THREADS[0]), blocks(rows, _THREADS[1])
        kernels.launch("cast", grid, _THREADS, tissue.values, *volumes, *tissue.shape[1:], shot, rows, columns, out)
        return out
    from napari_medgpu.render import cast_cpu

    given = tissue.values.reshape(*tissue.shape, 1), *volumes, shot, _FINE_STEPS, out
    parts = spans(rows, _ROWS_PER_TASK)
    in_threads(lambda part: cast_cpu.cast(*given, part.start, part.stop), parts, lambda _: progress.advance(0))
    return out


def _shot(tissue: Tissue, camera: Camera, look: Look) -> np.ndarray:
    forward = camera.forward[::-1]
    up = camera.up[::-1]
    right = camera.right[::-1]
    across = right * camera.pixel_mm / tissue.voxel_mm
    down = -up * camera.pixel_mm / tissue.voxel_mm
    centre = (camera.centre - tissue.origin_mm)[::-1] / tissue.voxel_mm
    centre -= forward * (forward @ (centre - np.array(tissue.shape) / 2))  # float32 is precise only near the grid
    lamp = _LAMP @ np.array([right, up, -forward]) / np.linalg.norm(_LAMP)
    low = np.full(3, _BORDER)
    high = np.array(tissue.shape) - 1 - _BORDER
    cut_axis = -2
    if look.cut is not None:
        cut_axis = "zyx".index(look.cut[0])
        place = np.clip((look.cut[1] - tissue.origin_mm[2 - cut_axis]) / tissue.voxel_mm, low[cut_axis], high[cut_axis])
        (low if forward[cut_axis] > 1e-6 else high)[cut_axis] = place
    fields = _MATERIAL | {
        "corner": centre - across * (camera.shape[1] - 1) / 2 - down * (camera.shape[0] - 1) / 2,
        "across": across,
        "down": down,
        "forward": forward,
        "lamp": lamp,
        "halfway": (lamp - forward) / np.linalg.norm(lamp - forward),
        "low": low,
        "high": high,
        "cut_axis": cut_axis,
        "level": tissue.level,
        "opacity": look.opacity,
        "haze": np.interp(look.opacity**2, (0, 1), _HAZE_PER_MM) * tissue.voxel_mm,
        "stride": STRIDE,
    }
    return np.array([tuple(fields[name] for name in (*_VECTORS, *_NUMBERS))], SHOT)


def develop_into(picture: np.ndarray, backend: Backend, rays: Array, glow: float, background: str | None) -> None:
    samples = rays.shape[1] // len(picture)

    def work(rows: slice) -> None:
        own = rays[:, rows.start * samples : rows.stop * samples]
        picture[rows] = backend.download(develop(own, glow, background, samples))

    backend.across(work, len(picture), rays.size // len(picture))


def develop(rays: Array, glow: float, background: str | None, samples: int) -> Array:
    """RGBA bytes, with `samples` x `samples` rays a pixel. Like film, a colour saturates: strong red turns yellow."""
    xp = array_module(rays)
    gain = np.float32(glow * _BRIGHTNESS)
    warm = rays[1] * gain
    cool = rays[2] * gain
    white = rays[0] / (1 + _DIMMING * (warm + cool))
    warm = warm * (1 + _HEAT * warm)
    cool = cool * (1 + _HEAT * cool)
    exposures = (abs(a * white + b * warm + c * cool) for a, b, c in zip(_WHITE, _WARM, _COOL, strict=True))
    planes = [xp.sqrt(1 - xp.exp(-exposure)) for exposure in exposures]
    planes.append(xp.maximum(xp.maximum(rays[3], planes[0]), xp.maximum(planes[1], planes[2])))
    if samples > 1:
        places = [(row, column) for row in range(samples) for column in range(samples)]
        planes = [sum(plane[row::samples, column::samples] for row, column in places) / samples**2 for plane in planes]
    *colours, alpha = planes
    picture = xp.empty((*alpha.shape, 4), np.uint8)
    behind = BACKGROUNDS[background]
    for channel, colour in enumerate(colours):
        shown = colour / xp.maximum(alpha, 1e-6) if behind is None else colour + behind * (1 - alpha)
        picture[..., channel] = shown * 255 + 0.5
    picture[..., 3] = alpha * 255 + 0.5 if behind is None else 255
    return picture
