"""Loading and saving a compressed fMRI run, opening DICOM folders, and the first slice of a 10 GB file."""

import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import dcm2niix
import nibabel
import numpy as np

import napari_medgpu as mg
from benchmarks.timing import Row, brain_mask, measure, noise, seconds
from napari_medgpu.io import load_all
from tests.support import dicom

_REAL_SERIES = {"philips_order": "Philips diffusion", "ge_reversed_rows": "GE EPI", "uih_grid": "UIH diffusion"}
_REPEATS = 5


def _run(frames: int, dtype: str) -> np.ndarray:
    """A noisy brain in a faint, noisy background, which compresses about as a scan does."""
    brain = brain_mask(230_000)
    return np.abs(800 * brain + noise((frames, *brain.shape)) * np.where(brain, 20, 4).astype("f4")).astype(dtype)


def _compressed(folder: Path, frames: int, dtype: str) -> list[Row]:
    values, ours, theirs = _run(frames, dtype), folder / "ours.nii.gz", folder / "theirs.nii.gz"
    what = f"{'x'.join(map(str, values.shape[::-1]))} {values.dtype} `.nii.gz`"
    saving = measure(lambda: mg.save(mg.Volume(values, np.eye(4), tr=2), ours), 3)
    saving["peer_seconds"] = seconds(lambda: nibabel.Nifti1Image(values.T, np.eye(4)).to_filename(theirs))
    saving["note"] = f"{ours.stat().st_size / 1e6:.0f} MB against {theirs.stat().st_size / 1e6:.0f} MB"
    loading = measure(lambda: mg.load(theirs), 3)
    loading["peer_seconds"] = measure(lambda: np.asanyarray(nibabel.load(theirs).dataobj), 3)["seconds"]
    return [
        {"job": f"`load`, {what}", "peer": "nibabel", **loading},
        {"job": f"`save`, {what}", "peer": "nibabel", **saving},
    ]


def _dicom_folders(folder: Path) -> Iterator[tuple[str, Path]]:
    """Generated series, and real ones if the folder `MEDGPU_TEST_DATA` has them."""
    values = np.abs(400 * noise((100, 36, 64, 64))).astype(np.int16)
    for number, frame in enumerate(values, 1):
        dicom.save(dicom.mosaic(frame, number=number), folder / "mosaics" / str(number))
    dicom.save(dicom.enhanced(values, Manufacturer="Philips"), folder / "enhanced" / "1")
    dicom.write_slices(folder / "ct", np.resize(values, (200, 512, 512)), Modality="CT", RescaleIntercept=-1024)
    yield "generated fMRI mosaics", folder / "mosaics"
    yield "generated enhanced fMRI", folder / "enhanced"
    yield "generated 512x512 CT", folder / "ct"
    for name, what in _REAL_SERIES.items():
        if (archive := Path(os.environ.get("MEDGPU_TEST_DATA", ""), "dicom_cases", f"{name}.tar.xz")).exists():
            shutil.unpack_archive(archive, folder, filter="data")
            yield what, folder / name


def _convert(series: Path) -> None:
    with tempfile.TemporaryDirectory() as output:
        command = [dcm2niix.bin, "-g", "i", "-x", "i", "-z", "n", "-o", output, str(series)]
        subprocess.run(command, capture_output=True, check=True)


def _cpu_seconds(job: Callable[[], object]) -> float:
    """The mean CPU time of a job, with that of the programs that it runs."""
    before = sum(os.times()[:4])
    for _ in range(_REPEATS):
        job()
    return (sum(os.times()[:4]) - before) / _REPEATS


def _dicom(what: str, series: Path) -> Row:
    row = measure(lambda: load_all(series), _REPEATS)
    row["peer_seconds"] = measure(lambda: _convert(series), _REPEATS)["seconds"]
    ours = _cpu_seconds(lambda: load_all(series))
    theirs = _cpu_seconds(lambda: _convert(series))
    row["note"] = f"{ours:.2f} s of CPU against {theirs:.2f} s"
    count = len(list(series.iterdir()))
    return {"job": f"Opening a DICOM folder: {what}, {count} file{'s' * (count > 1)}", "peer": "dcm2niix", **row}


def _first_slice(folder: Path, shape: tuple[int, ...], slope: float) -> Row:
    header, path = nibabel.Nifti1Header(), folder / "large.nii"
    header.set_data_shape(shape)
    header.set_data_dtype(np.int16)
    header.set_slope_inter(slope, 0)
    header.set_sform(np.eye(4), 1)
    header.set_data_offset(352)
    with path.open("wb") as file:
        file.write(header.binaryblock)
        file.truncate(352 + 2 * math.prod(shape))
    command = [sys.executable, "-m", "benchmarks.first_slice", str(path)]
    timed = json.loads(subprocess.run(command, capture_output=True, check=True).stdout.splitlines()[-1])
    what = f"{path.stat().st_size / 1e9:.0f} GB {'scaled ' * (slope != 1)}`.nii`, {'x'.join(map(str, shape))}"
    return {"job": f"First slice drawn in napari, {what}", **timed}


def run(device: str, quick: bool) -> list[Row]:
    with tempfile.TemporaryDirectory(dir=".") as name:  # the system's temporary folder may be in memory
        rows = [row for dtype in ("i2", "f4") for row in _compressed(Path(name), 40 if quick else 200, dtype)]
        rows += [_dicom(what, series) for what, series in _dicom_folders(Path(name))]
        if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
            return [*rows, {"job": "First slice drawn in napari", "note": "not timed: there is no display"}]
        for shape, slope in (((256, 256, 256, 300), 1), ((256, 256, 256, 300), 2), ((1600, 1600, 2000), 1)):
            rows.append(_first_slice(Path(name), shape, slope) | {"note": "a sparse file, so the disk adds nothing"})
    return rows
