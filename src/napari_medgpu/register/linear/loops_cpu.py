"""The hot loops of linear registration on the CPU. See `loops` for what each returns."""

from typing import Any

import numpy as np

from napari_medgpu.compute.jit import compiled, inlined

_ZERO, _HALF, _ONE, _NAN = (np.float32(value) for value in (0, 0.5, 1, np.nan))


@inlined
def _taps(place: Any, length: int, stride: int) -> Any:
    inside = max(place, _ZERO)
    below = int(inside)
    above = min(below + (place >= _ZERO), length - 1)
    return np.uint64(below * stride), np.uint64(above * stride), inside - np.float32(below)


@inlined
def _interpolate(flat: Any, shape: Any, z: Any, y: Any, x: Any) -> Any:
    """The trilinear value and its slopes along z, y and x."""
    depth, height, width = shape
    is_within = (z <= np.float32(depth) - _HALF) & (y <= np.float32(height) - _HALF) & (x <= np.float32(width) - _HALF)
    if not (is_within & (z >= -_HALF) & (y >= -_HALF) & (x >= -_HALF)):
        return _NAN, _ZERO, _ZERO, _ZERO
    z0, z1, tz = _taps(z, depth, height * width)
    y0, y1, ty = _taps(y, height, width)
    x0, x1, tx = _taps(x, width, 1)
    along_00 = flat[z0 + y0 + x1] - flat[z0 + y0 + x0]
    along_01 = flat[z0 + y1 + x1] - flat[z0 + y1 + x0]
    along_10 = flat[z1 + y0 + x1] - flat[z1 + y0 + x0]
    along_11 = flat[z1 + y1 + x1] - flat[z1 + y1 + x0]
    line_00 = flat[z0 + y0 + x0] + tx * along_00
    line_10 = flat[z1 + y0 + x0] + tx * along_10
    near_y = flat[z0 + y1 + x0] + tx * along_01 - line_00
    far_y = flat[z1 + y1 + x0] + tx * along_11 - line_10
    near_x = along_00 + ty * (along_01 - along_00)
    far_x = along_10 + ty * (along_11 - along_10)
    nearer = line_00 + ty * near_y
    along_z = line_10 + ty * far_y - nearer
    return nearer + tz * along_z, along_z, near_y + tz * (far_y - near_y), near_x + tz * (far_x - near_x)


@inlined
def _turned(matrix: Any, row: int, points: Any, point: int) -> Any:
    return matrix[row, 0] * points[point, 0] + matrix[row, 1] * points[point, 1] + matrix[row, 2] * points[point, 2]


@compiled
def probe(volume: Any, matrix: Any, points: Any, out: Any) -> None:
    flat = volume.reshape(-1)
    for point in range(len(points)):
        z = _turned(matrix, 0, points, point) + matrix[0, 3]
        y = _turned(matrix, 1, points, point) + matrix[1, 3]
        x = _turned(matrix, 2, points, point) + matrix[2, 3]
        out[point, 0], gz, gy, gx = _interpolate(flat, volume.shape, z, y, x)
        for axis in range(3):
            out[point, 1 + axis] = gz * matrix[0, axis] + gy * matrix[1, axis] + gx * matrix[2, axis]


@compiled
def correlate(
    volume: Any, matrices: Any, centres: Any, offsets: Any, values: Any, floor: Any, first: int, last: int, out: Any
) -> None:
    """For patches `first` to `last` - 1. f is a patch's own value, m the volume's, and z, y, x its slopes."""
    flat = volume.reshape(-1)
    size = len(offsets)
    steps = np.empty((size, 3), np.float32)
    for number in range(len(matrices)):
        matrix = matrices[number]
        for sample in range(size):
            for axis in range(3):
                steps[sample, axis] = _turned(matrix, axis, offsets, sample)
        for patch in range(first, last):
            at_z = _turned(matrix, 0, centres, patch) + matrix[0, 3]
            at_y = _turned(matrix, 1, centres, patch) + matrix[1, 3]
            at_x = _turned(matrix, 2, centres, patch) + matrix[2, 3]
            n = sum_f = sum_m = sum_z = sum_y = sum_x = ff = fm = mm = origin = _ZERO
            fz = fy = fx = mz = my = mx = zz = yz = yy = xz = xy = xx = _ZERO
            for sample in range(size):
                f = values[patch, sample]
                m, z, y, x = _interpolate(
                    flat, volume.shape, at_z + steps[sample, 0], at_y + steps[sample, 1], at_x + steps[sample, 2]
                )
                if np.isnan(f + m):
                    continue
                if n == 0:
                    origin = m  # keeps the sums small, so that float32 is enough
                m -= origin
                n += _ONE
                sum_f += f
                sum_m += m
                sum_z += z
                sum_y += y
                sum_x += x
                ff += f * f
                fm += f * m
                mm += m * m
                fz += f * z
                fy += f * y
                fx += f * x
                mz += m * z
                my += m * y
                mx += m * x
                zz += z * z
                yz += y * z
                yy += y * y
                xz += x * z
                xy += x * y
                xx += x * x
            weight = max(np.float32(1.5) * n / np.float32(size) - _HALF, _ZERO)
            share = _ONE / max(n, _ONE)
            ff += floor * np.float32(size) - sum_f * sum_f * share
            mm += floor * np.float32(size) - sum_m * sum_m * share
            fm -= sum_f * sum_m * share
            mz -= sum_m * sum_z * share
            my -= sum_m * sum_y * share
            mx -= sum_m * sum_x * share
            gain = fm / mm
            scale = weight * gain / ff
            out[number, 0, patch] = scale * fm
            out[number, 1, patch] = weight
            out[number, 2, patch] = scale * (fz - sum_f * sum_z * share - gain * mz)
            out[number, 3, patch] = scale * (fy - sum_f * sum_y * share - gain * my)
            out[number, 4, patch] = scale * (fx - sum_f * sum_x * share - gain * mx)
            scale *= gain
            out[number, 5, patch] = scale * (zz - sum_z * sum_z * share - mz * mz / mm)
            out[number, 6, patch] = scale * (yz - sum_y * sum_z * share - my * mz / mm)
            out[number, 7, patch] = scale * (yy - sum_y * sum_y * share - my * my / mm)
            out[number, 8, patch] = scale * (xz - sum_x * sum_z * share - mx * mz / mm)
            out[number, 9, patch] = scale * (xy - sum_x * sum_y * share - mx * my / mm)
            out[number, 10, patch] = scale * (xx - sum_x * sum_x * share - mx * mx / mm)


@compiled
def match_edges(strips: Any, width: int, cells: Any, normals: Any, chance: Any, out: Any) -> None:
    """`strips` is the field cut to `width` from each x, as (x, z, 3, y * width), so that a plane of shifts is a run."""
    run = np.uint64(out.shape[2])
    for rotation in range(len(cells)):
        out[rotation] = 0
        for point in range(cells.shape[1]):
            z = np.uint64(cells[rotation, point, 0])
            x = np.uint64(cells[rotation, point, 2])
            n0, n1, n2 = normals[rotation, point]
            expected = chance * (n0 * n0 + n1 * n1 + n2 * n2)
            start = np.uint64(cells[rotation, point, 1] * width)
            for plane in range(np.uint64(out.shape[1])):
                for shift in range(run):
                    a = strips[x, z + plane, 0, start + shift]
                    b = strips[x, z + plane, 1, start + shift]
                    c = strips[x, z + plane, 2, start + shift]
                    along = n0 * a + n1 * b + n2 * c
                    out[rotation, plane, shift] += along * along - expected * (a * a + b * b + c * c)
