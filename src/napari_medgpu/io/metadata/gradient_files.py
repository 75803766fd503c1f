"""Gradient tables as FSL's pair of text files, and in the forms of MRtrix, Camino, MDT and DIPY."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from napari_medgpu.core.gradients import Gradients, in_fsl_frame, with_encoding
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.atomic import Stage
from napari_medgpu.io.metadata.encoding import TIMING_IGNORED, encoding_beside
from napari_medgpu.io.metadata.sidecars import inherited
from napari_medgpu.io.names import beside, stem
from napari_medgpu.io.tables.text import as_path, parse_numbers, read_numbers, read_table_text

GradientsLike: TypeAlias = Any
"""`Gradients`, DIPY's `GradientTable`, the name of a file that holds a whole table, or the names of FSL's two."""

_IGNORED = "The gradient files are ignored. "
_PROTON = 2.675987e8  # rad/s/T, as Camino has it
_SI = 1e6  # s/m^2 in one s/mm^2. No b-value in the one unit could be taken for one in the other.
_SCHEME_VERSION = re.compile(r"^\W*VERSION\W+(\w+).*$", re.IGNORECASE | re.MULTILINE)
_SCHEME_COLUMNS = {"BVECTOR": "x y z b", "STEJSKALTANNER": "x y z |G| Delta delta TE", "1": "x y z |G| Delta delta TE"}
_SCHEME_HEADING = re.compile(r"^\W*[%#].*\|G\|\W+delta\W+delta\W+TE\W*$", re.IGNORECASE | re.MULTILINE)
_MDT_HEADING = re.compile(r"^\W*#(.*\bgx\b.*)$", re.MULTILINE)
_UNIT_LENGTH = 0.01
_SUFFIXES = (".bval", ".bvec")


def read_gradients(
    bvals_path: str | os.PathLike[str],
    bvecs_path: str | os.PathLike[str] | None = None,
    *,
    big_delta: ArrayLike | None = None,
    small_delta: ArrayLike | None = None,
    b_delta: ArrayLike | None = None,
) -> Gradients:
    """Read FSL's `.bval` and `.bvec` files in either layout, or one file that holds the whole table.

    That is MRtrix's `.b`, whose vectors are in the scanner's axes, or a Camino scheme or an MDT protocol, whose vectors
    are taken to be in FSL's frame. The last two may hold pulse timings. `big_delta`, `small_delta` and `b_delta` are as
    in `Gradients`, and overrule the file's.
    """
    encoding: dict[str, Any] = {"big_delta": big_delta, "small_delta": small_delta, "b_delta": b_delta}
    if not (isinstance(bvals_path, str | os.PathLike) and isinstance(bvecs_path, str | os.PathLike | None)):
        raise MedGPUError("read_gradients takes two file names, or one. For arrays, use Gradients(bvals, bvecs).")
    if bvecs_path is None:
        return with_encoding(_read_whole_table(as_path(bvals_path), b_delta), **encoding)
    bvals = read_numbers(as_path(bvals_path), columns=1)
    bvecs = read_numbers(as_path(bvecs_path))
    try:
        vectors = bvecs.T if bvecs.shape == (3, 3) else bvecs  # FSL's own layout, where both would fit
        return Gradients(bvals, vectors, **encoding)
    except MedGPUError as error:
        raise MedGPUError(f"{bvals_path} and {bvecs_path}: {error}") from None


def as_gradients(given: GradientsLike, **encoding: Any) -> Gradients:
    """`encoding` has timings or shapes that overrule the table's own."""
    if isinstance(given, Gradients):
        return with_encoding(given, **encoding)
    names = given if isinstance(given, tuple | list) else [given]
    if len(names) in (1, 2) and all(isinstance(name, str | os.PathLike) for name in names):
        return read_gradients(*names, **encoding)
    if not (hasattr(given, "bvals") and hasattr(given, "bvecs")):
        raise MedGPUError(
            "gradients must be Gradients(bvals, bvecs), DIPY's GradientTable, the names of a .bval and a .bvec file, "
            "or that of an MRtrix .b file or a Camino scheme."
        )
    return with_encoding(_from_dipy(given), **encoding)


def _from_dipy(table: Any) -> Gradients:
    """Its timings are in seconds or, as often, in ms."""
    timings = {name: getattr(table, name, None) for name in ("big_delta", "small_delta")}
    known: dict[str, Any] = {name: np.asarray(times, float) for name, times in timings.items() if times is not None}
    if any(times.max() > 1 for times in known.values()):
        known = {name: times / 1000 for name, times in known.items()}
    shapes, vectors = (None, table.bvecs) if getattr(table, "btens", None) is None else _shapes_and_axes(table)
    return Gradients(table.bvals, vectors, b_delta=shapes, **known)


def _shapes_and_axes(table: Any) -> tuple[np.ndarray, np.ndarray]:
    """Of DIPY's b-tensors. A linear or spherical volume keeps its vector."""
    values, axes = np.linalg.eigh(table.btens)
    traces = values.sum(axis=1)
    low, middle, high = (values / np.where(traces > 0, traces, 1)[:, None]).T
    if (np.minimum(middle - low, high - middle) > _UNIT_LENGTH).any():
        raise MedGPUError("The GradientTable has b-tensors without an axis of symmetry. Leave those volumes out.")
    is_oblate = middle - low > high - middle
    shapes = np.where(traces > 0, np.where(is_oblate, low - high, high - low), 1)
    keeps_vector = (np.abs(shapes) < _UNIT_LENGTH) | (shapes > 1 - _UNIT_LENGTH)
    own = np.where(is_oblate[:, None], axes[:, :, 0], axes[:, :, 2])
    return shapes, np.where(keeps_vector[:, None], table.bvecs, own)


@np.errstate(all="ignore")  # what is not finite is refused
def _read_whole_table(path: Path, b_delta: Any) -> Gradients:
    text = read_table_text(path)
    rows = parse_numbers(_SCHEME_HEADING.sub("", _SCHEME_VERSION.sub("", text)).split("\n"), path)
    try:
        if version := _SCHEME_VERSION.search(text):
            return _from_camino(rows, version[1].upper(), b_delta)
        if _SCHEME_HEADING.search(text):
            return _from_camino(rows, "STEJSKALTANNER", b_delta)
        if path.suffix.lower() == ".b":
            return from_mrtrix(rows, b_delta=b_delta)
        if heading := _MDT_HEADING.search(text):
            return _from_mdt(rows, re.findall(r"\w+", heading[1]), b_delta)
    except MedGPUError as error:
        raise MedGPUError(f"{path}: {error}") from None
    shape = f"{path} holds {len(rows)} rows of {rows.shape[1]} numbers"
    if 4 in rows.shape:
        raise MedGPUError(
            f"{shape}, and does not say which are the b-values or in which axes the vectors are. If it is MRtrix's, "
            "give it the suffix .b; otherwise use Gradients(bvals, bvecs, frame=...)."
        )
    if 3 in rows.shape and np.nanmax(np.abs(rows), initial=0) > 1 + _UNIT_LENGTH:
        raise MedGPUError(
            f"{shape}, which seem to be vectors whose lengths encode b, by a rule that it does not state. "
            "Work out the b-values, and use Gradients(bvals, bvecs)."
        )
    raise MedGPUError(f"{shape}, which is no whole gradient table. Give both the .bval and the .bvec file.")


def _check_columns(rows: np.ndarray, names: list[str]) -> None:
    if rows.shape[1] != len(names):
        raise MedGPUError(f"Its rows have {rows.shape[1]} numbers, and must have {' '.join(names)}. Correct the file.")


def from_mrtrix(rows: np.ndarray, **encoding: Any) -> Gradients:
    """In this format, the squared lengths scale the b-values, if any of them is more than 1% from 1."""
    _check_columns(rows, ["x", "y", "z", "b"])
    given = Gradients(rows[:, 3], rows[:, :3], frame="scanner", **encoding)
    lengths = np.where(given.lengths > 0, given.lengths, 1)
    is_scaled = np.abs(np.log(lengths**2)).max() > _UNIT_LENGTH
    return Gradients(given.bvals * lengths**2, given.bvecs, frame="scanner", **encoding) if is_scaled else given


def _from_camino(rows: np.ndarray, version: str, b_delta: Any) -> Gradients:
    if version not in _SCHEME_COLUMNS:
        raise MedGPUError(f"Its version is {version}. Convert it to a BVECTOR or STEJSKALTANNER scheme.")
    _check_columns(rows, _SCHEME_COLUMNS[version].split())
    if version == "BVECTOR":
        return Gradients(_in_either_unit(rows[:, 3]), rows[:, :3], b_delta=b_delta)
    strength, separation, duration = rows[:, 3:6].T
    if (duration > separation).any():
        raise MedGPUError("Its pulses last longer than their separation. Put Delta before delta.")
    bvals = (_PROTON * strength * duration) ** 2 * (separation - duration / 3) / _SI
    return Gradients(bvals, rows[:, :3], big_delta=separation, small_delta=duration, b_delta=b_delta)


def _from_mdt(rows: np.ndarray, names: list[str], b_delta: Any) -> Gradients:
    _check_columns(rows, names)
    if missing := [name for name in ("gx", "gy", "gz", "b") if name not in names]:
        raise MedGPUError(f"It has no column {missing[0]}. Add it, or give a .bval and a .bvec file.")
    columns = dict(zip(names, rows.T, strict=True))
    return Gradients(
        _in_either_unit(columns["b"]),
        np.column_stack([columns[name] for name in ("gx", "gy", "gz")]),
        big_delta=columns.get("Delta"),
        small_delta=columns.get("delta"),
        b_delta=columns.get("b_delta") if b_delta is None else b_delta,
    )


def _in_either_unit(bvals: np.ndarray) -> np.ndarray:
    return bvals / _SI if bvals.max() >= _SI else bvals


def check_length(gradients: Gradients, volume: Volume) -> None:
    """Refuse a table that does not have an entry for each frame."""
    if len(gradients) != volume.n_frames:
        raise MedGPUError(
            f"The gradient table has {len(gradients)} entries, but {volume.name} has {volume.n_frames} "
            f"volume{'s' * (volume.n_frames > 1)}. Use the table that belongs to this scan."
        )


def gradient_files_of(path: Path) -> list[Path]:
    """The b-value and vector files of the image `path`: its own, those that BIDS has it inherit, or its folder's."""
    return [_own_file(path, suffix) or _in_fsl_layout(path, suffix) or beside(path, suffix) for suffix in _SUFFIXES]


def _own_file(path: Path, suffix: str) -> Path | None:
    endings = [suffix, f"{suffix}s"]
    if suffix == ".bvec":
        endings.append(".eddy_rotated_bvecs")
    candidates = [*(beside(path, ending) for ending in endings), *reversed(inherited(path, f"dwi{suffix}"))]
    return next((file for file in candidates if file.exists()), None)


def _in_fsl_layout(path: Path, suffix: str) -> Path | None:
    """FSL and the Human Connectome Project keep `bvals` and `bvecs` in the scan's folder."""
    names = [f"{suffix[1:]}s", f"{suffix[1:]}s.txt"]
    candidates = [path.with_name(spelt) for name in names for spelt in (name, name.upper())]
    return next((file for file in candidates if file.is_file()), None)


def with_gradients(volume: Volume, path: Path) -> Volume:
    """Add the gradients in the files of the image `path`. Faulty files become a note: the image still opens."""
    found = _with_files(volume, gradient_files_of(path), encoding_beside(path).get("b_delta"))
    # A folder's files are not meant for the masks, maps and other scans that lie beside FSL's `data`.
    is_meant = any(_own_file(path, suffix) for suffix in _SUFFIXES) or stem(path).lower() == "data"
    return found if is_meant or (found.gradients and volume.known.kind in (None, "image")) else volume


def with_stated_encoding(volume: Volume, path: Path) -> Volume:
    """Add the timings and shapes in the sidecars of the image `path` to its gradients.

    Faulty timings become a note. Without its shapes a table would be misread, so with faulty ones it is ignored.
    """
    if volume.gradients is None or not (stated := encoding_beside(path)):
        return volume
    source = f"In the sidecar of {volume.name}: "
    try:
        gradients = with_encoding(volume.gradients, b_delta=stated.pop("b_delta", None))
    except MedGPUError as error:
        return replace(volume, gradients=None, notes=(*volume.notes, f"{_IGNORED}{source}{error}"))
    try:
        return replace(volume, gradients=with_encoding(gradients, **stated))
    except MedGPUError as error:
        return replace(volume, gradients=gradients, notes=(*volume.notes, f"{TIMING_IGNORED}{source}{error}"))


def _with_files(volume: Volume, files: Sequence[Path], b_delta: Any) -> Volume:
    if not any(file.exists() for file in files):
        return volume
    try:
        gradients = read_gradients(*files, b_delta=b_delta)
        check_length(gradients, volume)
    except MedGPUError as error:
        return replace(volume, notes=(*volume.notes, f"{_IGNORED}{error}"))
    return replace(volume, gradients=gradients)


def gradient_fault(volume: Volume) -> str | None:
    """Why the gradient files beside `volume` could not be used, if there were any."""
    return next((note.removeprefix(_IGNORED) for note in volume.notes if note.startswith(_IGNORED)), None)


def without_gradient_fault(volume: Volume) -> Volume:
    """For a scan whose faulty gradient files are replaced by others."""
    if gradient_fault(volume) is None:
        return volume
    return replace(volume, notes=tuple(note for note in volume.notes if not note.startswith(_IGNORED)))


def write_gradients(volume: Volume, path: Path, stage: Stage) -> None:
    """Write FSL's two files beside the image `path`, if it has gradients."""
    if volume.gradients is None:
        return
    check_length(volume.gradients, volume)
    gradients = in_fsl_frame(volume.gradients, volume.affine)
    bvals, bvecs = _sidecars(path)
    present = _with_files(replace(volume, gradients=None), (bvals, bvecs), gradients.b_delta).gradients
    if present is not None and all(map(np.array_equal, _numbers(present), _numbers(gradients))):
        return  # most likely the input's own files
    np.savetxt(stage(bvals), gradients.bvals[None], "%.10g")
    np.savetxt(stage(bvecs), gradients.bvecs.T * gradients.lengths, "%.10g")


def _numbers(gradients: Gradients) -> tuple[np.ndarray, ...]:
    return gradients.bvals, gradients.bvecs, gradients.lengths


def _sidecars(path: Path) -> tuple[Path, Path]:
    return beside(path, ".bval"), beside(path, ".bvec")
