"""Whole commands on real scans, with empty caches and later, beside a bare start. They need `MEDGPU_TEST_DATA`."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.timing import Row, seconds

COMMANDS = {
    "`group --tfce`, 30 maps": "group {data}/fmri/group_emoreg/contrasts_30.nii.gz --tfce -o out",
    "`subject`, one run": (
        "subject {data}/fmri/task_av/bold.nii.gz --events {data}/fmri/task_av/events.tsv --contrast auditory -o out"
    ),
    "`preprocess`, the same run": "preprocess {data}/fmri/task_av/bold.nii.gz -o out",
    "`fit tensor`, two shells": "fit tensor {data}/dmri/b1k_b2k/dwi.nii.gz -o out",
    "`fit noddi`, the same scan": "fit noddi {data}/dmri/b1k_b2k/dwi.nii.gz -o out",
    "`denoise`, 11 frames": "denoise {data}/files/itksnap/img4d_11f.nii.gz out.nii.gz",
    "`cluster --method tissues`, a 2 mm T1": "cluster {data}/files/nifti/mniLR.nii.gz --method tissues -o out",
    "`register`, a 2 mm head to MNI": "register {data}/anatomy/heads/mrtrix_t1.nii.gz mni -o out",
    "`unwarp`, a reversed pair": (
        "unwarp {data}/anatomy/reversed/ge_AP.nii.gz --reverse {data}/anatomy/reversed/ge_PA.nii.gz -o out"
    ),
    "`dwi-preprocess`, 21 volumes": "dwi-preprocess {data}/dmri/wholebrain/ortho.nii.gz -o out",
    "`deconvolve`, the same scan": "deconvolve {data}/dmri/wholebrain/ortho.nii.gz -o out",
    "`track`, its FODs": "track {data}/tracts/reference/ortho_fod.nii.gz -o out",
}
BARE_GPU = "import nibabel, cupy; cupy.RawKernel('extern \"C\" __global__ void empty() {}', 'empty')((1,), (1,), ())"
BARE_CPU = "import numpy, nibabel, numba; numba.njit(lambda: None)()"
_CACHES = ("XDG_CACHE_HOME", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH", "NUMBA_CACHE_DIR")


def arguments_of(command: str, data: str, device: str) -> list[str]:
    words = [word.format(data=Path(data).absolute()) for word in command.split()]
    return ["-m", "napari_medgpu.cli", *words, "--device", device]


def timed(arguments: Sequence[str], repeats: int = 3, bare: str | None = None) -> Row:
    """A shared machine's speed changes within a minute, so the script `bare` runs in turn with the command."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {name: str(Path(folder, "caches", name)) for name in _CACHES}

        def time_of(*words: str) -> float:
            command = [sys.executable, *words]
            return seconds(
                lambda: subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
            )

        row: Row = {"first_call_seconds": time_of(*arguments)}
        later, beside = [], []
        for _ in range(repeats):
            beside += [time_of("-c", bare)] if bare else []
            later.append(time_of(*arguments))
        row["seconds"] = statistics.median(later)
        return row | ({"peer": "a bare start", "peer_seconds": statistics.median(beside)} if bare else {})


def run(device: str, quick: bool) -> Iterator[Row]:
    if data := os.environ.get("MEDGPU_TEST_DATA"):
        bare = BARE_CPU if device == "cpu" else BARE_GPU
        for job, command in COMMANDS.items():
            yield {"job": job, **timed(arguments_of(command, data, device), 1 if quick else 3, bare)}
    else:
        yield {"job": "The commands", "note": "not timed: MEDGPU_TEST_DATA names no folder of scans"}
