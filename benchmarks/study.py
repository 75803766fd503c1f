"""Runs `medgpu study` as a user would, from files to files, on subjects with a 1 mm T1 and a run of 80x80x35x156."""

import contextlib
import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.page import duration
from benchmarks.timing import Row
from napari_medgpu.samples import study as sample

_RUN_SHAPE = (35, 80, 80)
_RUN_VOLUMES = 156
_HEAD_SHAPE = (192, 256, 256)


def run(device: str, quick: bool) -> list[Row]:
    device = "cuda" if device == "cuda:0" else device
    subjects = 2 if quick else 4 if device == "cpu" else 30
    with tempfile.TemporaryDirectory(prefix="medgpu-") as name:
        folder = Path(name)
        write_cohort(folder / "bids", subjects)
        seconds, peak_bytes = _timed(folder, device)
        with (folder / "out" / "summary.tsv").open(encoding="utf-8") as file:
            rows = [row for row in csv.DictReader(file, delimiter="\t") if row["finished"] != "n/a"]
        each = duration(seconds / subjects)
        stages = []
        for stage in ("anatomy", "preprocessing", "model"):
            own = [float(row["compute_seconds"]) for row in rows if row["stage"] == stage]
            stages.append(f"{stage} {duration(float(np.median(own)))}")
        whole: Row = {
            "job": f"{subjects} subjects, from raw scans (1 mm T1, 80x80x35x156) to the group map and the report",
            "seconds": seconds,
            "note": f"{each} a subject; computing: {', '.join(stages)}; {peak_bytes / 1e9:.1f} GB at most",
        }
        return [
            whole,
            {"job": "another contrast", "seconds": _timed(folder, device, "--contrast", "faces")[0]},
            {"job": "another group test", "seconds": _timed(folder, device, "--contrast", "faces", "--two-sided")[0]},
        ]


def write_cohort(folder: Path, subjects: int) -> None:
    """Two generated people in turn, on grids of the usual sizes. Each subject is links to their files."""
    for number in range(subjects):
        subject = f"sub-{number:02}"
        if number < 2:
            _write_subject(folder, subject, np.random.default_rng(number))
            continue
        twin = f"sub-{number % 2:02}"
        for file in (folder / twin).glob("*/*"):
            link = folder / subject / file.parent.name / file.name.replace(twin, subject)
            link.parent.mkdir(parents=True, exist_ok=True)
            os.link(file, link)


def _write_subject(folder: Path, subject: str, random: np.random.Generator) -> None:
    import nibabel

    from napari_medgpu.io.metadata.sidecars import sidecar_fields

    sample.write_subject(
        folder, subject, sample.generated_head(random, 1.0), random, runs=1, volumes=_RUN_VOLUMES, voxel_mm=3.0
    )
    for pattern, shape in ("anat/*T1w.nii.gz", _HEAD_SHAPE), ("func/*bold.nii.gz", _RUN_SHAPE):
        (path,) = (folder / subject).glob(pattern)
        image: nibabel.Nifti1Image = nibabel.load(path)  # type: ignore[assignment]
        values = np.asarray(image.dataobj).T
        first = (np.array(values.shape[-3:]) - shape) // 2
        sized = np.abs(random.normal(0, 12, (*values.shape[:-3], *shape))).astype(np.int16)  # air
        source = [slice(max(0, start), start + length) for start, length in zip(first, shape, strict=True)]
        inside = values[(..., *source)]
        target = [slice(max(0, -start), max(0, -start) + n) for start, n in zip(first, inside.shape[-3:], strict=True)]
        sized[(..., *target)] = inside
        affine = image.affine.copy()
        affine[:3, 3] += affine[:3, :3] @ first[::-1]
        fields = sidecar_fields(path.with_name(path.name.replace(".nii.gz", ".json")))
        if "SliceTiming" in fields:
            fields["SliceTiming"] = fields["SliceTiming"][source[0]]
        sample.write_image(path, sized, affine, fields)


def _timed(folder: Path, device: str, *options: str) -> tuple[float, int]:
    """The command's wall time, and the most memory that it and its workers held at once."""
    words = [sys.executable, "-m", "napari_medgpu.cli", "study", folder / "bids", "-o", folder / "out"]
    contrast = [] if options else ["--contrast", sample.CONTRAST]
    started = time.perf_counter()
    peak = 0
    with psutil.Popen(
        [*map(str, words), *contrast, *options, "--device", device], stdout=subprocess.DEVNULL
    ) as command:
        while command.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(own.memory_info().rss for own in (command, *command.children(recursive=True))))
            time.sleep(0.1)
    if command.returncode:
        raise RuntimeError(f"medgpu study ended with {command.returncode}.")
    return time.perf_counter() - started, peak
