"""Tracking a million seeds, and following a seed that moves, beside tckgen where it is installed."""

import itertools
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import napari_medgpu as mg
from benchmarks.deconvolution import PEER, brain, mrtrix_seconds
from benchmarks.timing import Row, measure, seconds

PEER_SEEDS = 2000
_MOST_SEEDS = 100_000_000
ALGORITHMS = {"probabilistic": "iFOD2", "deterministic": "SD_Stream"}


def tckgen_seconds_per_seed(fod: mg.Volume, mask: mg.Volume, method: str) -> float:
    """Without the time that it takes to start and to read."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        mg.save(fod, folder / "fod.nii")
        mg.save(mask, folder / "mask.nii")
        words = ["tckgen", folder / "fod.nii", folder / "out.tck", "-algorithm", ALGORITHMS[method], "-select", 0]
        words += ["-seed_image", folder / "mask.nii", "-mask", folder / "mask.nii", "-seeds"]
        return (mrtrix_seconds(*words, PEER_SEEDS + 1) - mrtrix_seconds(*words, 1)) / PEER_SEEDS


def run(device: str, quick: bool) -> list[Row]:
    seeds = 10_000 if quick else 1_000_000
    repeats = 1 if quick else 3
    scan, mask = brain(50_000 if quick else 230_000, {0: 4, 3000: 60})
    fod = mg.dmri.deconvolve(scan, mask=mask, device=device)["fod"]
    rows = []
    for method in ALGORITHMS:
        job = partial(mg.tracts.track, fod, mask, mask=mask, method=method, device=device)
        row: Row = {"job": f"`tracts.track`, {seeds:,} seeds, {method}", **measure(partial(job, count=seeds), repeats)}
        lines = job(count=PEER_SEEDS).outputs["tracks"]
        row["note"] = f"{len(lines) / PEER_SEEDS:.0%} kept, {lines.lengths_mm.mean():.0f} mm long, on the host"
        if shutil.which("tckgen"):
            row |= {"peer": PEER, "peer_seconds": seeds * tckgen_seconds_per_seed(fod, mask, method)}
            row["note"] = f"{row['note']}; peer scaled up from {PEER_SEEDS:,} seeds"
        rows.append(row)

    z, y, x = np.indices(mask.shape) // 16
    labels = mg.Volume((1 + x + 6 * y + 42 * z) * mask.data, mask.affine)
    job = partial(mg.tracts.track, fod, count=seeds, labels=labels, store=False, device=device)
    rows.append({"job": f"The density and connectome of {seeds:,} seeds, not stored", **measure(job, repeats)})
    if not quick and device != "cpu":
        time = seconds(partial(job, count=_MOST_SEEDS, method="deterministic"))
        rows.append({"job": f"The same for {_MOST_SEEDS:,} seeds, deterministic", "seconds": time})

    places = itertools.cycle((-90.0 + step, 108.0, 90.0, 5.0) for step in range(-4, 5, 2))
    for method in ALGORITHMS:
        tracker = mg.tracts.Tracker(fod, method=method, device=device)
        timed = measure(lambda tracker=tracker: tracker.track(next(places), select=5000), 2 * repeats)
        rows.append({"job": f"`Tracker.track`, 5,000 lines from a moved sphere, {method}", **timed})
    return rows
