"""A picture of streamlines in direction colours."""

from dataclasses import dataclass

import numpy as np

from napari_medgpu.core.streamlines import Streamlines
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.figures.layers import Key, Layer, Values, direction_key
from napari_medgpu.figures.picture import Picture
from napari_medgpu.figures.planes import Plane
from napari_medgpu.figures.segments import Segments, grid_for

_FURTHEST = 0.45  # the brightness of the lines at the back
_SEGMENTS_AT_ONCE = 50_000


@dataclass(frozen=True, eq=False)
class Lines:
    """The parts within a slab about the plane, or else the whole lines as they are seen from in front of it."""

    segments: Segments
    slab_mm: float | None
    key: Key

    def paint(self, canvas: np.ndarray, plane: Plane) -> None:
        basis = plane.space.basis
        segments = self.segments
        if self.slab_mm is not None:
            half = self.slab_mm / 2
            segments = segments.within(basis[plane.normal], plane.position - half, plane.position + half)
        if not len(segments.ends):
            return
        left, right, bottom, top = plane.extent
        rightward, upward = basis[list(plane.in_plane)]
        columns = (segments.ends @ rightward - left) / (right - left) * canvas.shape[1]
        rows = (segments.ends @ upward - top) / (bottom - top) * canvas.shape[0]
        to_viewer = np.cross(rightward * (right - left), upward * (top - bottom))
        nearness = segments.ends.mean(axis=1) @ to_viewer
        colours = segments.colours
        if self.slab_mm is None:
            colours = colours * np.interp(nearness, (nearness.min(), nearness.max()), (_FURTHEST, 1))[:, None]
        order = np.argsort(nearness)
        for part in np.array_split(order, 1 + len(order) // _SEGMENTS_AT_ONCE):
            _draw(canvas, rows[part], columns[part], colours[part])


def _draw(canvas: np.ndarray, rows: np.ndarray, columns: np.ndarray, colours: np.ndarray) -> None:
    """Segments a pixel wide, each over those before it. Their ends are (segments, 2)."""
    down = np.diff(rows)[:, 0]
    across = np.diff(columns)[:, 0]
    counts = np.maximum(np.abs(down), np.abs(across)).astype(np.intp) + 1
    which = np.repeat(np.arange(len(counts)), counts)
    shares = (np.arange(len(which)) - (np.cumsum(counts) - counts)[which] + 0.5) / counts[which]
    row = np.floor(rows[which, 0] + shares * down[which]).astype(np.intp)
    column = np.floor(columns[which, 0] + shares * across[which]).astype(np.intp)
    inside = (row >= 0) & (row < canvas.shape[0]) & (column >= 0) & (column < canvas.shape[1])
    canvas[row[inside], column[inside]] = colours[which[inside]]


def visited(lines: Streamlines, segments: Segments) -> Volume:
    """The voxels in which the segments have an end."""
    if not len(segments.ends):
        raise MedGPUError(f"{lines.name} holds no streamlines to draw. Track again, with more seeds or other regions.")
    grid = grid_for(lines)
    to_index = np.linalg.inv(grid.affine)[2::-1]
    index = np.rint(segments.ends.reshape(-1, 3) @ to_index[:, :3].T + to_index[:, 3]).astype(np.intp)
    voxels = np.zeros(grid.shape_3d, bool)
    voxels.flat[np.ravel_multi_index(tuple(index.T), voxels.shape, mode="clip")] = True
    return grid.blank(lines.name).with_data(voxels)


def picture_of(
    lines: Streamlines, segments: Segments, interest: Volume, beneath: Volume | None, *, is_sliced: bool
) -> Picture:
    slab_mm = float(interest.spacing_mm.max()) if is_sliced else None
    layers: tuple[Layer, ...] = (Lines(segments, slab_mm, direction_key(is_placed=True)),)
    if beneath is not None:
        layers = (Values.underlay(beneath), *layers)
    note = "Whole streamlines are projected onto each plane, and further parts are darker."
    if slab_mm is not None:
        note = f"Streamlines are cut to slabs of {slab_mm:.2g} mm."
    if segments.lines < len(lines):
        note += f" A random {segments.lines:,} are drawn."
    title = f"{len(lines):,} streamline{'s' * (len(lines) != 1)}"
    return Picture(layers, interest, title, note, beneath)
