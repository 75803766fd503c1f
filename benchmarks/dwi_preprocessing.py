"""Preprocessing a diffusion scan of 104x104x72x105, whole and step by step, beside MRtrix3."""

import os
import shutil
import subprocess
import tempfile
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import napari_medgpu as mg
from benchmarks import simulated_dwi as simulated
from benchmarks.distortion import READOUT_TIME, planted_hz, scanned
from benchmarks.timing import Row, measure, seconds
from napari_medgpu.compute import thread_count

_SHELLS = {0: 5, 1000: 50, 2000: 50}
_PEERS = {"denoise": "dwidenoise", "unring": "mrdegibbs"}


def scan_and_reverse(shape: tuple[int, int, int], spacing_mm: float) -> tuple[mg.Volume, mg.Volume]:
    """The head moves by whole voxels, since the time does not depend on how it moves."""
    brain = simulated.Brain(shape, spacing_mm)
    clean = brain.scan(simulated.protocol(_SHELLS))
    shifts = 0.3 * planted_hz(shape) * READOUT_TIME
    reverse = scanned(clean.data[0], -shifts, clean.affine, 1)
    clean.data[0] = scanned(clean.data[0], shifts, clean.affine, 2, noise=0).data
    moves = np.random.default_rng(0).integers(-1, 2, (clean.n_frames, 3))
    for volume, move in zip(clean.data[1:], moves[1:], strict=True):
        volume[...] = np.roll(volume, move, (0, 1, 2))
    noisy = simulated.with_noise(clean, simulated.WHITE_S0 / 25)
    return noisy.with_data(noisy.data.round().astype(np.int16)), reverse


def run(device: str, quick: bool) -> list[Row]:
    shape = (36, 52, 52) if quick else (72, 104, 104)
    scan, reverse = scan_and_reverse(shape, 4.0 if quick else 2.0)
    size = "x".join(map(str, scan.shape[::-1]))
    preprocess = partial(mg.dmri.preprocess, scan, phase_direction="j", device=device)
    everything = partial(preprocess, reverse=reverse, readout_time=READOUT_TIME)
    repeats = 1 if device == "cpu" else 3
    with warnings.catch_warnings(action="ignore", category=mg.MedGPUWarning):
        rows: list[Row] = [{"job": f"`dmri.preprocess`, all steps, {size}"} | measure(everything, repeats)]
        with mock.patch.dict(os.environ, MEDGPU_MEMORY_LIMIT="4GB"):
            rows.append({"job": "The same within 4 GB", "seconds": seconds(everything)})
        mask = scan.map_of((scan.data[0] > simulated.WHITE_S0 / 3).astype(np.uint8), "mask")
        for step in "denoise", "unring", "motion":
            row: Row = {"job": f"Only {step}", "seconds": seconds(partial(preprocess, steps=[step], mask=mask))}
            if step in _PEERS and shutil.which(_PEERS[step]):
                row |= {"peer": f"MRtrix3 {_PEERS[step]}", "peer_seconds": _by_mrtrix(_PEERS[step], scan)}
            rows.append(row)
    return rows


def _by_mrtrix(command: str, scan: mg.Volume) -> float:
    """With as many threads as ours, and with reading and writing uncompressed files."""
    with tempfile.TemporaryDirectory() as folder:
        given = Path(folder, "in.nii")
        mg.save(scan, given)
        arguments = [command, str(given), str(Path(folder, "out.nii")), "-quiet", "-nthreads", str(thread_count())]
        return seconds(partial(subprocess.run, arguments, check=True))
