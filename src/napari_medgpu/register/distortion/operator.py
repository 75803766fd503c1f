"""`register.unwarp`."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array, Backend, Progress
from napari_medgpu.core import phantom
from napari_medgpu.core.markers import Above, Between, Label, OfScan, Rare, Unit
from napari_medgpu.core.operator import operator
from napari_medgpu.core.result import Map, Record, Result, announce
from napari_medgpu.core.transform import Transform
from napari_medgpu.core.types import Device, Image, Reporter
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.register.distortion import from_fieldmap
from napari_medgpu.register.distortion.correction import Correction
from napari_medgpu.register.distortion.encoding import LONGEST_READOUT, Direction, Encoding, encoding_of
from napari_medgpu.register.distortion.fieldmaps import LONGEST_ECHO_GAP, FieldUnit, read_fieldmap
from napari_medgpu.register.distortion.from_fieldmap import FromFieldMap
from napari_medgpu.register.distortion.from_reverse import FromReverse
from napari_medgpu.register.distortion.grid import ColumnGrid
from napari_medgpu.register.distortion.pair import level_sizes_mm
from napari_medgpu.register.distortion.scans import check_as_acquired, check_columns, with_its_file

OPERATOR = "register.unwarp"

_FROM_SIDECAR = Label(empty="from the sidecar")


def _rehearsals() -> Iterator[dict[str, Any]]:
    head = phantom.head()
    given = {"epi": head, "phase_direction": "j", "readout_time": 0.05}
    yield given | {"reverse": head.with_data(np.roll(head.data, 1, axis=1)), "reverse_direction": "j-"}
    yield given | {"fieldmap": head.with_data(head.data / 1000), "fieldmap_unit": "Hz"}


@operator(OPERATOR, command="unwarp", image="corrected", gives=("field", "transform"), rehearsals=_rehearsals)
def unwarp(
    epi: Annotated[Image, Label("EPI scan")],
    *,
    reverse: Annotated[Image | None, OfScan, Label("Reversed image")] = None,
    fieldmap: Annotated[Image | None, OfScan, Label("Field map")] = None,
    magnitude: Annotated[Image | None, OfScan] = None,
    phase_direction: Annotated[Direction | None, OfScan, _FROM_SIDECAR] = None,
    readout_time: Annotated[
        float | None, Above(0), Between(0, LONGEST_READOUT), Unit("s"), OfScan, _FROM_SIDECAR
    ] = None,
    reverse_direction: Annotated[Direction | None, OfScan, Rare, _FROM_SIDECAR] = None,
    smoothness: Annotated[float, Above(0), Rare] = 0.03,
    fieldmap_unit: Annotated[FieldUnit, OfScan, Rare] = "auto",
    echo_gap: Annotated[
        float | None, Above(0), Between(0, LONGEST_ECHO_GAP), Unit("s"), OfScan, Rare, _FROM_SIDECAR
    ] = None,
    align_fieldmap: Annotated[bool, Rare] = True,
    jacobian: Annotated[bool, Rare] = True,
    device: Device = "auto",
    progress: Reporter = None,
) -> Result:
    """Correct the distortion of an EPI scan, from a reversed image or a field map.

    Parameters
    ----------
    epi
        An echo-planar image or a whole run, on the grid on which it was acquired.
    reverse
        An image or a run of the same contrast, with the opposite phase direction.
    fieldmap
        In place of that, a map in Hz or a phase difference. The `field` of an earlier result will do.
    magnitude
        The field map's magnitude image, which a phase difference needs. By default the one that BIDS names after it.
    phase_direction
        The scan's PhaseEncodingDirection: i, j or k for the first, second or third axis of its file.
    readout_time
        The scan's TotalReadoutTime. If it is given, it holds for the reversed image too.
    reverse_direction
        The reversed image's PhaseEncodingDirection. Without a sidecar, it is taken to be the opposite of the scan's.
    smoothness
        The penalty on the roughness of a field that is fitted to a reversed pair.
    fieldmap_unit
        What the field map holds. auto goes by its sidecar and its name, and else takes Hz.
    echo_gap
        EchoTime2 less EchoTime1, for a phase difference.
    align_fieldmap
        Follow the head's movement since the field map, by aligning its magnitude image with the scan.
    jacobian
        Restore the brightness where the image was stretched or squeezed.

    Returns
    -------
    Result
        The `corrected` scan, the `field` in Hz, and the `transform` that carries the scan onto the corrected one.
    """
    record = Record(OPERATOR)
    _check_choice(reverse, fieldmap, magnitude)
    scan = with_its_file(epi, "epi")
    check_as_acquired(scan, record.warn)
    encoding = encoding_of(scan, phase_direction, readout_time, record.warn)
    check_columns(scan, encoding.axis)
    settings = {"phase_direction": encoding.direction, "readout_time": encoding.readout_time}
    announce(progress, ["corrected", "field"])
    method: FromReverse | FromFieldMap
    if reverse is not None:
        method = FromReverse(
            scan,
            encoding,
            _other_input(reverse, "reverse", scan, record),
            direction=reverse_direction,
            has_own_readout=readout_time is None,
            smoothness=smoothness,
            warn=record.warn,
        )
        steps = len(level_sizes_mm(ColumnGrid.of(scan.grid_shape, scan.affine)))
        settings["reverse_direction"] = method.encoding.direction
    else:
        assert fieldmap is not None
        measured = read_fieldmap(
            _other_input(fieldmap, "fieldmap", scan, record),
            None if magnitude is None else _other_input(magnitude, "magnitude", scan, record),
            fieldmap_unit,
            echo_gap,
            record.warn,
        )
        method = FromFieldMap(scan, encoding, measured, align=align_fieldmap, warn=record.warn)
        steps = from_fieldmap.STEPS
    counter = Progress(progress, steps + scan.n_frames)
    with compute.on(device) as backend:
        shifts, head, summary = method.estimate(backend, counter)
        correction = Correction(backend, shifts, jacobian=jacobian)
        values = correction.of_scan(scan, encoding.axis, counter)
        hz = _on_host(backend, correction.shifts / encoding.voxels_per_hz, encoding)
        inverse_hz = _on_host(backend, correction.inverse_shifts() / encoding.voxels_per_hz, encoding)
        largest_mm = float((abs(correction.shifts) * head).max()) * scan.spacing_mm[encoding.axis]
    summary["largest_shift_mm"] = float(largest_mm)
    details = {"source": "fieldmap" if reverse is None else "reverse", "jacobian": jacobian}
    corrected = scan.after("unwarped", OPERATOR, **details).with_data(values, name="corrected")
    if scan.covered is not None:
        corrected = corrected.knowing(covered=None)
    maps = [
        Map(corrected, "image", "The scan without its distortion", primary=True),
        Map(corrected.map_of(hz, "field"), "scalar", "The off-resonance field, at the corrected places", unit="Hz"),
    ]
    return record.result(
        scan,
        maps,
        device=backend.description,
        settings=settings,
        summary={name: round(figure, 4) for name, figure in summary.items()},
        outputs={"transform": _transform(scan, encoding, hz, inverse_hz)},
    )


def _check_choice(reverse: Image | None, fieldmap: Image | None, magnitude: Image | None) -> None:
    if reverse is None and fieldmap is None:
        raise MedGPUError("The distortion cannot be told from one scan alone. Give reverse or fieldmap.")
    if reverse is not None and fieldmap is not None:
        raise MedGPUError("reverse and fieldmap are two ways to find the same field. Give only one.")
    if reverse is not None and magnitude is not None:
        raise MedGPUError("magnitude belongs to a field map. Leave it out with reverse.")


def _other_input(image: Image, name: str, scan: Volume, record: Record) -> Volume:
    volume = with_its_file(image, name)
    for entity, word in ("sub", "subjects"), ("ses", "sessions"):
        if len({volume.known.identity(entity), scan.known.identity(entity)} - {None}) > 1:
            raise MedGPUError(
                f"{volume.name} and {scan.name} are of different {word}, and so are their fields. "
                f"Give a {name} that was acquired with the scan."
            )
    record.warnings += volume.notes
    if volume.origin is not None:
        record.inputs.append(volume.origin)
    return volume


def _on_host(backend: Backend, values: Array, encoding: Encoding) -> np.ndarray:
    """A map with the phase-encoding axis first, in the scan's order."""
    return backend.download(backend.xp.ascontiguousarray(backend.xp.moveaxis(values, 0, encoding.axis)))


def _transform(scan: Volume, encoding: Encoding, hz: np.ndarray, inverse_hz: np.ndarray) -> Transform:
    mm_per_hz = encoding.mm_per_hz(scan).astype(np.float32).reshape(3, 1, 1, 1)
    return Transform.deformable(np.eye(4), mm_per_hz * hz, scan.affine, mm_per_hz * inverse_hz, fixed=scan, moving=scan)
