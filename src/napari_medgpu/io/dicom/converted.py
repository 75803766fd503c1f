"""MR and PET as dcm2niix converts them: its volumes, order, geometry, timing and gradients."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from napari_medgpu.core.gradients import fsl_to_scanner
from napari_medgpu.core.known import Meaning
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.dicom import timing
from napari_medgpu.io.dicom.acquisition import standard_gradients, with_fields, with_gradients
from napari_medgpu.io.dicom.converter import Conversion, converting
from napari_medgpu.io.dicom.images import Image, image_in, open_dataset
from napari_medgpu.io.dicom.pixels import scaled
from napari_medgpu.io.dicom.planes import Damaged
from napari_medgpu.io.dicom.signature import is_dicom_file
from napari_medgpu.io.dicom.stacks import Slice, Stack, name_of, parts_of
from napari_medgpu.io.dicom.volumes import volume_from

_WITH_DERIVED = "_ADC"  # ends the name of a second file that has the scanner's derived volumes after the others
_BY_PRODUCT = re.compile("_(ADC|Eq|Tilt|ROI)")  # also resampled copies, and what was drawn on the images
_COMPONENTS = {"FIELDMAPHZ": "fieldmap", "PHASE": "phase", "REAL": "real", "IMAGINARY": "imaginary"}
_VARIED = {
    "EchoTime": "echo",
    "InversionTime": "inv",
    "FlipAngle": "flip",
    "RepetitionTime": "tr",
    "TriggerDelayTime": "delay",
    "CoilString": "coil",
}
_SINGLE_PRECISION_MM = 1e-4
_UIH_GROUP = 0x0065
_OFF_GRID = 0.5  # voxels


@dataclass(frozen=True, eq=False)
class _Output:
    data: np.ndarray
    """(frames, slices, rows, columns), in real units."""
    affine: np.ndarray
    fields: dict[str, Any]
    gradients: np.ndarray | None
    has_one_scale: bool
    """Whether dcm2niix took one slope and intercept to hold for all its slices."""

    @property
    def component(self) -> str:
        return next((word for kind, word in _COMPONENTS.items() if kind in self.fields.get("ImageType", ())), "")


@contextmanager
def head_start(files: list[Path]) -> Iterator[Conversion | None]:
    """Start dcm2niix on files that seem to be one MR or PET scan, so that it runs while their headers are checked."""
    with ExitStack() as running:
        started = None
        with suppress(Damaged, OSError):
            ends = [files[index] for index in (0, len(files) // 2, -1)] if files else []
            tried = map(image_in, filter(is_dicom_file, ends))
            images = [image for image in tried if image and image.planes and image.modality in ("MR", "PT")]
            if len(images) == 3 and len({image.series for image in images}) == len(parts_of(images)) == 1:
                moments = {image.planes[0].time_index or 0: Slice(image, image.planes[0]) for image in images}
                started = running.enter_context(converting(files, _options([moments[key] for key in sorted(moments)])))
        yield started


def converted(stacks: list[Stack], sample: Stack | None, started: Conversion | None) -> list[Volume] | None:
    """dcm2niix's volumes of stacks that share their files, or None unless they hold all the slices in their places.

    The list is empty if it gives nothing at all.
    `sample` is one frame in full, if the stacks hold only outlines of their files.
    """
    planes = [item.plane for stack in filter(None, (*stacks, sample)) for frame in stack.frames for item in frame]
    scales = {(plane.slope, plane.intercept) for plane in planes}
    options = _options([frame[0] for frame in stacks[0].frames])
    outputs = _outputs(stacks, scales, options, started)
    if not outputs:
        return []
    if len(stacks) == 1 and _is_torn_run(outputs, stacks[0]):
        outputs = _outputs(stacks, scales, [*options, "-m", "y"], None)
        if len(outputs) > 1:
            return None
    distinct = {f"{slope:.5g} {intercept:.5g}" for slope, intercept in scales}
    if all(output.has_one_scale for output in outputs) and len(distinct) > len(outputs):
        return None  # it takes very small slopes to be equal
    image = stacks[0].first.image
    pixels = sum(len(stack.frames) * math.prod(_grid_shape(sample or stack)) for stack in stacks)
    if image.is_grid:  # its pictures have been cut up
        _check_cut_up(outputs[0], stacks[0])
        is_whole = sum(len(output.data) for output in outputs) == len(stacks[0].images)
        is_whole |= sum(output.data.size for output in outputs) == pixels
        owners = [stacks[0]] * len(outputs)
    else:
        is_whole = sum(output.data.size for output in outputs) == pixels
        fitting = [[stack for stack in stacks if _is_on(output, sample or stack)] for output in outputs]
        owners = [_most_alike(output, found) for output, found in zip(outputs, fitting, strict=True) if found]
    if not is_whole or len(owners) < len(outputs):
        return None
    volumes = []
    for output, stack, name in zip(outputs, owners, _names(outputs, owners), strict=True):
        volume = replace(_volume(output, stack, sample or stack), name=name)
        volumes += with_gradients(with_fields(volume, stack, output.fields), stack, output.gradients)
    return volumes


def _check_cut_up(output: _Output, stack: Stack) -> None:
    """Without UIH's private fields, dcm2niix takes each whole grid for one slice."""
    image = stack.first.image
    if output.data.shape[2:] == image.shape and not open_dataset(image.path).group_dataset(_UIH_GROUP):
        raise MedGPUError(
            f"DICOM series {stack.name} is a grid that does not say how many slices it holds, as happens when private "
            "fields are removed. Export the series again with them."
        )


def _outputs(
    stacks: list[Stack], scales: set[tuple[float, float]], options: list[str], started: Conversion | None
) -> list[_Output]:
    pixels = sum(len(stack.frames) * math.prod(_grid_shape(stack)) for stack in stacks)
    files = [image.path for image in stacks[0].images]
    if started is not None and (started.files, started.options) != (frozenset(files), options):
        started = None
    for unpack in (False, True):
        try:
            with nullcontext(started) if started and not unpack else converting(files, options, unpack=unpack) as run:
                results = [file for file in run.results(pixels) if not _BY_PRODUCT.search(file.name)]
                if outputs := [_read(file, scales) for file in results]:
                    return sorted(outputs, key=_order)
        except MemoryError:
            raise
        except Exception:  # damage shows in many ways, and the caller says what can be done
            continue
    return []


def _options(firsts: list[Slice]) -> list[str]:
    """What Philips needs, and other makers must not have. `firsts` are a slice of each frame.

    `-p n` asks for the standard's scaling, but for other makers gives every slice the slope of the first. Each volume
    of a Philips run has its start as a trigger time, for which dcm2niix may split the run.
    """
    if not firsts[0].image.fields.get("Manufacturer", "").upper().startswith("PH"):
        return []
    planes = [item.plane for item in firsts]
    steps = np.diff(np.array([(plane.time_index, plane.trigger_time) for plane in planes], float), axis=0)
    is_run = len(planes) > 1 and (steps > 0).all()
    return ["-p", "n", "--ignore_trigger_times"] if is_run else ["-p", "n"]


def _is_torn_run(outputs: list[_Output], stack: Stack) -> bool:
    """Whether numbered volumes came out apart with nothing else to tell them by, as when slices follow the head."""
    moments = {(item.plane.time_index, item.image.acquisition) for item, *_ in stack.frames}
    is_run = len(moments) == len(stack.frames) == len(stack.images)
    return is_run and len(outputs) > 1 and len(set(_names(outputs, [stack] * len(outputs)))) == 1


def _read(file: Path, scales: set[tuple[float, float]]) -> _Output:
    """`scales` are the slopes and intercepts in the DICOM files, which are more exact than a NIfTI header's."""
    whole = file.with_stem(file.stem + _WITH_DERIVED)
    with (whole if whole.exists() else file).open("rb") as stream:
        header = nibabel.Nifti1Header(stream.read(nibabel.Nifti1Header.sizeof_hdr), check=False)
        shape = (*header.get_data_shape(), 1, 1)[3::-1]
        stream.seek(header.get_data_offset())
        stored = np.fromfile(stream, header.get_data_dtype()).reshape(-1, *shape[2:])
    scale = (float(header["scl_slope"]) or 1, float(header["scl_inter"]))
    has_one_scale = stored.dtype.kind in "iu"
    if has_one_scale:
        scale = next((exact for exact in scales if np.allclose(exact, scale, rtol=1e-6, atol=0)), scale)
        scale = next(iter(scales)) if len(scales) == 1 else scale
    elif not np.any(np.array(list(scales)) % 1) and np.abs(stored).max() < 1 << 24 and not (stored % 1).any():
        stored = stored.astype(np.int32) if len(scales) > 1 else stored  # dcm2niix has applied each slice's own
    data = scaled(stored, np.full(len(stored), scale[0]), np.full(len(stored), scale[1])).reshape(shape)
    affine = header.get_best_affine()
    fields = json.loads(file.with_suffix(".json").read_text(encoding="utf-8", errors="replace"), strict=False)
    return _Output(data, affine, fields, _gradients(file, affine, len(data)), has_one_scale)


def _gradients(file: Path, affine: np.ndarray, frames: int) -> np.ndarray | None:
    with suppress(FileNotFoundError):
        bvals = np.array(file.with_suffix(".bval").read_bytes().split(), float)
        bvecs = np.array(file.with_suffix(".bvec").read_bytes().split(), float).reshape(3, -1)
        table = np.full((frames, 4), np.nan)
        table[: len(bvals)] = np.column_stack([bvals, (fsl_to_scanner(affine) @ bvecs).T])
        return table
    return None


def _order(output: _Output) -> tuple[Any, ...]:
    return *(output.fields.get(key, 0) for key in ("SeriesNumber", "EchoNumber")), output.component


def _grid_shape(stack: Stack) -> tuple[int, ...]:
    return len(stack.frames[0]), *stack.first.image.shape


def _is_on(output: _Output, stack: Stack) -> bool:
    """Whether the output's corners are those that the standard's fields give, in any order."""
    shape = _grid_shape(stack)
    if output.data.shape[1:] != shape:
        return False
    corners = np.array([(*corner, 1) for corner in itertools.product(*((0, size - 1) for size in shape[::-1]))])
    found = corners @ np.linalg.solve(stack.affine, output.affine).T
    return bool(np.abs(found[:, None] - corners).max(axis=2).min(axis=0).max() <= _OFF_GRID)


def _most_alike(output: _Output, stacks: list[Stack]) -> Stack:
    """Which of an enhanced file's echoes and components an output is."""

    def difference(stack: Stack) -> tuple[bool, float]:
        plane = stack.first.plane
        return plane.component != output.component, abs((plane.echo_time or 0) - output.fields.get("EchoTime", 0))

    return min(stacks, key=difference)


def _names(outputs: list[_Output], owners: list[Stack]) -> list[str]:
    """Each stack's name and, where dcm2niix has split a stack, the words that set its outputs apart."""
    names = []
    for output, stack in zip(outputs, owners, strict=True):
        image = stack.first.image
        others = [other for other, owner in zip(outputs, owners, strict=True) if owner is stack]
        words = [_renumbered(stack.name, image, output) if len(others) > 1 else stack.name]
        for key, word in _VARIED.items():
            values = sorted({other.fields[key] for other in others if key in other.fields})
            if len(values) > 1 and key in output.fields:
                words.append(f"{word} {values.index(output.fields[key]) + 1}")
        if output.component and not stack.first.plane.component:
            words.append(output.component)
        names.append(" ".join(words))
    return names


def _renumbered(name: str, image: Image, output: _Output) -> str:
    """dcm2niix gives the volumes of a reversed phase direction a series number of their own."""
    number = output.fields.get("SeriesNumber", image.series_number)
    return name.replace(name_of(image), name_of(replace(image, series_number=number)), 1)


def _volume(output: _Output, stack: Stack, grid: Stack) -> Volume:
    stated = output.fields.get("RepetitionTime")
    is_timed = len(output.data) == len(stack.frames) and output.gradients is None and timing.has_frame_times(stack)
    tr = timing.frame_time(stack, stated) if is_timed else timing.volume_tr(stated)
    times = output.fields.get("SliceTiming")
    if not times and len(grid.images) <= len(grid.frames) and (times := timing.slice_times(grid, tr)):
        times = times if output.affine[:3, 2] @ grid.affine[:3, 2] > 0 else times[::-1]
    is_sound = times and tr and len(times) == output.data.shape[1] and min(times) >= 0 and 0 < max(times) < tr
    is_same = np.abs(output.affine - grid.affine).max() < _SINGLE_PRECISION_MM  # ours then has more digits
    volume = volume_from(output.data, grid.affine if is_same else output.affine, stack, tr, times if is_sound else None)
    if output.component == "fieldmap":
        return volume.knowing(meaning=Meaning("scalar", "Field map", "Hz"))
    return replace(volume, secondary=volume.secondary or output.component == "phase")


def lacks_gradients(volumes: list[Volume], stack: Stack) -> bool:
    """Whether the standard's fields give gradients that dcm2niix has not read, as for a maker that it does not know."""
    return not any(volume.gradients for volume in volumes) and standard_gradients(stack) is not None
