"""Streamlines: lines of points in RAS mm, packed into one array."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from napari_medgpu.compute import in_threads, spans
from napari_medgpu.core.grid import Grid
from napari_medgpu.core.transform import Transform
from napari_medgpu.errors import MedGPUError, check_count

_POINTS_PER_TASK = 1 << 20


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Streamlines:
    """Lines of points in RAS mm. ``lines[3]`` is an (n, 3) array; a slice, indices or booleans give `Streamlines`.

    Parameters
    ----------
    points : sequence of (n, 3) arrays, or one (points, 3) array
        The lines one by one or, with `offsets`, all their points in a row. A float32 array is not copied.
    offsets : (lines + 1,) array, optional
        Line ``i`` is ``points[offsets[i]:offsets[i + 1]]``.
    per_line, per_point : mapping of arrays, optional
        Named values, with a row for each line or each point.
    groups : mapping of arrays, optional
        The indices of the lines of each named bundle.
    grid : Volume, optional
        The image that they were tracked in. It moves no point. It is kept as its `shape`, `affine` and `space`.
    name : str, optional

    Examples
    --------
    >>> lines = Streamlines([[(0, 0, 0), (3, 4, 0)], [(0, 0, 0), (0, 0, 1), (0, 0, 2)]])
    >>> lines.lengths_mm.tolist(), len(lines[lines.lengths_mm > 3])
    ([5.0, 2.0], 1)
    """

    points: np.ndarray
    offsets: np.ndarray
    _: KW_ONLY
    per_line: Mapping[str, np.ndarray]
    per_point: Mapping[str, np.ndarray]
    groups: Mapping[str, np.ndarray]
    grid: Grid | None
    name: str
    # The rest is private to the package.
    origin: Path | None
    """The file that they descend from."""
    notes: tuple[str, ...]
    """Warnings that arose when the file was read."""

    def __init__(
        self,
        points: Any,
        offsets: ArrayLike | None = None,
        *,
        per_line: Mapping[str, ArrayLike] | None = None,
        per_point: Mapping[str, ArrayLike] | None = None,
        groups: Mapping[str, ArrayLike] | None = None,
        grid: Any = None,
        name: str = "tracks",
        origin: Path | None = None,
        notes: Iterable[str] = (),
    ) -> None:
        points, offsets = _packed(points, offsets, name)
        count = len(offsets) - 1
        self.__dict__.update(
            points=points,
            offsets=offsets,
            per_line=_checked_values(per_line, count, "line", name),
            per_point=_checked_values(per_point, len(points), "point", name),
            groups=_checked_groups(groups, count, name),
            grid=None if grid is None else Grid.of(grid),
            name=name,
            origin=origin,
            notes=tuple(notes),
        )

    def __repr__(self) -> str:
        return f"<Streamlines {self.name!r}: {len(self):,} lines, {len(self.points):,} points>"

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, chosen: int) -> np.ndarray: ...
    @overload
    def __getitem__(self, chosen: slice | np.ndarray | list[int]) -> "Streamlines": ...
    def __getitem__(self, chosen: Any) -> Any:
        if isinstance(chosen, int | np.integer):
            index = range(len(self))[chosen]
            return self.points[self.offsets[index] : self.offsets[index + 1]]
        lines = np.arange(len(self))[chosen]
        counts = self.counts[lines]
        offsets = offsets_of(counts)
        rows = np.arange(offsets[-1]) + np.repeat(self.offsets[lines] - offsets[:-1], counts)
        return replace(
            self,
            points=self.points[rows],
            offsets=offsets,
            per_line={name: values[lines] for name, values in self.per_line.items()},
            per_point={name: values[rows] for name, values in self.per_point.items()},
            groups={name: np.flatnonzero(np.isin(lines, members)) for name, members in self.groups.items()},
        )

    @property
    def counts(self) -> np.ndarray:
        """How many points each line has."""
        return np.diff(self.offsets)

    @cached_property
    def lengths_mm(self) -> np.ndarray:
        """The length of each line."""
        along = np.append(self._distances(), 0)
        firsts = self.offsets[:-1]
        return np.asarray(along[np.maximum(self.offsets[1:] - 1, firsts)] - along[firsts])

    def resampled(self, count: int) -> np.ndarray:
        """`count` points at equal steps along each line, with its ends: (lines, count, 3). NaN for an empty line."""
        shares = np.linspace(0, 1, check_count("count", count, 2))
        nodes = np.full((len(self), count, 3), np.nan, np.float32)
        if (has_points := self.counts > 0).any():
            along = self._distances()
            first = self.offsets[:-1][has_points, None]
            last = self.offsets[1:][has_points, None] - 1
            wanted = along[first] + shares * (along[last] - along[first])
            rows = np.clip(np.interp(wanted, along, np.arange(len(along))), first, last)
            before = rows.astype(np.intp)
            steps = self.points[np.minimum(before + 1, last)] - self.points[before]
            nodes[has_points] = self.points[before] + (rows - before).astype(np.float32)[..., None] * steps
        return nodes

    def transformed(self, transform: Transform) -> "Streamlines":
        """The lines carried as the transform's moving image is, into the space of its fixed one."""
        backwards = transform.inverse
        points = np.empty_like(self.points)
        for part in spans(len(points), _POINTS_PER_TASK):
            points[part] = backwards.points(self.points[part])
        return replace(self, points=points, grid=transform.fixed)

    def _distances(self) -> np.ndarray:
        """From the first point to each, through all the lines in turn."""
        steps = np.diff(self.points, axis=0, prepend=self.points[:1])
        lengths = np.sqrt(np.einsum("ij,ij->i", steps, steps, dtype=np.float64))
        lengths[self.offsets[:-1][self.counts > 0]] = 1  # any gap will do; a small one keeps the sums exact
        return np.asarray(np.cumsum(lengths))


def offsets_of(counts: np.ndarray) -> np.ndarray:
    """The offsets of lines that have so many points."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def _packed(given: Any, offsets: ArrayLike | None, name: str) -> tuple[np.ndarray, np.ndarray]:
    try:
        with np.errstate(over="ignore"):
            if offsets is None:
                lines = [np.asarray(line, np.float32) for line in given]
                offsets = offsets_of(np.array([len(line) for line in lines], np.int64))
                given = np.concatenate([np.empty((0, 3), np.float32), *filter(len, lines)])
            points = np.ascontiguousarray(given, np.float32)
    except (TypeError, ValueError):
        points = np.empty(0, np.float32)
    if points.shape[1:] != (3,):
        raise MedGPUError(f"The lines of {name} must each be an (n, 3) array of x, y and z in mm.")
    if not all(in_threads(lambda part: np.isfinite(points[part]).all(), spans(len(points), _POINTS_PER_TASK))):
        raise MedGPUError(f"{name} has points that are NaN or infinite. Remove those lines.")
    edges = np.asarray(offsets)
    is_list = edges.ndim == 1 and edges.size > 0 and edges.dtype.kind in "iu"
    if not is_list or edges[0] != 0 or edges[-1] != len(points) or (edges[1:] < edges[:-1]).any():
        raise MedGPUError(
            f"The offsets of {name} must be whole numbers that rise from 0 to its {len(points):,} points."
        )
    return points, np.ascontiguousarray(edges, np.int64)


def _checked_values(given: Mapping[str, ArrayLike] | None, rows: int, each: str, name: str) -> dict[str, np.ndarray]:
    arrays = {str(key): np.asarray(values) for key, values in (given or {}).items()}
    for key, values in arrays.items():
        if values.dtype.kind not in "biuf" or values.ndim not in (1, 2) or len(values) != rows or 0 in values.shape[1:]:
            raise MedGPUError(f"The values {key!r} of {name} must be numbers, with a row for each {each} ({rows:,}).")
    return arrays


def _checked_groups(given: Mapping[str, ArrayLike] | None, count: int, name: str) -> dict[str, np.ndarray]:
    arrays = {str(key): np.asarray(members) for key, members in (given or {}).items()}
    for key, members in arrays.items():
        are_indices = members.dtype.kind in "iu" and ((members >= 0) & (members < count)).all()
        if members.ndim != 1 or (members.size and not are_indices):
            raise MedGPUError(f"The group {key!r} of {name} must list indices of its {count:,} lines.")
    return {key: members.astype(np.int64) for key, members in arrays.items()}
