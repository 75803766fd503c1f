"""Array code on states, which are (..., rows, voxels): where fits start, and the order of like compartments."""

import itertools
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from napari_medgpu.compute import Array, Backend, array_module
from napari_medgpu.dmri.models.layout import Layout
from napari_medgpu.dmri.solvers.tensor import Tensors


def starts(
    backend: Backend, layout: Layout, peak: Array, tensors: Tensors | None, given: Mapping[str, Array]
) -> Iterator[Array]:
    """The model's own starts, with what is `given` in their place wherever that is finite."""
    xp = backend.xp
    is_open = any(name not in given for start in layout.starts for name in start)
    for start in layout.starts[: None if is_open else 1] or [{}]:
        state = backend.empty((layout.stored, len(peak)))
        state[0] = 1 if tensors is None else xp.clip(tensors.s0, 0.1, 2)
        for row, item in enumerate(layout.parameters[1:], 1):
            state[row] = start.get(item.name, item.start) / item.size
        for index, name in enumerate(layout.axis_names):
            assert tensors is not None
            weights = np.array(start.get(name, np.eye(3)[index % 3]))
            parts = enumerate((weights / np.linalg.norm(weights)).tolist())
            state[layout.rows(name)] = sum(weight * tensors.eigenvectors[k] for k, weight in parts if weight)
        for name, values in given.items():
            values = values / xp.where(peak > 0, peak, np.float32(1)) if name == "s0" else values
            state[layout.rows(name)] = xp.where(xp.isfinite(values), values, state[layout.rows(name)])
        square_pairs(layout, state)
        yield state


def square_pairs(layout: Layout, state: Array) -> None:
    """Make the second axis of each pair perpendicular to the first."""
    xp = array_module(state)
    for row in range(len(layout.parameters), layout.stored, 6) if layout.twists else ():
        first = state[row : row + 3]
        second = state[row + 3 : row + 6]
        x = first[0]
        y = first[1]
        z = first[2]
        spare = xp.where(abs(x) > abs(z), xp.stack([-y, x, 0 * z]), xp.stack([0 * x, -z, y]))
        across = second - _dot(first, second) * first
        across = xp.where(_dot(across, across) > 1e-4, across, spare)
        second[...] = across / xp.sqrt(xp.maximum(_dot(across, across), 1e-30))


def _dot(a: Array, b: Array) -> Array:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def rank(layout: Layout, fixed: Collection[str], samples: Array) -> None:
    """Sort the ranked groups of (samples, rows, voxels) by their first members' means, unless any of them is fixed.

    Two groups stay as they are in a voxel where one's values lie outside the other's bounds.
    """
    if any(name in fixed for group in layout.ranked for name in group):
        return
    xp = array_module(samples)

    def size(name: str) -> float:
        return layout.parameter(name).size if name in layout.names else 1.0

    for upper, lower in itertools.combinations(layout.ranked, 2):
        first, second = (
            samples[:, layout.rows(name)].mean(axis=0, dtype=np.float64) * size(name) for name in (upper[0], lower[0])
        )
        swaps = first < second
        for one, other in (*zip(upper, lower, strict=True), *zip(lower, upper, strict=True)):
            if one in layout.names:
                values = samples[:, layout.rows(one)] * size(one)
                place = layout.parameter(other)
                swaps &= ((values >= np.float32(place.lower)) & (values <= np.float32(place.upper))).all(axis=0)
        for one, other in zip(upper, lower, strict=True):
            a = samples[:, layout.rows(one)]
            b = samples[:, layout.rows(other)]
            ratio = size(other) / size(one)
            a[...], b[...] = xp.where(swaps, b * ratio, a), xp.where(swaps, a / ratio, b)
