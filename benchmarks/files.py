"""Loading and saving a compressed fMRI run, and the first slice of a 10 GB file."""

import os
import tempfile
from pathlib import Path

import nibabel
import numpy as np

import napari_medgpu as mg
from benchmarks.timing import Row, brain_mask, measure, noise, peer, seconds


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


def _first_slice(folder: Path, shape: tuple[int, ...], slope: float) -> Row:
    from napari.components import ViewerModel

    header, path = nibabel.Nifti1Header(), folder / "large.nii"
    header.set_data_shape(shape)
    header.set_data_dtype(np.int16)
    header.set_slope_inter(slope, 0)
    header.set_sform(np.eye(4), 1)
    header.set_data_offset(352)
    plane = np.random.default_rng(0).integers(0, 1000, shape[:2], np.int16).tobytes()
    with path.open("wb") as file:
        file.write(header.binaryblock + bytes(4))
        for _ in range(np.prod(shape[2:])):
            file.write(plane)
        file.flush()
        os.fsync(file.fileno())

    def show() -> None:
        if hasattr(os, "posix_fadvise"):  # so that it comes from the disk, not from the system's cache
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        ViewerModel().open(path, plugin="napari-medgpu")

    what = f"{path.stat().st_size / 1e9:.2g} GB {'scaled ' * (slope != 1)}`.nii`, {'x'.join(map(str, shape))}"
    return {"job": f"First slice in napari, {what}", **measure(show, 3)}


def run(device: str, quick: bool) -> list[Row]:
    with tempfile.TemporaryDirectory(dir=".") as name:  # the system's temporary folder may be in memory
        rows = [row for dtype in ("i2", "f4") for row in _compressed(Path(name), 40 if quick else 200, dtype)]
        if (npe2 := peer("npe2")) is not None and peer("napari.components") is not None:
            npe2.PluginManager.instance().discover()
            last = 10 if quick else 100
            for shape, slope in (
                ((256, 256, 256, 3 * last), 1),
                ((256, 256, 256, 3 * last), 2),
                ((1600, 1600, 20 * last), 1),
            ):
                rows.append(_first_slice(Path(name), shape, slope))
    return rows
