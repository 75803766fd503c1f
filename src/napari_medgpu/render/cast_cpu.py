"""`cast.cu` on the CPU."""

import math
from typing import Any, TypeAlias

import numba
import numpy as np

from napari_medgpu.compute.jit import compiled

Vector: TypeAlias = tuple[float, float, float]

_inlined: Any = numba.njit(forceinline=True, error_model="numpy", fastmath={"contract"})


@_inlined
def _vector(field: np.ndarray) -> Vector:
    return float(field[0]), float(field[1]), float(field[2])


@_inlined
def _moved(at: Vector, distance: float, direction: Vector) -> Vector:
    return at[0] + distance * direction[0], at[1] + distance * direction[1], at[2] + distance * direction[2]


@_inlined
def _dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@_inlined
def _clamped(value: float) -> float:
    return min(max(value, 0.0), 1.0)


@_inlined
def _mix(a: float, b: float, share: float) -> float:
    return a + share * (b - a)


@_inlined
def _read(values: np.ndarray, at: Vector, channel: int) -> float:
    z = np.uint32(at[0])
    y = np.uint32(at[1])
    x = np.uint32(at[2])
    one = np.uint32(1)
    along_y = at[1] - y
    along_x = at[2] - x
    a = _mix(values[z, y, x, channel], values[z, y, x + one, channel], along_x)
    b = _mix(values[z, y + one, x, channel], values[z, y + one, x + one, channel], along_x)
    c = _mix(values[z + one, y, x, channel], values[z + one, y, x + one, channel], along_x)
    d = _mix(values[z + one, y + one, x, channel], values[z + one, y + one, x + one, channel], along_x)
    return _mix(_mix(a, b, along_y), _mix(c, d, along_y), at[0] - z)


@_inlined
def _fall(anatomy: np.ndarray, at: Vector, by: Vector) -> float:
    return _read(anatomy, _moved(at, -1.0, by), 0) - _read(anatomy, _moved(at, 1.0, by), 0)


@_inlined
def _clip(start: Vector, forward: Vector, low: Vector, high: Vector) -> tuple[float, float, int]:
    """Where a ray enters and leaves a box, and the axis of the face through which it enters."""
    enter = -1e9
    leave = 1e9
    face = -1
    for axis in range(3):
        if abs(forward[axis]) >= 1e-6:
            a = (low[axis] - start[axis]) / forward[axis]
            b = (high[axis] - start[axis]) / forward[axis]
            leave = min(leave, max(a, b))
            if min(a, b) > enter:
                enter = min(a, b)
                face = axis
        elif not low[axis] <= start[axis] <= high[axis]:
            leave = -1e9
    return enter, leave, face


@_inlined
def _shade(anatomy: np.ndarray, ambient: np.ndarray, shot: Any, at: Vector) -> tuple[float, float]:
    """The white light that a surface sends to the camera, and the share of the activity's light."""
    z = _fall(anatomy, at, (1.0, 0.0, 0.0))
    y = _fall(anatomy, at, (0.0, 1.0, 0.0))
    fall = z, y, _fall(anatomy, at, (0.0, 0.0, 1.0))
    normal = _moved((0.0, 0.0, 0.0), 1 / math.sqrt(_dot(fall, fall) + 1e-12), fall)
    exposed = _clamped(2 * _read(ambient, _moved(at, 1.0, normal), 0))
    edge = (1 - _clamped(-_dot(normal, _vector(shot.forward)))) ** 3
    diffuse = _clamped(_dot(normal, _vector(shot.lamp)))
    shine = _clamped(_dot(normal, _vector(shot.halfway))) ** shot.shininess
    white = exposed * (shot.fill + exposed * (shot.key * diffuse + shot.gloss * shine + shot.rim * edge))
    return white, 0.06 + exposed**2 * (0.15 + diffuse**2 + 2 * shine)


@compiled
def cast(
    anatomy: np.ndarray,
    ambient: np.ndarray,
    light: np.ndarray,
    near_surface: np.ndarray,
    lit: np.ndarray,
    shots: np.ndarray,
    fine_steps: int,
    out: np.ndarray,
    first: int,
    last: int,
) -> None:
    """Fill rows `first` to `last` of `out`. The volumes are (z, y, x, channels)."""
    shot = shots[0]
    per_block = lit.shape[0] / len(anatomy)
    forward = _vector(shot.forward)
    low = _vector(shot.low)
    high = _vector(shot.high)
    level = float(shot.level)
    length = float(shot.stride)
    step = length / fine_steps
    for row in range(first, last):
        for column in range(out.shape[2]):
            start = _moved(_moved(_vector(shot.corner), column, _vector(shot.across)), row, _vector(shot.down))
            enter, leave, face = _clip(start, forward, low, high)
            white = 0.0
            warm = 0.0
            cool = 0.0
            clear = 1.0
            if enter < leave and face == shot.cut_axis:
                at = _moved(start, enter, forward)
                value = _read(anatomy, at, 0)
                cover = shot.opacity * _clamped(4 * value / level - 2)
                white = cover * shot.key * min(value, 1.2) ** 3
                share = cover * shot.face_glow
                warm = share * _read(light, at, 0)
                cool = share * _read(light, at, 1)
                clear -= cover
            for stride in range(int((leave - enter) / length) if enter < leave else 0):
                if clear <= 0.004:
                    break
                middle = _moved(start, enter + (stride + 0.5) * length, forward)
                z, y, x = _moved((0.0, 0.0, 0.0), per_block, middle)
                block = (np.uint32(z), np.uint32(y), np.uint32(x))
                seen = clear
                if near_surface[block]:
                    origin = _moved(middle, -0.5 * length, forward)
                    before = _read(anatomy, origin, 0)
                    for fine in range(fine_steps):
                        value = _read(anatomy, _moved(origin, (fine + 1) * step, forward), 0)
                        if before < level <= value:
                            steps = fine + (level - before) / (value - before)
                            cover = clear * shot.opacity
                            at = _moved(origin, steps * step, forward)
                            reflected, share = _shade(anatomy, ambient, shot, at)
                            white += cover * reflected
                            warm += cover * share * _read(light, at, 0)
                            cool += cover * share * _read(light, at, 1)
                            seen -= cover * (1 - steps / fine_steps)
                            clear -= cover
                        before = value
                if lit[block]:
                    warm += seen * shot.haze * length * _read(light, middle, 0)
                    cool += seen * shot.haze * length * _read(light, middle, 1)
            out[0, row, column] = white
            out[1, row, column] = warm
            out[2, row, column] = cool
            out[3, row, column] = 1 - clear
