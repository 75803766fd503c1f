"""Cutting work into parts that fit a budget, and running a local filter over them while the next is in transit."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from napari_medgpu.compute.arrays import Array, array_module, is_cupy, to_host
from napari_medgpu.compute.backend import Backend
from napari_medgpu.compute.threads import spans
from napari_medgpu.compute.write_behind import writing_behind

TILE_BUFFERS = 4
"""The float32 arrays of a tile's size that `process_tiles` holds: two for input and two for each output."""


def pieces(shape: tuple[int, ...], most: int) -> Iterator[tuple[int | slice, ...]]:
    """Indices that cover an array in order, each a contiguous run of at most `most` elements in C order."""
    inner = math.prod(shape[1:])
    if inner <= most:
        yield from ((span,) for span in spans(shape[0], most // max(1, inner)))
    else:
        yield from ((index, *rest) for index in range(shape[0]) for rest in pieces(shape[1:], most))


@dataclass(frozen=True)
class Tile:
    """A box of an image to be computed (`core`), inside the box that has to be read for it (`padded`)."""

    core: tuple[slice, ...]
    padded: tuple[slice, ...]
    wraps: bool = False
    """Whether what lies past the image's ends is read from its other ends."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(span.stop - span.start for span in self.padded)

    @property
    def core_shape(self) -> tuple[int, ...]:
        return tuple(span.stop - span.start for span in self.core)

    @property
    def inner(self) -> tuple[slice, ...]:
        """The core, in the padded box's coordinates."""
        return tuple(slice(c.start - p.start, c.stop - p.start) for c, p in zip(self.core, self.padded, strict=True))


def plan_tiles(
    shape: Sequence[int],
    halo: Sequence[int],
    backend: Backend,
    bytes_per_voxel: int,
    most_voxels: int,
    *,
    wrapped: Collection[int] = (),
) -> list[Tile]:
    """Tiles that cover `shape`, fit the budget with their halos, and waste little on them.

    An axis whose halo is its whole length is never cut. `most_voxels` is a wish; the budget is a limit. Where one of
    the `wrapped` axes is cut, halos reach past its ends, and `process_tiles` reads them from the other end.
    """

    def padded(axis: int, cuts: int) -> int:
        if axis in wrapped and cuts > 1:
            return -(-shape[axis] // cuts) + 2 * halo[axis]
        return min(shape[axis], -(-shape[axis] // cuts) + min(2, cuts - 1) * halo[axis])

    def choices(axis: int) -> list[int]:
        """Numbers of cuts, leaving cores no thinner than half the halo, below which nearly all work is repeated."""
        most = max(1, shape[axis] // max(1, halo[axis] // 2))
        return sorted({min(most, round(1.15**power)) for power in range(round(math.log(most, 1.15)) + 2)})

    # Every combination of cuts at once, as an open grid. Cutting a later axis shortens the rows that are copied, so
    # it counts as slightly more work.
    options = [choices(axis) for axis in range(len(shape))]
    lengths = np.ix_(*(np.array([padded(axis, n) for n in cuts], float) for axis, cuts in enumerate(options)))
    counts = np.ix_(*(np.array(cuts, float) for cuts in options))
    voxels = np.asarray(math.prod(lengths))
    work = voxels * math.prod(n * (1 + 0.03 * axis**2 * (n > 1)) * n**1e-3 for axis, n in enumerate(counts))
    smallest = int(voxels.min())
    limit = backend.how_many_fit(bytes_per_voxel, least=smallest, most=max(most_voxels, smallest))
    best = np.unravel_index(np.where(voxels <= limit, work, np.inf).argmin(), work.shape)

    def boxes(axis: int) -> list[tuple[slice, slice]]:
        cores = spans(shape[axis], -(-shape[axis] // options[axis][best[axis]]))
        if axis in wrapped and len(cores) > 1:
            return [(c, slice(c.start - halo[axis], c.stop + halo[axis])) for c in cores]
        return [(c, slice(max(0, c.start - halo[axis]), min(shape[axis], c.stop + halo[axis]))) for c in cores]

    grid = itertools.product(*map(boxes, range(len(shape))))
    return [Tile(core, outer, bool(wrapped)) for core, outer in (zip(*box, strict=True) for box in grid)]


def process_tiles(
    backend: Backend, source: Array, target: Array, tiles: Sequence[Tile], work: Callable[[Tile, Array, Array], None]
) -> None:
    """Call `work(tile, padded_input, core_output)` on the device for each tile of `source`, and fill `target`.

    While one tile is computed, the next is read and the last is written. `work` may overwrite its input. Both of
    its arrays are float32. If `target` has more axes than `source`, in front, so has the core.
    """
    leading = tuple(target.shape[: -len(tiles[0].core)])
    most_read = max(math.prod(tile.shape) for tile in tiles)
    most_written = max(math.prod(tile.core_shape) for tile in tiles)
    # Short integers cross the bus as they are; two buffers of them and one of floats are no more than two of floats.
    short = backend.is_gpu and source.dtype.kind in "biu" and source.dtype.itemsize <= 2
    inputs = [backend.empty(most_read, source.dtype.newbyteorder("=") if short else np.float32) for _ in tiles[:2]]
    converted = backend.empty(most_read * short)
    outputs = [backend.empty(math.prod(leading) * most_written) for _ in tiles[:2]]
    backend.synchronise()

    def read(number: int) -> Array:
        tile = tiles[number]
        padded = _view(inputs[number % 2], tile.shape)
        with np.errstate(over="ignore"):
            backend.copy(_wrapped_box(source, tile.padded) if tile.wraps else source[tile.padded], padded)
        return padded

    def write(core: Array, tile: Tile) -> None:
        before = (slice(None),) * len(leading)
        backend.place(core, target, before + tile.core)
        if tile is not tiles[-1] and (layer := _layer_ended_by(tile, tiles[0], tiles[-1])):
            finished(before + layer)

    with (
        writing_behind(target) as finished,
        ThreadPoolExecutor(1, "medgpu-read") as reader,
        ThreadPoolExecutor(1, "medgpu-write") as writer,
    ):
        reading = reader.submit(read, 0)
        writing = None
        for number, tile in enumerate(tiles):
            padded = reading.result()
            if number + 1 < len(tiles):
                reading = reader.submit(read, number + 1)
            if short:
                integers = padded
                padded = _view(converted, tile.shape)
                padded[...] = integers
            core = _view(outputs[number % 2], leading + tile.core_shape)
            work(tile, padded, core)
            backend.synchronise()
            if writing is not None:
                writing.result()  # frees the buffer that the next tile fills
            writing = writer.submit(write, core, tile)
        if writing is not None:
            writing.result()


def _layer_ended_by(tile: Tile, first: Tile, last: Tile) -> tuple[slice, ...] | None:
    """Tiles come layer by layer along the first axis that is cut."""
    axes = 1 + next(axis for axis, span in enumerate(first.core) if span != last.core[axis])
    return tile.core[:axes] if tile.core[axes:] == last.core[axes:] else None


def _view(memory: Array, shape: tuple[int, ...]) -> Array:
    return memory[: math.prod(shape)].reshape(shape)


def _wrapped_box(source: Array, box: tuple[slice, ...]) -> Array:
    """`source[box]`, continued from the other end of an axis where the box reaches past it."""
    for axis, (span, length) in enumerate(zip(box, source.shape, strict=True)):
        if span.start < 0 or span.stop > length:
            laps = range(span.start // length * length, span.stop, length)
            runs = (slice(max(span.start - lap, 0), min(span.stop - lap, length)) for lap in laps)
            parts = [_wrapped_box(source, (*box[:axis], run, *box[axis + 1 :])) for run in runs]
            if not is_cupy(source):
                return np.concatenate([to_host(part) for part in parts], axis)
            with source.device:
                return array_module(source).concatenate(parts, axis)
    return source[box]
