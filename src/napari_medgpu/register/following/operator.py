"""`register.follow`."""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import to_host
from napari_medgpu.core import phantom
from napari_medgpu.core.markers import Above, Between, Flag, Label, OfScan, Rare
from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Map, Record, Result, announce
from napari_medgpu.core.types import Device, Image, Reporter
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import as_volume
from napari_medgpu.register.deformable.warp import check_grid
from napari_medgpu.register.following.frames import is_cycle, walks
from napari_medgpu.register.following.tracker import Tracker
from napari_medgpu.register.following.volumes import count_voxels, ejection_table, volume_table

OPERATOR = "register.follow"

_FAILED_CORRELATION = 0.45  # noise reaches about 0.3
_DOUBTFUL_CORRELATION = 0.75  # other parts of one body reach about 0.6
_LARGEST_LABEL = np.iinfo(np.int32).max
_LABELS_IN_SUMMARY = 4


def _rehearsals() -> list[dict[str, Any]]:
    series = phantom.head(2)
    return [{"series": series, "labels": series.data[0] > 750, "frame": 0}]


@operator(OPERATOR, command="follow", rehearsals=_rehearsals)
def follow(
    series: Annotated[Image, Label("4D scan")],
    labels: Annotated[Image, OfScan],
    *,
    frame: Annotated[int | None, Between(0), OfScan, Label("Labelled frame", empty="the one with labels")] = None,
    cycle: Annotated[bool | None, Flag("--cycle/--no-cycle", ""), Label(empty="let the scan decide")] = None,
    smoothness: Annotated[float, Above(0), Between(0, 5), Rare] = 1.0,
    device: Device = "auto",
    progress: Reporter = None,
) -> Result:
    """Carry the labels of one frame through a 4D scan, and measure their volumes over time.

    Parameters
    ----------
    series
        A 4D scan, such as a cine MRI or a gated CT. It may have a single slice.
    labels
        Whole numbers on the scan's grid, with 0 for the background. Of 4D labels, only `frame` is used.
    frame
        The frame on which they were drawn, counted from 0. It is not needed for 4D labels that mark only one.
    cycle
        Whether the last frame leads into the first, as in a heartbeat. By default the frames' likeness decides.
    smoothness
        A factor on the smoothing of the motion. More resists noise, and understates a contraction.

    Returns
    -------
    Result
        The 4D `labels`, and the tables `volumes`, `quality` and, for a cycle, `ejection`.

    Examples
    --------
    >>> radius = np.hypot(*np.ogrid[-20:21, -20:21])
    >>> beat = np.stack([np.clip(size - radius, 0, 1)[None] for size in (12, 11, 10, 11)])
    >>> result = follow(beat, beat[0] > 0.5, frame=0, device="cpu")
    >>> int(result.tables["ejection"].end_systolic_frame[0])
    2
    """
    record = Record(OPERATOR)
    scan = as_volume(series, "series")
    _check_series(scan)
    drawn = as_volume(labels, "labels")
    record.warnings += drawn.notes
    record.inputs += filter(None, [drawn.origin])
    frame, marks = _labelled_frame(drawn, scan, frame)
    if cycle is None:
        cycle = is_cycle(scan)
        if not cycle:
            record.warn(
                f"{scan.name} does not seem to be a cycle, so it gets no ejection fraction. If it is, set cycle."
            )
    announce(progress, ["labels"], ["volumes", "quality", *(["ejection"] if cycle else [])])

    with compute.on(device) as backend:
        tracker = Tracker(backend, scan, frame, smoothness, progress)
        start = backend.upload(marks, np.int32)
        present = backend.xp.unique(start[start != 0])
        values = backend.download(present)
        carried = np.empty(scan.shape, np.min_scalar_type(int(values[-1])))
        voxels = np.empty((scan.n_frames, len(values)), np.int64)
        correlations = np.ones(scan.n_frames)
        carried[frame] = marks
        voxels[frame] = count_voxels(backend, start, present)
        for walk in walks(scan.n_frames, frame, cycle):
            for followed in tracker.walk(walk, start):
                _refuse_mismatch(scan, frame, followed.frame, followed.correlation)
                correlations[followed.frame] = followed.correlation
                voxels[followed.frame] = count_voxels(backend, followed.labels, present)
                carried[followed.frame] = backend.download(followed.labels.astype(carried.dtype))

    _warn_of_doubts(record, values, voxels, correlations)
    tables, summary = _report(scan, values, voxels, correlations, cycle)
    moving_labels = replace(scan.map_of(carried, "labels"), tr=scan.tr).knowing(frames="time")
    maps = [Map(moving_labels, "labels", f"The labels of frame {frame}, carried to every frame", primary=True)]
    settings = {"frame": frame, "cycle": cycle}
    return record.result(scan, maps, device=backend.description, settings=settings, summary=summary, tables=tables)


def _check_series(scan: Volume) -> None:
    scan.require_frames(2, "following labels", "Give a series over time; a single slice has the shape (t, 1, y, x).")
    if scan.known.frames not in (None, "time"):
        raise MedGPUError(f"The frames of {scan.name} do not run through time. Give a series over time.")
    check_grid(scan)


def _labelled_frame(labels: Volume, scan: Volume, frame: int | None) -> tuple[int, np.ndarray]:
    """The frame's number and its labels, in the scan's voxel order."""
    if frame is not None and frame >= scan.n_frames:
        raise MedGPUError(f"frame is {frame}, but {scan.name} has frames 0 to {scan.n_frames - 1}. Count from 0.")
    data = labels.data_on_grid_of(scan).reshape(-1, *scan.grid_shape)
    if len(data) not in (1, scan.n_frames):
        raise MedGPUError(f"{labels.name} has {len(data)} frames, and {scan.name} {scan.n_frames}. Give 3D labels.")
    if frame is None and len(data) == 1:
        raise MedGPUError(f"{labels.name} does not tell on which frame it was drawn. Give frame, counted from 0.")
    if frame is None:
        marked = [number for number in range(len(data)) if to_host(data[number]).any()] or [0]
        if len(marked) > 1:
            raise MedGPUError(f"{labels.name} marks frames {', '.join(map(str, marked))}. Choose one as frame.")
        frame = marked[0]
    marks = to_host(data[frame if len(data) > 1 else 0])
    is_whole = marks.dtype.kind != "f" or (marks == np.rint(marks)).all()
    if not is_whole or marks.min() < 0 or float(marks.max()) > _LARGEST_LABEL:
        raise MedGPUError(f"{labels.name} holds values that are no labels. Give whole numbers from 0 to 2**31 - 1.")
    if not marks.any():
        raise MedGPUError(f"{labels.name} marks nothing in frame {frame}. Draw labels there, or give another frame.")
    return frame, marks


def _refuse_mismatch(scan: Volume, labelled: int, frame: int, correlation: float) -> None:
    if not correlation >= _FAILED_CORRELATION:
        raise MedGPUError(
            f"Following failed: frame {frame} of {scan.name} does not match frame {labelled} "
            f"(local correlation {correlation:.2f}). Remove that frame, or denoise the scan."
        )


def _warn_of_doubts(record: Record, values: np.ndarray, voxels: np.ndarray, correlations: np.ndarray) -> None:
    if (poor := np.flatnonzero(correlations < _DOUBTFUL_CORRELATION)).size:
        record.warn(f"These frames match the labelled one poorly: {', '.join(map(str, poor))}. Check their labels.")
    if (lost := values[voxels.min(axis=0) == 0]).size:
        record.warn(f"These labels vanish in some frames: {', '.join(map(str, lost))}. Their volumes are unreliable.")


def _report(
    scan: Volume, values: np.ndarray, voxels: np.ndarray, correlations: np.ndarray, cycle: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The result's tables and its summary."""
    from pandas import DataFrame

    quality = DataFrame({"frame": np.arange(scan.n_frames), "correlation": correlations.round(4)})
    tables = {"volumes": volume_table(scan, values, voxels), "quality": quality}
    summary = {"labels": len(values), "least_correlation": round(float(correlations.min()), 4)}
    if cycle:
        tables["ejection"] = ejection_table(scan, values, voxels)
        for row in tables["ejection"].head(_LABELS_IN_SUMMARY).itertuples():
            summary[f"ejection_fraction_percent_{row.label}"] = round(float(row.ejection_fraction_percent), 1)
    return tables, summary
