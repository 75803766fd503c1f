"""Runs `medgpu batch` as a user would: NODDI subjects an hour, and a cohort whose worker is killed midway."""

import csv
import gzip
import os
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

import nibabel
import numpy as np
import psutil

import napari_medgpu as mg
from benchmarks.diffusion import protocol, simulate
from benchmarks.timing import Row
from napari_medgpu.compute import in_threads

_AFFINE = np.diag([-2.0, 2, 2, 1])
_BRAIN_SHARE = 0.3  # of the grid: 233,000 voxels at full size
_AIR_NOISE = 40  # the noise of `simulate`
_KILLED_SHAPE = (24, 48, 48)


def run(device: str, quick: bool) -> list[Row]:
    device = "cuda" if device == "cuda:0" else device
    is_small = quick or device == "cpu"
    with tempfile.TemporaryDirectory(prefix="medgpu-") as name:
        folder = Path(name)
        truth = write_cohort(folder / "study", (18, 26, 26) if is_small else (72, 104, 104), 12 if is_small else 48)
        mask = ("--mask", "{folder}/{base}_mask.nii.gz")
        return [
            throughput(folder, "with a brain mask", truth, "--device", device, *mask),
            throughput(folder, "without a mask", truth, "--device", device),
            killed_worker(folder, 40 if quick else 200, device),
        ]


def write_cohort(folder: Path, shape: tuple[int, int, int], subjects: int) -> np.ndarray:
    """Links to one int16 scan with noise in the air too, packed as gzip does by default. Returns its true NDI."""
    gradients = protocol(105)
    depth = sum(np.linspace(-1, 1, length)[(..., *(None,) * (2 - axis))] ** 2 for axis, length in enumerate(shape))
    mask = depth < np.quantile(depth, _BRAIN_SHARE)
    signals, ndi = simulate(gradients, int(mask.sum()))
    header = nibabel.Nifti1Image(np.broadcast_to(np.int16(0), (*shape[::-1], len(gradients))), _AFFINE).header
    header.set_data_offset(352)

    def packed(frame: int) -> bytes:
        values = np.random.default_rng(frame).rayleigh(_AIR_NOISE, shape)
        values[mask] = signals[frame]
        return gzip.compress(values.round().astype(np.int16).tobytes(), 6)

    folder.mkdir()
    parts = [gzip.compress(header.binaryblock + bytes(4)), *in_threads(packed, range(len(gradients)))]
    (folder / "dwi.nii.gz").write_bytes(b"".join(parts))
    mg.save(mg.Volume(mask.astype(np.uint8), _AFFINE), folder / "mask.nii.gz")
    _write_gradients(folder, gradients)
    for number in range(subjects):
        for name in ("dwi.nii.gz", "mask.nii.gz"):
            os.link(folder / name, _place(folder, number, name))
    truth = np.full(shape, np.nan)
    truth[mask] = ndi
    return truth


def throughput(folder: Path, title: str, truth: np.ndarray, *options: str) -> Row:
    output, started = Path(tempfile.mkdtemp(dir=folder)), time.perf_counter()
    subprocess.run(_command(folder / "study", output, "fit noddi", *options), check=True, stdout=subprocess.DEVNULL)
    seconds, rows = time.perf_counter() - started, _rows(output)
    later = rows[len(rows) // 4 :]  # the first wait for the worker to start and compile
    ends = sorted(datetime.fromisoformat(row["finished"]).timestamp() for row in rows)[-len(later) - 1 :]
    each = (ends[-1] - ends[0]) / len(later)
    stages = ", ".join(
        f"{stage} {np.median([float(row[f'{stage}_seconds']) for row in later]):.2f} s"
        for stage in ("read", "compute", "write")
    )
    error = np.nanmedian(np.abs(mg.load(_place(output, len(rows) - 1, "ndi.nii.gz")).data - truth))
    size = f"{'x'.join(map(str, truth.shape[::-1]))}x105"
    packed = (folder / "study" / "dwi.nii.gz").stat().st_size
    return {
        "job": f"`medgpu batch` NODDI, {size} {title} ({int(rows[0]['voxels']):,} voxels), a subject",
        "seconds": each,
        "note": f"{3600 / each:,.0f} an hour, so 100,000 in {100_000 * each / 3600:.1f} h; the whole command took "
        f"{seconds:.1f} s for {len(rows)}; {stages}; {packed / 1e6:.0f} MB a scan; median NDI error {error:.3f}",
    }


def killed_worker(folder: Path, subjects: int, device: str) -> Row:
    """Each subject has a diffusivity of its own, so that a lost or misplaced result shows."""
    study, output, gradients = folder / "many", folder / "killed", protocol(34)
    truth = np.linspace(3e-4, 9e-4, subjects)
    for number, md in enumerate(truth):
        signal = np.exp(-gradients.bvals * md).astype(np.float32)[:, None, None, None]
        mg.save(mg.Volume(signal * np.ones(_KILLED_SHAPE, np.float32), _AFFINE), _place(study, number, "dwi.nii.gz"))
    _write_gradients(study, gradients)

    command = _command(study, output, "fit tensor", "--device", device, "--workers", "2")
    written: dict[Path, set[int]] = {}
    memory: list[tuple[int, int, int]] = []
    survivor, started = None, time.perf_counter()
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            time.sleep(0.05)
            for record in output.glob("sub-*/dwi/*_provenance.json"):
                if b'"complete": true' in record.read_bytes():
                    written.setdefault(record, set()).add(_modified(record.parent))
            if 0 < len(written) < subjects - 4:
                if survivor is None:
                    victim, survivor = sorted(driver.children(), key=lambda child: child.memory_info().rss)[-2:]
                if victim is not None and len(written) >= subjects // 2:
                    victim = victim.kill()
                memory.append((len(written), driver.memory_info().rss, survivor.memory_info().rss))
    seconds = time.perf_counter() - started
    found = [mg.load(_place(output, number, "md.nii.gz")).data.mean() for number in range(subjects)]
    right = int(np.isclose(found, truth, rtol=1e-3).sum())
    if driver.returncode or victim is not None or len(_rows(output)) != subjects:
        raise RuntimeError("the batch failed, or ended before its worker could be killed")
    early, late = (
        np.max([sample for sample in memory if low * subjects <= sample[0] <= high * subjects], axis=0) / 1e6
        for low, high in ((0.2, 0.5), (0.7, 1))
    )
    return {
        "job": f"`medgpu batch` tensor, {subjects} subjects on two workers, one killed midway",
        "seconds": seconds,
        "note": f"{right} results right, {sum(len(times) > 1 for times in written.values())} written twice; "
        f"peak memory before and after the kill: the command {early[1]:.0f} and {late[1]:.0f} MB, "
        f"the other worker {early[2]:.0f} and {late[2]:.0f} MB",
    }


def _modified(folder: Path) -> int:
    return next(folder.glob("*_md.nii.gz")).stat().st_mtime_ns


def _place(folder: Path, number: int, ending: str) -> Path:
    (own := folder / f"sub-{number:03}" / "dwi").mkdir(parents=True, exist_ok=True)
    return own / f"sub-{number:03}_{ending}"


def _write_gradients(folder: Path, gradients: mg.dmri.Gradients) -> None:
    np.savetxt(folder / "dwi.bval", gradients.bvals[None])
    np.savetxt(folder / "dwi.bvec", gradients.bvecs.T)


def _command(study: Path, output: Path, steps: str, *options: str) -> list[str]:
    return [sys.executable, "-m", "napari_medgpu.cli", "batch", str(study), "-o", str(output), "--run", steps, *options]


def _rows(output: Path) -> list[dict[str, str]]:
    return list(csv.DictReader((output / "summary.tsv").read_text(encoding="utf-8").splitlines(), delimiter="\t"))
